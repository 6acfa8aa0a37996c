"""What the commands `check` and `doctor` ask about a video and a card."""

from contextlib import closing
from typing import TYPE_CHECKING

from ..index.video import Video
from ..reading.files import VideoFiles
from ..scanning.info import VideoInfo
from ..storage import Unreadable
from .pyav import PyavDecoder

if TYPE_CHECKING:
    import torch


def cpu_only_reason(info: VideoInfo) -> str:
    """Why no card would decode this video; empty if one might."""
    return info.cpu_reason


def find_damage(video: Video) -> str:
    """Decode every frame. Returns what is wrong, or nothing. The cached index learns of damage."""
    try:
        with closing(VideoFiles()) as files:
            faults = files.use(
                video, lambda reader: PyavDecoder().decode(reader, video.segment, lambda *_: None)
            )
        if faults and not video.info.cpu_reason:
            video.index.mark_damaged(video.path)
    except Unreadable as error:
        return str(error)
    return faults[min(faults)] if faults else ""


def describe_hardware(device: "torch.device") -> str:
    """The card's video engines. Raises `DeviceError` with the fix if they cannot be used."""
    from ...errors import DeviceError
    from .capabilities import query_card

    card = query_card(device)
    if not card.limits:
        cause = card.absent or "this card has no video engine"
        raise DeviceError(f"Videos are decoded on the CPU, because {cause}.")
    codecs = sorted({codec for codec, _ in card.limits})
    return f"decoder engines: {card.engines}, for {', '.join(codecs)}"
