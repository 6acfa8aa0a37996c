"""Noticing loaders that take turns so often that rebuilding them is most of the work."""

import math
import time
from collections import deque
from typing import NamedTuple

from .._core.report import SessionReport
from .._core.sizes import MIB
from .._core.warn import Once, log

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


class Eviction(NamedTuple):
    """A session that ended because another loader needed the room."""

    report: SessionReport
    began: float
    footprint: int


class SwitchLog:
    """The latest evictions in a row."""

    def __init__(self) -> None:
        self.evictions: deque[Eviction] = deque(maxlen=SHORT_SESSIONS)
        self.adapts = False
        """For a script that cannot set a budget: wasteful turns end, in place of a warning."""
        self.companions: dict[str, list[str]] = {}
        """The loaders that then stay live beside each one."""
        self._once = Once()

    def notice_waste(self) -> None:
        respond = self._keep_together if self.adapts else self._warn
        sessions = list(self.evictions)
        latest = sessions[-SINGLE_BATCH_SESSIONS:]
        if [session.report.batches for session in latest] == [1] * SINGLE_BATCH_SESSIONS:
            respond(latest)
        elif len(sessions) == SHORT_SESSIONS:
            elapsed = time.perf_counter() - sessions[0].began
            if _cost(sessions) > max(COSTLY_SECONDS, elapsed / 2):
                respond(sessions)

    def _keep_together(self, sessions: list[Eviction]) -> None:
        names = list(dict.fromkeys(session.report.name for session in sessions))
        self.companions |= dict.fromkeys(names, names)
        self.evictions.clear()
        log.warning("%s take turns so often that they now stay live together.", " and ".join(names))

    def _warn(self, sessions: list[Eviction]) -> None:
        footprints: dict[str, int] = {}
        for report, _, footprint in sessions:
            footprints[report.name] = max(footprint, footprints.get(report.name, 0))
        names = " and ".join(f'"{name}"' for name in footprints)
        cost = _cost(sessions) / len(sessions)
        budget = math.ceil(sum(footprints.values()) * BUDGET_MARGIN / MIB) + SPARE_MIB
        most = max(session.report.batches for session in sessions)
        self._once.warn(
            "switches",
            f"{names} take turns every {'batch' if most == 1 else f'{most} batches or fewer'}, as "
            f"in a loop over zip(), and each switch costs {cost:.2f} s for a teardown and a "
            f'rebuild. A PipelineManager with memory_budget="{budget}MiB" keeps them live.',
        )


def _cost(sessions: list[Eviction]) -> float:
    return sum(report.build_seconds + report.teardown_seconds for report, _, _ in sessions)
