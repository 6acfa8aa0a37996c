"""`nvidia.dali.fn.experimental.readers`, with `video` on dali-lifecycle's engine."""

from functools import partial
from typing import Any

from nvidia.dali.fn.experimental import readers as _dali

from ...pipelines.reader.nodes import reader_nodes

__all__ = [name for name in dir(_dali) if not name.startswith("_")]


def video(**arguments: Any) -> Any:
    """Read sequences of frames, as `nvidia.dali.fn.experimental.readers.video` does.

    It is the same engine as `fn.readers.video`, with the arguments and the rules of DALI's
    experimental reader. If the frames go only to a plain `fn.resize` that shrinks them, they are
    resized as they are decoded.

    Args:
        **arguments: Those of that reader in DALI 2.4, and `skip_bad`, `storage_options` and
            `index` as for `fn.readers.video`.

    Returns:
        The data node of the frames or, with other outputs, a list: the frames, and whichever of
        the labels, frame numbers and timestamps there are.

    Raises:
        ConfigurationError: An argument is unknown or cannot work, or no video is long enough.
        ListError: `file_list` or `file_root` is malformed, or a range starts before its video.
        VideoError: A video cannot be read, and `skip_bad` is off.
    """
    return reader_nodes(arguments, experimental=True)


__getattr__ = partial(getattr, _dali)
__dir__ = __all__.copy
