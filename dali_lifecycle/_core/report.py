"""What a loader tells of itself: an estimate before it runs, and a report after each session."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from html import escape
from typing import Any

from .containers import leaves
from .sizes import format_size
from .warn import Once

_MEASURED = "measured in a trial build"


@dataclass(frozen=True)
class Estimate:
    """The GPU memory of a live loader, in bytes.

    Attributes:
        parts: What the pipelines hold, by purpose.
        batch: One batch. A `for` loop holds two while it fetches the next.
        ceiling: The most that the pipelines can hold at any moment. It counts against
            `memory_budget`.
        basis: The settings or the measurement behind the figures.
    """

    parts: Mapping[str, int]
    batch: int
    ceiling: int
    basis: str

    @property
    def held(self) -> int:
        """The sum of the parts: the pipelines' usual peak, if their look-ahead grows fully."""
        return sum(self.parts.values())

    @property
    def total(self) -> int:
        """The parts and one batch."""
        return self.held + self.batch

    @property
    def measured(self) -> bool:
        """Whether the figures come from a trial build, and not from the settings."""
        return self.basis == _MEASURED

    def __str__(self) -> str:
        rows = [*self.parts.items(), ("batch", self.batch), ("total", self.total)]
        return "\n".join([self.basis, *(f"  {k:<18}{format_size(v):>10}" for k, v in rows)])


class Footprint:
    """A loader's estimate. One from a trial build grows whenever a teardown frees more."""

    def __init__(self, name: str, budget: int | None) -> None:
        self.estimate: Estimate | None = None
        self._name = name
        self._budget = budget
        self._once = Once()

    @property
    def ceiling(self) -> int | None:
        return self.estimate.ceiling if self.estimate else None

    def record_trial(self, batch: Any, freed: int) -> None:
        size = sum(leaf.nbytes for leaf in leaves(batch) if getattr(leaf, "is_cuda", False))
        self.estimate = Estimate({}, size, 0, _MEASURED)
        self.record_teardown(freed)

    def record_teardown(self, freed: int) -> None:
        if self.estimate is None or not self.estimate.measured:
            return
        held = max(self.estimate.held, freed)
        self.estimate = Estimate({"pipeline": held}, self.estimate.batch, held, _MEASURED)
        if self._budget is not None and freed > self._budget:
            self._once.warn(
                "budget",
                f'Loader "{self._name}" holds {format_size(freed)}, more than the memory_budget '
                f"of {format_size(self._budget)}. It will run alone. Lower its batch_size or "
                "prefetch_queue_depth, or use a VideoSource, which fits itself to a budget.",
            )


@dataclass(frozen=True)
class SessionReport:
    """One stretch during which a loader was live.

    Attributes:
        name: The loader's name.
        batches: How many it delivered.
        build_seconds: Spent building pipelines, at the start and at each new epoch.
        wait_seconds: Spent by the consumer waiting for batches, and for their `collate` and
            `transform`.
        teardown_seconds: Spent giving everything back.
        peak_bytes: The highest sampled rise of the process's GPU memory. None without a GPU or
            NVML.
        freed_bytes: The fall of the process's GPU memory during the teardown. None likewise.
        seconds: From the first build to the start of the teardown.
        busy_seconds: For each stage that had work, how long one of its threads was busy on
            average. A video source has "planning", "reading", "GPU decoding", "CPU decoding",
            "Python decoding", "sound" and "augmenting". The loop's own thread runs "collate" and
            "transform". If the loop waits for batches, the stage that comes closest to `seconds`
            is the limit.
    """

    name: str
    batches: int
    build_seconds: float
    wait_seconds: float
    teardown_seconds: float
    peak_bytes: int | None
    freed_bytes: int | None
    seconds: float = 0.0
    busy_seconds: Mapping[str, float] = field(default_factory=dict, hash=False)

    def __str__(self) -> str:
        memory = "no GPU memory to report"
        if self.peak_bytes is not None:
            memory = f"peak {format_size(self.peak_bytes)}, freed {format_size(self.freed_bytes)}"
        busy = _shares(self)
        return (
            f"{self.name}: {self.batches} batch{'' if self.batches == 1 else 'es'}, "
            f"build {self.build_seconds:.2f} s, wait {self.wait_seconds:.2f} s, "
            f"teardown {self.teardown_seconds:.2f} s, {memory}{busy and f'; busy: {busy}'}"
        )

    def _repr_html_(self) -> str:
        return Reports([self])._repr_html_()


class Reports(list[SessionReport]):
    """A list of reports that notebooks show as a table."""

    def _repr_html_(self) -> str:
        titles = ("loader", "batches", "build", "wait", "teardown", "peak", "freed", "busy")
        rows = ["".join(f"<th>{title}</th>" for title in titles)]
        for report in self:
            times = (report.build_seconds, report.wait_seconds, report.teardown_seconds)
            cells = [report.name, str(report.batches), *(f"{time:.2f} s" for time in times)]
            cells += [
                format_size(report.peak_bytes),
                format_size(report.freed_bytes),
                _shares(report),
            ]
            rows.append("".join(f"<td>{escape(cell)}</td>" for cell in cells))
        return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"


def _shares(report: SessionReport) -> str:
    """Each stage's share of the session, if that comes to 1% or more."""
    shares = {stage: busy / (report.seconds or 1) for stage, busy in report.busy_seconds.items()}
    return ", ".join(f"{stage} {share:.0%}" for stage, share in shares.items() if share >= 0.01)
