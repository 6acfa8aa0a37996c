"""With skip_bad, the reader gives another sequence in the place of one that it cannot read."""

import os
import shutil

import pytest
from nvidia.dali import Pipeline

import dali_lifecycle as dl
from dali_lifecycle import fn

from .. import clips
from .graphs import DEVICE, DEVICE_ID, arrays, checked, every_sequence, reading, run, stamps


def copies(videos, folder, count):
    folder.mkdir(exist_ok=True)
    return [str(shutil.copy(videos[n % 26], folder / f"{n:02}.mp4")) for n in range(count)]


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_stand_in_has_its_own_label_numbers_and_times(tmp_path, caplog, shuffle):
    sizes = [(96, 128), (128, 160), (96, 128), (96, 192)]
    files = [clips.write(tmp_path / f"{n}.mp4", n, 12, size) for n, size in enumerate(sizes)]
    settings = {"seed": 1, "random_shuffle": shuffle, "enable_timestamps": True}
    expected = run(reading(files, **settings), 6)
    pipeline = reading(files, skip_bad=True, **settings)
    os.remove(files[1])
    found = []
    for _ in range(6):
        frames, labels, starts, times = map(arrays, pipeline.run())
        found += (batch := checked(frames, labels, starts))
        assert [each.shape[1:3] for each in frames] == [sizes[video] for video, _ in batch]
        assert [round(each[0] * 30) for each in times] == [start for _, start in batch]
    for was, now in zip(expected, found, strict=True):
        assert now[0] != 1 if was[0] == 1 else now == was
    assert caplog.text.count("1.mp4") == 1 and "Other sequences, with their own" in caplog.text
    assert "lack" not in caplog.text.replace(str(tmp_path), "")


def test_a_stand_in_has_its_own_padding(tmp_path):
    files = [clips.write(tmp_path / f"{n}.mp4", n, length) for n, length in enumerate([2, 4])]
    pipeline = reading(files, 2, pad_sequences=True, skip_bad=True)
    os.remove(files[1])
    for frames in arrays(pipeline.run()[0]):
        assert stamps(frames[:2]) == [(0, 0), (0, 1)] and not frames[2:].any()


def test_the_seed_chooses_the_stand_ins_also_after_a_checkpoint(videos, tmp_path):
    files = copies(videos, tmp_path, 8)

    def making(seed, **settings):
        return reading(
            files, 4, {"enable_checkpointing": True, **settings}, seed=seed, skip_bad=True
        )

    first = making(1)
    for path in files[::2]:
        os.remove(path)
    head, checkpoint = run(first, 2), first.checkpoint()
    tail = run(first, 10)
    assert run(making(1, prefetch_queue_depth=1), 12) == head + tail != run(making(2), 12)
    assert run(making(1, checkpoint=checkpoint), 10) == tail
    assert (head + tail)[:24] != (head + tail)[24:]


def test_the_stand_ins_are_the_same_after_a_teardown(manager, videos, damaged, tmp_path):
    files = [videos[0], damaged, *copies(videos, tmp_path, 2)]

    def factory():
        with Pipeline(4, 1, DEVICE_ID) as pipeline:
            outputs = fn.readers.video(
                device=DEVICE, filenames=files, labels=[],
                sequence_length=4, enable_frame_num=True, skip_bad=True,
            )  # fmt: skip
            frames, labels, starts = outputs
            pipeline.set_outputs(frames[:, 0, 0], labels, starts)
        return pipeline

    def epoch(interrupted):
        loader.set_epoch(0)
        found = []
        for batch in loader:
            found += zip(batch["label"][:, 0].tolist(), batch["start"][:, 0].tolist(), strict=True)
            if interrupted:
                loader.teardown()
        return found

    loader = manager.add("data", factory, outputs=["video", "label", "start"])
    assert len(epoch(interrupted=False)) == 19
    os.remove(files[2])
    found = epoch(interrupted=False)
    assert len(found) == 19 and not {(1, 24), (2, 0), (2, 4), (2, 8)} & {*found}
    assert epoch(interrupted=True) == found


@pytest.mark.parametrize("count", [1, 3, 40])
def test_a_mount_that_is_gone_raises_until_it_is_back(videos, tmp_path, count):
    files = copies(videos, tmp_path / "mount", count)
    pipeline = reading(files, 3, skip_bad=True)
    (tmp_path / "mount").rename(tmp_path / "away")
    for _ in range(2):
        with pytest.raises(dl.VideoError, match=f"makes {min(count, 32)} in a row"):
            pipeline.run()
    (tmp_path / "away").rename(tmp_path / "mount")
    assert run(pipeline, min(count, 9)) == every_sequence(min(count, 9))


def test_stand_ins_do_not_hide_32_videos_in_a_row(videos, tmp_path):
    files = copies(videos, tmp_path / "mount", 33) + videos
    pipeline = reading(files, 3, skip_bad=True)
    (tmp_path / "mount").rename(tmp_path / "away")
    for _ in range(31):
        assert min(arrays(pipeline.run()[1])) >= 33
    for _ in range(2):
        with pytest.raises(dl.VideoError, match="makes 32 in a row"):
            pipeline.run()
    (tmp_path / "away").rename(tmp_path / "mount")
    assert [int(label[0]) for label in arrays(pipeline.run()[1])] == [31] * 3


def test_videos_that_were_gone_are_taken_by_the_next_reader(videos, tmp_path):
    files = copies(videos, tmp_path / "mount", 2) + videos[2:4]
    (tmp_path / "mount").rename(tmp_path / "away")
    assert reading(files, skip_bad=True).epoch_size("Reader") == 6
    (tmp_path / "away").rename(tmp_path / "mount")
    assert run(reading(files, skip_bad=True), 3) == every_sequence(4)
