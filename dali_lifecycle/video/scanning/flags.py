"""Where decoding may start and what it may leave out, once all of a video's packets are known."""

import itertools

from .bitstream import LAYER_SHIFT, OPEN, SKIPPED_AT_START, SPLICED, UNSURE
from .order import Decoded
from .packets import DROPPABLE, KEY, SHOWN, UNEVEN_START
from .survey import Packet


def keep_lower_layers(packets: list[Packet]) -> None:
    """HEVC's "not a reference" holds within a temporal layer. Higher ones may still use it."""
    top = max(packet.flags >> LAYER_SHIFT for packet in packets)
    for packet in packets:
        if packet.flags >> LAYER_SHIFT < top:
            packet.flags &= ~DROPPABLE


def start_before_joints(packets: list[Packet]) -> bool:
    """Whether open-GOP H.264 was spliced. If so, no clip starts at a joint or just before one.

    What FFmpeg shows after a joint depends on the earlier pictures, and a start at an open key
    frame leaves some of those out.
    """
    keys = [packet for packet in packets[1:] if packet.flags & KEY]
    joints = [number for number, key in enumerate(keys) if key.flags & SPLICED]
    for number in joints:
        for key in keys[max(0, number - 1) : number + 1]:
            if key.flags & OPEN:
                key.flags = UNSURE
    return bool(joints)


def settle_flags(codec: str, packets: list[Packet], decoded: Decoded, standalone: bool) -> None:
    """Correct the flags from the headers, now that the order of the pictures is known."""
    key, highest = packets[0], -1
    for number, packet in enumerate(packets):
        if packet.rank >= 0 and not packet.hidden:
            packet.flags |= SHOWN
        elif packet.rank < 0 and packet.flags & SKIPPED_AT_START:
            packet.flags |= DROPPABLE
        if decoded.interlaced or (codec == "mpeg4" and not standalone):
            # A second field, or a packed picture, may be in a packet that seems unwanted.
            packet.flags &= ~DROPPABLE
        # An intra picture is no place to start if one before it is shown after it.
        doubted = decoded.formats and number not in decoded.intra
        if number and (doubted or packet.rank <= highest):
            packet.flags &= ~KEY
        if packet.rank > highest:
            highest = packet.rank
        if packet.flags & KEY:
            key = packet
        elif key.flags & OPEN and packet.rank < key.rank and not packet.flags & DROPPABLE:
            key.flags |= UNEVEN_START
    if codec == "mpeg4" and standalone:
        _drop_empty_pictures(packets)


def _drop_empty_pictures(packets: list[Packet]) -> None:
    """MPEG-4 can mark a frame as not coded. That matters only to the timing of B-frames."""
    following = [False, False]
    for packet in reversed(packets[1:]):
        if packet.rank >= 0:
            following = [bool(packet.flags & DROPPABLE), following[0]]
        elif not any(following):
            packet.flags |= DROPPABLE


def goes_back(before: Packet, packet: Packet) -> bool:
    """Whether an open HEVC key frame starts a part whose pictures mingle with the earlier ones."""
    return packet.distance is not None and (packet.distance <= 0 or 0 <= packet.rank < before.rank)


def keep_splices_whole(packets: list[Packet], restarts: set[int]) -> None:
    """Have each clip decoded as the scan decoded it.

    Across a splice, two pictures can have one number, and leaving out any picture changes whether
    they meet in the decoder. A start at the open key frame just before it would leave some out.
    """
    step, added = max(packet.preamble for packet in packets) + 1, 0
    open_key = None
    for number, (before, packet) in enumerate(itertools.pairwise(packets), 1):
        if number in restarts:
            added += step  # A decoder starts anew at a key frame with another preamble.
        elif open_key is not None and goes_back(before, packet):
            open_key.flags &= ~KEY
        if packet.flags & KEY:
            open_key = None if packet.distance is None or number in restarts else packet
        packet.flags &= ~DROPPABLE
        packet.preamble += added
