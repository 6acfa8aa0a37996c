"""`VideoSet` and `Video`."""

import pickle

import pytest
import torch

import dali_lifecycle as dl

from .. import clips
from ..support import script


@pytest.fixture
def table(videos):
    rows = [{"file": path, "kind": "ab"[n % 2], "at": [n]} for n, path in enumerate(videos[:4])]
    rows.insert(1, {"file": "gone.mp4", "kind": "c", "at": [9]})
    return dl.VideoSet(rows, columns={"path": "file", "label": "kind", "at": "at"}, skip_bad=True)


def test_a_video_tells_its_facts(tmp_path):
    path = clips.write(tmp_path / "a.mp4", frames=15, size=(96, 128), rate=10, turns=1)
    (video,) = dl.VideoSet([(path, 3, 0.5, 1)], segments="seconds")
    assert (video.row, video.path, video.label, video.columns) == (0, path, 3, {})
    assert (video.frames, video.fps, video.seconds) == (15, 10, 1.5)
    assert (video.height, video.width, video.segment) == (96, 128, range(5, 10))
    assert repr(video) == f"<Video 0: {path!r}, 128x96, frames 5 to 10>"


def test_skipped_rows_keep_their_places(table):
    assert [(video.row, video.columns["at"]) for video in table[:2]] == [(0, [0]), (2, [1])]
    assert (len(table), len(table.files), table.classes) == (4, 5, ["a", "b", "c"])
    assert [(entry.row, entry.cause) for entry in table.skipped] == [(1, "does not exist")]


@pytest.mark.parametrize("stray", ["labels.csv", "all.zip"])
def test_a_stray_table_before_the_videos_is_skipped(videos, tmp_path, stray):
    (tmp_path / stray).write_text("a.mp4,1")
    found = dl.VideoSet([tmp_path / stray, *videos[:2]], skip_bad=True)
    assert [video.row for video in found] == [1, 2]


def test_videos_are_values(table):
    table[0].columns["at"].append(7)
    assert table[0].columns == {"at": [0]}
    copy = pickle.loads(pickle.dumps(table))
    assert list(copy) == list(table) and len({*copy, *table}) == 4
    assert (copy.classes, copy[1].columns) == (table.classes, table[1].columns)


def test_a_set_is_shared_and_not_read_again(table):
    shared = dl.VideoSet(table)
    assert shared[1] == table[1] and shared[1].info is table[1].info
    assert (shared.files, shared.skipped) == (table.files, table.skipped)
    with pytest.raises(dl.ConfigurationError, match="read already, so classes="):
        dl.VideoSet(table, classes=["a", "b"])


def test_some_videos_of_a_set_keep_its_classes(table, videos):
    part = dl.VideoSet(video for video in table if video.label == 1)
    assert (part.files, part.classes) == ([videos[1], videos[3]], ["a", "b", "c"])
    assert [(video.row, video.columns["at"]) for video in part] == [(0, [1]), (1, [3])]
    with pytest.raises(dl.ConfigurationError, match="other classes or columns"):
        dl.VideoSet([*table, *dl.VideoSet(videos[:1])])


def test_reading_needs_no_heavy_library(videos):
    code = f"""
        import sys
        from dali_lifecycle import VideoSet

        VideoSet([{{"path": {videos[0]!r}}}])
        print({{"torch", "nvidia.dali", "pandas", "pyarrow"}} & set(sys.modules))
    """
    assert script(code).stdout.split() == ["set()"]


def test_the_parts_of_a_random_split_are_collections(videos):
    whole = dl.VideoSet([(path, f"class {number}") for number, path in enumerate(videos)])
    parts = torch.utils.data.random_split(whole, [0.5, 0.5], torch.Generator().manual_seed(0))
    for part in [*parts, parts[0] + parts[1]]:
        picked = dl.VideoSet(part)
        assert [video.label for video in picked] == [part[n].label for n in range(len(part))]
        assert picked.classes == whole.classes


def test_a_row_is_the_same_object_each_time(videos):
    found = dl.VideoSet(videos[:3])
    rows = {id(video): video.row for video in found}
    assert [rows[id(video)] for video in (found[2], found[-3], *found[1:2])] == [2, 0, 1]


def test_every_path_may_start_at_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    path = clips.write(tmp_path / "data/a.mp4")
    (tmp_path / "list.csv").write_text("path,label\na.mp4,run\n")
    (tmp_path / "classes.txt").write_text("0 sit\n1 run\n")
    (video,) = dl.VideoSet("~/list.csv", root="~/data", classes="~/classes.txt")
    assert (video.path, video.label) == (path, 1)
    assert dl.VideoSet(["data"], root="~").files == [path]
