"""Makes Lightning's answer to SLURM's signal wait for a moment at which it is safe.

Lightning saves inside the signal handler. That may be halfway through the optimiser's update, and
on several ranks each is somewhere else, so that the save's collective calls meet a step's.
"""

import signal
import threading
from contextlib import ExitStack
from types import FrameType
from typing import Any

from .._trainers.ranks import from_all_ranks

_PACKAGES = ("lightning.", "pytorch_lightning.")


class RequeueSignal:
    """Replaces Lightning's handler during one fit. Without that handler it does nothing."""

    def __init__(self, trainer: Any, cleanup: ExitStack) -> None:
        self.step_can_be_redone = False
        """The step has not reached its optimiser, so a lone rank need not wait."""
        self._trainer = trainer
        self._received = self._handled = 0
        self._common_batches = 0.0
        self._number = _requeue_signal()
        if self._number is not None:
            self._handler: Any = signal.signal(self._number, self._receive)
            cleanup.callback(self._put_back, self._number)

    def handle_if_received(self) -> None:
        """Save and requeue if any rank has had the signal. Every rank must call this."""
        if self._number is None:
            return
        waiting = self._received > self._handled
        if self._trainer.strategy.reduce_boolean_decision(waiting, all=False):
            self._handled += 1
            self._handler(self._number, None)

    def validation_starts(self) -> None:
        """Count the batches that every rank has. Only in those can all answer the signal."""
        if self._number is not None:
            self._common_batches = min(from_all_ranks(sum(self._trainer.num_val_batches)))

    def validation_batch_starts(self) -> None:
        """Answer the signal here too, since a long validation could outlast SLURM's notice."""
        if self._common_batches > 0:
            self._common_batches -= 1
            self.handle_if_received()

    def _receive(self, number: int, frame: FrameType | None) -> None:
        self._received = min(self._received, self._handled) + 1
        if self.step_can_be_redone and self._trainer.world_size == 1:
            self.handle_if_received()

    def _put_back(self, number: int) -> None:
        # After a fit that ends well, Lightning has already restored the handler from before it.
        if signal.getsignal(number) == self._receive:
            signal.signal(number, self._handler)


def _requeue_signal() -> int | None:
    """The signal on which Lightning requeues. Besides that one, it handles only SIGTERM."""
    if threading.current_thread() is not threading.main_thread():
        return None
    for number in signal.valid_signals() - {signal.SIGTERM}:
        if str(getattr(signal.getsignal(number), "__module__", "")).startswith(_PACKAGES):
            return number
    return None
