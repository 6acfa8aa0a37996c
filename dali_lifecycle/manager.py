"""The manager: named loaders that take turns on one device."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ._core.arguments import whole_number
from ._core.devices import parse_device
from ._core.ranks import DataGroup
from ._core.report import Reports
from ._core.sizes import parse_size
from ._core.source import Placement, Source, SourceRecipe
from ._core.state import VERSION, check_version
from ._runtime.batches import Transform
from ._runtime.residency import Residency
from .callbacks import Callback
from .errors import ConfigurationError, StateError, UnknownLoaderError
from .loader import Loader
from .memory.usage import explain_out_of_memory
from .pipelines.factory import FactorySource
from .video.engine import VideoEngine
from .video.source import VideoSource


class PipelineManager:
    """Builds, runs and tears down DALI pipelines, so that they can alternate on one GPU.

    Args:
        device: What torch accepts. None is the current CUDA device, or the CPU without one.
        seed: Decides every shuffle and random draw.
        memory_budget: The most that the pipelines may hold together, as bytes or "2GiB".
            Without it, one loader is live at a time.
        callbacks: `Callback` instances.
        empty_torch_cache: Empty torch's cache too at each teardown and switch.
        data_group: The ranks that read different data: a process group, or a function that
            returns one once it exists. None is all ranks. Ranks at the same place in their
            groups get the same batches, as tensor and context parallelism need.
    """

    def __init__(
        self,
        device: torch.device | str | int | None = None,
        *,
        seed: int = 0,
        memory_budget: int | str | None = None,
        callbacks: Iterable[Callback] = (),
        empty_torch_cache: bool = True,
        data_group: Any = None,
    ) -> None:
        hooks = list(callbacks) if isinstance(callbacks, Iterable) else None
        if hooks is None or not all(isinstance(hook, Callback) for hook in hooks):
            raise ConfigurationError(
                f"callbacks must be a list of dali_lifecycle.Callback instances, not {callbacks!r}."
            )
        self._residency = Residency(
            parse_device(device),
            whole_number("seed", seed),
            None if memory_budget is None else parse_size("memory_budget", memory_budget),
            hooks,
            empty_torch_cache,
            DataGroup(data_group),
        )
        self._loaders: dict[str, Loader] = {}

    def add(
        self,
        name: str,
        source: SourceRecipe | VideoSource | Callable[..., Any],
        *,
        outputs: Sequence[str] | None = None,
        drop_last: bool = False,
        transform: Callable[..., Any] | None = None,
        ragged: Sequence[str] = (),
        reader_name: str | None = None,
        epoch_size: int | None = None,
        pad_shards: bool = True,
    ) -> Loader:
        """Register a source and return its loader. Nothing is built.

        Args:
            name: The loader's name in this manager.
            source: A `VideoSource`, or a callable that returns a new, unbuilt DALI pipeline.
            outputs: Names for a factory's outputs, which make each batch a dict.
            drop_last: Leave out the short last batch.
            transform: Applied to each batch; with a second parameter, it gets a seeded generator.
            ragged: Outputs whose samples differ in shape, and arrive as lists of tensors.
            reader_name: The reader that defines an epoch, where there are several.
            epoch_size: This rank's samples in an epoch, where there is no reader.
            pad_shards: Give all ranks equally many batches. False gives each sample exactly once.
        """
        residency = self._residency
        with residency.gate:
            if not isinstance(name, str) or not name:
                raise ConfigurationError(f'A loader\'s name is text such as "train", not {name!r}.')
            if name in self._loaders:
                raise ConfigurationError(
                    f'There is already a loader named "{name}". Choose another name, or get '
                    f'that one with manager["{name}"].'
                )
            feed: Source
            if isinstance(source, SourceRecipe | VideoSource) and not isinstance(source, type):
                if outputs is not None or ragged or reader_name or epoch_size is not None:
                    raise ConfigurationError(
                        "outputs, ragged, reader_name and epoch_size describe a factory. A "
                        f"{type(source).__name__} needs none of them; rename its keys with "
                        "transform=."
                    )
                if isinstance(source, SourceRecipe):
                    feed = source.as_source(name, residency.budget)
                else:
                    feed = VideoEngine(name, source.recipe, residency.budget)
            else:
                feed = FactorySource(name, source, outputs, ragged, reader_name, epoch_size)
            # Device and rank are filled in at the first use: trainers choose them late.
            placement = Placement(
                name, torch.device("cpu"), 0, 1, residency.seed,
                drop_last, pad_shards, residency.budget,
            )  # fmt: skip
            mapping = None if transform is None else Transform(transform)
            self._loaders[name] = Loader(residency, feed, placement, mapping)
            return self._loaders[name]

    def __getitem__(self, name: str) -> Loader:
        if not isinstance(name, str) or name not in self._loaders:
            raise UnknownLoaderError(
                f"There is no loader named {name!r}; the manager has {list(self._loaders)}. "
                "Register it with add() first."
            )
        return self._loaders[name]

    def __contains__(self, name: object) -> bool:
        return name in self._loaders

    def __iter__(self) -> Iterator[str]:
        """The loaders' names."""
        return iter(self._loaders)

    @property
    def device(self) -> torch.device | None:
        """The device that was asked for. None means the current one at a loader's first use."""
        return self._residency.device

    @property
    def memory_budget(self) -> int | None:
        """The budget in bytes, or None."""
        return self._residency.budget

    @property
    def data_group(self) -> Any:
        """The `data_group` as it was given. It may be set, and applies from the next batch."""
        return self._residency.data_group.given

    @data_group.setter
    def data_group(self, group: Any) -> None:
        self._residency.data_group = DataGroup(group)

    @property
    def data_rank(self) -> tuple[int, int]:
        """Internal: this process's rank in the data group, and the size of that group."""
        return self._residency.data_group.place() or (0, 1)

    @property
    def live(self) -> list[str]:
        """Names of the loaders that hold a pipeline now, the least recently used first."""
        return self._residency.live

    @property
    def reports(self) -> Reports:
        """A report for each of the last 1000 teardowns, oldest first."""
        return self._residency.reports

    @property
    def callbacks(self) -> list[Callback]:
        """The callbacks, as a list that may be changed."""
        return self._residency.callbacks

    @contextmanager
    def session(self, name: str) -> Iterator[Loader]:
        """Give the loader, and tear it down however the block ends."""
        with self._residency.gate:
            loader = self[name]
        try:
            yield loader
        except BaseException as error:
            explain_out_of_memory(error)
            raise
        finally:
            self._clear([name])

    def build(self, name: str) -> None:
        self[name].build()

    def run(self, name: str) -> Any:
        return self[name].run()

    def peek_sample(self, name: str) -> Any:
        return self[name].peek_sample()

    def reset(self, name: str) -> None:
        self[name].reset()

    def teardown(self, name: str | None = None) -> None:
        """Tear down one loader, or all. Their cursors stay."""
        if name is None:
            self._clear(None)
        else:
            self[name].teardown()

    def _clear(self, names: list[str] | None) -> None:
        gate = self._residency.gate
        if not gate.closed:
            with gate:
                self._residency.clear(names)

    def state_dict(self) -> dict[str, Any]:
        """Every loader's position, as small plain data."""
        loaders = {name: loader.state_dict() for name, loader in self._loaders.items()}
        return {"version": VERSION, "loaders": loaders}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore every loader that the state names or, if one does not fit, none."""
        with self._residency.gate:
            check_version("the manager", state)
            saved = state.get("loaders")
            if not isinstance(saved, Mapping):
                raise StateError(
                    "This is not a manager's state. A loader's goes to loader.load_state_dict()."
                )
            if unknown := [name for name in saved if name not in self._loaders]:
                raise StateError(
                    f"The state has loaders {unknown}, but the manager has {list(self._loaders)}. "
                    "Add every loader before loading."
                )
            for name, entry in saved.items():
                self[name].check_state(entry)
            for name, entry in saved.items():
                self[name].load_state_dict(entry)

    def close(self) -> None:
        """Tear everything down for good. Repeatable."""
        self._residency.close()

    def __enter__(self) -> "PipelineManager":
        with self._residency.gate:
            return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        status = "closed" if self._residency.gate.closed else f"live: {self.live}"
        return f"<PipelineManager of {list(self._loaders)}, {status}>"
