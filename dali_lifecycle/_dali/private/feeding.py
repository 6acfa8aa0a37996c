"""Readers that are written in Python, and that a pipeline runs as if they were DALI's own.

Such a reader's outputs are external sources without a callback, so the graph can be serialised.
Once the pipeline is built, a `FedPipeline` takes the place of its native half. It feeds those
sources before each run, and answers for the readers in `reader_meta` and in checkpoints.
"""

import functools
import json
import re
import secrets
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import torch
from nvidia.dali import Pipeline, fn, tensors

from ..._core.interrupts import uninterrupted
from ..._core.patching import require
from ..._core.seeds import derive
from ..._core.source import SpareParts
from ...errors import StateError, UsageError
from .checks import check_compatible

FRAMES, LAYOUT = "frames", "FHWC"
_CHECKPOINT_KEY, _CHECKPOINT_VERSION = "dali_lifecycle_readers", 1


class FeedSettings(NamedTuple):
    name: str
    device_id: int
    batch_size: int
    queue_depth: int
    seed: int
    split_seed: int
    """Equal on all ranks."""
    is_output: bool
    """The frames are an output of the pipeline, and no operator reads them."""
    resize: dict[str, Any] | None


class Feed(Protocol):
    """A reader in one built pipeline. Its positions count batches from the pipeline's first."""

    meta: dict[str, int]
    """Its entry in `reader_meta`."""
    large: bool
    """Its batches are too large for a queue of them."""
    bypasses: bool
    """Its frames go straight to the pipeline's outputs, which saves DALI's copy of them."""
    torch_bytes: int
    """What it holds in torch's pool, where it is known."""

    def open(self, position: int, budget: int | None, spares: SpareParts | None) -> None:
        """Begin to decode. `read` does this itself where it must."""

    def read(self, position: int) -> tuple[Any, dict[str, Any]]:
        """The frames, as a tensor or a list of them, and the other outputs as arrays by key."""

    def busy_seconds(self) -> dict[str, float]: ...

    def close(self, keep: SpareParts | None) -> None: ...


@dataclass(frozen=True, eq=False)
class Reader:
    """A reader in a graph. It holds nothing that needs freeing."""

    name: str | None
    seed: int | None
    files: Sequence[str]
    new_feed: Callable[[FeedSettings], Feed]


class Wiring(NamedTuple):
    """How a reader is connected to a graph."""

    reader: Reader
    name: str
    inputs: dict[str, str]
    """The name of the external source for each key that the graph uses."""
    output: int | None
    """The pipeline's output that is the frames, if nothing else reads them."""
    resize: dict[str, Any] | None
    """The arguments of a resize that alone reads the frames, if all are constants."""


def input_nodes(reader: Reader, sources: dict[str, dict[str, Any]]) -> list[Any]:
    """For each key, an external source with those arguments, which `reader` will feed."""
    pipeline = Pipeline.current()
    if type(pipeline) is not Pipeline and type(pipeline).__module__.startswith("nvidia."):
        require(pipeline, "_debug_on")
    if getattr(pipeline, "_debug_on", False):
        raise UsageError("The video reader does not run in DALI's debug mode. Remove debug=True.")
    watch_builds()
    # DALI's reader takes one of the pipeline's seeds. This operator, which never runs, takes it
    # in its place, so that the graph's random operators draw what they drew before.
    seed_taker = fn.random.coin_flip(seed=reader.seed)
    nodes = [fn.external_source(**arguments) for arguments in sources.values()]
    for key, node in zip(sources, nodes, strict=True):
        node.source._fed_by = reader, key
        node.source.inputs.append(seed_taker)
    return nodes


def mark_finished(reader: Reader, node: Any) -> None:
    """Note the node whose value a feed that `bypasses` gives."""
    node.source._finishes = reader


def is_fed(operator: Any) -> bool:
    return hasattr(operator, "_fed_by")


def wirings_of(pipeline: Pipeline) -> list[Wiring]:
    """The readers of a pipeline whose operators are defined, in the order of its graph."""
    if hasattr(pipeline, "_wirings"):
        return list(pipeline._wirings)
    inputs: dict[Reader, dict[str, str]] = {}
    for operator in filter(is_fed, pipeline._ops or ()):
        reader, key = operator._fed_by
        inputs.setdefault(reader, {})[key] = operator.name
    return [
        Wiring(reader, reader.name or f"__Video_{number}", names, *_sole_use(pipeline, reader))
        for number, (reader, names) in enumerate(inputs.items())
    ]


def _sole_use(pipeline: Pipeline, reader: Reader) -> tuple[int | None, dict[str, Any] | None]:
    """A wiring's `output` and `resize`."""

    def is_frames(node: Any) -> bool:
        return getattr(node.source, "_finishes", None) is reader

    outputs = pipeline._graph_outputs
    places = [place for place, node in enumerate(outputs) if is_frames(node)]
    operators = [operator for operator in pipeline._ops if any(map(is_frames, operator.inputs))]
    if len(places) + len(operators) != 1:
        return None, None
    if operators:
        return None, _constant_resize(operators[0])
    node = outputs[places[0]]
    return places[0] if node.device == node.source.outputs[0].device else None, None


def _constant_resize(operator: Any) -> dict[str, Any] | None:
    # A second output, as with save_attrs, tells of the frames before the resize.
    if _schema(operator) != "Resize" or not len(operator.inputs) == len(operator.outputs) == 1:
        return None
    require(operator._op, "_init_args")
    given = {k: v for k, v in operator._op._init_args.items() if v is not None and k[0] != "_"}
    # In the class style a call can add arguments, and only the specification's text shows those.
    named = set(re.findall(r"(?m)^ +([a-z]\w*): ", str(operator.spec)))
    return given if named - {"device", "preserve_name"} == given.keys() else None


def _schema(operator: Any) -> str | None:
    return getattr(operator._op, "schema_name", None)


def _refuse_source_info(pipeline: Pipeline) -> None:
    """Only DALI's own operators can set it, and the others pass it on from their first input."""
    for operator in pipeline._ops or ():
        if _schema(operator) == "GetProperty" and "source_info" in str(operator.spec):
            while operator.inputs and not is_fed(operator):
                operator = operator.inputs[0].source
            if is_fed(operator):
                raise UsageError(
                    "The graph asks for the source_info of dali-lifecycle's video reader, which "
                    "has none. Tell the files apart by their labels, or use DALI's own reader, "
                    "without `dali-lifecycle run` and install()."
                )


@functools.cache
def watch_builds() -> None:
    """From now on, a pipeline with such readers gets a `FedPipeline` as its build ends.

    The class is changed, since a graph may be defined before it is known to any pipeline.
    """
    require(Pipeline, "_restore_state_from_checkpoint")
    restore = Pipeline._restore_state_from_checkpoint

    def feed_and_restore(pipeline: Pipeline) -> None:
        check_compatible(pipeline)
        if wirings := wirings_of(pipeline):
            _refuse_source_info(pipeline)
            pipeline._pipe = FedPipeline(pipeline, wirings)
        restore(pipeline)

    Pipeline._restore_state_from_checkpoint = feed_and_restore


def fed_half(pipeline: Pipeline) -> "FedPipeline | None":
    return pipeline._pipe if isinstance(pipeline._pipe, FedPipeline) else None


class FedPipeline:
    """Wraps a pipeline's native half, whose method names it keeps.

    A run that is asked for starts at once, as in DALI. With large batches it starts only when
    its outputs are asked for, so that they never wait in DALI's queue.
    """

    def __init__(self, pipeline: Pipeline, wirings: list[Wiring]) -> None:
        self._native = pipeline._pipe
        self._wirings = wirings
        self._dynamic = pipeline.exec_dynamic
        depth = pipeline.cpu_queue_size + pipeline.gpu_queue_size * pipeline.exec_separated
        self._device_id = pipeline.device_id or 0
        self._shared_settings = self._device_id, pipeline.max_batch_size, depth
        self._position = self._postponed = 0
        """The batches that have been given out, and the runs that have yet to start."""
        self._running: deque[list[Any]] = deque()
        """Each started run's frames, which DALI reads in place."""
        self.gives_torch = False
        """Frames that bypass the graph are given as torch's tensor, and not wrapped as DALI's."""
        seed = secrets.randbits(31) if pipeline.seed is None else pipeline.seed
        seeds = [
            derive(seed, number) if wiring.reader.seed is None else wiring.reader.seed
            for number, wiring in enumerate(wirings)
        ]
        self._make_feeds(seeds, getattr(pipeline, "_split_seed", 0))

    def _make_feeds(self, seeds: list[int], split_seed: int) -> None:
        self._seeds, shared = {"seeds": seeds, "split_seed": split_seed}, self._shared_settings
        self.feeds = [
            reader.new_feed(FeedSettings(name, *shared, seed, split_seed, out is not None, resize))
            for (reader, name, _, out, resize), seed in zip(self._wirings, seeds, strict=True)
        ]

    def open(self, budget: int | None, spares: SpareParts | None) -> None:
        """Begin to decode before the first run, within a budget and with another's decoders."""
        for feed in self.feeds:
            feed.open(self._position, budget and budget // len(self.feeds), spares)

    def close(self, keep: SpareParts | None = None) -> None:
        """Stop decoding. The first reader's decoders go to `keep`, if there is one."""
        with ExitStack() as steps:
            for number, feed in enumerate(self.feeds):
                steps.callback(feed.close, None if number else keep)

    def Run(self) -> None:
        self._postponed += 1
        # A batch that fails here is tried again when its turn comes, and raises then.
        with suppress(Exception):
            while self._postponed > 0 and not any(feed.large for feed in self.feeds):
                self._start_run()

    def Outputs(self, stream: Any = None) -> Any:
        self._native.ReleaseOutputs()
        return self.ShareOutputs(stream)

    def ShareOutputs(self, stream: Any = None) -> Any:
        if not self._running:
            self._start_run()
        outputs = list(self._native.ShareOutputs(stream))
        self._position += 1
        fed = zip(self._wirings, self.feeds, self._running.popleft(), strict=True)
        for wiring, feed, frames in fed:
            if stream is not None and _is_on_gpu(frames):
                # The run may not have finished. That stream waits for it.
                frames.record_stream(_as_stream(stream, frames.device))
            if feed.bypasses and wiring.output is not None:
                outputs[wiring.output] = frames if self.gives_torch else _as_batch(frames)
        return tuple(outputs)

    def _start_run(self) -> None:
        batches = [feed.read(self._position + len(self._running)) for feed in self.feeds]
        with uninterrupted():
            for wiring, feed, batch in zip(self._wirings, self.feeds, batches, strict=True):
                self._feed(wiring, feed, *batch)
            self._running.append([frames for frames, _ in batches])
            self._postponed -= 1
            self._native.Run()

    def _feed(self, wiring: Wiring, feed: Feed, frames: Any, arrays: dict[str, Any]) -> None:
        for key, name in wiring.inputs.items():
            send = self._native.SetExternalTLInput
            if key != FRAMES:
                data = tensors.TensorListCPU(arrays[key])
            elif isinstance(frames, list):
                send, data = self._native.SetExternalTensorInput, list(map(_as_sample, frames))
            elif feed.bypasses:
                # The graph gets one pixel of each clip, and its result is replaced.
                data = _as_batch(frames.new_empty((len(frames), 1, 1, 1, 3), dtype=torch.uint8))
            else:
                # Without `exec_dynamic`, DALI refers to an input for two more runs, but has
                # copied what it needs by then.
                data = _as_batch(frames, owning=self._dynamic)
            send(name, data, None, False)

    def reader_meta(self, name: str | None = None) -> Any:
        ours = {w.name: dict(feed.meta) for w, feed in zip(self._wirings, self.feeds, strict=True)}
        if name is None:
            return self._native.reader_meta() | ours
        return ours[name] if name in ours else self._native.reader_meta(name)

    def GetSerializedCheckpoint(self, context: Any) -> Any:
        state = {"version": _CHECKPOINT_VERSION, "position": self._position, **self._seeds}
        data = json.loads(context.pipeline_data)
        context.pipeline_data = json.dumps(data | {_CHECKPOINT_KEY: state})
        return self._native.GetSerializedCheckpoint(context)

    def RestoreFromSerializedCheckpoint(self, checkpoint: bytes) -> Any:
        key = f'"{_CHECKPOINT_KEY}": {{"version": {_CHECKPOINT_VERSION},'
        if key.encode() not in checkpoint:
            raise StateError(
                "This checkpoint was taken with DALI's own video reader or by a newer "
                "dali-lifecycle, so this reader cannot go on from it. Finish the epoch with the "
                "reader that took it, or start at an epoch's top."
            )
        context = self._native.RestoreFromSerializedCheckpoint(checkpoint)
        state = json.loads(context.pipeline_data)[_CHECKPOINT_KEY]
        self._position = state["position"]
        self._make_feeds(state["seeds"], state["split_seed"])
        return context

    def Shutdown(self) -> None:
        try:
            self._native.Shutdown()
            if any(_is_on_gpu(frames) for run in self._running for frames in run):
                # The kernels of those runs may still be reading them.
                torch.cuda.synchronize(self._device_id)
            self._running.clear()
        finally:
            if threading.current_thread().name.startswith("dali-lifecycle"):
                # The collector may end a pipeline on one of the threads that must be waited for.
                threading.Thread(target=self.close, daemon=True).start()
            else:
                self.close()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._native, name)


def _is_on_gpu(frames: Any) -> bool:
    """Lists of frames do not count: DALI copies those as they are fed."""
    return isinstance(frames, torch.Tensor) and frames.is_cuda


def _as_stream(pointer: Any, device: torch.device) -> torch.cuda.Stream:
    handle = getattr(pointer, "value", pointer)
    return (
        torch.cuda.ExternalStream(handle, device) if handle else torch.cuda.default_stream(device)
    )


def _as_batch(frames: torch.Tensor, *, owning: bool = True) -> Any:
    """DALI's view of the tensor. Unless it is `owning`, the caller keeps the tensor alive."""
    if not frames.is_cuda:
        return tensors.TensorListCPU(frames.numpy(), LAYOUT)
    address = SimpleNamespace(__cuda_array_interface__=frames.__cuda_array_interface__)
    return tensors.TensorListGPU(frames if owning else address, LAYOUT, frames.device.index)


def _as_sample(frames: torch.Tensor) -> Any:
    if not frames.is_cuda:
        return tensors.TensorCPU(frames.numpy(), LAYOUT)
    return tensors.TensorGPU(frames, LAYOUT, frames.device.index)
