"""A run whose weights show any slip of a resume.

Its model has dropout, batch norm and momentum, and its learning rate follows both the steps and
the validation loss.
"""

from functools import partial

import lightning.pytorch as pl
import torch
import transformers
from nvidia.dali import fn, pipeline_def, types
from torch import nn
from transformers.trainer_jit_checkpoint import CheckpointManager

import dali_lifecycle as dl
from dali_lifecycle.lightning import LifecycleCallback
from dali_lifecycle.transformers import LifecycleTrainer

from ..support import plain

TRAIN, VAL = 14, 6
KINDS = ["video", "clips", "factory"]
HOOKS = """
    on_train_start on_train_epoch_start on_train_batch_start on_before_zero_grad on_before_backward
    on_after_backward on_before_optimizer_step on_train_batch_end on_validation_start
    on_validation_epoch_start on_validation_batch_start on_validation_batch_end
    on_validation_epoch_end on_validation_end on_train_epoch_end on_train_end
""".split()
TRAINER_HOOKS = ["on_step_begin", "on_pre_optimizer_step", "on_step_end", "on_epoch_end"]


def numbered(folder, size, context):
    @pipeline_def(batch_size=4, num_threads=1, device_id=None)
    def graph():
        number = fn.readers.numpy(
            file_root=str(folder), files=[f"{n}.npy" for n in range(size)],
            shuffle_after_epoch=True, shard_id=context.shard_id, num_shards=context.num_shards,
        )  # fmt: skip
        pixels = fn.random.uniform(shape=(1, 3, 4, 4))
        return pixels, number[0] - number[0] // 2 * 2, fn.cast(number[0], dtype=types.INT64)

    return graph()


def described(video, rng):
    """A sample with text and nested parts, which the glue must carry along."""
    box = rng.integers(60), rng.integers(60), 32, 32
    clip = dl.Clip(video, [rng.integers(video.frames)], box=box, size=(4, 4))
    more = {"caption": f"video {video.row}", "views": [dl.Clip(video, [0], size=(2, 2)), 0.5]}
    return {"video": clip, "label": video.label, "index": video.row, "more": more}


def add(manager, name, kind, data, size, **settings):
    """A shuffled loader of `size` samples with random pixels: `video`, `label` and `index`."""
    if kind == "factory":
        source = partial(numbered, data["arrays"], size)
        return manager.add(name, source, outputs=["video", "label", "index"], **settings)
    rows = [(path, number % 2) for number, path in enumerate(data["videos"][:size])]
    if kind == "clips":
        common = {"batch_size": 4, "shuffle": True, "dtype": torch.float32, "decoders": 1}
        return manager.add(name, dl.ClipSource(dl.VideoSet(rows), described, **common), **settings)
    source = dl.VideoSource(
        rows, frames=1, batch_size=4, shuffle=True, resize=8, crop=4, crop_mode="random",
        dtype=torch.float32, decoders=1,
    )  # fmt: skip
    return manager.add(name, source, **settings)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(48, 8), nn.Dropout(0.3), nn.Linear(8, 2)
        )

    def forward(self, pixel_values, labels):
        logits = self.layers(pixel_values[:, 0])
        return {"loss": nn.functional.cross_entropy(logits, labels.long()), "logits": logits}

    def weights(self):
        return plain(dict(self.state_dict()))


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Model()
        self.trained = {}
        """The samples of each batch, by its epoch and its number."""
        self.validations = []

    def loss(self, batch):
        return self.model(batch["video"], batch["label"])["loss"]

    def training_step(self, batch, batch_idx):
        parts = batch if isinstance(batch, list) else [batch]
        parts = [part for part in parts if part is not None]
        seen = [(part["index"].tolist(), part["video"].cpu().sum().item()) for part in parts]
        self.trained[self.current_epoch, batch_idx] = seen
        return sum(map(self.loss, parts))

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), batch_size=len(batch["video"]), sync_dist=True)

    def predict_step(self, batch):
        return self.loss(batch)

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            loss = self.trainer.callback_metrics["val_loss"].item()
            self.validations.append((self.current_epoch, self.global_step, loss))

    def configure_optimizers(self):
        optimiser = torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)
        decay = torch.optim.lr_scheduler.ExponentialLR(optimiser, 0.9)
        # The loss never improves by this threshold, so every update lowers the rate.
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimiser, patience=0, threshold=0.99)
        schedulers = [
            {"scheduler": decay, "interval": "step"},
            {"scheduler": plateau, "monitor": "val_loss"},
        ]
        return [optimiser], schedulers

    def outcome(self):
        return self.trained, self.validations, self.model.weights()


class AtEachHook(pl.Callback):
    """Calls `action(trainer, name, number)` in every hook of a fit, counting them from 0."""

    def __init__(self, action):
        self.action, self.names = action, []
        for name in HOOKS:
            setattr(self, name, partial(self.hook, name))

    def hook(self, name, trainer, *_):
        self.names.append(name)
        self.action(trainer, name, len(self.names) - 1)


def new_trainer(manager, *callbacks, **settings):
    """The library's callback comes last, as users may put it."""
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return pl.Trainer(
        callbacks=[*callbacks, LifecycleCallback(manager)],
        **{"max_epochs": 3, "enable_checkpointing": False, "devices": 1, **quiet, **settings},
    )


def fit(kind, data, *callbacks, module=None, checkpoint=None, train=None, **settings):
    """Four batches an epoch on one rank, and two of validation."""
    module = module or Module()
    # Loaders that are read side by side need a budget, to stay live together.
    with dl.PipelineManager(seed=5, memory_budget="8GiB" if train else None) as manager:
        loaders = train(manager) if train else add(manager, "train", kind, data, TRAIN)
        val = add(manager, "val", kind, data, VAL)
        trainer = new_trainer(manager, *callbacks, **settings)
        trainer.fit(module, loaders, val, ckpt_path=checkpoint)
    return module


def assert_goes_on(resumed, whole, note=""):
    """A resumed run's outcome is the end of the undisturbed run's."""
    for part, of_whole in zip(resumed[:2], whole[:2], strict=True):
        part, of_whole = (list(x.items() if isinstance(x, dict) else x) for x in (part, of_whole))
        assert part == of_whole[len(of_whole) - len(part) :], note
    assert resumed[2] == whole[2], note


class TrainerAtEachHook(transformers.TrainerCallback):
    """As `AtEachHook`, for transformers. Set its `trainer` before training."""

    def __init__(self, action):
        self.action, self.names = action, []
        for name in TRAINER_HOOKS:
            setattr(self, name, partial(self.hook, name))

    def hook(self, name, *_, **__):
        self.names.append(name)
        self.action(self.trainer, name, len(self.names) - 1)


def train(kind, data, folder, action=None, *, model=None, resume=None, **settings):
    """The same run under transformers' Trainer, which is returned."""
    defaults = {"num_train_epochs": 3, "save_strategy": "no", "eval_strategy": "epoch"}
    arguments = transformers.TrainingArguments(
        folder, learning_rate=0.01, disable_tqdm=True, **{**defaults, **settings}
    )
    with dl.PipelineManager(seed=5) as manager:
        trainer = LifecycleTrainer(
            model or Model(),
            arguments,
            train_dataset=add(manager, "train", kind, data, TRAIN),
            eval_dataset=add(manager, "val", kind, data, VAL),
        )
        if action:
            hooks = TrainerAtEachHook(action)
            hooks.trainer = trainer
            trainer.add_callback(hooks)
        trainer.train(resume_from_checkpoint=resume)
    return trainer


def save_just_in_time(trainer):
    """What `enable_jit_checkpoint` does in each of `TRAINER_HOOKS`, after a SIGTERM."""
    CheckpointManager(trainer).execute_jit_checkpoint()
