"""`VideoSet([a, b])`."""

import pickle
import shutil
from pathlib import Path

import pytest
from PIL import Image

import dali_lifecycle as dl

from .. import clips
from ..support import plain


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch, videos):
    """The folders a and b, with the videos 0 to 3."""
    monkeypatch.chdir(tmp_path)
    for video, name in zip(videos, ["a/run", "a/walk", "b/jump", "b/walk"], strict=False):
        Path(name).mkdir(parents=True)
        shutil.copy(video, f"{name}/1.mp4")


def named(videos):
    return [videos.classes[video.label] if video.label >= 0 else None for video in videos]


def with_cells(path, **cells):
    keys = {key: key for key in ("path", *cells)}
    return dl.VideoSet([{"path": path, **cells}], columns=keys)


@pytest.mark.parametrize(
    "parts",
    [
        lambda: ["a", Path("b")],
        lambda: (dl.VideoSet("a"), "b"),
        lambda: map(Path, "ab"),
        lambda: map(dl.VideoSet, "ab"),
        lambda: ["a", dl.VideoSet("b")],
        lambda: [dl.VideoSet(["a"]), dl.VideoSet([dl.VideoSet("b")])],
        lambda: pickle.loads(pickle.dumps(dl.VideoSet(["a", "b"]))),
    ],
)
def test_sets_are_joined_in_order_and_their_classes_by_name(manager, parts):
    source = dl.VideoSource(parts(), frames=1, batch_size=4)
    assert source.classes == ["run", "walk", "jump"]
    batch = manager.add("data", source).run()
    assert clips.ids(batch) == batch["index"].tolist() == [0, 1, 2, 3]
    assert batch["label"].tolist() == [0, 1, 2, 1]
    assert source.videos[-1] is source.videos[3]


def test_the_arguments_apply_to_each_folder(tmp_path, monkeypatch):
    with pytest.raises(dl.ConfigurationError, match="classes= would have no effect"):
        dl.VideoSet(["a", dl.VideoSet("b")], classes=["jump", "run", "walk"])
    with pytest.raises(dl.ConfigurationError, match="describes one collection"):
        dl.VideoSet(["a", "b"], index="a.index")
    monkeypatch.chdir("a")
    videos = dl.VideoSet(["a", "b"], root=tmp_path, classes=["walk", "sit", "jump", "run"])
    assert [video.label for video in videos] == [3, 0, 2, 0]


def test_rows_count_the_skipped_ones_and_keep_their_segments(videos):
    rows = [("gone.mp4", "run", 0, 2), (videos[4], "sit", 3, 8)]
    part = dl.VideoSet(rows, segments="frames", skip_bad=True)
    joined = dl.VideoSet([part, "a", part, videos[5]])
    assert [entry.row for entry in joined.skipped] == [0, 4]
    assert [video.row for video in joined] == [1, 2, 3, 5, 6]
    assert all(joined.files[video.row] == video.path for video in joined)
    assert named(joined) == ["sit", "run", "walk", "sit", None]
    assert joined[3].segment == range(3, 8) and part[0].row == 1


def test_a_joined_set_resumes_and_refuses_the_state_of_another_order():
    def loader(manager, parts):
        return manager.add("data", dl.VideoSource(parts, frames=2, batch_size=1, shuffle=True))

    with dl.PipelineManager() as first, dl.PipelineManager() as second:
        a, b = loader(first, ["a", "b"]), loader(second, [dl.VideoSet("a"), "b"])
        a.run()
        b.load_state_dict(state := a.state_dict())
        assert plain(list(b)) == plain([a.run() for _ in range(3)])
    with dl.PipelineManager() as third, pytest.raises(dl.StateError, match="list order"):
        loader(third, ["b", "a"]).load_state_dict(state)


def test_plain_numbers_need_names(videos):
    numbered = dl.VideoSet([(videos[0], 1), (videos[1], 0)])
    for other in ("a", dl.VideoSet([(videos[2], 1)])):
        with pytest.raises(dl.ConfigurationError, match=r"videos\[0\] are plain numbers"):
            dl.VideoSet([numbered, other])
    agreeing = dl.VideoSet([numbered, dl.VideoSet(numbered[:1]), videos[2]])
    assert [video.label for video in agreeing] == [1, 0, 1, -1]
    given = dl.VideoSet([(videos[0], 1)], classes=["sit", "run"])
    assert named(dl.VideoSet(["a", given])) == ["run", "walk", "run"]


def test_classes_that_differ_in_spelling(videos):
    rows = [(videos[0], "Walk")]
    with pytest.raises(dl.ConfigurationError, match="differ only in spelling"):
        dl.VideoSet(["a", dl.VideoSet(rows)])
    assert dl.VideoSet(["a", dl.VideoSet(rows, classes=["walk"])]).classes == ["run", "walk"]
    assert named(dl.VideoSet(["a", dl.VideoSet(rows, classes=["walk", "Walk"])]))[-1] == "Walk"


def test_one_label_becomes_one_of_several(videos):
    several = dl.VideoSet([(videos[0], "jump;walk")], multi_label=";")
    joined = dl.VideoSet(["a", several, videos[1]])
    assert joined.multi_label and [video.label for video in joined] == [(0,), (1,), (1, 2), ()]


def test_columns_go_by_key(manager, videos):
    parts = [with_cells(videos[0], score=1, text="x"), with_cells(videos[1], text="y", score=0.5)]
    batch = manager.add("data", dl.VideoSource(parts, frames=1, batch_size=2)).run()
    assert (batch["score"].tolist(), batch["text"]) == ([1, 0.5], ["x", "y"])


@pytest.mark.parametrize("cells", [{}, {"pose": "x"}, {"pose": [1]}, {"pose": [1, 2], "n": 1}])
def test_other_columns_are_refused(videos, cells):
    with pytest.raises(dl.ConfigurationError, match=r"'pose': 'list of shape \(2,\)'.*videos\[1\]"):
        dl.VideoSet([with_cells(videos[0], pose=[3, 4]), with_cells(videos[1], **cells)])


def test_rows_cannot_be_joined_to_a_set(videos):
    with pytest.raises(dl.ConfigurationError, match=r"videos\[0\] is a tuple"):
        dl.VideoSet([(videos[0], 1), dl.VideoSet("a")])


def test_a_folder_with_images_is_one_video_or_ambiguous():
    for folder in ("a", "b/jump"):
        Image.new("RGB", (16, 16)).save(f"{folder}/1.png")
    assert [video.frames for video in dl.VideoSet(["b/jump"])] == [1]
    with pytest.raises(dl.ConfigurationError, match="both videos and images"):
        dl.VideoSet(["a", "b"])
    assert len(dl.VideoSet([dl.VideoSet("a"), "b"])) == 4
    assert [video.frames for video in dl.VideoSet([("a", 0)])] == [1]
