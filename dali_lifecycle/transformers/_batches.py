"""A loader in the shape of Trainer's `DataLoader`, whose batches are a model's arguments."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import torch
from accelerate.utils import extract_model_from_parallel
from transformers import Trainer

from .._core.containers import like
from .._runtime.samples import BatchLayout, batch_length, is_batch
from .._trainers.ranks import follow_accelerator
from ..errors import ConfigurationError
from ..loader import Loader

Stage = Literal["train", "evaluate", "predict"]
NO_LABEL = -1
"""The label of a video that has none."""
IGNORED = -100
"""The label that torch's cross entropy, and so transformers' models, leave out."""


class ModelInputs(dict[str, Any]):
    """A model's arguments for the valid samples of a batch.

    A batch with no valid sample keeps them all, since every rank must run the model at each step.
    """

    rows = 0
    """How many samples are valid. It is 0 for a batch that runs only because other ranks do."""
    batch: Mapping[str, Any]
    """The same samples under the batch's own keys, including those that the model does not take."""


class Batches:
    """Renames and selects the keys of a loader's batches for one trainer's model."""

    def __init__(self, trainer: Any, loader: Loader, stage: Stage) -> None:
        follow_accelerator(loader, trainer.accelerator, trainer.get_tp_size())
        loader.expect_valid()
        if stage != "train":
            # As in Lightning, a source that draws at random does so by the training epoch.
            loader.set_epoch(int(trainer.state.epoch or 0))
        self.loader = loader
        self.stage = stage
        self.batch_size = loader.batch_size
        self.dataset = range(loader.num_samples * loader.data_rank[1])
        self.skip = 0
        """How many batches the next pass leaves out."""
        self.on_inputs: Callable[[ModelInputs], None] = self._require_labels
        """Checks or changes each batch's inputs, before Trainer gets them."""
        model = extract_model_from_parallel(trainer.model, keep_torch_compile=False)
        # peft wraps a model, while `add_adapter` changes it in place.
        self._model = model = model.get_base_model() if hasattr(model, "get_base_model") else model
        parameters = inspect.signature(model.forward).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.required = [p.name for p in named if p.default is p.empty]
        self._taken = {*(p.name for p in named), *trainer.label_names}
        self._keep_unused = not trainer.args.remove_unused_columns
        overridden = type(trainer).compute_loss is not Trainer.compute_loss
        self.has_own_loss = overridden or trainer.compute_loss_func is not None
        """Whether the user's code computes the loss. It may give the label -1 its own meaning."""
        stock = type(model).forward.__module__.startswith("transformers.")
        self.needs_labels = stock and not self.has_own_loss
        """Whether the loss is known to need labels. A user's own model may do without."""

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[ModelInputs]:
        skip, self.skip = self.skip, 0
        return map(self._inputs, self.loader.start_pass(skip or None, valid_only=True))

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)

    def missing_labels(self, inputs: ModelInputs) -> torch.Tensor | None:
        """Which samples have no label, if any has none. A factory's -1 may mean anything."""
        labels = inputs.get("labels")
        if not torch.is_tensor(labels) or labels.ndim != 1 or labels.is_floating_point():
            return None
        missing: torch.Tensor = labels == NO_LABEL
        return missing if missing.any() and self.loader.state_dict()["kind"] != "factory" else None

    def _require_labels(self, inputs: ModelInputs) -> None:
        if self.stage == "train" and self.needs_labels and self.missing_labels(inputs) is not None:
            raise ConfigurationError(
                f'Loader "{self.loader.name}" has videos without a label, which '
                f"{type(self._model).__name__} cannot learn from. Label them, or leave them out."
            )

    def _inputs(self, batch: Any) -> ModelInputs:
        if not isinstance(batch, Mapping):
            raise ConfigurationError(
                "Trainer needs batches with names. Have the data set or the transform return a "
                'dict. For a pipeline, pass outputs=["video", "label"] to add().'
            )
        inputs = ModelInputs()
        layout = self.loader.batch_layout
        inputs.batch, inputs.rows = _valid_samples(batch, layout)
        if layout.collated and not isinstance(batch.get("valid"), torch.Tensor):
            inputs.rows = sum(self.loader.last_valid)
        names = {"video": self._video_name(batch), "label": "labels"}
        for key, value in inputs.batch.items():
            name = names.get(key, key)
            if name not in self._taken or key in self._taken or name in batch:
                name = key
            elif name != key and isinstance(value, torch.Tensor):
                value = _as_labels(value) if key == "label" else _as_pixels(value, name)
            if name in self._taken or self._keep_unused:
                inputs[name] = value
        if not inputs.keys() - {"labels"}:
            raise ConfigurationError(
                f"{type(self._model).__name__} takes {sorted(self._taken)}, and the batch has only "
                f"{list(batch)}. Rename its keys with transform= in add()."
            )
        self.on_inputs(inputs)
        return inputs

    def _video_name(self, batch: Mapping[str, Any]) -> str:
        """The model's argument for the video.

        A model that also takes images uses `pixel_values` for those, and has text as its main
        input. A plain module may use any name, so its one unfilled argument is the last choice.
        """
        main = getattr(self._model, "main_input_name", "pixel_values")
        own = [] if main in ("input_ids", "pixel_values") else [main]
        unfilled = [name for name in self.required if name not in batch and name != "labels"]
        names = [*own, "pixel_values_videos", "pixel_values", *unfilled[: len(unfilled) == 1]]
        return next((name for name in names if name in self._taken), "video")


def _as_labels(value: torch.Tensor) -> torch.Tensor:
    """DALI's readers give int32 of shape batch x 1. Floats are several labels, or targets."""
    if value.is_floating_point():
        return value
    return value.long().squeeze(-1) if value.ndim == 2 else value.long()


def _as_pixels(value: torch.Tensor, name: str) -> torch.Tensor:
    if value.dtype == torch.uint8 and name.startswith("pixel_values"):
        raise ConfigurationError(
            "The model needs floats, but the video is uint8. Pass dtype=torch.float32, "
            "with the model's mean and std, to the source."
        )
    return value


def _valid_samples(batch: Mapping[str, Any], layout: BatchLayout) -> tuple[Mapping[str, Any], int]:
    """The batch without its padding and stand-ins, and how many samples it then has."""
    valid = batch.get("valid")
    if not isinstance(valid, torch.Tensor) or valid.ndim != 1:
        return batch, batch_length(batch) or 1
    rows = valid.nonzero().flatten().tolist()
    if not 0 < len(rows) < len(valid):
        return batch, len(rows)
    for key in ("video", "label", "labels", "pixel_values", "pixel_values_videos"):
        if (length := batch_length(batch.get(key))) not in (None, len(valid)):
            raise ConfigurationError(
                f'The batch has {length} rows of "{key}" but {len(valid)} of "valid", so its '
                'stand-ins cannot be left out. Have the transform reshape "valid" as well.'
            )
    return _select(batch, rows, len(valid), layout), len(rows)


def _select(value: Any, rows: list[int], size: int, layout: BatchLayout, key: Any = None) -> Any:
    """These rows of a batch of `size`. What has no entry for each sample, like a prompt, stays."""
    if isinstance(value, torch.Tensor):
        return value[rows] if value.ndim and len(value) == size else value
    if isinstance(value, Mapping):
        return {name: _select(part, rows, size, layout, name) for name, part in value.items()}
    if not isinstance(value, list | tuple):
        return value
    of_views = not layout.is_per_sample(key, value, size) and all(is_batch(v, size) for v in value)
    if len(value) == size and not of_views:
        return like(value, [value[row] for row in rows])
    return like(value, [_select(part, rows, size, layout) for part in value])
