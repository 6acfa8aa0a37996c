"""Noticing loaders that take turns so often that rebuilding them is most of the work."""

import math
import time
import warnings
from collections import deque
from dataclasses import dataclass

from .._core.report import SessionReport
from .._core.sizes import MIB
from ..errors import LifecycleWarning

SINGLE_BATCH_TURNS = 6
"""This many turns of one batch in a row are a loop over several loaders at once."""
SHORT_TURNS = 12
COSTLY_SECONDS = 10.0
BUDGET_MARGIN = 1.1
"""A pipeline's buffers grow a little in a turn longer than those that were measured."""
SPARE_MIB = 64
"""Pools grow in whole blocks, which matters for small pipelines."""


@dataclass(frozen=True)
class _Turn:
    report: SessionReport
    began: float
    footprint: int

    @property
    def cost(self) -> float:
        return self.report.build_seconds + self.report.teardown_seconds


class SwitchLog:
    """The latest turns in a row that ended because another loader needed the room."""

    def __init__(self) -> None:
        self._turns: deque[_Turn] = deque(maxlen=SHORT_TURNS)
        self._warned = False

    def add(self, report: SessionReport, began: float, footprint: int) -> None:
        self._turns.append(_Turn(report, began, footprint))

    def clear(self) -> None:
        self._turns.clear()

    def warn_if_wasteful(self) -> None:
        turns = [] if self._warned else self._wasteful_turns()
        if not turns:
            return
        self._warned = True
        footprints: dict[str, int] = {}
        for turn in turns:
            name = turn.report.name
            footprints[name] = max(turn.footprint, footprints.get(name, 0))
        names = " and ".join(f'"{name}"' for name in footprints)
        cost = sum(turn.cost for turn in turns) / len(turns)
        budget = math.ceil(sum(footprints.values()) * BUDGET_MARGIN / MIB) + SPARE_MIB
        most = max(turn.report.batches for turn in turns)
        warnings.warn(
            f"{names} take turns every {'batch' if most == 1 else f'{most} batches or fewer'}, as "
            f"in a loop over zip(), and each switch costs {cost:.2f} s for a teardown and a "
            f'rebuild. A PipelineManager with memory_budget="{budget}MiB" keeps them live.',
            LifecycleWarning,
            stacklevel=2,
        )

    def _wasteful_turns(self) -> list[_Turn]:
        turns = list(self._turns)
        latest = turns[-SINGLE_BATCH_TURNS:]
        if [turn.report.batches for turn in latest] == [1] * SINGLE_BATCH_TURNS:
            return latest
        if len(turns) < SHORT_TURNS:
            return []
        cost, elapsed = sum(turn.cost for turn in turns), time.perf_counter() - turns[0].began
        return turns if cost > max(COSTLY_SECONDS, elapsed / 2) else []
