"""The Trainer's methods that a loader needs overridden."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers import DataCollatorWithPadding, DefaultDataCollator, Trainer
from transformers import default_data_collator as default_collator

from .._core.generators import Generators, read_generators, set_generators
from .._core.patching import patched, require
from .._core.source import SourceRecipe
from .._core.warn import warn
from .._trainers.buffers import BufferCopier, StackedBuffers, swap_buffers, unstacked
from .._trainers.ranks import write_state
from ..errors import ConfigurationError, UsageError
from ..loader import Loader
from ..memory.usage import explain_out_of_memory
from ..video.index.videoset import VideoSet
from ._batches import IGNORED, Batches, ModelInputs, Stage
from ._checkpoints import STATE_STEM, load_renamed_weights, resume
from ._evaluation import Evaluation, Predictions

_Base: Any = object
_PLAIN_COLLATORS = (DefaultDataCollator, DataCollatorWithPadding)
"""These only stack and pad samples, which a loader's batches no longer need."""
_LABEL_KEYS = ("labels", "shift_labels")


@dataclass
class _StepStart:
    """How things stood before a step, for a checkpoint that is saved before the step is over."""

    global_step: int
    loader_state: dict[str, Any]
    generators: Generators
    buffers: StackedBuffers


class LifecycleTrainerMixin(_Base):  # type: ignore[misc]
    """Put it before a `Trainer` class, to give that loaders as its data sets.

    - A batch's `video` goes to the model's own input, such as `pixel_values`, and `label` to
      `labels`. Keys that the model does not take are dropped, unless `remove_unused_columns` is
      off.
    - Samples that are not `valid` count in no loss, metric or prediction. A source's `collate` is
      not given them, unless a batch has no others.
    - `include_for_metrics` may name any key of the batch, such as `index`. `compute_metrics` then
      finds it in the dict `result.inputs`.
    - Ranks that share a model replica get the same batches, unless the manager has a `data_group`
      of its own.
    - `resume_from_checkpoint` goes on exactly, and the loaders are torn down after each call.

    Ordinary data sets are left to the `Trainer`. The methods not described here are its hooks.
    """

    _resumed_state: dict[str, Any] | None = None
    _step_start: _StepStart | None = None
    _buffer_copier: BufferCopier | None = None
    _evaluation: Evaluation | None = None
    _columns: dict[str, Any] | None = None

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Train, and tear the loaders down however that ends.

        Args:
            *args: As for `Trainer.train`.
            **kwargs: As for `Trainer.train`.

        Returns:
            Trainer's `TrainOutput`.

        Raises:
            UsageError: A data set is a source that has not been added to a manager.
            ConfigurationError: A batch does not fit the model, or a setting cannot apply to a
                loader: `data_collator`, `batch_eval_metrics`, or `pad_shards=False` on several
                ranks.
            StateError: The checkpoint was saved with other data, or with another number of
                samples in a step.
        """
        _require_hooks()
        # A source in place of a loader is refused now, not after the first epoch.
        loaders = list(filter(_is_loader, _data_sets(self)))
        self._resumed_state = self._buffer_copier = None
        with _releasing(loaders), patched(self, _step_start=None):
            return super().train(*args, **kwargs)

    def predict(self, test_dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """Predict on a loader's valid samples, which need no labels.

        Args:
            test_dataset: A loader, or an ordinary data set.
            *args: As for `Trainer.predict`.
            **kwargs: As for `Trainer.predict`.

        Returns:
            Trainer's `PredictionOutput`, whose `label_ids` is None if no video has a label. For a
            loader, its `inputs` is a dict of the batch's keys that `include_for_metrics` names.

        Raises:
            UsageError: `test_dataset` is a source that has not been added to a manager.
            ConfigurationError: As for `train`.
        """
        output = super().predict(test_dataset, *args, **kwargs)
        if isinstance(test_dataset, Loader):
            output = Predictions(*output)
            output.inputs, self._columns = self._columns, None
        return output

    def get_train_dataloader(self) -> Any:
        """Trainer's hook: the training loader in the shape of a `DataLoader`."""
        if _is_loader(self.train_dataset):
            return _batches(self, self.train_dataset, "train")
        return super().get_train_dataloader()

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """Trainer's hook: an evaluation loader in the shape of a `DataLoader`."""
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        data = self.eval_dataset[data] if isinstance(data, str) else data
        if _is_loader(data):
            return _batches(self, data, "evaluate")
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """Trainer's hook: the loader to predict on, in the shape of a `DataLoader`."""
        if _is_loader(test_dataset):
            return _batches(self, test_dataset, "predict")
        return super().get_test_dataloader(test_dataset)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int = 0) -> Any:
        """Trainer's hook: the rest of the epoch in which a checkpoint was saved."""
        if not isinstance(dataloader, Batches):
            return super().get_resumed_dataloader(dataloader, num_batches)
        # A checkpoint made without this class has no state, and then the number alone must do.
        if self._resumed_state is not None:
            dataloader.loader.load_state_dict(self._resumed_state)
        dataloader.skip = num_batches
        return dataloader

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """Trainer's hook: fetch a step's batches, and remember how to do that step again."""
        if not isinstance(self.train_dataset, Loader):
            return super().get_batch_samples(*args, **kwargs)
        self._step_start, state = None, self.train_dataset.state_dict()
        samples = super().get_batch_samples(*args, **kwargs)
        self._buffer_copier = self._buffer_copier or BufferCopier()
        generators = read_generators(self.args.device)
        buffers = self._buffer_copier.copy(self.model)
        self._step_start = _StepStart(self.state.global_step, state, generators, buffers)
        return samples

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Trainer's hook. A batch with no valid sample runs on every rank, with a loss of 0."""
        if not _has_no_valid_sample(inputs):
            return super().training_step(model, inputs, *args, **kwargs)
        compute_loss = self.compute_loss
        with patched(self, compute_loss=lambda *a, **k: compute_loss(*a, **k) * 0):
            return super().training_step(model, inputs, *args, **kwargs)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """Trainer's hook: one pass over the samples that count, each taken once."""
        if not isinstance(dataloader, Batches):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        loader = dataloader.loader
        stays = self.is_in_train and loader.placement.budget is not None
        evaluation = Evaluation(dataloader, self.args)
        main_input = getattr(self.model, "main_input_name", "input_ids")
        compute = self.compute_metrics and evaluation.with_columns(self.compute_metrics, main_input)
        hooks = {"gather_function": evaluation.gather, "compute_metrics": compute}
        with (
            _releasing([] if stays else [loader]),
            patched(dataloader, on_inputs=evaluation.begin_step),
            patched(self, _evaluation=evaluation, **hooks),
        ):
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        self._columns = evaluation.columns()
        return output._replace(label_ids=None) if evaluation.unlabelled else output

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Trainer's hook: a step of evaluation, with a loss only if some sample has a label."""
        evaluation = self._evaluation
        if evaluation is None:
            return super().prediction_step(model, inputs, *args, **kwargs)
        loss, logits, labels = super().prediction_step(model, inputs, *args, **kwargs)
        held = evaluation.held_labels
        if held is not None and logits is not None and "labels" in self.label_names:
            given = [held if name == "labels" else inputs.get(name) for name in self.label_names]
            labels = given[0] if len(given) == 1 else tuple(given)
        loss = loss if evaluation.step_has_loss else None
        evaluation.loss_comes_next = loss is not None
        return loss, logits, labels

    def _get_num_items_in_batch(self, batch_samples: list[Any], *args: Any, **kwargs: Any) -> Any:
        """The number of labels by which some models divide their loss."""
        if self._evaluation is not None and self.compute_loss_func is None:
            return None  # Each rank then gives the mean of its own batch, weighted by its rows.
        counted = [
            {key: torch.full_like(inputs[key], IGNORED) for key in _LABEL_KEYS if key in inputs}
            if _has_no_valid_sample(inputs)
            else inputs
            for inputs in batch_samples
        ]
        count = super()._get_num_items_in_batch(counted, *args, **kwargs)
        return count.masked_fill(count == 0, 1) if torch.is_tensor(count) else count

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        """`enable_jit_checkpoint` also saves in mid-step. A resumed run does that step again."""
        if (start := self._unfinished_step) is None:
            return super()._save_checkpoint(*args, **kwargs)
        model, device = self.model, self.args.device
        with ExitStack() as undo:
            undo.callback(swap_buffers, model, swap_buffers(model, unstacked(start.buffers)))
            undo.callback(set_generators, read_generators(device), device)
            set_generators(start.generators, device)
            return super()._save_checkpoint(*args, **kwargs)

    def _save_rng_state(self, output_dir: str) -> None:
        """Also save the loader's state, since Trainer calls this on every rank."""
        super()._save_rng_state(output_dir)
        if isinstance(loader := self.train_dataset, Loader):
            start = self._unfinished_step
            state = start.loader_state if start else loader.state_dict()
            write_state(output_dir, STATE_STEM, loader, state)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        with _loading_renamed_weights(self, resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        with _loading_renamed_weights(self, self.state.best_model_checkpoint):
            super()._load_best_model()

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint and isinstance(self.train_dataset, Loader) and not self.args.ignore_data_skip:
            accumulated = self.args.gradient_accumulation_steps
            self._resumed_state = resume(checkpoint, self.train_dataset, accumulated)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """In mid-epoch, Trainer calls this after fetching a step's batches, so note the change."""
        super()._load_rng_state(checkpoint)
        if self._step_start is not None:
            self._step_start.generators = read_generators(self.args.device)

    @property
    def _unfinished_step(self) -> _StepStart | None:
        start = self._step_start
        return start if start and start.global_step == self.state.global_step else None


class LifecycleTrainer(LifecycleTrainerMixin, Trainer):
    """A `Trainer` whose `train_dataset` and `eval_dataset` may be loaders.

    `LifecycleTrainerMixin` says what it does with them. It takes `Trainer`'s arguments, but a
    `data_collator` cannot apply to a loader: use its `transform`, or a `ClipSource`'s `collate`.
    """


def _require_hooks() -> None:
    """The mixin's methods all override Trainer's. One that Trainer lacks would never be called."""
    hooks = [name for name, value in vars(LifecycleTrainerMixin).items() if callable(value)]
    require(Trainer, *hooks, "compute_loss", "_issue_warnings_after_load")


def _batches(trainer: Any, loader: Loader, stage: Stage) -> Batches:
    """A loader's batches for a trainer, unless one of its settings cannot apply to them."""
    _require_hooks()
    if stage != "train" and trainer.args.batch_eval_metrics:
        raise ConfigurationError("batch_eval_metrics works only with a DataLoader. Turn it off.")
    collator = trainer.data_collator
    if collator is not default_collator and type(collator) not in _PLAIN_COLLATORS:
        message = (
            f'data_collator cannot apply to loader "{loader.name}", whose batches are already '
            "whole. Do its work in manager.add(..., transform=), a function of the batch and a "
            "seeded generator, whose draws survive a resume, or in ClipSource(..., collate=)."
        )
        if all(isinstance(data, Loader) for data in _data_sets(trainer)):
            raise ConfigurationError(f"{message} Then leave data_collator out.")
        warn(message)
    return Batches(trainer, loader, stage)


def _data_sets(trainer: Any) -> list[Any]:
    evaluated = trainer.eval_dataset
    several = evaluated.values() if isinstance(evaluated, dict) else [evaluated]
    return [data for data in (trainer.train_dataset, *several) if data is not None]


def _is_loader(data: Any) -> bool:
    if isinstance(data, SourceRecipe):
        raise UsageError(
            f"Trainer was given a {type(data).__name__}, which only describes its batches. Add it "
            'to a PipelineManager first, and pass the loader: manager.add("train", source).'
        )
    if isinstance(data, VideoSet):
        raise UsageError(
            "Trainer was given a VideoSet, which only lists videos. Make a source of it, and pass "
            'its loader: manager.add("train", VideoSource(videos, frames=16, batch_size=8)).'
        )
    return isinstance(data, Loader)


def _has_no_valid_sample(inputs: Any) -> bool:
    return isinstance(inputs, ModelInputs) and not inputs.rows


def _loading_renamed_weights(trainer: Any, checkpoint: str) -> AbstractContextManager[None]:
    """Trainer shows which weights it has not loaded only to the method that warns of them."""
    report = trainer._issue_warnings_after_load  # noqa: SLF001
    load = partial(load_renamed_weights, trainer.model, checkpoint)
    return patched(trainer, _issue_warnings_after_load=lambda result: report(load(result)))


@contextmanager
def _releasing(loaders: list[Loader]) -> Iterator[None]:
    """Tear the loaders down, however the block ends."""
    try:
        yield
    except BaseException as error:
        explain_out_of_memory(error)
        raise
    finally:
        for loader in loaders:
            loader.teardown()
