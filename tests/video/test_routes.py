"""A clip is the same bytes on every route, and no damage to a file gets past the core."""

import hashlib
import json
import shutil
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import pytest
import torch

import dali_lifecycle as dl
from dali_lifecycle.video.decoding.capabilities import NvdecCapabilities
from dali_lifecycle.video.engine import source as engine
from dali_lifecycle.video.scanning.container import padded_packet

from .. import clips
from ..release import recipes
from ..release.samples import recorded
from ..support import ROOT, plain, script
from . import unusual

HLG = {"x265-params": "log-level=none:colorprim=9:transfer=18:colormatrix=9"}
KINDS = {
    "a.mp4": ((160, 192), {}),
    "odd_crop.mp4": ((146, 202), {"turns": 1, "bt709": True}),
    "full_range.mkv": ((96, 128), {"pixels": "yuvj420p"}),
    "open_gop.ts": ((160, 192), {"options": {"x264-params": "open-gop=1:bframes=3"}}),
    "lossless.mp4": ((96, 128), {"options": {"crf": "0"}}),
    "deep.mp4": ((160, 192), {"codec": "libx265", "pixels": "yuv420p10le"}),
    "hdr.mp4": ((160, 192), {"codec": "libx265", "pixels": "yuv420p10le", "options": HLG}),
    "gray.mp4": ((160, 192), {"codec": "libx265", "pixels": "gray12le"}),
    "vp8.webm": ((160, 192), {"codec": "libvpx"}),
    "vp9.webm": ((160, 211), {"codec": "libvpx-vp9"}),
    "vp9_narrower.webm": ((160, 135), {"codec": "libvpx-vp9"}),
    "av1.mkv": ((96, 128), {"codec": "libsvtav1"}),
    "mpeg4.avi": ((96, 128), {"codec": "mpeg4", "options": {"bf": "2"}}),
    "mpeg2.mpg": ((96, 128), {"codec": "mpeg2video", "options": {"bf": "2"}}),
    "422.mp4": ((96, 128), {"pixels": "yuv422p"}),
    "mjpeg.avi": ((96, 128), {"codec": "mjpeg", "pixels": "yuvj420p"}),
}
for unit in (8, 16, 32):  # These are coded as 168, 176 and 192 rows.
    KINDS[f"hevc_{unit}.mp4"] = (
        (168, 192),
        {
            "codec": "libx265",
            "options": {"x265-params": f"log-level=none:min-cu-size={unit}:ctu=64"},
        },
    )
FRAMES = 24


def textured(path, size, **settings):
    texture = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    texture = texture.repeat(4, 0).repeat(4, 1)[: size[0], : size[1]]
    pictures = [np.roll(texture, (n, 3 * n), (0, 1)) for n in range(FRAMES)]
    return clips.encode(path, pictures, **settings)


def cropped_at_the_corner(source, path):
    with av.open(source) as whole, av.open(str(path), "w") as cut:
        stream = cut.add_stream_from_template(whole.streams.video[0])
        cropping = av.BitStreamFilterContext(
            "h264_metadata=crop_left=6:crop_top=4", whole.streams.video[0], stream
        )
        for packet in whole.demux(video=0):
            for changed in cropping.filter(packet if packet.size else None):
                changed.stream = stream
                cut.mux(changed)
    return str(path)


def write_files(folder):
    made = [textured(folder / name, size, **settings) for name, (size, settings) in KINDS.items()]
    cropped_at_the_corner(made[0], folder / "corner.mp4")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A process without a sanitizer writes them, since the AV1 encoder may crash under one."""
    folder = tmp_path_factory.mktemp("routes")
    code = f"import sys, pathlib, {__name__} as tests; tests.write_files(pathlib.Path(sys.argv[1]))"
    script(code, folder, LD_PRELOAD="")
    return [str(folder / name) for name in (*KINDS, "corner.mp4")]


def three_views(video, rng):
    frames = rng.integers(FRAMES, size=3)
    height, width = rng.uniform(2, (video.height, video.width))
    top, left = rng.uniform(0, (video.height - height, video.width - width))
    deep = str(rng.choice(["rgb48", "gray16"]))
    size = tuple(rng.integers(1, 100, 2))
    part = dl.Clip(
        video,
        frames,
        box=(top, left, height, width),
        size=size,
        hflip=top > left,
        interpolation=str(rng.choice(["bilinear", "bicubic", "nearest"])),
    )
    return {"whole": dl.Clip(video, frames[:2]), "part": part, "deep": replace(part, format=deep)}


@pytest.mark.parametrize(
    "output",
    [
        {},
        {"layout": "THWC", "dtype": torch.bfloat16, "mean": 0.45, "std": 0.225},
        {"layout": "CTHW", "dtype": torch.float32},
    ],
    ids=str,
)
def test_every_route_gives_the_same_bytes(
    files, output, nvdec, left_to_python, without_core, monkeypatch, caplog
):
    items = [*dl.VideoSet(files)] * 2

    def epoch(device=None):
        source = dl.ClipSource(items, three_views, batch_size=1, shuffle=True, decoders=2, **output)
        with dl.PipelineManager(device) as manager:
            return plain(list(manager.add("data", source)))

    on_the_card = epoch()
    assert nvdec.packets and "could not decode" not in caplog.text
    assert {Path(path).name for path in left_to_python} <= {"mjpeg.avi", "open_gop.ts"}
    monkeypatch.setattr(engine, "query_card", lambda *_: NvdecCapabilities(0, {}, "no"))
    assert epoch() == on_the_card, "CPU threads that upload"
    monkeypatch.undo()
    assert epoch("cpu") == on_the_card, "no GPU"
    without_core()
    assert epoch() == on_the_card, "the Python route"
    assert caplog.text.count("The compiled core cannot be used") == 1


def digests(device):
    found = {}
    with dl.PipelineManager(device, seed=recipes.SEED) as manager:
        for name in recorded("0.1.0", "recipes"):
            digest = hashlib.blake2b(digest_size=8)
            for batch in recipes.add(manager, name):
                digest.update(plain(batch["video"])[2])
            found[name] = digest.hexdigest()
    return found


def test_pixels_are_those_that_were_recorded(route):
    """They are part of what a seed means. If this fails, mend the code and leave the recording."""
    assert digests(route) == json.loads((ROOT / "tests/samples/pixels-0.3.0.json").read_text())


def spoil(data, rng):
    """Flipped bits, a stretch of noise or zeros, or a stretch from elsewhere in the file."""
    at, size = rng.integers(len(data) - 300), rng.integers(1, 300)
    match rng.integers(4):
        case 0:
            data[rng.integers(len(data), size=8)] ^= np.uint8(1 << rng.integers(8))
        case 1:
            data[at : at + size] = rng.integers(0, 256, size)
        case 2:
            data[at : at + size] = 0
        case 3:
            data[at : at + size] = data[rng.integers(len(data) - size) :][:size].copy()


@pytest.mark.parametrize("seed", range(2))
def test_damaged_files_give_a_clip_or_a_black_one(files, tmp_path, route, seed):
    rng, paths = np.random.default_rng(seed), []
    for number, file in enumerate(files * 3):
        paths.append(shutil.copy(file, tmp_path / f"{number}{Path(file).suffix}"))
        data = np.fromfile(file, np.uint8)
        spoil(data, rng)
        data.tofile(paths[-1])
    # Each batch has a whole video on either side of a damaged one, which must leave them alone.
    rows = [row for path in paths for row in (files[0], path, files[0])]
    videos = dl.VideoSet(rows, skip_bad=True)
    source = dl.VideoSource(
        videos, frames=6, stride="spread", batch_size=3, resize=(32, 32), skip_bad=True, decoders=2
    )
    right = clips.samples([files[0]], frames=6, stride="spread", resize=(32, 32))[0]["video"]
    with dl.PipelineManager(route) as manager:
        batches = list(manager.add("data", source))
    index, valid, video = (
        torch.cat([b[key].cpu() for b in batches]) for key in ("index", "valid", "video")
    )
    assert len(video) == len(videos) and 0 < (~valid).sum() < len(paths)
    assert not video[~valid].any()
    assert valid[index % 3 != 1].all() and (video[index % 3 != 1] == right).all()


def test_a_vp8_packet_that_ends_early_shows_nothing_of_the_video_before(files, tmp_path):
    def shorten(stream, packets):
        whole = packets[0]
        data = bytes(whole)
        headers = 10 + (int.from_bytes(data[:3], "little") >> 5)
        packets[0] = padded_packet(data[: headers + 8])
        packets[0].pts, packets[0].dts, packets[0].time_base = 0, 0, whole.time_base
        packets[0].is_keyframe = True
        return packets

    good = next(file for file in files if file.endswith("vp8.webm"))
    bad = unusual.copied(tmp_path / "a.webm", good, change=shorten)
    settings = {"frames": 8, "cpu_threads": 1, "skip_bad": True, "device": "cpu"}
    first, _, last = clips.samples([bad, good, shutil.copy(bad, tmp_path / "b.webm")], **settings)
    assert first["video"].equal(last["video"])
