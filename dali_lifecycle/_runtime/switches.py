"""Noticing loaders that take turns so often that rebuilding them is most of the work."""

import math
import time
import warnings
from collections import deque
from dataclasses import dataclass

from .._core.report import SessionReport
from .._core.sizes import MIB
from ..errors import LifecycleWarning

SINGLE_BATCH_SESSIONS = 6
"""This many one-batch sessions in a row mean that the user loops over several loaders at once."""
SHORT_SESSIONS = 12
"""This many sessions in a row are wasteful if switching took over half of their time."""
COSTLY_SECONDS = 10.0
"""Switches that took less time in all are not worth a warning."""
BUDGET_MARGIN = 1.1
"""The suggested budget has this margin, because buffers grow a little in longer sessions."""
SPARE_MIB = 64
"""It also has this much on top, because pools grow in whole blocks."""


@dataclass(frozen=True)
class _Eviction:
    report: SessionReport
    began: float
    footprint: int

    @property
    def cost(self) -> float:
        return self.report.build_seconds + self.report.teardown_seconds


class SwitchLog:
    """The latest sessions in a row that ended because another loader needed the room."""

    def __init__(self) -> None:
        self._evictions: deque[_Eviction] = deque(maxlen=SHORT_SESSIONS)
        self._warned = False

    def add(self, report: SessionReport, began: float, footprint: int) -> None:
        self._evictions.append(_Eviction(report, began, footprint))

    def clear(self) -> None:
        self._evictions.clear()

    def warn_if_wasteful(self) -> None:
        sessions = [] if self._warned else self._wasteful_sessions()
        if not sessions:
            return
        self._warned = True
        footprints: dict[str, int] = {}
        for session in sessions:
            name = session.report.name
            footprints[name] = max(session.footprint, footprints.get(name, 0))
        names = " and ".join(f'"{name}"' for name in footprints)
        cost = sum(session.cost for session in sessions) / len(sessions)
        budget = math.ceil(sum(footprints.values()) * BUDGET_MARGIN / MIB) + SPARE_MIB
        most = max(session.report.batches for session in sessions)
        warnings.warn(
            f"{names} take turns every {'batch' if most == 1 else f'{most} batches or fewer'}, as "
            f"in a loop over zip(), and each switch costs {cost:.2f} s for a teardown and a "
            f'rebuild. A PipelineManager with memory_budget="{budget}MiB" keeps them live.',
            LifecycleWarning,
            stacklevel=2,
        )

    def _wasteful_sessions(self) -> list[_Eviction]:
        sessions = list(self._evictions)
        latest = sessions[-SINGLE_BATCH_SESSIONS:]
        if [session.report.batches for session in latest] == [1] * SINGLE_BATCH_SESSIONS:
            return latest
        if len(sessions) < SHORT_SESSIONS:
            return []
        cost, elapsed = (
            sum(session.cost for session in sessions),
            time.perf_counter() - sessions[0].began,
        )
        return sessions if cost > max(COSTLY_SECONDS, elapsed / 2) else []
