"""Loaders under the real Accelerate."""

import json
from itertools import islice

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from nvidia.dali import Pipeline
from torch.utils.data import DataLoader

import dali_lifecycle as dl
from dali_lifecycle.accelerate import prepare

from ..clips import ids
from ..support import plain
from .fragile import add
from .processes import launch
from .runs import Model, assert_exact_epochs, new_manager


def train(videos, folder, resume=None, way="position"):
    """Three epochs of four batches. Each batch is followed by a checkpoint with its number."""
    accelerator, model = Accelerator(gradient_accumulation_steps=3), Model()
    with new_manager(videos) as manager:
        batches = prepare(accelerator, manager["train"])
        model, optimiser, same = accelerator.prepare(model, model.optimiser(), batches)
        assert same is batches and (len(batches), batches.total_dataset_length) == (4, 14)
        done, first, synced = resume or 0, 0, []
        if resume:
            accelerator.load_state(folder / str(resume))
            first = (resume - 1) // 4 if way == "set_epoch" else batches.iteration
        for epoch in range(first, 3):
            if way == "set_epoch":
                batches.set_epoch(epoch)
            skips = way == "skip" and epoch == first
            for batch in skip_first_batches(batches, done % 4) if skips else batches:
                with accelerator.accumulate(model):
                    video = torch.dropout(batch["video"], 0.01, True)
                    accelerator.backward(model(video, batch["label"])["loss"])
                    optimiser.step()
                    optimiser.zero_grad()
                done += 1
                synced.append(accelerator.sync_gradients)
                if not resume:
                    accelerator.save_state(folder / str(done))
    return model, synced


def test_accumulation_ends_with_the_epoch_and_every_way_to_resume_is_exact(videos, tmp_path):
    whole, synced = train(videos, tmp_path)
    assert synced == [False, False, True, True] * 3
    for done in (7, 8):
        for way in ("position", "set_epoch", "skip"):
            resumed, rest = train(videos, tmp_path, done, way)
            assert (resumed.trained, rest) == (whole.trained[done:], synced[done:])
            assert resumed.weights() == whole.weights()


def test_skipped_batches_are_not_even_planned(manager, videos):
    accelerator, planned, found = Accelerator(), [], dl.VideoSet(videos[:14])

    def sample(video, rng):
        planned.append(video.row)
        return {"video": dl.Clip(video, [0]), "row": video.row}

    batches = prepare(accelerator, manager.add("train", dl.ClipSource(found, sample, batch_size=4)))
    assert len(list(batches)) == 4
    manager.teardown()
    planned.clear()
    rest = accelerator.skip_first_batches(batches, 2)
    assert [row for batch in rest for row in batch["row"].tolist()] == list(range(8, 14))
    assert planned == list(range(8, 14))


def test_skipping_gives_the_rest_of_the_epoch_that_was_set(videos):
    accelerator = Accelerator()
    with new_manager(videos) as manager:
        batches = prepare(accelerator, manager["train"])
        epochs = [ids({"video": 255 * batch["video"]}) for _ in range(2) for batch in batches]
        assert_exact_epochs(epochs, 2)
        batches.set_epoch(1)
        rest = accelerator.skip_first_batches(batches, 2)
        assert len(rest) == 2
        assert [ids({"video": 255 * batch["video"]}) for batch in rest] == epochs[6:]


def test_an_error_loses_no_batch_and_a_break_ends_the_pass(manager, videos):
    accelerator, faults = Accelerator(), [None, None, OSError(), None, None]

    def transform(batch):
        if fault := faults.pop():
            raise fault
        return batch

    source = dl.VideoSource(videos[:6], frames=1, batch_size=2)
    batches = prepare(accelerator, manager.add("data", source, transform=transform))
    for _ in batches:
        assert accelerator.gradient_state.in_dataloader
        break
    assert not accelerator.gradient_state.in_dataloader
    steps = iter(batches)
    assert ids(next(steps)) == [0, 1]
    with pytest.raises(OSError):
        next(steps)
    assert list(map(ids, steps)) == [[2, 3], [4, 5]]


@pytest.mark.parametrize("damaged", ["libx264"], indirect=True)
def test_metrics_leave_out_stand_ins_and_other_data_is_gathered_as_ever(manager, videos, damaged):
    accelerator = Accelerator()
    source = dl.VideoSource(
        [videos[0], damaged, videos[1]], frames=40, batch_size=3, crop=64, skip_bad=True
    )
    for batch in prepare(accelerator, manager.add("data", source)):
        assert accelerator.gather_for_metrics(batch["index"]).tolist() == [0, 2]
        assert accelerator.gather_for_metrics(list("abc")) == ["a", "c"]
        assert accelerator.gather_for_metrics(torch.tensor(1.5)).item() == 1.5
        for other in accelerator.prepare(DataLoader(range(3), 3)):
            assert accelerator.gather_for_metrics(other).tolist() == [0, 1, 2]


def test_a_factory_resumes_without_reading_what_it_skips(data, tmp_path, monkeypatch):
    accelerator, taken, take = Accelerator(), [], Pipeline.share_outputs
    with dl.PipelineManager() as manager:
        batches = prepare(accelerator, add(manager, "train", "factory", data, 14))
        steps = iter(batches)
        next(steps), next(steps)
        accelerator.save_state(tmp_path)
        rest = plain(list(steps))
        monkeypatch.setattr(Pipeline, "share_outputs", lambda it: taken.append(1) or take(it))
        accelerator.load_state(tmp_path)
        assert plain(list(skip_first_batches(batches, 2))) == rest and len(taken) == 2


def test_checkpoints_go_by_the_loaders_names(manager, videos, tmp_path, caplog):
    accelerator, source = Accelerator(), dl.VideoSource(videos, frames=1, batch_size=2)
    next(iter(prepare(accelerator, manager.add("a/b", source))))
    accelerator.save_state(tmp_path)
    with pytest.raises(dl.ConfigurationError, match="Another loader named"):
        prepare(accelerator, dl.PipelineManager().add("a/b", source))
    with pytest.raises(dl.UsageError, match="not a VideoSource"):
        prepare(accelerator, source)
    manager.remove("a/b")
    for name in ("new", "a/b"):
        prepare(accelerator, manager.add(name, source))
    accelerator.load_state(tmp_path)
    assert (manager["new"].position, manager["a/b"].position) == (0, 1)
    assert 'no position for loader "new"' in caplog.text


def test_a_checkpoint_of_the_first_format_opens(manager, videos, tmp_path):
    """A file for each loader and data rank, which holds the loader's state."""
    accelerator, source = Accelerator(), dl.VideoSource(videos, frames=1, batch_size=2)
    accelerator.save_state(tmp_path)
    saved = manager.add("saved", source)
    saved.run()
    (tmp_path / "dali_lifecycle_val%202_0.json").write_text(json.dumps(saved.state_dict()))
    batches = prepare(accelerator, manager.add("val 2", source))
    accelerator.load_state(tmp_path)
    assert ids(next(iter(batches))) == [2, 3]


def on_ranks(data, folder):
    accelerator, found = Accelerator(cpu=True), {}
    gather = lambda data: accelerator.gather_for_metrics(data)  # noqa: E731
    with dl.PipelineManager() as manager:
        buckets = dl.ClipSource(
            range(17), lambda item, rng: {"index": item}, shuffle=True,
            batch_size={0: 1, 1: 4}, bucket=lambda item: item % 2,
        )  # fmt: skip
        manager.add("buckets", buckets)
        for kind in ("video", "factory"):
            add(manager, kind, kind, data, 17)
        for name in manager:
            batches, indices, names, losses = prepare(accelerator, manager[name]), [], [], 0
            for batch in batches:
                index = batch["index"].flatten()
                indices += gather({"index": index})["index"].tolist()
                names += gather(list(map(str, index.tolist())))
                losses += len(gather(torch.ones(1).repeat(batches.batch_size)))
                assert gather(torch.tensor(dist.get_rank())).tolist() == [0, 1]
            found[name] = sorted(indices), sorted(map(int, names)), losses

            steps = iter(batches)
            list(islice(steps, 1))
            accelerator.save_state(folder / name)
            accelerator.wait_for_everyone()
            rest = plain(list(steps))
            # The second save, by one rank alone, leaves the other's file behind the times.
            for position in (1, 2):
                accelerator.load_state(folder / name)
                accelerator.wait_for_everyone()
                steps = iter(batches)
                taken = [next(steps)]
                if accelerator.is_main_process:
                    accelerator.save_state(folder / name)
                accelerator.wait_for_everyone()
                assert plain([*taken, *steps]) == rest[position - 1 :]
            manager.remove(name)
        with pytest.raises(dl.ConfigurationError, match="pad_shards=False"):
            prepare(accelerator, manager.add("uneven", buckets, pad_shards=False))
        split = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(split_batches=True))
        with pytest.raises(dl.ConfigurationError, match="split_batches"):
            prepare(split, manager.add("split", buckets))
    return found


@pytest.mark.slow
@pytest.mark.cpu
def test_two_ranks_count_each_sample_once_and_resume(data, tmp_path):
    once = list(range(17)), list(range(17)), 17
    expected = dict.fromkeys(("buckets", "video", "factory"), once)
    assert launch(2, on_ranks, data, tmp_path) == [expected] * 2
