"""A reader of a built pipeline: a stream of the engine, opened wherever a batch is asked for."""

import math
import weakref
from dataclasses import replace
from typing import Any

import torch

from ..._core.devices import on_device
from ..._core.epochs import Cursor
from ..._core.seeds import derive
from ..._core.sizes import MIB
from ..._core.source import Placement, SpareParts
from ..._dali.private.feeding import FeedSettings
from ...errors import VideoError
from ...video.engine.batch import Outage
from ...video.engine.source import VideoEngine
from ...video.engine.stream import VideoStream
from ...video.sampling.pixels import LEVELS, OutputOptions
from ...video.sampling.plans import check_batch_size
from .arguments import Arguments
from .collection import forget_collections
from .order import ReaderOrder
from .sequences import Sequences

LARGE_BATCH_BYTES = 256 * MIB
DALI_BLOCK_BYTES = 64 * MIB
"""The least that DALI's pool takes for a graph."""
DECODER_BYTES = 64 * MIB
"""Under a budget, so much goes to decoders before any goes to a large batch ahead."""


class VideoFeed:
    """Meets the `Feed` protocol. The engine makes 8-bit levels, a quarter of the size of floats."""

    def __init__(self, arguments: Arguments, sequences: Sequences, settings: FeedSettings) -> None:
        self._arguments, self._sequences, self._settings = arguments, sequences, settings
        on_gpu, sharding = arguments.device == "gpu", arguments.sharding
        self._device = torch.device("cuda", settings.device_id) if on_gpu else torch.device("cpu")
        shape, itemsize = sequences.largest_size, 4 if arguments.floats else 1
        check_batch_size(settings.batch_size, arguments.length, shape, itemsize)
        self._level_bytes = settings.batch_size * arguments.length * math.prod(shape) * 3
        self._output_bytes = self._level_bytes * itemsize
        self.large = self._output_bytes >= LARGE_BATCH_BYTES
        self.bypasses = self.large and settings.is_output and len(sequences.sizes) == 1
        self.torch_bytes = 0
        seeds = settings.seed, settings.split_seed
        self._order: Any = ReaderOrder(sequences.count, settings.batch_size, sharding, *seeds)
        self.meta = sharding.meta(sequences.count)
        self._outage = Outage()
        self._stream: VideoStream | None = None
        self._position: int | None = None
        self._budget: int | None = None
        self._ahead = 0
        """The large batches that are decoded before they are asked for."""
        self._in_use: set[object] = set()
        """A token for each large batch of the engine that something still refers to."""

    def open(self, position: int, budget: int | None, spares: SpareParts | None) -> None:
        self.close(None)
        self._budget = budget
        # One batch has too few clips for all decoders. DALI's reader would hold so many too.
        is_deep = self._arguments.listing.experimental and budget is None and not self.bypasses
        depth = self._settings.queue_depth + 1 if is_deep else 1
        # What waits in the graph's queue, or the large batches that are decoded ahead.
        waiting = self._level_bytes * (depth if self.large else self._settings.queue_depth)
        outputs = self._output_bytes * (1 if self.large else self._settings.queue_depth + 1)
        beside = waiting + (0 if self.bypasses else outputs) + DALI_BLOCK_BYTES
        has_room = budget is None or budget >= beside + DECODER_BYTES
        self._ahead = depth if self.large and has_room else 0
        seed = derive(self._order.seed, self._order.split_seed, self._order.sharding.shard)
        placement = Placement(self._settings.name, self._device, 0, 1, seed, False, False, budget)
        with on_device(self._device):
            engine = self._engine(budget - beside if budget and has_room else budget)
            self._stream = engine.open(placement, Cursor(0, position), spares)
            self._stream.start()
            ahead = engine.estimate(placement).parts["prefetched frames"]
        self._position = position
        self._read_ahead()
        if self._device.type == "cuda":
            self.torch_bytes = ahead + waiting * (has_room or not self.bypasses)

    def read(self, position: int) -> tuple[Any, dict[str, Any]]:
        if position != self._position:
            self.open(position, self._budget, None)
        assert self._stream is not None
        self._position = None  # If the read fails, the stream cannot go on.
        with on_device(self._device):
            try:
                batch = self._stream.read()[0]
            except VideoError:
                if not self._arguments.listing.skip_bad:
                    forget_collections()  # The file may have changed since it was indexed.
                raise
            frames = self._finished(batch.pop("stacks"), batch["facts"].lengths)
        self._position = position + 1
        self._read_ahead()
        return frames, batch["facts"].outputs

    def busy_seconds(self) -> dict[str, float]:
        return self._stream.busy_seconds() if self._stream else {}

    def close(self, keep: SpareParts | None) -> None:
        stream, self._stream, self._position = self._stream, None, None
        if stream is not None:
            stream.close(keep)

    def _engine(self, budget: int | None) -> VideoEngine:
        arguments = self._arguments
        pixels = replace(LEVELS, ycbcr=True) if arguments.ycbcr else LEVELS
        options = OutputOptions(pixels, None, arguments.listing.skip_bad, None)
        # Beside the floats that a script holds, one more batch of levels costs little memory.
        on_request = self.large and (budget is not None or not arguments.floats)
        parts = self._settings.name, "reader", self._sequences, self._order, options, budget
        # With more large batches ahead, a script would take more memory than with DALI's reader.
        # Under a budget, the graph is measured once, so it could not give the growth up again.
        grows = not self.large and budget is None
        return VideoEngine(*parts, on_request=on_request, grows=grows, outage=self._outage)

    def _finished(self, stacks: list[torch.Tensor], lengths: list[int]) -> Any:
        """The frames as the graph takes them or, if they bypass it, as it would give them."""
        arguments = self._arguments
        frames: Any = stacks[0] if len(self._sequences.sizes) == 1 else [s[0] for s in stacks]
        if self.large:
            self._in_use.add(token := object())
            weakref.finalize(stacks[0], self._note_dropped, token).atexit = False
        short = [row for row, length in enumerate(lengths) if length < arguments.length]
        for row in short:
            frames[row][lengths[row] :] = stacks[0].new_tensor(arguments.fill)
        converts = self.bypasses and arguments.floats
        if converts:
            frames = frames.float().mul_(1 / 255) if arguments.normalized else frames.float()
        if (short or converts) and self._device.type == "cuda":
            # DALI works on streams of its own.
            torch.cuda.current_stream().synchronize()
        return frames

    def _note_dropped(self, token: object) -> None:
        self._in_use.discard(token)
        self._read_ahead()

    def _read_ahead(self) -> None:
        """Begin the next large batch once it can take the memory of the one before the last."""
        stream, idle = self._stream, self._position is not None
        if stream is not None and idle and self._ahead and len(self._in_use) < 2:
            stream.request(self._ahead)
