"""The reader in users' graphs, driven by DALI alone."""

import gc
import importlib
import itertools
import json
import os
import threading
import weakref

import numpy as np
import nvidia.dali
import pytest
import torch
from nvidia.dali import Pipeline, pipeline_def, types
from nvidia.dali.plugin.pytorch import DALIGenericIterator, LastBatchPolicy

import dali_lifecycle as dl
from dali_lifecycle import fn, ops
from dali_lifecycle.pipelines.reader import feed
from dali_lifecycle.pipelines.reader.sequences import Sequences

from .. import clips
from ..support import ROOT, resources, script, settles_to
from .graphs import (
    DEVICE,
    DEVICE_ID,
    EXECUTORS,
    arrays,
    checked,
    every_sequence,
    reading,
    run,
    stamps,
)


def test_every_other_name_is_dalis():
    ours = {
        "fn": {"experimental", "readers", "video_reader", "video_reader_resize"},
        "fn.readers": {"video", "video_resize"},
        "ops": {"experimental", "readers", "VideoReader", "VideoReaderResize"},
        "ops.readers": {"Video", "VideoResize"},
    }
    for path, names in ours.items():
        module, dalis = (
            importlib.import_module(f"{package}.{path}")
            for package in ("dali_lifecycle", "nvidia.dali")
        )
        public = [name for name in dir(dalis) if not name.startswith("_")]
        assert sorted(dir(module)) == public
        assert {n for n in public if getattr(module, n) is not getattr(dalis, n)} == names
    assert dl.fn.video_reader is fn.readers.video and dl.ops.VideoReader is ops.readers.Video


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("dtype", [types.UINT8, types.FLOAT])
def test_executors(videos, either_size, executor, dtype):
    pipeline = reading(videos[:4], settings=EXECUTORS[executor], dtype=dtype)
    assert pipeline.epoch_size() == {"Reader": 12}
    assert run(pipeline, 6) == every_sequence(4) * 2
    frames = pipeline.run()[0]
    assert (frames.dtype, frames.layout(), frames.shape()) == (dtype, "FHWC", [(4, 96, 128, 3)] * 4)


@pytest.mark.parametrize("arguments", [{}, {"normalized": True}, {"sequence_length": 5}])
def test_the_size_of_a_batch_changes_no_value(videos, monkeypatch, arguments):
    def first_batch():
        pipeline = reading(videos[:2], dtype=types.FLOAT, pad_sequences=True, **arguments)
        return np.stack(arrays(pipeline.run()[0]))

    small = first_batch()
    monkeypatch.setattr(feed, "LARGE_BATCH_BYTES", 0)
    assert np.array_equal(first_batch(), small)
    assert small.max() == (1 if "normalized" in arguments else 255)
    assert small[2, 2:].any() == ("sequence_length" not in arguments)


@pytest.mark.gpu
def test_outputs_for_a_stream(videos, either_size):
    pipeline = reading(videos[:4])
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        batches = [checked(*map(arrays, pipeline.run(stream))) for _ in range(3)]
        assert [each for batch in batches for each in batch] == every_sequence(4)


def test_the_class_style(videos, either_size):
    class Clips(Pipeline):
        def __init__(self):
            super().__init__(4, 1, DEVICE_ID, seed=16, exec_async=False, exec_pipelined=False)
            self.reader = ops.VideoReaderResize(
                device=DEVICE, filenames=videos[:4], labels=[], sequence_length=4, initial_fill=16,
                enable_frame_num=True, resize_x=64,
            )  # fmt: skip
            self.flip = ops.Flip(device=DEVICE)

        def define_graph(self):
            frames, labels, starts = self.reader(name="Reader")
            return self.flip(self.flip(frames)), labels, starts

    assert run(Clips(), 3) == every_sequence(4)
    with pytest.raises(dl.ConfigurationError, match="step was given to Video"):
        ops.readers.Video(step=1)(step=2)


def test_a_graph_that_is_defined_outside_its_pipeline_and_uses_one_output(videos, either_size):
    for output in (0, 1):
        pipeline = Pipeline(3, 1, DEVICE_ID)
        nodes = fn.readers.video(
            device=DEVICE, filenames=videos[5:6], labels=[7], sequence_length=4
        )
        pipeline.set_outputs(nodes[output])
        found = arrays(pipeline.run()[0])[1]
        assert found.tolist() == [7] if output else stamps(found)[0] == (5, 4)
        assert list(pipeline.epoch_size().values()) == [3]


def test_frames_that_are_an_output_and_an_input(videos, either_size):
    with Pipeline(2, 1, DEVICE_ID) as pipeline:
        frames = fn.readers.video(device=DEVICE, filenames=videos[1], sequence_length=4)
        pipeline.set_outputs(frames, frames[1:], frames.shape())
    whole, rest, shape = (arrays(output)[1] for output in pipeline.run())
    assert stamps(whole)[1:] == stamps(rest) == [(1, 5), (1, 6), (1, 7)]
    assert shape.tolist() == [4, 96, 128, 3]


def test_conditionals(videos, either_size):
    @pipeline_def(batch_size=6, num_threads=1, device_id=DEVICE_ID, enable_conditionals=True)
    def pipeline():
        frames = fn.readers.video(device=DEVICE, filenames=videos[:2], sequence_length=4)
        chosen = fn.random.coin_flip(dtype=types.BOOL, seed=1)
        if chosen:
            other = ops.readers.Video(device=DEVICE, filenames=videos[2:4], sequence_length=4)
            frames = other()
        return frames, chosen

    frames, chosen = map(arrays, pipeline().run())
    assert 0 < sum(chosen) < 6
    expected = [(v + 2 * c, start) for (v, start), c in zip(every_sequence(2), chosen, strict=True)]
    assert [stamps(each)[0] for each in frames] == expected


def test_two_readers_beside_one_of_dalis(videos, either_size, tmp_path):
    for number in range(5):
        np.save(tmp_path / f"{number}.npy", number)
    with Pipeline(4, 1, DEVICE_ID) as pipeline:
        shared = {"device": DEVICE, "sequence_length": 4, "random_shuffle": True, "seed": 3}
        pipeline.set_outputs(
            fn.readers.video(filenames=videos[:4], name="left", **shared),
            fn.readers.video_resize(filenames=videos[4:8], name="right", size=64, **shared),
            fn.readers.numpy(file_root=str(tmp_path), name="arrays"),
        )
    assert pipeline.epoch_size() == {"left": 12, "right": 12, "arrays": 5}
    assert pipeline.reader_meta("arrays").keys() == pipeline.reader_meta("left").keys()
    for batch in range(4):
        left, right, numbers = map(arrays, pipeline.run())
        firsts = [[stamps(each)[0] for each in side] for side in (left, right)]
        assert [(video + 4, start) for video, start in firsts[0]] == firsts[1]
        assert numbers == [(4 * batch + row) % 5 for row in range(4)]


@pytest.mark.parametrize("seed", [None, 5])
def test_random_operators_draw_as_they_do_after_one_of_dalis_readers(videos, seed):
    def draws(reader):
        with Pipeline(4, 1, DEVICE_ID, seed=3) as pipeline:
            first = fn.random.uniform()
            frames, labels = reader()
            pipeline.set_outputs(first, labels, fn.random.normal(), frames, fn.random.uniform())
        return [arrays(output) for output in pipeline.run()[::2]]

    source = {"filenames": videos[:2], "labels": [], "sequence_length": 4, "device": DEVICE}
    found = draws(lambda: fn.readers.video(**source, seed=seed))
    assert found == draws(lambda: fn.readers.file(files=videos, seed=seed))


def test_sizes_for_each_sample_go_to_dalis_resize(videos, either_size):
    with Pipeline(3, 1, DEVICE_ID) as pipeline:
        side = fn.external_source(lambda: np.float32([48, 72, 96]))
        pipeline.set_outputs(
            fn.readers.video_resize(
                device=DEVICE, filenames=videos[2], sequence_length=4, resize_shorter=side
            )
        )
    frames = arrays(pipeline.run()[0])
    assert [each.shape[1:3] for each in frames] == [(48, 64), (72, 96), (96, 128)]
    assert [stamps(each)[0] for each in frames] == [(2, 0), (2, 4), (2, 8)]


def test_any_container_size_rate_and_rotation(tmp_path, either_size):
    files = [
        clips.write(tmp_path / "a.webm", 0, 4, (160, 192), codec="libvpx-vp9"),
        clips.write(tmp_path / "b.mp4", 1, 4, turns=1, bt709=True),
        clips.write(tmp_path / "c.mkv", 2, 4, rate=10, ticks=[0, 1, 5, 6]),
    ]
    frames, labels, starts, times = map(arrays, reading(files, 3, enable_timestamps=True).run())
    assert checked(frames, labels, starts) == [(0, 0), (1, 0), (2, 0)]
    assert [each.shape[1:3] for each in frames] == [(160, 192), (96, 128), (96, 128)]
    assert clips.colour_error(torch.from_numpy(frames[1]).permute(0, 3, 1, 2)) < 5
    assert times[2] == pytest.approx([0, 0.1, 0.5, 0.6])


def test_a_shuffle_is_a_new_permutation_each_epoch_and_follows_the_seeds(videos):
    def two_epochs(settings=(), **arguments):
        return run(reading(videos[:8], 8, settings, random_shuffle=True, **arguments), 6)

    found = two_epochs({"seed": 1})
    assert sorted(found[:24]) == sorted(found[24:]) == every_sequence(8)
    assert found[:24] != found[24:]
    assert two_epochs({"seed": 1}) == found != two_epochs({"seed": 2})
    assert two_epochs({"seed": 1}, seed=5) == two_epochs({"seed": 2}, seed=5) != two_epochs(seed=6)
    assert two_epochs() != two_epochs()


@pytest.mark.parametrize("stick", [False, True])
def test_shuffled_shards_cover_each_epoch_whatever_their_seeds(videos, stick):
    shared = {"random_shuffle": True, "num_shards": 3, "stick_to_shard": stick}
    shards = [run(reading(videos[:4], shard_id=n, seed=n, **shared), 2) for n in range(3)]
    for epoch in (slice(4), slice(4, 8)):
        assert sorted(each for shard in shards for each in shard[epoch]) == every_sequence(4)
    assert all(set(shard[:4]) == set(shard[4:]) for shard in shards) == stick


@pytest.mark.parametrize("executor", ["default", "synchronous", "asynchronous"])
@pytest.mark.parametrize("pad", [False, True])
def test_checkpoints(videos, either_size, executor, pad):
    def pipeline(checkpoint=None):
        settings = {"enable_checkpointing": True, "checkpoint": checkpoint, **EXECUTORS[executor]}
        shards = {"num_shards": 2, "shard_id": 1, "pad_last_batch": pad}
        return reading(videos[:3], 2, settings, random_shuffle=True, **shards)

    first = pipeline()
    for batches in (0, 1, 5):
        run(first, batches)
        restored = pipeline(first.checkpoint())
        assert run(restored, 3) == run(first, 3)


def test_a_checkpoint_of_version_1_means_the_same_sequences(videos):
    sample = json.loads((ROOT / "tests/samples/reader-checkpoint-v1.json").read_text())
    settings = {"enable_checkpointing": True, "seed": 7}
    pipeline = reading(videos[:3], 2, settings, random_shuffle=True, num_shards=2)
    run(pipeline, 3)
    # The rest of a checkpoint is DALI's, and holds for one of its releases.
    assert json.dumps(sample["state"]).encode() in pipeline.checkpoint()
    assert list(map(list, run(pipeline, 4))) == sample["next"]


def test_the_checkpoint_of_another_reader(videos):
    with Pipeline(1, 1, None, enable_checkpointing=True) as other:
        other.set_outputs(fn.readers.file(files=videos)[1])
    settings = {"enable_checkpointing": True, "checkpoint": other.checkpoint()}
    with pytest.raises(dl.StateError, match="DALI's own video reader"):
        reading(videos[:2], settings=settings).build()


@pytest.mark.parametrize("executor", ["default", "synchronous"])
def test_dalis_iterator(videos, either_size, executor):
    iterator = DALIGenericIterator(
        reading(videos[:3], settings=EXECUTORS[executor], pad_last_batch=True), list("abc"),
        reader_name="Reader", last_batch_policy=LastBatchPolicy.PARTIAL, auto_reset=True,
    )  # fmt: skip
    batches = [batch for _ in range(2) for (batch,) in iterator]
    del iterator
    assert [each for batch in batches for each in checked(*batch.values())] == every_sequence(3) * 2


def test_a_dropped_pipeline_ends_its_threads_without_the_collector(videos, either_size):
    run(reading(videos[:4]), 1)
    before = resources()
    gc.disable()
    try:
        pipeline = reading(videos[:4])
        outputs, alive = pipeline.run(), weakref.ref(pipeline)
        del pipeline
        assert alive() is None and settles_to(before)
    finally:
        gc.enable()
    assert checked(*map(arrays, outputs)) == every_sequence(2)[:4]


def test_the_collector_may_end_a_pipeline_on_one_of_its_own_threads(videos, monkeypatch):
    run(reading(videos[:4]), 1)
    before, plan, calls, has_run = resources(), Sequences.plan, itertools.count(), threading.Event()

    def plan_and_drop(*given):
        if next(calls) == 1 and has_run.wait(10):
            owners.clear()
        return plan(*given)

    monkeypatch.setattr(feed, "LARGE_BATCH_BYTES", 0)
    monkeypatch.setattr(Sequences, "plan", plan_and_drop)
    owners = [reading(videos[:4])]
    owners[0].run()
    has_run.set()
    assert settles_to(before) and not owners


@pytest.mark.slow
def test_a_script_ends_with_a_live_pipeline(videos):
    code = """
        import sys
        from tests.reader.graphs import reading

        pipeline = reading(sys.argv[1:])
        outputs = pipeline.run()
    """
    assert "Traceback" not in script(code, *videos[:4]).stderr


def test_a_damaged_sequence_raises_in_its_turn_or_is_replaced(damaged, either_size):
    pipeline = reading([damaged], 1, sequence_length=10)
    assert [stamps(arrays(pipeline.run()[0])[0])[0] for _ in range(2)] == [(1, 0), (1, 10)]
    with pytest.raises(dl.VideoError, match=r"damaged\.mp4"):
        pipeline.run()
    frames, _, starts = map(arrays, reading([damaged], sequence_length=10, skip_bad=True).run())
    starts = [int(start[0]) for start in starts]
    assert starts in ([0, 10, other, 30] for other in (0, 10, 30))
    assert list(map(stamps, frames)) == [[(1, start + n) for n in range(10)] for start in starts]


def test_a_damaged_sequence_among_other_sizes_is_the_only_one_replaced(damaged, long_video):
    pipeline = reading([long_video, damaged], 7, sequence_length=10, step=20, skip_bad=True)
    *good, last = [stamps(each)[0] for each in arrays(pipeline.run()[0])]
    assert good == [*((7, start) for start in range(0, 100, 20)), (1, 0)] and last in good


def test_a_collection_is_indexed_once_until_a_file_changes(tmp_path, monkeypatch):
    files = [clips.write(tmp_path / f"{number}.mp4", number) for number in range(2)]
    assert reading(files).epoch_size("Reader") == 6
    with monkeypatch.context() as patch:
        patch.setattr(dl.VideoSet, "__init__", None)
        assert reading(files, step=2).epoch_size("Reader") == 10
    clips.write(tmp_path / "1.mp4", 1, 20)
    os.utime(files[1], ns=(1, 1))
    assert reading(files).epoch_size("Reader") == 8


def test_the_reader_knows_each_of_dalis_arguments():
    def complaint(name):
        with pytest.raises(dl.ConfigurationError) as caught:  # No video is given.
            fn.readers.video_resize(**{name: 1})
        return str(caught.value)

    names = [*nvidia.dali.backend.GetSchema("readers__VideoResize").GetArgumentNames(), "strid"]
    assert [name for name in names if "does not support" in complaint(name)] == ["strid"]
