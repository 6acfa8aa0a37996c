"""Masks, depth, 16-bit colour, HDR, and the choice of filter."""

import threading
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from nvidia.dali import fn
from torch.nn.functional import interpolate

import dali_lifecycle as dl
from dali_lifecycle.video.decoding import native

from .. import clips

LOSSLESS_HEVC = {"x265-params": "log-level=none:lossless=1"}
SIZE = (160, 192)


def write(path, frames, codec, options=(), **tags):
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, 30, dict(options))
        context = stream.codec_context
        context.height, context.width = frames[0].height, frames[0].width
        context.pix_fmt = frames[0].format.name
        for name, value in tags.items():
            setattr(context, name, value)
        for number, frame in enumerate(frames):
            frame.pts, frame.time_base = number, Fraction(1, 30)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return dl.VideoSet(path)[0]


def frame_of(planes, pixels):
    frame = av.VideoFrame(planes[0].shape[1], planes[0].shape[0], pixels)
    for plane, samples in zip(frame.planes, planes, strict=False):
        stored = np.frombuffer(plane, samples.dtype).reshape(len(samples), -1)
        stored[:, : samples.shape[1]] = samples
    return frame


def fetch(sample, device=None, **settings):
    with dl.PipelineManager(device) as manager:
        source = dl.ClipSource([0], lambda item, rng: sample, batch_size=1, **settings)
        batch = manager.add("data", source).run()
    return {key: value[0].cpu() for key, value in batch.items()}


@pytest.mark.parametrize(
    ("name", "codec", "pixels", "top", "options"),
    [
        ("a.mkv", "ffv1", "gray16le", 65535, {}),
        ("a.mov", "png", "gray16be", 65535, {}),
        ("a.mp4", "libx265", "gray12le", 4095, LOSSLESS_HEVC),
        ("a.mp4", "libx265", "yuv420p10le", 1023, LOSSLESS_HEVC),
        ("a.mkv", "ffv1", "gray", 255, {}),
        ("a.mp4", "libx264", "yuv420p", 255, {"qp": "0"}),
    ],
)
def test_depth_comes_back_exactly(tmp_path, route, name, codec, pixels, top, options):
    kind = "u1" if top == 255 else ">u2" if pixels.endswith("be") else "<u2"
    depth = np.random.default_rng(0).integers(0, top + 1, (3, *SIZE))
    chroma = [np.full((80, 96), top // 2, kind)] * 2
    frames = [frame_of([plane.astype(kind), *chroma], pixels) for plane in depth]
    video = write(tmp_path / name, frames, codec, options)
    sample = {
        "whole": dl.Clip(video, format="gray16"),
        "cut": dl.Clip(video, [2], box=(3, 5, 40, 51), hflip=True, format="gray16"),
        "small": dl.Clip(video, [1], size=(32, 64), interpolation="nearest", format="gray16"),
    }
    found = fetch(sample, route, dtype=torch.float32, mean=0.5)
    assert found["whole"].dtype == torch.uint16
    assert np.array_equal(found["whole"].numpy(), depth[:, None])
    assert np.array_equal(found["cut"][0, 0].numpy(), depth[2, 3:43, 55:4:-1])
    assert np.array_equal(found["small"][0, 0].numpy(), depth[1, 2::5, 1::3])
    if top > 255:
        with pytest.raises(dl.ConfigurationError, match=r"item 0.*bits.*gray16"):
            fetch({"mask": dl.Clip(video, format="gray")})


@pytest.mark.parametrize("pixels", ["gray", "rgb24", "pal8"])
def test_a_mask_keeps_its_numbers_and_is_not_augmented(tmp_path, pixels):
    mask = np.random.default_rng(0).integers(0, 256, (40, 48), np.uint8)
    palette = np.random.default_rng(1).integers(0, 256, (256, 4), np.uint8)
    stored = {"gray": mask, "rgb24": np.dstack([mask] * 3), "pal8": (mask, palette)}[pixels]
    video = write(tmp_path / "a.mov", [av.VideoFrame.from_ndarray(stored, pixels)], "png")
    sample = {"mask": dl.Clip(video, format="gray"), "picture": dl.Clip(video)}
    found = fetch(sample, layout="THWC", augment=lambda clip: fn.flip(clip, horizontal=1))
    assert found["mask"].dtype == torch.uint8
    assert np.array_equal(found["mask"], mask[None, :, :, None])
    colours = palette[mask, 1:] if pixels == "pal8" else np.dstack([mask] * 3)
    assert np.array_equal(found["picture"][0], colours[:, ::-1])


def test_rgb48_has_the_full_range(tmp_path, videos):
    deep = np.random.default_rng(0).integers(0, 65536, (40, 48, 3), np.uint16)
    video = write(tmp_path / "a.mov", [av.VideoFrame.from_ndarray(deep, "rgb48be")], "png")
    found = fetch({"clip": dl.Clip(video, format="rgb48")}, layout="THWC")
    assert np.array_equal(found["clip"][0].numpy(), deep)
    (video,) = dl.VideoSet(videos[5])
    found = fetch({format: dl.Clip(video, format=format) for format in ("rgb24", "rgb48")})
    assert np.abs(found["rgb48"].numpy() / 257 - found["rgb24"].numpy()).max() < 0.6


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(64, 64), (131, 97), (224, 320)])
def test_a_resize_is_within_a_level_of_torchvisions(tmp_path, route, interpolation, size):
    """torchvision's `resize` of a tensor is this call."""
    grain = np.random.default_rng(0).integers(40, 200, (80, 96, 1), np.uint8)
    path = clips.encode(tmp_path / "a.mp4", [grain.repeat(2, 0).repeat(2, 1).repeat(3, 2)])
    (whole,) = clips.samples([path], frames=1, device=route)
    (found,) = clips.samples(
        [path], frames=1, device=route, resize=size, interpolation=interpolation
    )
    expected = interpolate(whole["video"].float(), size, mode=interpolation, antialias=True)
    assert (found["video"] - expected).abs().mean() < 0.5


def hdr_signal(nits, transfer):
    """The signals of BT.2100 for a display's red, green and blue."""
    if transfer == "pq":
        light = (nits / 10_000) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * light) / (1 + 18.6875 * light)) ** 78.84375
    luminance = np.maximum(nits @ [0.2627, 0.678, 0.0593], 1e-9)[:, None] / 1000
    scene = nits / 1000 * luminance ** (-0.2 / 1.2)
    bright = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)


@pytest.mark.parametrize(("transfer", "tag"), [("pq", 16), ("hlg", 18)])
def test_hdr_becomes_an_ordinary_picture(tmp_path, route, transfer, tag):
    """Ordinary colours that were mapped into HDR as in BT.2408 come back, at 90%."""
    ordinary = np.array(
        [(0, 0, 0), (40,) * 3, (128,) * 3, (255,) * 3, (200, 60, 70), (70, 160, 220)]
    )
    to_bt2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]]
    nits = 203 * (ordinary / 255) ** 2.4 @ np.transpose(to_bt2020)
    signal = hdr_signal(np.vstack([nits, [400] * 3, [1000] * 3]), transfer)
    luma = signal @ [0.2627, 0.678, 0.0593]
    blue, red = (signal[:, 2] - luma) / 1.8814, (signal[:, 0] - luma) / 1.4746
    planes = [
        np.rint(np.tile(values.repeat(24 // step), (160 // step, 1))).astype(np.uint16)
        for values, step in ((64 + 876 * luma, 1), (512 + 896 * blue, 2), (512 + 896 * red, 2))
    ]
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": tag}
    frames = [frame_of(planes, "yuv420p10le") for _ in range(4)]
    video = write(tmp_path / "a.mp4", frames, "libx265", LOSSLESS_HEVC, **tags)
    sample = {format: dl.Clip(video, format=format) for format in ("rgb24", "rgb48")}
    found = {
        key: clip[0, 80, 12::24].numpy().astype(int)
        for key, clip in fetch(sample, route, layout="THWC").items()
        if key in sample
    }
    assert np.abs(found["rgb24"][:6] - 0.9 * ordinary).max() <= 3
    assert 229 <= found["rgb24"][3, 0] < found["rgb24"][6, 0] < found["rgb24"][7, 0] <= 255
    assert np.abs(found["rgb48"] / 65535 - signal).max() < 0.002


@pytest.mark.parametrize("wrong", [{"format": "rgb"}, {"interpolation": "area"}, {"format": []}])
def test_a_wrong_value_names_the_item(videos, wrong):
    (video,) = dl.VideoSet(videos[0])
    with pytest.raises(dl.ConfigurationError, match=rf"item 0.*{next(iter(wrong))} must be one of"):
        fetch({"clip": dl.Clip(video, **wrong)})


def test_a_damaged_depth_clip_is_zeros_and_the_estimate_counts_it(manager, damaged):
    (video,) = dl.VideoSet(damaged)
    sample = lambda item, rng: {f: dl.Clip(video, [25], format=f) for f in ("rgb24", "gray16")}  # noqa: E731
    source = dl.ClipSource([0], sample, batch_size=1, skip_bad=True, dtype=torch.float32)
    loader = manager.add("data", source)
    batch = loader.run()
    assert not batch["valid"] and not batch["gray16"].cpu().numpy().any()
    assert loader.estimate().batch == batch["rgb24"].nbytes + batch["gray16"].nbytes


def test_threads_that_first_need_the_tones_together_all_keep_theirs(monkeypatch):
    """The core reads them by their address, long after it was asked for."""
    together, tones_of = threading.Barrier(4), native.tones_of

    def all_at_once(*kind):
        together.wait()
        return tones_of(*kind)

    monkeypatch.setattr(native, "tones_of", all_at_once)
    native._address_of_tones.cache_clear()
    with ThreadPoolExecutor(4) as threads:
        addresses = set(threads.map(lambda _: native._address_of_tones("pq", True), range(4)))
    assert addresses <= {tones.ctypes.data for tones in native._kept_tones}
