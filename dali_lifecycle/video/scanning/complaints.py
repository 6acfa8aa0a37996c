"""Damage that FFmpeg mentions only in its log, as for a wrong checksum in FFV1 or Ogg."""

import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import av.logging

Messages = list[tuple[int, str, str]]
"""The level, the sender and the text of each."""

_HARMLESS = re.compile("APP fields|ext header|ignoring|is no keyframe|dimensions 0x0")
"""Decoders call these errors, and healthy files from some cameras and encoders cause them."""
_LOST_DATA = re.compile(r"CRC mismatch|checksum|ff asf|packet_\w+ .*invalid|invalid pad")
_SKIPPING_DEMUXERS = ("ogg", "nut", "asf")

_lock = threading.Lock()
_listeners = 0
_undo = ExitStack()


@contextmanager
def listening() -> Iterator[Messages]:
    """What FFmpeg logs on this thread. PyAV's settings are as before once no thread listens."""
    global _listeners
    with _lock:
        if not _listeners:
            level = av.logging.get_level()
            _undo.callback(av.logging.set_level, level)
            _undo.callback(av.logging.set_skip_repeated, av.logging.get_skip_repeated())
            if level is None or level < av.logging.ERROR:
                # Other threads stay quiet.
                _undo.enter_context(av.logging.Capture(local=False))  # type: ignore[arg-type]
                av.logging.set_level(av.logging.ERROR)
            av.logging.set_skip_repeated(False)
        _listeners += 1
    try:
        with av.logging.Capture() as messages:
            yield messages
    finally:
        with _lock:
            _listeners -= 1
            if not _listeners:
                _undo.close()


def decoder_complains(messages: Messages) -> bool:
    return any(
        level <= av.logging.ERROR and text.strip() and not _HARMLESS.search(text)
        for level, _, text in messages
    )


def demuxer_lost_data(messages: Messages) -> bool:
    """Of the containers whose structure holes.py does not check."""
    return any(name in _SKIPPING_DEMUXERS and _LOST_DATA.search(text) for _, name, text in messages)
