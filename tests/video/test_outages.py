"""skip_bad gets past a few bad videos, but not past a mount or a server that is gone."""

import os
import shutil
import tarfile

import pytest

import dali_lifecycle as dl

from ..clips import ids
from ..storage.conftest import isolated, site, web  # noqa: F401

IN_A_ROW = r"makes {} in a row.*mount"


def copies(videos, folder, count):
    folder.mkdir(exist_ok=True)
    return [shutil.copy(videos[n % 26], folder / f"{n:02}.mp4") for n in range(count)]


def source(videos, **settings):
    return dl.VideoSource(videos, **{"frames": 2, "batch_size": 2, "skip_bad": True, **settings})


def until_the_error(batches, count):
    """How many black clips came before it."""
    black = 0
    with pytest.raises(dl.VideoError, match=IN_A_ROW.format(count)):
        for batch in batches:
            assert not batch["valid"].any()
            black += len(batch["valid"])
    return black


@pytest.mark.parametrize("kind", ["files", "archive", "server"])
def test_32_videos_in_a_row_raise_until_they_are_back(request, manager, videos, site, kind):  # noqa: F811
    mount, away = site / "mount", site / "away"
    rows = copies(videos, mount, 40)
    if kind == "archive":
        with tarfile.open(mount / "all.tar", "w") as tar:
            for path in rows:
                tar.add(path, path.name)
        rows = mount / "all.tar"
    elif kind == "server":
        rows = f"{request.getfixturevalue('web').url}/mount"
    loader = manager.add("data", source(rows))
    mount.rename(away)
    batches = iter(loader)
    assert until_the_error(batches, 32) == 30 and until_the_error(batches, 32) == 0
    away.rename(mount)
    assert [number for batch in batches for number in ids(batch)] == list(range(4, 14))
    assert [number for batch in loader for number in ids(batch)] == [n % 26 for n in range(40)]


def test_31_in_a_row_are_skipped_however_many_clips_they_have(manager, videos, tmp_path):
    paths = copies(videos, tmp_path, 63)
    loader = manager.add("data", source(paths, clips_per_video=2, batch_size=9))
    for path in paths[:31] + paths[32:]:
        os.remove(path)
    valid = [each for batch in loader for each in batch["valid"].tolist()]
    assert valid == [False] * 62 + [True] * 2 + [False] * 62


@pytest.mark.parametrize(
    ("count", "settings", "black"),
    [(1, {}, 0), (5, {}, 4), (5, {"drop_last": True}, 2), (5, {"epoch_size": 1000}, 4)],
)
def test_a_few_videos_that_are_all_gone_give_no_black_epoch(
    manager, videos, tmp_path, count, settings, black
):
    loader = manager.add("data", source(copies(videos, tmp_path / "mount", count)), **settings)
    (tmp_path / "mount").rename(tmp_path / "away")
    assert until_the_error(loader, r"\d") == black
    (tmp_path / "away").rename(tmp_path / "mount")
    assert loader.run()["valid"].all()


def test_samples_without_a_clip_do_not_hide_an_outage(manager, videos, tmp_path):
    found = dl.VideoSet(copies(videos, tmp_path / "mount", 40))
    sample = lambda n, rng: {"video": dl.Clip(found[n // 2], [0])} if n % 2 else {}  # noqa: E731
    clips = dl.ClipSource(range(80), sample, batch_size=1, collate=list, skip_bad=True)
    loader = manager.add("data", clips)
    shutil.rmtree(tmp_path / "mount")
    with pytest.raises(dl.VideoError, match=IN_A_ROW.format(32)):
        list(loader)
    assert loader.position == 63


def test_a_video_that_stays_bad_does_not_hold_the_loader_up(manager, videos, tmp_path):
    paths = copies(videos, tmp_path / "mount", 34)
    batches = iter(manager.add("data", source(paths, batch_size=1)))
    os.remove(paths[31])
    (tmp_path / "mount").rename(tmp_path / "away")
    assert until_the_error(batches, 32) == 31
    (tmp_path / "away").rename(tmp_path / "mount")
    assert [batch["valid"].item() for batch in batches] == [False, True, True]


def test_a_batch_that_is_read_again_counts_once(manager, videos, tmp_path):
    paths = copies(videos, tmp_path, 4)
    loader = manager.add("data", source(paths))
    os.remove(paths[0]), os.remove(paths[1])
    for _ in range(3):
        assert not loader.peek_sample()["valid"]
        loader.teardown()
    assert [batch["valid"].tolist() for batch in loader] == [[False, False], [True, True]]
