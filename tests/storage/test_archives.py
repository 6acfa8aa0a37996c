"""Rows from archives, patterns and sequences of tables."""

import gzip
import os
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

import dali_lifecycle as dl
from dali_lifecycle.video.storage import archives

from ..clips import ids
from .conftest import write_tar


@pytest.fixture
def one(videos):
    return Path(videos[1])


def test_members_that_share_a_stem_are_one_row(one, tmp_path):
    shard = write_tar(tmp_path / "a.tar", {
        "x/a.mp4": one, "x/a.cls": "3\n", "x/a.txt": "\ufeffA café.\n",
        "x/a.json": {"score": 0.5, "path": "elsewhere"}, "x/._a.mp4": b"Finder",
        "v1.2.json": {"score": 2}, "v1.2.mp4": one, "v1.2.cls": "1", "README.txt": "Hello",
    })  # fmt: skip
    videos = dl.VideoSet(shard)
    assert [(v.path, v.label) for v in videos] == [
        (f"{shard}/x/a.mp4", 3),
        (f"{shard}/v1.2.mp4", 1),
    ]
    columns = {"caption": "txt", "score": "score", "key": "__key__", "origin": "json.path"}
    assert [video.columns for video in dl.VideoSet(shard, columns=columns)] == [
        {"caption": "A café.", "score": 0.5, "key": "x/a", "origin": "elsewhere"},
        {"caption": "", "score": 2.0, "key": "v1.2", "origin": ""},
    ]


def test_a_label_belongs_to_a_video_that_has_a_text_of_its_own_name(one, tmp_path, caplog):
    members = {"0.rgb.mp4": one, "0.rgb.json": {"x": 1}, "0.cls": "4", "1.gif": one, "1.cls": "2"}
    (video,) = dl.VideoSet(write_tar(tmp_path / "a.tar", members))
    assert video.label == 4
    assert "1 labels or texts have no video" in caplog.text and "a.tar/1.cls" in caplog.text


def test_a_row_with_two_videos_needs_a_choice(one, tmp_path):
    shard = write_tar(tmp_path / "a.tar", {"a.left.mp4": one, "a.right.mp4": one, "a.cls": "0"})
    with pytest.raises(dl.ListError, match=r'a\.tar/a has the videos.*"path": "left\.mp4"'):
        dl.VideoSet(shard)
    assert dl.VideoSet(shard, columns={"path": "right.mp4"}).files == [f"{shard}/a.right.mp4"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [("a.json", "{'a': 1}", "not valid JSON"), ("a.txt", b"caf\xe9", "encoding=")],
)
def test_a_bad_text_is_named(one, tmp_path, name, content, cause):
    with pytest.raises(dl.ListError, match=rf"a\.tar/{name} .*{cause}"):
        dl.VideoSet(write_tar(tmp_path / "a.tar", {"a.mp4": one, name: content}))


def test_an_archive_has_a_table_as_a_folder_has(one, tmp_path):
    members = {"d/metadata.csv": "file_name,label\nv/a.mp4,cat\n", "d/v/a.mp4": one}
    shard = write_tar(tmp_path / "a.tar", members)
    videos = dl.VideoSet(shard, columns={"path": "file_name", "label": "label"})
    assert (videos.files, videos.classes) == ([f"{shard}/d/v/a.mp4"], ["cat"])
    assert dl.VideoSet(["d/v/a.mp4"], root=shard).files == videos.files


def test_links_in_a_tar_lead_only_to_its_members(one, tmp_path):
    shutil.copy(one, tmp_path / "a.mp4")
    os.link(tmp_path / "a.mp4", tmp_path / "hard.mp4")
    os.symlink("a.mp4", tmp_path / "soft.mp4")
    os.symlink(one, tmp_path / "out.mp4")
    names = ["a.mp4", "hard.mp4", "soft.mp4", "out.mp4"]
    subprocess.run(["tar", "-cf", "a.tar", *names], cwd=tmp_path, check=True)
    videos = dl.VideoSet(tmp_path / "a.tar", skip_bad=True)
    assert len(videos) == 3 and videos.skipped[0].path.endswith("out.mp4")


def test_patterns_are_sorted_and_sequences_keep_their_order(videos, tmp_path):
    for number in range(3):
        (tmp_path / f"part-{number}.csv").write_text(f"path,n\n{videos[number]},{number / 2:g}\n")
    read = lambda given: dl.VideoSet(given, columns={"path": "path", "n": "n"})  # noqa: E731
    for pattern in ("part-*.csv", "part-{2,0,1}.csv", "part-{0..2}.csv", "**/part-?.csv"):
        assert read(tmp_path / pattern).files == videos[:3]
    joined = read([tmp_path / "part-2.csv", tmp_path / "part-[01].csv"])
    assert [video.columns["n"] for video in joined] == [1, 0, 0.5]
    assert joined.column_types == {"n": float}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("b-*.tar", "No file matches"),
        ("a-{0..1}.tar", r'a-1\.tar" does not exist'),
        ("a-{0..99999999999}.tar", "limit of 1,000,000"),
        (["a-0.tar", "a.tarr"], r"videos\[1\] is not"),
        (["a-0.tar", "a.mp4"], "is an archive, not a video"),
        (".", r"pass a pattern such as .*\*\.tar"),
    ],
)
def test_a_wrong_pattern_or_sequence(one, tmp_path, monkeypatch, given, message):
    monkeypatch.chdir(tmp_path)
    write_tar("a-0.tar", {"a.mp4": one})
    with pytest.raises(dl.LifecycleError, match=message):
        dl.VideoSet(given)


def test_a_name_that_exists_is_no_pattern_and_a_folder_is_no_archive(one, tmp_path):
    folder = tmp_path / "{a,b} [1].tar"
    folder.mkdir()
    assert [shutil.copy(one, folder)] == dl.VideoSet(folder).files


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("a.tar.gz", gzip.compress, "compressed as a whole.*gunzip"),
        ("a.tar", gzip.compress, "compressed as a whole.*gunzip"),
        ("a.tar", lambda data: data[:1000], "cut off"),
        ("a.tar", lambda data: data[: data.index(b"b.ts")], "cut off"),
        ("a.tar", lambda data: data.replace(b"b.ts", b"x.ts"), "damaged"),
        ("a.tar", lambda data: data + data, "data follows its end"),
        ("a.zip", bytes, "not a zip file"),
        ("shard", bytes, "name of an archive"),
        ("a.ts", bytes, "is an archive, not a video"),
    ],
)
def test_an_archive_that_cannot_be_read_in_place(originals, tmp_path, name, change, message):
    video = originals / "dog/d.ts"
    whole = Path(write_tar(tmp_path / "whole.tar", {"a.ts": video, "b.ts": video})).read_bytes()
    (tmp_path / name).write_bytes(change(whole))
    with pytest.raises(dl.LifecycleError, match=message):
        dl.VideoSet(tmp_path / name, skip_bad=True)


def test_members_that_cannot_be_read_are_skipped_with_the_fix(one, tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MOST_INFLATED_BYTES", 100)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for number, method in enumerate(
            (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA)
        ):
            archive.write(one, f"{number}.mp4", method)
    rows = [*(f"a.zip/{number}.mp4" for number in range(4)), "b.zip/0.mp4"]
    causes = [entry.cause for entry in dl.VideoSet(rows, root=tmp_path, skip_bad=True).skipped]
    wanted = ["past the limit", "not deflated. Pack", "not exist in its", "archive that does not"]
    assert all(part in cause for part, cause in zip(wanted, causes, strict=True))


def test_an_archive_is_listed_and_scanned_once(one, tmp_path, scanned, monkeypatch):
    shard = write_tar(tmp_path / "a.tar", {"a.mp4": one})
    first = dl.VideoSet(shard)
    monkeypatch.setattr("tarfile.open", None)
    assert list(dl.VideoSet(shard)) == list(first) and len(scanned) == 1


def test_a_shard_that_is_packed_again_during_a_run(videos, tmp_path, manager):
    a, b = map(Path, videos[:2])
    shard = write_tar(tmp_path / "a.tar", {"a.mp4": a, "b.mp4": b, "a.cls": "0"})
    loader = manager.add("data", dl.VideoSource(shard, frames=2, batch_size=2))
    write_tar(shard, {"b.mp4": b, "a.mp4": a, "a.cls": "1"})
    with pytest.raises(dl.VideoError, match="other labels"):
        loader.run()
    write_tar(shard, {"b.mp4": b, "a.mp4": a, "a.cls": "0"})
    assert ids(loader.run()) == [0, 1]


@pytest.mark.parametrize("columns", [None, {"path": "video"}])
@pytest.mark.parametrize("in_dict", [False, True])
def test_videos_inside_parquet_are_told_how_to_come_out(one, tmp_path, columns, in_dict):
    pandas = pytest.importorskip("pandas")
    cell = {"bytes": one.read_bytes(), "path": "a.mp4"} if in_dict else one.read_bytes()
    pandas.DataFrame({"video": [cell], "label": [0]}).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(dl.ListError, match=r"'video' holds videos.*open_video"):
        dl.VideoSet(tmp_path / "a.parquet", columns=columns)


def test_a_message_names_its_row_in_a_long_table(one, tmp_path):
    rows = [f"{'gone.mp4' if number in (1500, 2400) else one},0\n" for number in range(2500)]
    (tmp_path / "a.csv").write_text("".join(rows))
    with pytest.raises(dl.VideoError, match=r"(?s)line 1501: .*line 2401: "):
        dl.VideoSet(tmp_path / "a.csv")
