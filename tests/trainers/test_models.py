"""The models that people fine-tune with Trainer, made from tiny configurations."""

import numpy as np
import peft
import pytest
import torch
import transformers
from torch import nn

import dali_lifecycle as dl
from dali_lifecycle.transformers import LifecycleTrainer

from ..support import plain

SIZE = {"hidden_size": 12, "num_hidden_layers": 1, "num_attention_heads": 1}
MAE = {"image_size": 32, "num_frames": 2, "intermediate_size": 8, **SIZE}


def video_mae(**settings):
    torch.manual_seed(0)
    config = transformers.VideoMAEConfig(**MAE, **settings)
    return transformers.VideoMAEForVideoClassification(config)


def v_jepa():
    config = transformers.VJEPA2Config(
        crop_size=32, frames_per_clip=2, pred_hidden_size=12, pred_num_hidden_layers=1,
        pred_num_attention_heads=1, num_pooler_layers=1, **SIZE,
    )  # fmt: skip
    return transformers.VJEPA2ForVideoClassification(config)


def source(rows, **settings):
    defaults = {"frames": 2, "batch_size": 4, "resize": 32, "crop": 32, "dtype": torch.float32}
    return dl.VideoSource(rows, **{**defaults, **settings})


@pytest.fixture
def rows(videos):
    return [(path, number % 2) for number, path in enumerate(videos[:6])]


@pytest.fixture
def new_trainer(tmp_path):
    def new(model, loader=None, *, arguments=(), kind=LifecycleTrainer, **settings):
        defaults = {"num_train_epochs": 1, "save_strategy": "no", "disable_tqdm": True}
        defaults |= {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0}
        defaults |= {"lr_scheduler_type": "constant"}
        arguments = transformers.TrainingArguments(tmp_path, **defaults | dict(arguments))
        return kind(model, arguments, train_dataset=loader, **settings)

    return new


def weights(model):
    return {name: weight.detach().cpu().clone() for name, weight in model.named_parameters()}


def learnt(trainer):
    """The names of the weights that training changes."""
    before = weights(trainer.model)
    trainer.train()
    return {name for name, now in weights(trainer.model).items() if not now.equal(before[name])}


@pytest.mark.parametrize("way", ["add_adapter", "get_peft_model"])
def test_only_the_adapters_train(manager, rows, new_trainer, way):
    model, config = video_mae(), peft.LoraConfig(r=2, target_modules=["classifier"])
    if way == "add_adapter":
        model.add_adapter(config)
    else:
        model = peft.get_peft_model(model, config)
    loader = manager.add("train", source(rows))
    trainer = new_trainer(model, loader)
    names = learnt(trainer)
    assert names and all("lora" in name for name in names)
    assert trainer.predict(loader).predictions.shape == (6, 2)


def test_v_jepa_trains(manager, rows, new_trainer):
    trainer = new_trainer(v_jepa(), manager.add("train", source(rows)))
    assert "classifier.weight" in learnt(trainer)


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear = nn.Linear(2 * 3 * 32 * 32, 2)

    def forward(self, clips, labels=None):
        logits = self.linear(clips.flatten(1))
        if labels is None:
            return {"logits": logits}
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


class OfImagesAndVideos(Tiny):
    main_input_name = "input_ids"

    def forward(self, input_ids=None, pixel_values=None, pixel_values_videos=None, labels=None):
        assert pixel_values is None
        return super().forward(pixel_values_videos, labels)


class OfItsOwnName(Tiny):
    main_input_name = "frames"

    def forward(self, frames=None, labels=None):
        return super().forward(frames, labels)


@pytest.mark.parametrize("model", [Tiny, OfImagesAndVideos, OfItsOwnName])
def test_the_video_goes_to_the_models_own_input(manager, rows, new_trainer, model):
    assert learnt(new_trainer(model(), manager.add("train", source(rows))))


def test_a_model_with_no_place_for_the_video_is_named(manager, rows, new_trainer):
    class Pairs(Tiny):
        def forward(self, left, right, labels):
            raise AssertionError

    with pytest.raises(dl.ConfigurationError, match=r"Pairs takes .*left.*transform="):
        new_trainer(Pairs(), manager.add("train", source(rows))).train()


class OwnLoss(LifecycleTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs)["loss"]


@pytest.mark.parametrize("damaged", ["libx264"], indirect=True)
@pytest.mark.parametrize(
    ("model", "kind"), [(video_mae, LifecycleTrainer), (Tiny, LifecycleTrainer), (Tiny, OwnLoss)]
)
def test_damaged_videos_do_not_count(manager, rows, damaged, new_trainer, model, kind):
    """The first batch has two damaged clips, and the second has nothing else."""
    bad = (damaged, 1)
    settings = {"stride": 11, "skip_bad": True}
    sources = {"whole": rows[:2], "mixed": [bad, rows[0], bad, rows[1], bad, bad]}
    results = []
    for name, listed in sources.items():
        trainer = new_trainer(model(), manager.add(name, source(listed, **settings)), kind=kind)
        assert learnt(trainer)
        results.append(weights(trainer.model))
    assert [batch["valid"].sum() for batch in manager["mixed"]] == [2, 0]
    torch.testing.assert_close(*results)


def renamed(batch):
    return {"pixel_values": batch["video"], "labels": batch["label"]}


def sifted(batch):
    return {key: value[batch["valid"]] for key, value in renamed(batch).items()}


@pytest.mark.parametrize("damaged", ["libx264"], indirect=True)
def test_a_transform_that_loses_the_mark_of_a_stand_in(manager, rows, damaged, new_trainer):
    mixed = source([rows[0], (damaged, 1), rows[1]], stride=11, skip_bad=True)
    loader = manager.add("renamed", mixed, transform=renamed)
    assert len(list(loader)) == 1  # A plain loop is the user's own affair.
    with pytest.warns(dl.LifecycleWarning, match='drops "valid".*Pass it on'):
        new_trainer(video_mae(), loader).train()
    assert learnt(new_trainer(video_mae(), loader))  # Once is enough.
    assert learnt(new_trainer(video_mae(), manager.add("sifted", mixed, transform=sifted)))


@pytest.mark.parametrize("bucket", [None, lambda video: video.row < 3])
def test_a_transform_may_lose_the_mark_of_padding(manager, rows, monkeypatch, bucket):
    monkeypatch.setattr(dl.Loader, "data_rank", (0, 4))
    marks = []

    def drop(batch):
        marks.extend(batch.pop("valid").tolist())
        return batch

    def sample(video, rng):
        return {"video": dl.Clip(video, [0])}

    clips = dl.ClipSource(dl.VideoSet(rows[:6]), sample, batch_size=1, bucket=bucket, skip_bad=True)
    loader = manager.add("train", clips, transform=drop)
    loader.expect_valid()
    for _ in range(2):
        list(loader)
    assert not all(marks)


def test_stand_ins_leave_every_part_of_a_nested_batch(manager, rows, new_trainer):
    seen = []

    class Nested(Tiny):
        def forward(self, views, text, prompt, labels):
            seen.append((views, text, prompt))
            return super().forward(views["all"][0], labels)

    def nest(batch):
        names = [f"video {index}" for index in batch["index"].tolist()]
        return {
            "views": {"all": [batch["video"]] * 4, "index": batch["index"]},
            "text": {"name": names, "both": [names, names]},
            "prompt": torch.arange(7),
            "label": batch["label"],
            "valid": batch["index"] != 1,
        }

    new_trainer(Nested(), manager.add("train", source(rows[:4]), transform=nest)).train()
    ((views, text, prompt),) = seen
    names = ["video 0", "video 2", "video 3"]
    assert [len(view) for view in views["all"]] == [3] * 4 and views["index"].tolist() == [0, 2, 3]
    assert text == {"name": names, "both": [names, names]} and len(prompt) == 7


def test_several_labels_a_video(manager, rows, new_trainer):
    def multi_hot(batch):
        return {**batch, "label": torch.stack([batch["label"], batch["index"] > 2], 1).float()}

    loader = manager.add("train", source(rows), transform=multi_hot)
    trainer = new_trainer(video_mae(problem_type="multi_label_classification"), loader)
    assert learnt(trainer)
    assert trainer.predict(loader).label_ids.tolist() == [[n % 2, n > 2] for n in range(6)]


@pytest.mark.parametrize("model", [video_mae, Tiny])
def test_predictions_for_videos_without_labels(manager, rows, new_trainer, model):
    def accuracy(result):
        return {"accuracy": (result.predictions.argmax(1) == result.label_ids).mean()}

    arguments = {"include_for_metrics": ["index"]}
    trainer = new_trainer(model(), compute_metrics=accuracy, arguments=arguments)
    labelled = trainer.predict(manager.add("labelled", source(rows)))
    bare = trainer.predict(manager.add("bare", source([path for path, _ in rows])))
    assert np.array_equal(bare.predictions, labelled.predictions)
    assert bare.label_ids is None and not {"test_loss", "test_accuracy"} & set(bare.metrics)
    assert bare.inputs["index"].tolist() == list(range(6))

    # The first batch has no label at all, and the second has one.
    some = [(path, label if number == 5 else -1) for number, (path, label) in enumerate(rows)]
    partly = trainer.predict(manager.add("partly", source(some)))
    assert np.array_equal(partly.predictions, labelled.predictions)
    assert partly.label_ids.tolist() == [-1] * 5 + [1]
    loss = -torch.from_numpy(partly.predictions[5]).log_softmax(0)[1]
    assert partly.metrics["test_loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_a_classifier_refuses_to_train_without_labels(manager, videos, new_trainer):
    with pytest.raises(dl.ConfigurationError, match="without a label"):
        new_trainer(video_mae(), manager.add("train", source(videos[:2]))).train()


def test_a_data_collator_is_refused_and_a_transform_makes_the_masks(manager, videos, new_trainer):
    def mask_tubes(batch, generator):
        order = torch.rand(len(batch["video"]), 4, generator=generator).argsort(1)
        return {**batch, "bool_masked_pos": order < 3}

    decoder = {f"decoder_{key}": value for key, value in SIZE.items()}
    config = transformers.VideoMAEConfig(**MAE, **decoder, decoder_intermediate_size=8)
    model = transformers.VideoMAEForPreTraining(config)
    loader = manager.add("train", source(videos[:6]), transform=mask_tubes)
    with pytest.raises(dl.ConfigurationError, match=r"data_collator .* transform="):
        new_trainer(model, loader, data_collator=lambda samples: samples).train()
    assert learnt(new_trainer(model, loader, data_collator=transformers.default_data_collator))


def test_a_collator_that_another_data_set_needs_gets_a_warning(manager, rows, new_trainer):
    loader = manager.add("train", source(rows))
    trainer = new_trainer(Tiny(), loader, eval_dataset=[{}], data_collator=lambda samples: samples)
    with pytest.warns(dl.LifecycleWarning, match="transform="):
        assert learnt(trainer)


def test_the_views_of_a_video_are_averaged_by_their_index(manager, rows, new_trainer):
    averaged = []

    def accuracy(result):
        videos, first, video = np.unique(result.inputs["index"], True, True)
        scores = np.zeros((len(videos), result.predictions.shape[1]))
        np.add.at(scores, video, torch.tensor(result.predictions).softmax(1).numpy())
        averaged.append(scores / 30)
        return {"accuracy": (scores.argmax(1) == result.label_ids[first]).mean()}

    views = source(rows[:2], clips_per_video=10, crop_mode="three", batch_size=8)
    loader, model = manager.add("test", views), Tiny()
    arguments = {"include_for_metrics": ["index"]}
    metrics = new_trainer(model, compute_metrics=accuracy, arguments=arguments).evaluate(loader)
    scores = torch.cat([model(batch["video"])["logits"].softmax(1) for batch in loader])
    expected = scores.view(2, 30, 2).mean(1).numpy(force=True)
    np.testing.assert_allclose(averaged[0], expected, atol=1e-5)
    assert metrics["eval_accuracy"] == (expected.argmax(1) == [0, 1]).mean()


def test_text_and_pixels_reach_the_metrics_row_for_row(manager, rows, new_trainer):
    def name(batch):
        names = [f"video {index}" for index in batch["index"].tolist()]
        return {**batch, "name": names, "valid": batch["index"] != 1}

    results, loader = [], manager.add("test", source(rows), transform=name)
    trainer = new_trainer(
        video_mae(),
        compute_metrics=lambda result: results.append(result.inputs) or {},
        arguments={"include_for_metrics": ["name", "inputs"]},
    )
    trainer.evaluate(loader)
    kept = [0, 2, 3, 4, 5]
    pixels = torch.cat([batch["video"] for batch in loader])[kept]
    assert results[0]["name"].tolist() == [f"video {index}" for index in kept]
    assert plain(torch.from_numpy(results[0]["pixel_values"])) == plain(pixels)
    trainer.args.include_for_metrics = ["nmae"]
    with pytest.raises(dl.ConfigurationError, match=r'"nmae".*name'):
        trainer.evaluate(loader)


@pytest.mark.parametrize("damaged", ["libx264"], indirect=True)
def test_a_clip_source_with_text_and_a_damaged_video(manager, videos, damaged, new_trainer):
    seen = []

    class Captioned(Tiny):
        def forward(self, clips, captions, labels):
            seen.append([list(texts) for texts in captions])
            return super().forward(clips["past"], labels)

    def sample(video, rng):
        clips = {"past": dl.Clip(video, [0, video.frames * 5 // 8], size=(32, 32))}
        return {"clips": clips, "captions": [f"row {video.row}", "a", "b"], "label": video.row % 2}

    videos = dl.VideoSet([videos[0], damaged, videos[1]])
    clips = dl.ClipSource(videos, sample, batch_size=3, dtype=torch.float32, skip_bad=True)
    assert learnt(new_trainer(Captioned(), manager.add("train", clips)))
    assert seen == [[["row 0", "row 2"], ["a", "a"], ["b", "b"]]]


def test_lists_of_text_stay_whole_when_a_sample_is_left_out(manager, videos, new_trainer):
    class Reader(Tiny):
        def forward(self, clips, texts, labels=None):
            seen.append(texts)
            return super().forward(clips, labels)

    def without_the_first(batch):
        return {**batch, "valid": batch["index"] > 0}

    seen, rows = [], [(videos[n], n, [f"{n}a", f"{n}b"]) for n in range(2)]
    table = source(rows, columns={"path": 0, "label": 1, "texts": 2}, batch_size=2)
    new_trainer(Reader()).predict(manager.add("test", table, transform=without_the_first))
    assert seen == [[["1a", "1b"]]]
