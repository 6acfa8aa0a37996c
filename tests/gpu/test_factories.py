"""Users' GPU pipelines. The other tests run on the GPU too, where there is one."""

from functools import partial

import pytest
import torch
from nvidia.dali import Pipeline, fn, ops, pipeline_def, types

import dali_lifecycle as dl

from ..clips import stamps
from ..support import plain

pytestmark = pytest.mark.gpu
READER = {"device": "gpu", "sequence_length": 12, "random_shuffle": True, "initial_fill": 10}
QUIET = {"file_list_include_preceding_frame": False}


@pipeline_def(batch_size=4, num_threads=2, device_id=0)
def augmented(files, reader=partial(fn.readers.video, **QUIET)):  # noqa: B008
    frames, label = reader(filenames=files, labels=list(range(len(files))), **READER)
    return frames, fn.random_resized_crop(frames, size=32), label.gpu(), fn.random.uniform()


class ClassStyle(Pipeline):
    def __init__(self, files):
        super().__init__(4, 2, 0, seed=16, exec_async=False, exec_pipelined=False)
        self.reader = ops.readers.Video(
            filenames=files, labels=[], dtype=types.FLOAT, **READER, **QUIET
        )

    def define_graph(self):
        return self.reader(name="Reader")


KINDS = {
    "default": augmented,
    "static executor": partial(augmented, exec_dynamic=False),
    "separated queues": partial(augmented, prefetch_queue_depth={"cpu_size": 3, "gpu_size": 2}),
    "experimental reader": partial(augmented, reader=fn.experimental.readers.video),
    "class style": ClassStyle,
}


@pytest.mark.parametrize("kind", KINDS)
def test_epochs_are_exact_and_teardowns_invisible(manager, videos, kind):
    loader = manager.add("data", partial(KINDS[kind], videos[:10]))
    epochs = [list(loader), list(loader)]
    orders = [
        [stamps(clip.permute(0, 3, 1, 2))[0][0] for batch in epoch for clip in batch[0]]
        for epoch in epochs
    ]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(10)) and orders[0] != orders[1]
    loader.set_epoch(1)
    for batch, expected in zip(loader, epochs[1], strict=True):
        assert batch[0].is_cuda and plain(batch) == plain(expected)
        loader.teardown()
    assert dl.find_holders() == []


@pytest.mark.parametrize("kind", ["default", "class style", "video"])
def test_batches_are_ready_on_a_busy_stream(manager, videos, kind):
    if kind == "video":
        loader = manager.add("data", dl.VideoSource(videos, frames=4, batch_size=4, decoders=2))
    else:
        loader = manager.add("data", partial(KINDS[kind], videos))
    expected = plain(list(loader))
    loader.set_epoch(0)
    with torch.cuda.stream(torch.cuda.Stream()):
        batches = []
        for batch in loader:
            batches.append(batch)
            torch.cuda._sleep(50_000_000)
        assert plain(batches) == expected


def test_a_pipeline_on_another_device(manager, videos):
    with pytest.raises(dl.DeviceError, match="device_id=1, but the manager is on cuda:0"):
        manager.add("data", partial(augmented, videos, device_id=1)).run()


def test_a_pipeline_that_runs_out_of_memory_goes_on_once_there_is_room(manager, videos):
    side = [20_000]

    @pipeline_def(batch_size=4, num_threads=2, device_id=0)
    def greedy():
        frames, label = fn.readers.video(filenames=videos, labels=[], **READER, **QUIET)
        large = fn.resize(frames, size=(side[0], side[0]), dtype=types.FLOAT)
        return fn.slice(large, 0, 1, axes=[1]), label

    loader = manager.add("data", greedy)
    with pytest.raises(dl.OutOfMemoryError) as caught, manager.session("data"):
        loader.run()
    assert manager.live == [] and caught.match("DALI and the rest")
    side[0] = 16
    assert sorted(n for batch in loader for n in batch[1].flatten().tolist()) == list(range(26))
