"""Videos that play well, but whose containers or tags mislead a reader that seeks."""

import itertools
from pathlib import Path

import av
import numpy as np
import pytest
from av.bitstream import BitStreamFilterContext

from dali_lifecycle.video.scanning.bitstream import INSPECTORS
from dali_lifecycle.video.scanning.packets import PacketTable
from dali_lifecycle.video.scanning.scan import scan

from .. import clips
from ..clips import colour_error, samples

SIZE = (160, 192)
CODECS = ["libx264", "libx265", "mpeg4", "libvpx-vp9"]


def write(path, codec="libx264", frames=40, **options):
    return clips.write(path, 9, frames, SIZE, codec=codec, options=options)


def shown(path, route):
    """The number on each frame, when the video is read backwards one frame at a time."""
    rows = [(path, 0, n, n + 1) for n in reversed(range(scan(str(path)).info.frames))]
    found = samples(rows, segments="frames", frames=1, batch_size=1, shuffle=True, device=route)
    assert max(colour_error(sample["video"]) for sample in found) <= 6
    return [clips.numbers(s["video"])[0] for s in sorted(found, key=lambda s: s["start"])]


def remux(source, target, change):
    with av.open(source) as given, av.open(str(target), "w") as file:
        stream = file.add_stream_from_template(given.streams.video[0], opaque=True)
        for packet in change([packet for packet in given.demux(video=0) if packet.size]):
            packet.stream = stream
            file.mux(packet)
    return str(target)


@pytest.mark.parametrize("codec", [*CODECS, "libsvtav1"])
def test_every_frame_is_marked_as_a_key_frame(tmp_path, route, codec):
    path = Path(write(tmp_path / "a.mp4", codec))
    before, _, after = path.read_bytes().rpartition(b"stss")
    path.write_bytes(before + b"free" + after)
    assert shown(path, route) == list(range(40))


@pytest.mark.parametrize(
    ("codec", "name", "first"),
    [
        ("libx264", "a.mp4", 0),
        ("libx264", "a.mkv", 20),
        ("libx265", "a.mp4", 0),
        ("mpeg4", "a.mp4", 0),
    ],
)
def test_b_frames_are_stamped_in_decoding_order(tmp_path, route, codec, name, first):
    def restamp(packets):
        ticks = sorted(packet.pts for packet in packets)
        for packet, tick in list(zip(packets, ticks, strict=True))[first:]:
            packet.pts = tick
        return packets

    source = write(tmp_path / "source.mp4", codec, bf="2", b_strategy="0")
    assert shown(remux(source, tmp_path / name, restamp), route) == list(range(40))


@pytest.mark.parametrize("codec", ["libx264", "libx265", "mpeg2video", "mpeg4"])
def test_a_recording_starts_between_key_frames(tmp_path, route, codec):
    path = Path(write(tmp_path / "a.ts", codec, bf="2"))
    with av.open(str(path)) as file:
        packets = [packet for packet in file.demux(video=0) if packet.size]
    keys = [packet for packet in packets if packet.is_keyframe]
    first = sum(packet.pts < keys[1].pts for packet in packets)
    path.write_bytes(path.read_bytes()[packets[3].pos :])
    assert shown(path, route) == list(range(first, 40))


def test_a_webm_starts_between_key_frames(tmp_path, route):
    source = write(tmp_path / "source.webm", "libvpx-vp9")
    path = remux(source, tmp_path / "a.webm", lambda packets: packets[3:])
    assert shown(path, route) == list(range(10, 40))


def test_parameter_sets_come_only_with_the_first_frame(tmp_path, route):
    path = Path(write(tmp_path / "a.h264"))
    units = path.read_bytes().split(b"\0\0\1")
    kept = [unit for n, unit in enumerate(units) if n < 3 or unit[0] & 0x1F not in (7, 8)]
    path.write_bytes(b"\0\0\1".join(kept))
    assert len(kept) < len(units) and shown(path, route) == list(range(40))


@pytest.mark.parametrize("b_frames", ["1", "2"])
def test_b_frames_are_packed_as_xvid_packs_them(tmp_path, route, b_frames):
    def pack(packets):
        """The first B-frame joins the picture before it, and a placeholder follows the last."""
        data = [bytes(p).replace(b"\xb2Lavc", b"\xb2DivX503b1393p\0\0\1\xb2Lavc") for p in packets]
        is_b = [each[each.index(b"\0\0\1\xb6") + 4] >> 6 == 2 for each in data]
        for number in range(len(data) - 1):
            if is_b[number + 1] and not is_b[number]:
                count = len(list(itertools.takewhile(bool, is_b[number + 1 :])))
                data[number] += data.pop(number + 1)
                data.insert(number + count, b"\0\0\1\xb6\x50\x4f")
        for packet, each in zip(packets, data, strict=True):
            packed = av.Packet(each)
            packed.pts = packed.dts = packet.dts
            packed.time_base, packed.is_keyframe = packet.time_base, packet.is_keyframe
            yield packed

    path = remux(write(tmp_path / "source.avi", "mpeg4", bf=b_frames), tmp_path / "a.avi", pack)
    assert PacketTable.unpack(scan(path).packed_table).facts.standalone
    assert shown(path, route) == list(range(40))


def filtered(source, target, description):
    with av.open(source) as given, av.open(str(target), "w") as file:
        stream = file.add_stream_from_template(given.streams.video[0])
        change = BitStreamFilterContext(description, given.streams.video[0], stream)
        for packet in itertools.chain(*map(change.filter, given.demux(video=0))):
            packet.stream = stream
            file.mux(packet)
    return str(target)


@pytest.mark.parametrize("pixels", ["yuv420p", "yuv444p"])
@pytest.mark.parametrize("matrix", [8, 10, 14])
def test_a_rare_colour_matrix_gives_frames_and_one_warning(tmp_path, route, caplog, matrix, pixels):
    source = clips.write(tmp_path / "source.mp4", 9, pixels=pixels)
    path = filtered(source, tmp_path / "a.mp4", f"h264_metadata=matrix_coefficients={matrix}")
    found = samples([path], frames=4, clip_step=4, batch_size=1, device=route)
    assert [n for sample in found for n in clips.numbers(sample["video"])] == list(range(12))
    assert caplog.text.count("may be approximate") == 1


@pytest.mark.parametrize(("codec", "name"), [("libx264", "h264"), ("libx265", "hevc")])
def test_a_picture_that_is_cropped_at_the_top(tmp_path, route, codec, name):
    pictures = [np.pad(clips.picture(9, n, SIZE), ((64, 0), (0, 0), (0, 0))) for n in range(12)]
    source = clips.encode(tmp_path / "source.mp4", pictures, codec)
    path = filtered(source, tmp_path / "a.mp4", f"{name}_metadata=crop_top=64")
    assert shown(path, route) == list(range(12))


@pytest.mark.parametrize(
    ("codec", "options"),
    [
        ("libx264", {}),
        ("libx264", {"profile": "baseline"}),
        ("libx264", {"x264-params": "cqm=jvt"}),
        ("libx264", {"x264-params": "fake-interlaced=1"}),
        ("libx265", {}),
        ("libx265", {"x265-params": "log-level=none:temporal-layers=2"}),
    ],
    ids=str,
)
def test_only_a_crop_at_the_top_or_the_left_keeps_a_video_from_the_gpu(tmp_path, codec, options):
    source = write(tmp_path / "source.mp4", codec, 8, **options)
    name = {"libx264": "h264", "libx265": "hevc"}[codec]
    for side in ("top", "left", "bottom", "right"):
        path = filtered(source, tmp_path / f"{side}.mp4", f"{name}_metadata=crop_{side}=8")
        expected = "cropped at the top or the left" if side in ("top", "left") else ""
        assert scan(str(path)).info.cpu_reason == expected, side


def test_a_crop_is_found_behind_scaling_matrices_and_a_cycle_of_frame_offsets():
    def golombs(*numbers):
        return "".join(f"{n + 1:b}".zfill(2 * (n + 1).bit_length() - 1) for n in numbers)

    def sequence(top):
        # One matrix is whole, one steps from 8 to 10 and then to 0, and six are left out.
        matrices = "1" + golombs(*[1] * 16) + "1" + golombs(3, 20) + "0" * 6
        order = golombs(1) + "0" + golombs(0, 0, 2, 5, 6)
        fields = golombs(0, 1, 0, 0) + "01" + matrices + golombs(0) + order
        fields += golombs(3) + "0" + golombs(11, 9) + "11" + "1" + golombs(0, 4, top, 4) + "01"
        fields += "0" * (-len(fields) % 8)
        return bytes([0x67, 100, 0, 30]) + int(fields, 2).to_bytes(len(fields) // 8, "big")

    reasons = [INSPECTORS["h264"](b"\0\0\1" + sequence(top)).cpu_reason() for top in (0, 2)]
    assert reasons == ["", "cropped at the top or the left"]


def test_the_size_changes_in_mid_stream(tmp_path, route):
    parts = [
        Path(
            clips.encode(
                tmp_path / f"{n}.h264", [clips.picture(9, 12 * n + k, size) for k in range(12)]
            )
        )
        for n, size in enumerate([SIZE, (96, 128)])
    ]
    (tmp_path / "a.h264").write_bytes(b"".join(part.read_bytes() for part in parts))
    assert shown(tmp_path / "a.h264", route) == list(range(24))


def test_cuts_were_joined_so_that_their_stamps_overlap(tmp_path, route):
    def overlap(packets):
        tick = int(1 / 30 / packets[0].time_base)
        for packet in packets:
            packet.dts -= 9 * tick
        for packet in packets[20:]:
            packet.pts -= 5 * tick // 2
        return packets

    path = remux(write(tmp_path / "source.mp4", bf="2"), tmp_path / "a.mkv", overlap)
    assert shown(path, route) == list(range(40))


def test_a_palette_comes_only_with_the_first_frame(tmp_path):
    palette = np.zeros((256, 4), np.uint8)
    palette[1] = 255, 200, 40, 90
    with av.open(str(tmp_path / "a.avi"), "w") as file:
        stream = file.add_stream("rawvideo", 30, width=32, height=16, pix_fmt="pal8")
        for _ in range(5):
            picture = np.ones((16, 32), np.uint8), palette
            file.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "pal8")))
    (found,) = samples([(tmp_path / "a.avi", 0, 3, 4)], segments="frames", frames=1)
    assert found["video"][0, :, 0, 0].tolist() == [200, 40, 90]


def test_the_colour_tags_change_in_mid_stream(tmp_path, route):
    pictures = [clips.picture(9, number, SIZE) for number in range(24)]
    parts = [
        clips.encode(tmp_path / "0.h264", pictures[:12]),
        clips.encode(tmp_path / "1.h264", pictures[12:], pixels="yuvj420p", bt709=True),
    ]
    (tmp_path / "a.h264").write_bytes(b"".join(Path(part).read_bytes() for part in parts))
    assert shown(tmp_path / "a.h264", route) == list(range(24))
