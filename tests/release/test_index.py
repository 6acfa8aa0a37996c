"""An index that a release wrote still spares the scan, and leads to the right frames.

While a source is made, the videos are blank: of the right size and time of change, but all zeros.
Only what comes from the index can be known of them.
"""

import shutil
from pathlib import Path

import pytest

import dali_lifecycle as dl

from . import index, media, pictures, recipes
from .samples import MEDIA_FOLDER, like, recorded

FRAMES = [47, 26, 22, 25, 31, 4]


@pytest.fixture
def folder(release, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    index.install(release, tmp_path / "cache", tmp_path / "videos")
    return tmp_path / "videos"


def test_without_the_index_blank_videos_are_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with pytest.raises(dl.VideoError):
        dl.VideoSource(index.copy_videos(tmp_path / "videos", blank=True), frames=1, batch_size=1)


def test_the_index_file_spares_the_scan_of_its_shards(tmp_path):
    """The videos in these shards are blank, while their labels and texts are left."""
    for number in range(2):
        shard = (MEDIA_FOLDER / f"{number}.tar").read_bytes()
        for video in (Path(recipes.SHORT).read_bytes(), Path(recipes.ROTATED).read_bytes()):
            shard = shard.replace(video, bytes(len(video)))
        (tmp_path / f"{number}.tar").write_bytes(shard)
    videos = dl.VideoSet(str(tmp_path / "{0..1}.tar"), index=shutil.copy(media.INDEX, tmp_path))
    assert sorted((it.label, it.frames) for it in videos) == [(0, 4), (1, 22), (2, 4), (3, 22)]


def test_the_index_is_found_in_the_home_folder(release, tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    index.install(release, tmp_path / ".cache", tmp_path / "videos")
    paths = index.copy_videos(tmp_path / "videos", blank=True)
    assert len(dl.VideoSource(paths, frames=1, clip_step=1, batch_size=1)) == sum(FRAMES)


@pytest.mark.parametrize("shuffle", [False, True])
def test_every_frame_arrives(manager, folder, shuffle):
    paths = index.copy_videos(folder, blank=True)
    source = dl.VideoSource(
        paths, frames=1, clip_step=1, batch_size=8, shuffle=shuffle, crop=32, layout="THWC"
    )
    index.copy_videos(folder)
    found = []
    for batch in manager.add("data", source):
        for row, start, clip in zip(batch["index"], batch["start"], batch["video"], strict=True):
            name = Path(paths[row]).name
            top, left = ((side - 32) / 2 for side in pictures.VIDEOS[name])
            frames, edges = pictures.read(name, clip.cpu().numpy())
            assert (frames, edges) == ([int(start)], like([top, top + 32, left, left + 32]))
            found.append((int(row), int(start)))
    assert sorted(found) == [(row, n) for row, count in enumerate(FRAMES) for n in range(count)]


@pytest.mark.parametrize("name", ["fps", "random starts at an fps", "training"])
def test_a_recipe_gives_its_recorded_batches(folder, name):
    paths = index.copy_videos(folder, blank=True)
    rows = [(path, label) for path, (_, label) in zip(paths, recipes.ROWS, strict=True)]
    with dl.PipelineManager(seed=recipes.SEED) as manager:
        loader = recipes.add(manager, name, videos=rows)
        index.copy_videos(folder)
        assert recipes.one_pass(loader) == like(recorded("0.1.0", "recipes")[name]["epoch 0"])
