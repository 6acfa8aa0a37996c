"""Lists, folders and arguments as people write them."""

import os
from pathlib import Path

import numpy as np
import pytest
from nvidia.dali import types

import dali_lifecycle as dl
from dali_lifecycle import fn

from .. import clips
from .graphs import arrays, reading, run


@pytest.fixture
def listed(tmp_path, monkeypatch):
    """A pipeline that reads a list with this text."""
    monkeypatch.chdir(tmp_path)
    clips.write(tmp_path / "my clip 2.mp4", 3)

    def pipeline(text, encoding="utf-8", **arguments):
        Path("list.txt").write_bytes(text.encode(encoding))
        return reading(None, 2, file_list=Path("list.txt"), **arguments)

    return pipeline


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("my clip 2.mp4 3 4 12", "utf-8"),
        ('# path label start end\r\n\r\n "my clip 2.mp4"\t3\t4\t12 \r\n', "utf-8-sig"),
        ("my clip 2.mp4 3.0 4.0 12.0\n", "utf-16"),
        ("my clip 2.mp4 3.000000e+00 4.000000e+00 1.200000e+01\n", "utf-8"),
        ("my clip 2.mp4 3 4 12 # take 2\n", "utf-8"),
        ("my clip 2.mp4 3 4 playing guitar\n", "utf-8"),
    ],
)
def test_an_untidy_list(listed, text, encoding):
    assert run(listed(text, encoding, file_list_frame_num=True), 1) == [(3, 4), (3, 8)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("my clip 2.mp4 3\nmy clip 2.mp4 cat", "list.txt line 2.*label a whole number"),
        ("my clip 2.mp4,3", "line 1.*Separate them by spaces"),
        ("my clip 2.mp4 -1", "line 1.*whole number from 0"),
        ("my clip 2.mp4 3 0 12", "line 1: 0 to 12 means frames 0 to 360.*file_list_frame_num"),
        ("my clip 2.mp4 3 0 00:10", "line 1.*is not a path, a label"),
        ("my clip 2.mp4 3 0 1e999", "line 1.*no range within the 12 frames"),
        ("my clip 2.mp4 3 0 0", "no videos. A line with an equal start and end"),
    ],
)
def test_a_faulty_list(listed, text, message):
    with pytest.raises(dl.ListError, match=message):
        listed(text)


def test_seconds_in_a_video_of_variable_rate(listed, tmp_path):
    clips.write(tmp_path / "v.mp4", 0, 6, rate=10, ticks=[0, 1, 2, 10, 20, 21])
    for outwards, expected in ((False, [3]), (True, [2, 3, 4])):
        arguments = {"sequence_length": 1, "file_list_include_preceding_frame": outwards}
        pipeline = listed("v.mp4 0 0.5 2.05", **arguments)
        starts = [int(each[0]) for _ in range(2) for each in arrays(pipeline.run()[2])]
        assert starts[: pipeline.epoch_size("Reader")] == expected


def test_unreadable_and_short_videos(tmp_path, caplog):
    (tmp_path / "bad.mp4").write_text("no video")
    files = [
        tmp_path / "bad.mp4",
        clips.write(tmp_path / "short.mp4", 1, 3),
        clips.write(tmp_path / "good.mp4", 2, 4),
    ]
    with pytest.raises(dl.VideoError, match=r"(?s)bad\.mp4.*skip_bad=True.*working folder"):
        reading(files)
    for _ in range(2):
        assert run(reading(files, 1, skip_bad=True), 2) == [(2, 0)] * 2
    assert caplog.text.count("1 of 2 videos have fewer than 4 frames") == 1


def test_a_folder_with_other_files_and_a_new_video(tmp_path, caplog):
    clips.write(tmp_path / "b/1.mp4")
    (tmp_path / "b/.DS_Store").write_text("x")
    (tmp_path / "b/notes.txt").write_text("x")

    def size():
        return reading(None, file_root=tmp_path, enable_frame_num=False).epoch_size("Reader")

    assert size() == 3
    assert "1 files in file_root are not named like videos" in caplog.text
    clips.write(tmp_path / "b/2.mp4")
    os.utime(tmp_path / "b", ns=(1, 1))
    assert size() == 6


def test_arguments_of_other_types(videos):
    files, labels = np.array(videos[4:6]), np.array([4, 5])
    pipeline = reading(files, labels=labels, step=types.Constant(8), stride=None, seed=-1)
    assert run(pipeline, 1) == [(4, 0), (4, 8), (5, 0), (5, 8)]
    pipeline = reading(files, labels=["4", 5.0], sequence_length=4.0, step=8.9, shard_id="0")
    assert run(pipeline, 1) == [(4, 0), (4, 8), (5, 0), (5, 8)]


def test_a_list_among_the_filenames_is_no_video(videos, tmp_path):
    (tmp_path / "list.txt").write_text(f"{videos[0]} 0\n{videos[1]} 1\n")
    with pytest.raises(dl.VideoError, match=r'list\.txt" is not a video'):
        reading([tmp_path / "list.txt"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"shuffle_after_epoch": True}, "does not support the argument shuffle_after_epoch"),
        ({"resize_x": 64}, "resize_x. Call video_resize"),
        ({"step": 0}, "step=0"),
        ({"sequence_length": None}, "sequence_length must be a whole number"),
        ({"sequence_length": 13}, "spans 13 frames, and the longest video or range has 12"),
        ({"labels": ["cat", "dog"]}, "label must be a whole number.*not 'cat'"),
        ({"labels": [0, 2**31]}, "to 2,147,483,647, not 2147483648"),
        ({"filenames": [1, 2]}, "filenames takes paths"),
        ({"dtype": types.FLOAT16}, "dtype must be one of"),
        ({"device": "mixed"}, "device must be one of gpu, cpu"),
        ({"num_shards": 7}, "6 sequences, fewer than the requested number of shards"),
    ],
)
def test_arguments_that_cannot_work(videos, arguments, message):
    with pytest.raises(dl.ConfigurationError, match=message):
        fn.readers.video(**{"filenames": videos[:2], "sequence_length": 4} | arguments)


def test_a_batch_past_the_limit(videos):
    with pytest.raises(dl.ConfigurationError, match="The limits are"):
        reading(videos[:2], sequence_length=10**8, pad_sequences=True).build()


@pytest.mark.parametrize(
    "resize",
    [
        {"resize_x": np.nan},
        {"resize_shorter": np.inf},
        {"size": (8, 1e12)},
        {"size": np.array([8, np.nan], np.float32)},
        {"roi_start": (0, np.nan), "roi_end": (4, 4), "size": 8},
    ],
)
def test_a_size_that_is_no_number_is_refused(videos, resize):
    with pytest.raises(dl.ConfigurationError, match=f"{next(iter(resize))} must be finite"):
        reading(videos, reader=fn.readers.video_resize, **resize)


def test_an_endless_max_size_is_no_limit(videos):
    pipeline = reading(videos, reader=fn.readers.video_resize, size=8, max_size=np.inf)
    assert arrays(pipeline.run()[0])[0].shape == (4, 8, 8, 3)
