"""Which loaders are live. A manager and its loaders share one `Residency`."""

import atexit
import multiprocessing.util
import weakref
from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .._core.devices import DataGroup
from .._core.interrupts import clear_frames, uninterrupted, warn_if_stuck
from .._core.report import Footprint, Reports
from .._core.source import SpareParts
from ..errors import UsageError
from ..memory.usage import explain_out_of_memory
from .gate import Gate
from .session import Session, close_spares
from .switches import Eviction, SwitchLog

if TYPE_CHECKING:
    from .managed import Managed

REPORTS_KEPT = 1000
EXIT_WAIT_SECONDS = 10


class _Live(NamedTuple):
    loader: "weakref.ref[Managed[Any]]"
    """It is weak, so that dropping a manager frees its memory without the garbage collector."""
    session: Session
    footprint: Footprint


def loaders_to_evict(
    live: Mapping[str, int | None], needed: int | None, budget: int | None
) -> list[str]:
    """Which loaders to tear down so that `needed` bytes fit.

    `live` gives each loader's bytes, the least recently used first. None means an unknown size.
    """
    if budget is None or needed is None:
        return list(live)
    leaving = [name for name, size in live.items() if size is None]
    staying = {name: size for name, size in live.items() if size is not None}
    while staying and sum(staying.values()) + needed > budget:
        leaving.append(next(iter(staying)))
        del staying[leaving[-1]]
    return leaving


@dataclass(eq=False)
class Residency:
    """The manager's settings, its live sessions and its callbacks."""

    device: torch.device | None
    seed: int
    budget: int | None
    callbacks: list[Any]
    """`Callback` instances. Their hooks are called by name, since they take a `Loader`."""
    empty_torch_cache: bool
    data_group: DataGroup

    def __post_init__(self) -> None:
        self.spares: SpareParts = {}
        self.switches = SwitchLog()
        self.gate = Gate()
        self.reports = Reports()
        self._live: OrderedDict[str, _Live] = OrderedDict()
        """The least recently used comes first."""
        self._running_hooks: set[tuple[str, int]] = set()

    @property
    def live(self) -> list[str]:
        return list(self._live)

    def session(self, name: str, *, use: bool = True) -> Session | None:
        """A loader's session, if it is live. With `use`, it becomes the last to be evicted."""
        if name not in self._live:
            return None
        if use:
            self._live.move_to_end(name)
        return self._live[name].session

    @contextmanager
    def switching(self) -> Iterator[None]:
        """Wrap a switch between loaders, and afterwards close the decoders that nobody took."""
        try:
            yield
        finally:
            close_spares(self.spares)

    def crowded_by(self, footprint: int | None) -> "list[Managed[Any]]":
        """The live loaders, if `footprint` more bytes do not fit into a budget beside them."""
        if self.budget is None or not self._in_the_way(footprint):
            return []
        return [loader for entry in self._live.values() if (loader := entry.loader()) is not None]

    def _in_the_way(self, footprint: int | None) -> list[str]:
        live = {name: entry.footprint.ceiling for name, entry in self._live.items()}
        return loaders_to_evict(live, footprint, self.budget)

    def make_room(
        self, footprint: int | None, staying: Container[str] = (), *, keep_spares: bool = False
    ) -> None:
        """Tear down the loaders beside which `footprint` bytes do not fit, except `staying`."""
        # A hook may build a loader again, so a second round runs without hooks.
        for hooks in (True, False):
            for name in self._in_the_way(footprint):
                if name not in staying:
                    self.teardown(name, hooks=hooks, keep_spares=keep_spares, evicted=True)

    def admit(self, loader: "Managed[Any]", session: Session, footprint: Footprint) -> None:
        self._live[session.name] = _Live(weakref.ref(loader), session, footprint)
        _watch_for_exit(self)

    def teardown(
        self,
        name: str,
        *,
        hooks: bool = True,
        report: bool = True,
        keep_spares: bool = False,
        evicted: bool = False,
    ) -> None:
        """End a loader's session, if it has one. `evicted` says that another needs the room.

        Without `report`, the session was only a measurement, of which nobody is told.
        """
        if name not in self._live:
            return
        waits = f'The teardown of "{name}" waits for'
        with uninterrupted(), warn_if_stuck(lambda: f"{waits} its pipeline"):
            reference, session, footprint = self._live.pop(name)
            result = session.end(keep_spares=keep_spares)
            if not report:
                return
            self.reports.append(result)
            del self.reports[:-REPORTS_KEPT]
        freed = session.meter.freed_outside_torch
        if evicted and session.epoch_batches > 1:
            size = max(footprint.ceiling or 0, freed)
            self.switches.evictions.append(Eviction(result, session.began, size))
        else:
            self.switches.evictions.clear()
        footprint.record_teardown(freed)
        if hooks and self.callbacks and (loader := reference()) is not None:
            with warn_if_stuck(lambda: f"{waits} an on_teardown hook"):
                self.notify("on_teardown", loader, result)

    @contextmanager
    def teardown_on_error(self, name: str) -> Iterator[None]:
        """Tear down if the block fails, since DALI cannot go on. The position is not lost."""
        try:
            yield
        except BaseException as error:
            explain_out_of_memory(error)
            clear_frames(error)
            self.teardown(name)
            raise

    def ensure_torn_down(self, names: Iterable[str] | None = None) -> None:
        """Tear down these loaders, or all, even if a hook raises or builds them again."""
        with ExitStack() as steps:
            steps.callback(self._teardown_without_hooks, names)
            for name in reversed(self.live if names is None else list(names)):
                steps.callback(self.teardown, name)

    def _teardown_without_hooks(self, names: Iterable[str] | None = None) -> None:
        for name in self.live if names is None else names:
            self.teardown(name, hooks=False)

    @contextmanager
    def temporarily_live(self, name: str, *, report: bool) -> Iterator[None]:
        """Let a block make `name` live, and afterwards restore the set of live loaders."""
        before = {other: entry.loader() for other, entry in self._live.items()}
        try:
            yield
        except BaseException:
            if name not in before:
                self.teardown(name, report=report)
            raise
        with self.switching():
            if name not in before:
                returning = any(other not in self._live for other in before)
                self.teardown(name, report=report, keep_spares=returning)
            for other, loader in before.items():
                if other not in self._live and loader is not None:
                    loader.build()

    def notify(self, hook: str, loader: "Managed[Any]", *arguments: Any) -> None:
        """Call a hook on every callback, unless that would make the hook call itself."""
        key = hook, id(loader)
        if key in self._running_hooks:
            return
        self._running_hooks.add(key)
        try:
            for callback in list(self.callbacks):
                self.gate.run_hook(partial(getattr(callback, hook), loader, *arguments))
        finally:
            self._running_hooks.discard(key)

    def request_teardown(self, names: list[str] | None = None) -> None:
        """A user's `teardown()`, from any thread or signal handler."""
        self.gate.run_when_safe(partial(self.ensure_torn_down, names))

    def close(self) -> None:
        if not self.gate.forked:
            self.gate.run_when_safe(partial(self._close, self.ensure_torn_down), in_hooks=False)

    def _close(self, teardown: Callable[[], None]) -> None:
        try:
            teardown()
        finally:
            self.gate.closed = True

    def close_at_exit(self) -> None:
        """Close at exit. Hooks are skipped, because their objects may be gone by then."""
        if not self.gate.forked and self.gate.is_free_within(EXIT_WAIT_SECONDS):
            self.gate.run_when_safe(partial(self._close, self._teardown_without_hooks))

    def __del__(self) -> None:
        if self._live:
            self.gate.run_from_finalizer(self._teardown_without_hooks)

    def __getstate__(self) -> dict[str, Any]:
        if self._live:
            raise UsageError(
                f"A PipelineManager cannot be pickled while {self.live} is live. "
                "Call manager.teardown() first; positions are kept."
            )
        return {**self.__dict__, "_running_hooks": set()}


_watched: "weakref.WeakSet[Residency]" = weakref.WeakSet()


def _watch_for_exit(residency: Residency) -> None:
    if residency in _watched:
        return
    _watched.add(residency)
    # Exit handlers run last first, and ours must come before DALI's.
    atexit.unregister(_close_all)
    atexit.register(_close_all)
    # multiprocessing waits for DALI's workers at exit, and in its own children skips atexit.
    multiprocessing.util.Finalize(residency, _close_if_alive, (weakref.ref(residency),), None, 100)


def _close_all() -> None:
    for residency in list(_watched):
        residency.close_at_exit()


def _close_if_alive(reference: "weakref.ref[Residency]") -> None:
    if (residency := reference()) is not None:
        residency.close_at_exit()
