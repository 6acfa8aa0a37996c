"""Glue for `transformers.Trainer`. Pass loaders where it expects data sets."""

import inspect
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch

try:
    import transformers.trainer
    from accelerate import skip_first_batches
    from accelerate.utils import concatenate, gather_object, recursively_apply, send_to_device
    from transformers import Trainer
except ImportError as error:
    raise ImportError(
        "dali_lifecycle.transformers needs its trainer: pip install transformers accelerate"
    ) from error

from .errors import ConfigurationError, StateError
from .loader import Loader
from .memory.usage import explain_out_of_memory

__all__ = ["LifecycleTrainer", "LifecycleTrainerMixin"]

_MODEL_NAMES = {"video": "pixel_values", "label": "labels"}
_VALID = "dali_lifecycle_valid"

if TYPE_CHECKING:
    _Base = Any
else:
    _Base = object


class _Batches:
    """A loader in the shape that Trainer expects of a DataLoader."""

    def __init__(self, loader: Loader, prepare: Callable[[Any], Any], ranks: int) -> None:
        if ranks > 1 and not loader.placement.pad_shards:
            raise ConfigurationError(
                f'Loader "{loader.name}" has pad_shards=False, but Trainer would hang on ranks of '
                "different lengths. Remove it: a VideoSource's padding is left out of the metrics."
            )
        self.loader = loader
        self.batch_size = loader.batch_size
        self.dataset = range(loader.num_samples * ranks)
        self.saved: dict[str, Any] | None = None
        self.skip = 0
        self._prepare = prepare

    def __len__(self) -> int:
        return len(self.loader)

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        loader, saved = self.loader, self.saved
        skip, self.skip = self.skip, 0
        if saved and skip and (saved["epoch"], saved["position"]) == (loader.epoch, skip):
            loader.load_state_dict(saved)
        batches = iter(loader)
        # A checkpoint made without this class has no state, but the batches can be read again.
        while loader.position < skip:
            next(batches)
        return map(self._prepare, batches)


def _skip(batches: Any, num_batches: int = 0) -> Any:
    if not isinstance(batches, _Batches):
        return skip_first_batches(batches, num_batches)
    batches.skip = num_batches
    return batches


class LifecycleTrainerMixin(_Base):  # type: ignore[misc]
    """Put it before a `Trainer` class, to give that loaders as its data sets.

    A batch's `video` and `label` become `pixel_values` and `labels`. Keys that the model does not
    take are dropped, unless `remove_unused_columns` is off.
    """

    _training_batches: _Batches | None = None
    _valid_rows = 0
    _loss_to_gather = False

    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, Loader):
            return super().get_train_dataloader()
        batches = _Batches(self.train_dataset, self._model_inputs, self.args.world_size)
        if self.is_in_train and self._training_batches is None:
            self._training_batches = batches
        return batches

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        data = self.eval_dataset[data] if isinstance(data, str) else data
        if isinstance(data, Loader):
            return self._evaluation_batches(data)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, Loader):
            return self._evaluation_batches(test_dataset)
        return super().get_test_dataloader(test_dataset)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._training_batches = None
        evaluated = self.eval_dataset
        data = [
            self.train_dataset,
            *(evaluated.values() if isinstance(evaluated, dict) else [evaluated]),
        ]
        # Trainer skips batches with a function that takes only a DataLoader, and has no hook there.
        with _releasing(data), patch.object(transformers.trainer, "skip_first_batches", _skip):
            return super().train(*args, **kwargs)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, _Batches):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        loader = dataloader.loader
        stays = self.is_in_train and loader.placement.budget is not None
        with (
            _releasing([] if stays else [loader]),
            patch.object(self, "gather_function", self._gather),
        ):
            return super().evaluation_loop(dataloader, *args, **kwargs)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Leave out padding and stand-ins. A batch of only those still runs, to keep in step."""
        if _VALID not in inputs:
            return super().prediction_step(model, inputs, *args, **kwargs)
        valid = inputs.pop(_VALID).cpu()
        self._valid_rows = int(valid.sum())
        if 0 < self._valid_rows < len(valid):
            inputs = recursively_apply(lambda x: x[valid] if x.ndim else x, inputs)
        results = super().prediction_step(model, inputs, *args, **kwargs)
        self._loss_to_gather = results[0] is not None
        return results

    def _gather(self, values: Any) -> Any:
        """Unlike Trainer's own, this takes batches of different sizes."""
        if self._loss_to_gather:
            # Trainer repeats the loss per_device_eval_batch_size times, whatever the batch held.
            values, self._loss_to_gather = values[:1].repeat(self._valid_rows), False
        values = recursively_apply(lambda x: x[: self._valid_rows] if x.ndim else x, values)
        if self.args.world_size == 1:
            return values
        return concatenate(gather_object([send_to_device(values, "cpu")]))

    def _evaluation_batches(self, loader: Loader) -> _Batches:
        if self.args.batch_eval_metrics:
            raise ConfigurationError(
                "batch_eval_metrics works only with a DataLoader. Turn it off."
            )

        def prepare(batch: Any) -> dict[str, Any]:
            inputs = self._model_inputs(batch)
            rows = len(next(iter(inputs.values())))
            return {**inputs, _VALID: batch.get("valid", torch.ones(rows, dtype=torch.bool))}

        # As in Lightning, a source that draws at random does so by the training epoch.
        loader.set_epoch(int(self.state.epoch or 0))
        return _Batches(loader, prepare, self.args.world_size)

    def _model_inputs(self, batch: Any) -> dict[str, Any]:
        if not isinstance(batch, Mapping):
            raise ConfigurationError(
                'Trainer needs batches with names. Pass outputs=["video", "label"] to add().'
            )
        model = self.model.get_base_model() if hasattr(self.model, "peft_config") else self.model
        taken = {*inspect.signature(model.forward).parameters, *self.label_names}
        inputs: dict[str, Any] = {}
        for key, value in batch.items():
            name = _MODEL_NAMES.get(key, str(key))
            name = name if name in taken and key not in taken and name not in batch else key
            if name == "labels" != key and not value.is_floating_point():
                value = value.long().squeeze(-1) if value.ndim == 2 else value.long()
            if name == "pixel_values" != key and value.dtype == torch.uint8:
                raise ConfigurationError(
                    "The model needs floats, but the video is uint8. Pass dtype=torch.float32, "
                    "with the model's mean and std, to the VideoSource."
                )
            if name in taken or not self.args.remove_unused_columns:
                inputs[name] = value
        return inputs

    def _save_rng_state(self, output_dir: str) -> None:
        """Every rank comes here, before the checkpoint is complete."""
        super()._save_rng_state(output_dir)
        if isinstance(self.train_dataset, Loader):
            state = json.dumps(self.train_dataset.state_dict())
            _state_file(output_dir, self.args.process_index).write_text(state)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        batches = self._training_batches
        if checkpoint is None or batches is None or self.args.ignore_data_skip:
            return
        files = [_state_file(checkpoint, rank) for rank in (self.args.process_index, 0)]
        if file := next(filter(Path.exists, files), None):
            state = json.loads(file.read_text())
            if state.get("ranks") not in (None, self.args.world_size):
                raise StateError(
                    f"{checkpoint} was saved on {state['ranks']} ranks, and Trainer cannot tell "
                    f"its place on {self.args.world_size}. Restore the number of ranks, or pass "
                    "ignore_data_skip=True to start from the top of an epoch."
                )
            batches.loader.check_state(state)
            batches.saved = state


class LifecycleTrainer(LifecycleTrainerMixin, Trainer):
    """A `Trainer` whose `train_dataset` and `eval_dataset` may be loaders."""


def _state_file(folder: str, rank: int) -> Path:
    return Path(folder, f"dali_lifecycle_{rank}.json")


@contextmanager
def _releasing(data: list[Any]) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        explain_out_of_memory(error)
        raise
    finally:
        for loader in data:
            if isinstance(loader, Loader):
                loader.teardown()
