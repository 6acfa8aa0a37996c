"""`Clip.read` on one video, again and again."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest
import torch
from torch.utils.data import DataLoader

import dali_lifecycle as dl

from .. import clips
from ..support import resources, settles_to
from .test_in_order import FRAMES, REORDERING, lone_key, packets  # noqa: F401


def numbers(video, frames, device="cpu"):
    return clips.numbers(dl.Clip(video, frames).read(device))


@pytest.mark.parametrize("length", [1, 6])
def test_a_loop_goes_on_from_the_last_clip(lone_key, route, packets, length):  # noqa: F811
    for start in range(0, FRAMES, length):
        wanted = list(range(start, start + length))
        assert numbers(dl.open_video(lone_key), wanted, route) == wanted
    assert FRAMES <= packets() <= FRAMES + 20  # The first clips are decoded twice.


@pytest.mark.parametrize("codec", REORDERING)
def test_what_was_read_before_changes_no_byte(tmp_path, route, codec):
    path = clips.write(
        tmp_path / "a.mp4", 0, 100, (160, 160), codec=codec, options=REORDERING[codec]
    )
    video, random, start = dl.open_video(path), Random(0), 0
    kinds = [{}, {"dtype": torch.float32, "mean": 0.5, "std": 0.2}]
    wholes = [dl.Clip(video).read(**kind) for kind in kinds]
    for _ in range(80):
        start = (start + random.choice([0, 1, 1, 2, 3, 5, 9, 30, -7])) % 94
        frames, kind = [start + n for n in random.choices(range(6), k=2)], random.randrange(2)
        found = dl.Clip(video, frames).read(route, **kinds[kind])
        assert torch.equal(found.cpu(), wholes[kind][frames])


def test_a_file_that_is_replaced_in_mid_loop(tmp_path, route):
    paths = [clips.write(tmp_path / f"{n}.mp4", n, 30, options={"g": "99"}) for n in (1, 2)]
    video = dl.open_video(paths[0])
    for frame in range(8):
        if frame == 4:
            os.replace(paths[1], paths[0])
        assert clips.stamps(dl.Clip(video, [frame]).read(route)) == [(1 + frame // 4, frame)]
    os.remove(paths[0])
    with pytest.raises(dl.VideoError):
        dl.Clip(video, [8]).read(route)


def test_a_loop_goes_on_after_damage(damaged):
    video, good = dl.open_video(damaged), []
    for frame in range(40):
        try:
            good += numbers(video, [frame])
        except dl.VideoError:
            assert 20 <= frame < 30
    assert good[:20] + good[-10:] == [*range(20), *range(30, 40)] and 29 not in good


def test_few_decoders_stay_and_none_after_a_release(long_video, tmp_path):
    videos = [dl.open_video(shutil.copy(long_video, tmp_path / f"{n}.mp4")) for n in range(9)]
    before = threads, files, children = resources()
    for video in videos:
        numbers(video, [0])
    assert settles_to(before)
    with ThreadPoolExecutor(3) as pool:
        wanted = [(video, [frame]) for video in videos for frame in range(12)]
        assert list(pool.map(numbers, *zip(*wanted, strict=True))) == [f for _, f in wanted]
    assert settles_to((threads + 8, files, children))
    dl.release_memory()
    assert settles_to(before)


def test_a_fork_in_mid_loop(long_video):
    video = dl.open_video(long_video)
    assert [numbers(video, [frame]) for frame in range(3)] == [[0], [1], [2]]
    settings = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 30}
    loader = DataLoader([3, 4, 5], None, collate_fn=lambda n: numbers(video, [n]), **settings)
    assert list(loader) == [[3], [4], [5]] and numbers(video, [3]) == [3]
