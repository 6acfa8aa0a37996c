"""`Clip.read` and `Audio.read`, which need no manager."""

import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

import dali_lifecycle as dl

from .. import clips
from ..support import resources, settles_to
from . import test_audio

FLOATS = {"dtype": torch.bfloat16, "mean": (0.4, 0.5, 0.6), "std": 0.2, "layout": "CTHW"}


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    settings = {
        "plain.mp4": {},
        "tall.mp4": {"size": (320, 160)},
        "wide.mp4": {"size": (160, 320), "turns": 2},
        "deep.mp4": {"size": (160, 192), "codec": "libx265", "pixels": "yuv420p10le"},
        "vp9.webm": {"size": (160, 192), "codec": "libvpx-vp9"},
        "cpu.avi": {"codec": "mpeg4"},
        "container.mkv": {"codec": "ffv1"},
    }
    paths = [clips.write(folder / name, 3, 24, **each) for name, each in settings.items()]
    return list(map(dl.open_video, paths))


def from_a_source(wanted, **settings):
    with dl.PipelineManager("cpu") as manager:
        source = dl.ClipSource(wanted, lambda part, _: {"part": part}, batch_size=1, **settings)
        return [batch["part"][0] for batch in manager.add("data", source)]


def same(found, expected):
    alike = (found.dtype, found.shape) == (expected.dtype, expected.shape)
    return alike and torch.equal(found.cpu().view(torch.uint8), expected.view(torch.uint8))


@pytest.mark.parametrize("settings", [{}, FLOATS, {"dtype": torch.float32, "layout": "THWC"}])
def test_a_clip_has_the_bytes_that_a_source_gives(kinds, route, settings):
    view = {"box": (4, 6, 70, 90.5), "size": (40, 56), "hflip": True, "interpolation": "bicubic"}
    wanted = [dl.Clip(video, [23, 2, 2, 11], **view) for video in kinds]
    wanted += [dl.Clip(kinds[0], times=[0.2], format=name) for name in ("rgb48", "gray", "gray16")]
    for clip, expected in zip(wanted, from_a_source(wanted, **settings), strict=True):
        found = clip.read(route, **settings)
        assert same(found, expected) and found.device.type == route


def test_images_have_the_bytes_that_a_source_gives(tmp_path, route):
    for name in ("0.jpg", "1.jpg", "2.png"):
        Image.fromarray(clips.picture(3, int(name[0]), (96, 128))).save(tmp_path / name)
    videos = map(dl.open_video, [tmp_path, tmp_path / "0.jpg", (tmp_path / "2.png").read_bytes()])
    wanted = [dl.Clip(video, size=(40, 56), interpolation="nearest") for video in videos]
    for clip, expected in zip(wanted, from_a_source(wanted, **FLOATS), strict=True):
        assert same(clip.read(route, **FLOATS), expected)


def test_the_default_device_does_not_count(kinds):
    clip, settings = dl.Clip(kinds[0], [0]), {"dtype": torch.float32, "mean": 0.123}
    with torch.device("meta"):
        found = clip.read(**settings)
    assert same(found, from_a_source([clip], **settings)[0])


def test_it_reads_without_the_core(kinds, without_core):
    expected = dl.Clip(kinds[0]).read()
    without_core()
    assert same(dl.Clip(kinds[0]).read(), expected) and clips.numbers(expected) == [*range(24)]


def test_sound_has_the_values_that_a_source_gives(tmp_path, kinds):
    test_audio.write(path := tmp_path / "sound.mp4")
    videos = dl.open_video(path), dl.open_video(path.read_bytes()), kinds[0]
    wanted = [dl.Audio(video, 0.5, 1, rate=8000, channels=2) for video in videos]
    found = [audio.read() for audio in wanted]
    assert all(map(same, found, from_a_source(wanted)))
    assert [bool(sound.any()) for sound in found] == [True, True, False]


def test_decoders_are_kept_until_memory_is_released(kinds, nvdec):
    device, made = "cuda" if torch.cuda.is_available() else "cpu", []
    for _ in range(3):
        for video in kinds:
            assert clips.stamps(dl.Clip(video, [13]).read(device)) == [(3, 13)]
        made.append(nvdec.made)
    assert made[0] == made[2] and nvdec.alive == 3  # One for each codec and depth.
    dl.release_memory()
    assert nvdec.alive == 0


def test_threads_read_side_by_side_and_leave_nothing(kinds, route):
    wanted = [dl.Clip(video, [frame]) for video in kinds for frame in (0, 9, 17)]
    wanted[0].read(route)
    before = resources()
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(lambda clip: clips.numbers(clip.read(route)), wanted))
    assert found == [clip.frames for clip in wanted]
    dl.release_memory()
    assert route == "cuda" or settles_to(before)


def test_bytes_and_tensors_go_without_the_garbage_collector(kinds):
    with open(kinds[0].path, "rb") as file:
        video = pickle.loads(pickle.dumps(dl.open_video(file)))
    gc.disable()
    try:
        kept = [weakref.ref(dl.Clip(video, [0]).read()), weakref.ref(video.index)]
        del video
        assert [each() for each in kept] == [None, None]
    finally:
        gc.enable()


def test_it_reads_beside_teardowns(kinds, route):
    wanted = [dl.Clip(video, [17, 3]) for video in kinds] * 5
    with dl.PipelineManager(route) as manager, ThreadPoolExecutor(1) as threads:
        loader = manager.add("data", dl.VideoSource([kinds[1].path], frames=2, batch_size=1))
        found = [threads.submit(clip.read, route) for clip in wanted]
        while not found[-1].done():
            assert clips.ids(next(iter(loader))) == [3]
            loader.teardown()
            dl.release_memory()
    assert all(clips.numbers(each.result()) == [17, 3] for each in found)


def first_frames(path):
    return dl.Clip(dl.open_video(path), [1, 0]).read(**FLOATS | {"layout": "TCHW"}) * 255


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_read_while_their_parent_is_busy(videos, manager, start):
    loader = manager.add("data", dl.VideoSource(videos, frames=2, batch_size=2))
    next(iter(loader))
    done = threading.Event()

    def keep_busy():
        while not done.is_set():
            dl.Clip(dl.VideoSet(videos[:4])[0], [0]).read()

    with ThreadPoolExecutor(1) as threads:
        busy = threads.submit(keep_busy)
        try:
            for first in range(0, 24 if start == "fork" else 2, 2):
                settings = {"num_workers": 1, "multiprocessing_context": start, "timeout": 120}
                found = DataLoader(videos[first:][:2], None, collate_fn=first_frames, **settings)
                expected = [[(video, 1), (video, 0)] for video in (first, first + 1)]
                assert list(map(clips.stamps, found)) == expected
        finally:
            done.set()
        busy.result()


@pytest.mark.gpu
def test_a_forked_worker_is_told_that_it_has_no_gpu(kinds):
    clip = dl.Clip(kinds[0], [0])
    clip.read("cuda")
    settings = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    with pytest.raises(dl.DeviceError, match="In a forked worker"):
        list(DataLoader([clip], None, collate_fn=lambda clip: clip.read("cuda"), **settings))


def test_damage_spoils_only_its_frames(damaged, route):
    video = dl.open_video(damaged)
    with pytest.raises(dl.VideoError, match=r"damaged\.mp4"):
        dl.Clip(video, range(20, 30)).read()
    assert clips.numbers(dl.Clip(video, [5, 35]).read(route)) == [5, 35]


def test_bad_arguments_are_explained(kinds):
    with pytest.raises(dl.ConfigurationError, match=r"plain.mp4.*no frame 24.* 0 to 23\.$"):
        dl.Clip(kinds[0], [24]).read()
    with pytest.raises(dl.ConfigurationError, match="need floats"):
        dl.Clip(kinds[0]).read(mean=0.5)
    with pytest.raises(dl.ConfigurationError, match="rate=1 must be"):
        dl.Audio(kinds[0], 0, 1, rate=1).read()
    with pytest.raises(dl.DeviceError, match="asks for a GPU"):
        dl.Clip(kinds[0]).read("cuda:99")
