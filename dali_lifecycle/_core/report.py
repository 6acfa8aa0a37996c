"""What a teardown reports."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from html import escape

from .sizes import format_size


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
