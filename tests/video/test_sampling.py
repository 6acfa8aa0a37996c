"""Which frames a clip holds, read from the frames themselves."""

import numpy as np
import pytest
import torch

import dali_lifecycle as dl
from dali_lifecycle.video.reading.packets import PacketReader
from dali_lifecycle.video.scanning.info import VideoInfo

from .. import clips
from ..clips import ids, numbers, samples


def frames_of(videos, **settings):
    found = samples(videos, **settings)
    assert [sample["start"] for sample in found] == [numbers(s["video"])[0] for s in found]
    return [numbers(sample["video"]) for sample in found]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [[48, 49, 50, 51]]),
        ({"stride": 3}, [[45, 48, 51, 54]]),
        ({"clips_per_video": 3}, [[0, 1, 2, 3], [48, 49, 50, 51], [96, 97, 98, 99]]),
        ({"clip_step": 4}, [list(range(n, n + 4)) for n in range(0, 100, 4)]),
        ({"clip_step": 1}, [list(range(n, n + 4)) for n in range(97)]),
        ({"clip_step": 45, "stride": 3}, [[0, 3, 6, 9], [45, 48, 51, 54], [90, 93, 96, 99]]),
        ({"clip_step": 7, "stride": 2}, [list(range(n, n + 8, 2)) for n in range(0, 94, 7)]),
        ({"stride": "spread"}, [[12, 37, 62, 87]]),
        ({"stride": "spread", "clips_per_video": 2}, [[6, 31, 56, 81], [18, 43, 68, 93]]),
        ({"fps": 10, "clip_step": 15}, [[0, 3, 6, 9], [45, 48, 51, 54], [90, 93, 96, 99]]),
        ({"fps": 60, "clip_step": 150}, [[0, 0, 1, 1], [75, 75, 76, 76]]),
        ({"fps": 15, "stride": 2, "clip_step": 40}, [[0, 4, 8, 12], [80, 84, 88, 92]]),
        ({"stride": 40}, [[0, 40, 80, 99]]),
    ],
)
def test_frame_numbers(long_video, settings, expected):
    assert frames_of([long_video], frames=4, **settings) == expected


@pytest.mark.parametrize("settings", [{}, {"clip_step": 16}, {"shuffle": True}])
def test_a_short_video_repeats_its_last_frame(videos, settings):
    assert frames_of(videos[:1], frames=16, **settings) == [[*range(12), 11, 11, 11, 11]]


@pytest.mark.parametrize(
    ("unit", "start", "end", "expected"),
    [
        ("frames", 20, 26, range(20, 26)),
        ("frames", -3, 0, range(97, 100)),
        ("frames", 95, 500, range(95, 100)),
        ("seconds", 1, 1.2, range(30, 36)),
        ("seconds", 0.033, 0.1, range(1, 3)),
    ],
)
def test_segments(long_video, unit, start, end, expected):
    found = frames_of([(long_video, 0, start, end)], segments=unit, frames=1, clip_step=1)
    assert found == [[number] for number in expected]


def test_fps_follows_the_clock_at_a_variable_rate(tmp_path):
    slows_down = [*range(12), *range(12, 48, 3)]
    video = clips.write(tmp_path / "a.mp4", frames=24, ticks=slows_down)
    assert frames_of([video], frames=8, fps=5) == [[0, 6, 12, 14, 16, 18, 20, 22]]


def test_kinetics_training_draws_a_start_each_epoch(long_video):
    settings = {"frames": 8, "stride": 4, "clips_per_video": 30, "shuffle": True}
    first, second = (frames_of([long_video], epoch=epoch, **settings) for epoch in (0, 1))
    assert all(clip == list(range(clip[0], clip[0] + 32, 4)) for clip in first + second)
    assert sorted(first) != sorted(second) and len({clip[0] for clip in first}) > 15
    assert first == frames_of([long_video], **settings)


def test_tsn_draws_one_frame_from_each_segment(long_video):
    found = frames_of([long_video], frames=4, stride="spread", clips_per_video=20, shuffle=True)
    assert (np.array(found) // 25 == range(4)).all() and len(set(map(tuple, found))) == 20


def test_random_start_is_apart_from_shuffle(long_video):
    settings = {"frames": 2, "clips_per_video": 5}
    even = frames_of([long_video], **settings)
    assert sorted(frames_of([long_video], shuffle=True, random_start=False, **settings)) == even
    assert frames_of([long_video], random_start=True, **settings) != even


def test_epochs_are_full_permutations_with_their_facts(manager, videos):
    rows = [(path, number % 3) for number, path in enumerate(videos)]
    loader = manager.add("data", dl.VideoSource(rows, frames=2, batch_size=6, shuffle=True))
    orders = []
    for _ in range(3):
        batches = list(loader)
        assert [len(batch["video"]) for batch in batches] == [6, 6, 6, 6, 2]
        for batch in batches:
            assert list(batch) == ["video", "label", "index", "start", "valid"]
            assert batch["index"].tolist() == ids(batch) and batch["valid"].all()
            assert (batch["label"] == batch["index"] % 3).all()
        orders.append(tuple(number for batch in batches for number in ids(batch)))
    assert all(sorted(order) == list(range(26)) for order in orders) and len(set(orders)) == 3


@pytest.mark.parametrize("shuffle", [False, True])
def test_overlapping_clips_of_many_videos(videos, shuffle):
    found = samples(videos[:10], frames=4, clip_step=2, shuffle=shuffle)
    assert sorted(clips.stamps(sample["video"]) for sample in found) == [
        [(video, start + n) for n in range(4)] for video in range(10) for start in range(0, 9, 2)
    ]


def test_clips_share_what_is_decoded_for_them(long_video, monkeypatch):
    read, read_run = [], PacketReader.read
    spy = lambda reader, run: read.extend(run.packets) or read_run(reader, run)  # noqa: E731
    monkeypatch.setattr(PacketReader, "read", spy)
    samples([long_video], frames=8, clip_step=4, batch_size=24, device="cpu")
    assert sorted(read) == list(range(100))


def test_resampling_a_long_video_takes_one_pass_over_its_times(long_video, monkeypatch):
    passes, times = [], VideoInfo.times
    monkeypatch.setattr(VideoInfo, "times", lambda info: passes.append(1) or times(info))
    assert len(samples([long_video], frames=2, fps=11, clip_step=1)) == 36 and len(passes) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"frames": 0}, "frames"),
        ({"frames": 10**9}, "1,000,000,000 frames of 128x96 would take 34,332.3 GiB"),
        ({"frames": 10**5, "resize": 9000}, "GiB"),
        ({"fps": 1e12, "clip_step": 1}, "limit"),
        ({"clips_per_video": 10**30}, "limit"),
        ({"fps": 1e308}, "limit"),
        ({"decoders": 10**6}, "limit"),
        ({"extras": ["time"]}, "not 'time'"),
        ({"weights": [1, 2] * 50}, "a number for each of"),
        ({"augment": "jitter"}, "must be a function"),
        ({"batch_size": 2.5}, "batch_size"),
        ({"stride": "even"}, '"spread"'),
        ({"stride": "spread", "fps": 5}, "no meaning"),
        ({"fps": -1}, "above 0"),
        ({"clip_step": 2, "clips_per_video": 2}, "Pass one"),
        ({"resize": range(9, 3)}, "empty"),
        ({"resize": 100_000}, "limit"),
        ({"crop": 200}, "does not fit"),
        ({"crop_mode": "random"}, "needs a size"),
        ({"crop": 8, "crop_mode": "five"}, "one of"),
        ({"resize": range(40, 50)}, "cannot share a batch"),
        ({"hflip": 2}, "chance"),
        ({"mean": 0.5}, "need floats"),
        ({"mean": (124, 116, 104), "dtype": torch.float32}, "0..255 scale"),
        ({"layout": "HWC"}, "layout"),
        ({"segments": "minutes"}, "segments"),
        ({"labels": [1]}, "labels"),
        ({"decoders": 0}, "decoders"),
    ],
)
def test_bad_settings_are_refused_at_once(long_video, settings, message):
    with pytest.raises(dl.ConfigurationError, match=message):
        dl.VideoSource([long_video], **{"frames": 4, "batch_size": 2, **settings})
