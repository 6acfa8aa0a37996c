"""`nvidia.dali.fn.readers`, with `video` and `video_resize` on dali-lifecycle's engine."""

from functools import partial
from typing import Any

from nvidia.dali.fn import readers as _dali

from ..pipelines.reader.nodes import reader_nodes

__all__ = [name for name in dir(_dali) if not name.startswith("_")]


def video(**arguments: Any) -> Any:
    """Read sequences of frames, as `nvidia.dali.fn.readers.video` does.

    It takes any codec, container, mix of sizes and variable rate, and gives upright pictures in
    their own colours. `random_shuffle` is a full permutation, new each epoch. The videos are
    listed and indexed during this call, once for a process.

    Args:
        **arguments: Those of DALI's reader. The ones that only tune it, such as `initial_fill`,
            do nothing. `device` may also be "cpu". `skip_bad=True` leaves out unreadable videos,
            and gives another sequence for one that turns out to be damaged. Paths may be URLs
            or lie in archives, and `storage_options` and `index` are as for `VideoSet`.

    Returns:
        The data node of the frames or, with labels, a list: the frames, the labels, and the frame
        numbers and timestamps if they are enabled.

    Raises:
        ConfigurationError: An argument is unknown or cannot work, or no video is long enough.
        ListError: `file_list` or `file_root` is malformed, or a range lies outside its video.
        VideoError: A video cannot be read, and `skip_bad` is off.
    """
    return reader_nodes(arguments, resizes=False)


def video_resize(**arguments: Any) -> Any:
    """Read and resize sequences of frames, as `nvidia.dali.fn.readers.video_resize` does.

    With constant arguments and the default filter, frames are resized as they are decoded, so
    whole frames never reach the graph. Otherwise DALI's `resize` follows the reader.

    Args:
        **arguments: Those of `video`, and those of DALI's `resize`.

    Returns:
        What `video` returns.

    Raises:
        ConfigurationError: An argument is unknown or cannot work, or no video is long enough.
        ListError: `file_list` or `file_root` is malformed, or a range lies outside its video.
        VideoError: A video cannot be read, and `skip_bad` is off.
    """
    return reader_nodes(arguments, resizes=True)


__getattr__ = partial(getattr, _dali)
__dir__ = __all__.copy
