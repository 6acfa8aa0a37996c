"""Lists and folders as people have them."""

import os
import shutil

import numpy as np
import pytest
import torch

import dali_lifecycle as dl
from dali_lifecycle.video.manifest.row import MAX_ROWS

from ..clips import ids

PATHS = ["Run/a.mp4", "Jump/b c.mp4", "Run/é, d.mp4"]
A, B, C = PATHS
CLEAN = f"{A} 1\n{B} 0\n{C} 1\n"
TABLE = f'{A},1\n{B},0\n"{C}",1\n'


@pytest.fixture
def folder(tmp_path, videos):
    for path, video in zip(PATHS, videos, strict=False):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        shutil.copy(video, tmp_path / path)
    return tmp_path


def read(videos, **settings):
    """The videos that an epoch shows, their labels, and the class names."""
    source = dl.VideoSource(videos, frames=1, batch_size=8, **settings)
    with dl.PipelineManager("cpu") as manager:
        batch = manager.add("data", source).run()
    return ids(batch), batch["label"].tolist(), source.classes


def saved(folder, text, name="list.csv"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / name


NUMBERED = {
    "spaces": CLEAN,
    "commas": TABLE,
    "tabs": f"{A}\t1\n{B}\t0\n{C}\t1",
    "semicolons": f"{A};1\n{B};0\n{C};1\n",
    "header": "path,label\n" + TABLE,
    "spaced header": "path label\n" + CLEAN,
    "all quoted": f'"Video","Class"\n"{A}","1"\n"{B}","0"\n"{C}","1"\n',
    "padded": f' {A} , 1 \n {B} , 0\n "{C}", 1\n',
    "label first": f'label,video\n1,{A}\n0,{B}\n1,"{C}"\n',
    "extra columns": f"id;file;split;label;x\n7;{A};train;1;y\n8;{B};val;0;\n9;{C};val;1;z\n",
    "row numbers": f',path,label\n0,{A},1\n1,{B},0\n2,"{C}",1\n',
    "cells of several lines": f'path,notes,label\n{A},"x\ny\n",1\n{B},5" tall,0\n"{C}",,1\n',
    "title": "Videos for training\n\npath,label\n" + TABLE,
    "title alone": "My clips\n" + CLEAN,
    "comments": f"# made by hand\n\n{A} 1\n  \n#{A} 0\n{B} 0\n{C} 1\n\n",
    "empty rows": TABLE + ",\n,\n",
    "BOM": "\ufeff" + TABLE,
    "UTF-16": TABLE.encode("utf-16"),
    "Windows-1252": TABLE.encode("cp1252"),
    "decomposed accents": TABLE.replace("é", "e\u0301"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": TABLE.replace("\n", "\r"),
    "backslashes": CLEAN.replace("/", "\\"),
    "floats": CLEAN.replace("\n", ".0\n"),
    "decimal commas": f"{A};1,0\n{B};0,0\n{C};1,0\n",
}


@pytest.mark.parametrize("form", NUMBERED)
def test_each_form_reads_as_the_clean_list(folder, form):
    assert read(saved(folder, NUMBERED[form])) == ([0, 1, 2], [1, 0, 1], ["0", "1"])


@pytest.mark.parametrize("separator", [" ", "\t", ";"])
def test_names_as_labels(folder, separator):
    text = f"{A}|run on\n{B}|jump\n{C}|run\xa0on\n".replace("|", separator)
    assert read(saved(folder, text))[1:] == ([1, 0, 1], ["jump", "run on"])
    given = ["run on", "sit", "jump"]
    assert read(saved(folder, text), classes=given)[1:] == ([0, 2, 0], given)


def test_paths_alone(folder):
    listing = saved(folder, "\n".join(PATHS))
    assert read(listing) == ([0, 1, 2], [-1, -1, -1], [])
    assert read(listing, labels="folder")[1:] == ([1, 0, 1], ["Jump", "Run"])


def test_ucf101(folder):
    classes = saved(folder, "1 Jump\r\n2 Run\r\n3 Sit\r\n", "classInd.txt")
    train = saved(folder, f"{A} 2\r\n{B} 1\r\n{C} 2\r\n", "trainlist01.txt")
    test = saved(folder, f"{A}\r\n{B}\r\n{C}\r\n", "testlist01.txt")
    expected = [0, 1, 2], [1, 0, 1], ["Jump", "Run", "Sit"]
    assert read(train, classes=classes) == read(test, classes=classes) == expected


@pytest.mark.parametrize("text", [f"{B} 3 4 6\n", f"end;video;start;label\n6,0;{B};4,0;3\n"])
def test_segments(manager, folder, text):
    source = dl.VideoSource(saved(folder, text), segments="frames", frames=2, batch_size=1)
    batch = manager.add("data", source).run()
    assert (batch["label"].item(), batch["start"].item()) == (3, 4)


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        (f"{A} 1\n{B} 0 2 5\n", {}, "line 2.*segments="),
        (f"{A} 1 5 2\n", {"segments": "frames"}, "line 1.*after the start"),
        (f"{A} 1 0.5 2\n", {"segments": "frames"}, "line 1.*not a start and an end"),
        (f"{A} 1 2\n", {}, "line 1.*not clear"),
        (f"{A} 1\n\n{B} 0.5\n", {}, "line 3.*whole number"),
        (f"{A} 1\n{B} jump\n", {}, "line 2.*is a name"),
        (f"{A} 7\n", {"classes": ["a", "b"]}, "line 1.*not among"),
        (f"path,label\n{A},1\n{C},1\n", {}, "line 3.*quotes"),
        (f'{A},"run\n{B},jump\n{A},"run"\n', {}, "line 1.*not closed"),
        (f"path,label\n{A},1\n,1\n", {}, "line 3.*empty"),
        (f"path,label,label\n{A},1,0\n", {}, "line 1.*two columns"),
        (f"path,id,verb\n{A},1,0\n", {}, "line 1.*not clear"),
        ("nothing to see\n", {}, "line 1.*names a video"),
        (b"PK\x03\x04\x00\x00\x08\x00" + bytes(range(256)), {}, "not a text file"),
        pytest.param("x" * 70_000, {}, "line 1 is longer", id="long line"),
    ],
)
def test_an_ambiguous_list_is_refused_with_the_line(folder, text, settings, message):
    with pytest.raises(dl.ListError, match=f"list.csv.*{message}"):
        read(saved(folder, text), **settings)


def test_a_missing_video_is_named_with_its_line(folder):
    with pytest.raises(dl.VideoError, match=r"list\.csv line 4: .*gone\.mp4.* does not exist"):
        read(saved(folder, CLEAN + "gone.mp4 1\n"))


def test_root_moves_relative_paths(folder):
    (folder / "lists").mkdir()
    assert read(saved(folder / "lists", CLEAN), root=folder)[0] == [0, 1, 2]


def test_sequences(folder):
    rows = [(A, np.int64(2)), [folder / B, torch.tensor(0)], (C, 1.0), A]
    assert read(rows, root=folder) == ([0, 1, 2, 0], [2, 0, 1, -1], ["0", "1", "2"])
    for bad in ([(A, 1, 2)], [(A, [1, 2])], [7], {A, B}, []):
        with pytest.raises(dl.LifecycleError):
            read(bad, root=folder)


def test_a_folder(folder, videos):
    for name in ("Jump/deep/E.MOV", "Run/.hidden.mp4", "Run/._a.mp4", ".trash/a.mp4"):
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copy(videos[3], folder / name)
    (folder / "Run/notes.txt").write_text("not a video")
    (folder / "Run/loop").symlink_to(folder)
    assert read(folder) == ([1, 3, 0, 2], [0, 0, 1, 1], ["Jump", "Run"])
    assert read(folder, classes=["Run", "Sit", "Jump"])[1] == [2, 2, 0, 0]


@pytest.mark.parametrize(
    "splits",
    [
        ["test", "train"],
        ["Train_set", "extra", "val2017"],
        ["holdout", "train"],
        ["k400_train", "k400_val"],
    ],
)
def test_splits_are_not_silently_taken_for_classes(tmp_path, videos, splits):
    for folder in (tmp_path / split / name for split in splits for name in ("cat", "dog")):
        folder.mkdir(parents=True)
        shutil.copy(videos[0], folder)
    with pytest.warns(dl.LifecycleWarning, match=r'look like splits.*labels="folder"'):
        assert dl.VideoSet(tmp_path).classes == splits
    assert dl.VideoSet(tmp_path, labels="folder").classes == ["cat", "dog"]
    assert dl.VideoSet(tmp_path / splits[0]).classes == ["cat", "dog"]
    assert dl.VideoSet(tmp_path, classes=splits).classes == splits


def test_a_train_among_vehicles_is_a_class(folder):
    (folder / "Run").rename(folder / "train")
    assert dl.VideoSet(folder).classes == ["Jump", "train"]


def test_limits_are_refused_without_reading(folder):
    with pytest.raises(dl.ListError, match="limit"):
        read(range(MAX_ROWS + 1))
    os.truncate(saved(folder, CLEAN), 5 * 2**30)
    with pytest.raises(dl.ListError, match="limit"):
        read(folder / "list.csv")
