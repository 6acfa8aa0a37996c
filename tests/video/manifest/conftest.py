import os
import shutil

import pytest

from dali_lifecycle import VideoSet

NAMES = ["a.mp4", "b.mp4", "c.mp4", "#1.mp4", "7.mp4", "8.mp4", "x_000004_000014.mp4", "{0}.mp4"]


@pytest.fixture
def folder(tmp_path, videos, monkeypatch):
    """The working folder, with a video of 12 frames under each of the NAMES."""
    for name in NAMES:
        shutil.copy(videos[0], tmp_path / name)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def read(folder):
    """Save a text, and read it as a VideoSet."""

    def read(text, name="list.csv", **settings):
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return VideoSet(name, **settings)

    return read


def named(videos):
    """Each video's file name and class name."""
    names = [*videos.classes, None]
    return [(os.path.basename(video.path), names[video.label]) for video in videos]


def column(videos, key):
    return [video.columns[key] for video in videos]
