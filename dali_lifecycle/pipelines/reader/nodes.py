"""A reader's outputs in the user's graph."""

from functools import partial
from typing import Any

from nvidia.dali import fn, types
from nvidia.dali.pipeline import do_not_convert

from ..._dali.private import feeding
from ..._dali.private.seeds import rewritten_seed
from .arguments import RESIZE, Arguments
from .collection import Collection, collection_of
from .feed import VideoFeed
from .resize import check_sizes, view_before, view_of, whole_view
from .sequences import Sequences


@do_not_convert  # type: ignore[untyped-decorator]
def reader_nodes(
    given: dict[str, Any], *, resizes: bool = False, experimental: bool = False
) -> Any:
    """The frames and whichever of labels, frame numbers and timestamps the arguments ask for."""
    given = {
        name: value.value if isinstance(value, types.ScalarConstant) else value
        for name, value in given.items()
        if value is not None
    }
    resize = {name: given.pop(name) for name in RESIZE & given.keys()} if resizes else {}
    check_sizes(resize)
    arguments = Arguments(given, experimental)
    collection = collection_of(arguments.listing)
    pictures = {kind.upright_size for kind in collection.kinds}
    resized = {picture: view for picture in pictures if (view := view_of(resize, picture))}
    in_engine = len(resized) == len(pictures)
    views = resized if in_engine else {size: whole_view(size) for size in pictures}
    sequences = Sequences(arguments, collection, views)
    seed = None if arguments.seed is None else rewritten_seed(arguments.seed)
    new_feed = partial(_new_feed, arguments, collection, sequences)
    reader = feeding.Reader(arguments.name, seed, collection.paths, new_feed)

    frames, *others = feeding.input_nodes(reader, _sources(arguments, len(sequences.sizes) == 1))
    if arguments.floats:
        frames = frames * (1 / 255) if arguments.normalized else fn.cast(frames, dtype=types.FLOAT)
    feeding.mark_finished(reader, frames)
    if resizes and not in_engine:
        frames = fn.resize(frames, **resize)
    others = [node.gpu() if arguments.device == "gpu" else node for node in others]
    return [frames, *others] if others else frames


def _new_feed(
    arguments: Arguments, videos: Collection, sequences: Sequences, settings: feeding.FeedSettings
) -> VideoFeed:
    """The classic reader has `video_resize`. This is the experimental one's way to that."""
    if arguments.listing.experimental and settings.resize:
        pictures = {kind.upright_size for kind in videos.kinds}
        views = {size: view_before(settings.resize, size) for size in pictures}
        sequences = Sequences(arguments, videos, views)
    return VideoFeed(arguments, sequences, settings)


def _sources(arguments: Arguments, one_size: bool) -> dict[str, dict[str, Any]]:
    """The arguments of each output's external source. DALI must gather clips of mixed sizes."""
    frames = {"name": arguments.name, "device": arguments.device, "no_copy": one_size}
    sources = {feeding.FRAMES: {"dtype": types.UINT8, "layout": feeding.LAYOUT, **frames}}
    if arguments.labelled:
        sources["labels"] = {"dtype": types.INT32, "ndim": 1}
    if arguments.frame_numbers != "none":
        sources[arguments.frame_numbers] = {"dtype": types.INT32, "ndim": 1}
    if arguments.timestamps:
        sources["timestamps"] = {"dtype": types.FLOAT64, "ndim": 1}
    return sources
