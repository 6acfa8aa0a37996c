"""A loader's footprint, part by part."""

from collections.abc import Mapping
from dataclasses import dataclass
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
        """The sum of the parts: the usual peak of the pipelines."""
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
