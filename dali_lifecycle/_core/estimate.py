"""A loader's footprint, part by part."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from .sizes import format_size

_MEASURED = "pipeline"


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
        """The sum of the parts: the usual peak of the pipelines."""
        return sum(self.parts.values())

    @property
    def total(self) -> int:
        """The parts and one batch."""
        return self.held + self.batch

    @property
    def measured(self) -> bool:
        """Whether the figures come from a trial build, and not from the settings."""
        return _MEASURED in self.parts

    def at_least(self, measured: int) -> "Estimate":
        """Internal: this estimate, raised to a measurement."""
        held = max(self.held, measured)
        return replace(self, parts={_MEASURED: held}, ceiling=held)

    def __str__(self) -> str:
        rows = [*self.parts.items(), ("batch", self.batch), ("total", self.total)]
        return "\n".join([self.basis, *(f"  {k:<18}{format_size(v):>10}" for k, v in rows)])


def from_trial(batch: Any) -> Estimate:
    """An estimate with the size of a trial's batch. `at_least` adds the pipeline's memory."""
    return Estimate({_MEASURED: 0}, _gpu_bytes(batch), 0, "measured in a trial build")


def _gpu_bytes(batch: Any) -> int:
    if isinstance(batch, Mapping):
        return _gpu_bytes(list(batch.values()))
    if isinstance(batch, tuple | list):
        return sum(map(_gpu_bytes, batch))
    return int(batch.nbytes) if getattr(batch, "is_cuda", False) else 0
