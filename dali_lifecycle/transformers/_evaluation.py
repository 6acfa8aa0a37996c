"""One pass of evaluation or prediction: the results of its valid samples, from all ranks."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from accelerate.utils import concatenate, recursively_apply, send_to_device
from transformers import EvalPrediction
from transformers.trainer_utils import PredictionOutput

from .._trainers.ranks import from_data_ranks
from ..errors import ConfigurationError
from ._batches import IGNORED, Batches, ModelInputs


class Predictions(PredictionOutput):
    """Trainer's result, with what `include_for_metrics` names."""

    inputs: dict[str, Any] | None = None


class Evaluation:
    """Replaces Trainer's gathering, which assumes batches of one size with only valid samples."""

    def __init__(self, batches: Batches, args: Any) -> None:
        self._batches = batches
        self._alone = args.world_size == 1
        self._columns: dict[str, list[Any]] = {
            key: [] for key in args.include_for_metrics if key not in ("inputs", "loss")
        }
        self.held_labels: torch.Tensor | None = None
        """The step's labels as the batch gave them, where the model is given others or none."""
        self.step_has_loss = False
        """Whether any rank has a valid, labelled sample in the present step."""
        self.loss_comes_next = False
        """Trainer gathers a step's loss first, if the step has one."""
        self._rows = self._loss_rows = 0
        self._had_samples = self._had_labels = False

    def begin_step(self, inputs: ModelInputs) -> None:
        """Hide the labels that are missing, and agree with the other ranks if there is a loss."""
        batches, self.held_labels = self._batches, None
        self._rows = self._loss_rows = inputs.rows
        if (missing := batches.missing_labels(inputs)) is not None:
            self.held_labels = inputs["labels"]
            if not batches.has_own_loss:
                inputs["labels"] = inputs["labels"].masked_fill(missing, IGNORED)
            if batches.stage == "predict" or batches.needs_labels:
                self._loss_rows = min(inputs.rows, int((~missing).sum()))
        own = {key: self._column(inputs, key)[: self._rows] for key in self._columns}
        step = own, self._loss_rows, self._rows
        steps = [step] if self._alone else from_data_ranks(batches.loader, step)
        for key, parts in self._columns.items():
            parts += [columns[key] for columns, _, _ in steps]
        self.step_has_loss = any(loss_rows for _, loss_rows, _ in steps)
        self._had_labels |= self.step_has_loss
        self._had_samples |= any(rows for _, _, rows in steps)
        if not (missing is None or self.step_has_loss or "labels" in batches.required):
            del inputs["labels"]

    def gather(self, values: Any) -> Any:
        """The valid rows of `values`, from one rank of each replica."""
        if self.loss_comes_next:
            # Trainer repeats the loss per_device_eval_batch_size times, whatever the batch held.
            values, self.loss_comes_next = values[:1].repeat(self._loss_rows), False
        elif not self._rows:
            values = recursively_apply(lambda x: x[:0] if x.ndim else x, values)
        if self._alone:
            return values
        return concatenate(from_data_ranks(self._batches.loader, send_to_device(values, "cpu")))

    @property
    def unlabelled(self) -> bool:
        """No sample had a label, so there is nothing to measure."""
        return self._had_samples and not self._had_labels

    def columns(self) -> dict[str, Any]:
        """The keys that `include_for_metrics` names, row for row as the predictions."""
        return {key: np.concatenate(parts) for key, parts in self._columns.items() if parts}

    def with_columns(self, compute_metrics: Callable[..., Any], main_input: str) -> Any:
        """`compute_metrics`, given the columns as its result's `inputs`."""

        def compute(result: EvalPrediction) -> Any:
            if self.unlabelled:
                return {}
            if self._columns:
                given = {} if result.inputs is None else {main_input: result.inputs}
                inputs: Any = given | self.columns()
                result = EvalPrediction(result.predictions, result.label_ids, inputs, result.losses)
            return compute_metrics(result)

        return compute

    def _column(self, inputs: ModelInputs, key: str) -> np.ndarray[Any, Any]:
        value = inputs.batch.get(key)
        if isinstance(value, torch.Tensor) and value.ndim:
            # NumPy has no bfloat16.
            return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
        if isinstance(value, list | tuple) and all(isinstance(text, str) for text in value):
            return np.array(value, dtype=object)
        raise ConfigurationError(
            f'include_for_metrics names "{key}", but loader "{self._batches.loader.name}" gives '
            f"no tensor or list of text under that key. Its batches have {list(inputs.batch)}."
        )
