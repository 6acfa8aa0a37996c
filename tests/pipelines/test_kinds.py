"""Promises 3 and 4 for every kind of factory."""

import io
import itertools
import json
import tarfile
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from nvidia.dali import fn, ops, types

from dali_lifecycle import LifecycleWarning, PipelineManager

from .. import clips, factories
from ..factories import numbers, small
from ..support import plain, resources, settles_to, with_bookmark

KINDS = list(factories.kinds(""))


def epochs_of(factory, arguments, count=2, seed=0):
    with PipelineManager(seed=seed) as manager:
        loader = manager.add("data", factory, **arguments)
        return [list(loader) for _ in range(count)]


@pytest.mark.parametrize("kind", KINDS)
def test_epochs_are_exact(arrays, kind):
    factory, arguments, shuffles = factories.kinds(arrays)[kind]
    first, second = epochs_of(factory, arguments)
    for epoch in (first, second):
        assert [len(batch[0]) for batch in epoch] == [4, 4, 2]
        assert sorted(numbers(epoch)) == list(range(10))
    assert (numbers(first) != numbers(second)) == shuffles
    assert plain(first[0][1]) != plain(second[0][1]), "draws are new each epoch"
    assert plain(epochs_of(factory, arguments)) == plain([first, second])
    assert plain(epochs_of(factory, arguments, 1, seed=1)[0]) != plain(first)


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_manager_goes_on_from_every_position(arrays, kind):
    factory, arguments, _ = factories.kinds(arrays)[kind]
    expected = [batch for epoch in epochs_of(factory, arguments) for batch in epoch]
    state, found = None, []
    while len(found) < len(expected):
        with PipelineManager() as manager:
            loader = manager.add("data", factory, **arguments)
            if state:
                manager.load_state_dict(state)
            loader.peek_sample()
            if (batch := next(iter(loader), None)) is not None:
                found.append(batch)
            state = manager.state_dict()
    assert plain(found) == plain(expected)


@pytest.mark.slow
def test_parallel_workers_are_exact_and_leave_with_the_pipeline(manager):
    expected = epochs_of(partial(factories.external, factories.by_sample, batch=False),
                         {"epoch_size": 10})  # fmt: skip
    loader = manager.add("data", factories.parallel, epoch_size=10)
    found = [loader.run()]
    loader.teardown()
    before = resources()  # multiprocessing's own helper process stays.
    found += [loader.run(), loader.run()]
    assert resources() != before
    assert plain([found, list(loader)]) == plain(expected)
    loader.teardown()
    assert settles_to(before)


def test_forked_workers(manager):
    loader = manager.add("data", partial(factories.parallel, "fork"), epoch_size=10)
    first = loader.run()
    loader.teardown()
    assert sorted(numbers([first, loader.run(), loader.run()])) == list(range(10))


def test_file_and_webdataset_readers(manager, tmp_path):
    with tarfile.open(tmp_path / "data.tar", "w", format=tarfile.GNU_FORMAT) as archive:
        for number in range(10):
            (tmp_path / f"{number}.bin").write_bytes(bytes([number]))
            entry = tarfile.TarInfo(f"{number}.bin")
            entry.size = 1
            archive.addfile(entry, io.BytesIO(bytes([number])))
    files = sorted(map(str, tmp_path.glob("*.bin")))
    readers = {
        "file": lambda: fn.readers.file(files=files, random_shuffle=True)[0],
        "tar": lambda: fn.readers.webdataset(
            paths=str(tmp_path / "data.tar"), ext="bin", random_shuffle=True
        ),
    }
    for name, reader in readers.items():
        loader = manager.add(name, small(reader))
        found = [loader.run(), loader.teardown() or loader.run(), loader.run()]
        assert sorted(numbers(found)) == list(range(10))


def test_dalis_video_reader_on_the_cpu(manager, tmp_path):
    video = clips.write(tmp_path / "a.mp4", 1, 20, codec="libvpx-vp9")

    @small
    def pipeline():
        return fn.experimental.readers.video(
            filenames=[video], sequence_length=2, random_shuffle=True, initial_fill=10
        )

    loader = manager.add("data", pipeline)
    batches = [loader.run(), loader.teardown() or loader.run(), loader.run()]
    found = [clips.numbers(clip.permute(0, 3, 1, 2)) for (batch,) in batches for clip in batch]
    assert sorted(found) == [[n, n + 1] for n in range(0, 20, 2)]


def test_an_operator_without_a_checkpoint_is_replayed(manager, tmp_path):
    factory = partial(factories.decoding, factories.short_videos(tmp_path))
    (expected,) = epochs_of(factory, {}, 1)
    loader = manager.add("data", factory)
    found = [loader.teardown() or loader.run() for _ in expected]
    assert plain(found) == plain(expected) and sorted(numbers(found)) == list(range(6))


@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize("kind", factories.SERIALISABLE)
def test_a_pipeline_object_is_like_a_factory_of_it(manager, arrays, kind, built):
    factory = factories.kinds(arrays)[kind][0]
    pipeline = factory()
    if built:
        pipeline.run()
    loader = manager.add("data", pipeline)
    found = [[loader.teardown() or batch for batch in loader] for _ in range(2)]
    assert plain(found) == plain(epochs_of(factory, {}))
    assert list(pipeline.epoch_size().values()) in ([10], [12])


def test_a_pipeline_object_may_name_a_gpu_that_it_does_not_use(manager, arrays):
    assert numbers(manager.add("data", factories.reading(arrays, device_id=0))) == list(range(10))


def test_a_dozen_outputs_keep_their_types(manager, arrays):
    names = "BOOL FLOAT FLOAT16 FLOAT64 INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64".split()

    @small
    def pipeline():
        sample = fn.readers.numpy(file_root=str(arrays))
        return tuple(fn.cast(sample, dtype=getattr(types.DALIDataType, name)) for name in names)

    batch = manager.add("data", pipeline, outputs=names).run()
    for name, output in batch.items():
        assert output.dtype == getattr(torch, name.lower())
        assert output[:, 0].tolist() == ([0, 1, 1, 1] if name == "BOOL" else [0, 1, 2, 3])


def test_equal_seeds_stay_equal_so_that_images_and_masks_agree(manager, arrays):
    @small
    def pipeline():
        reader = partial(fn.readers.numpy, file_root=str(arrays), random_shuffle=True)
        return reader(seed=5, name="images"), reader(seed=5, name="masks"), reader(seed=6)

    for images, masks, _ in (batches := list(manager.add("data", pipeline))):
        assert torch.equal(images, masks)
    assert numbers(batches) != numbers(batch[2:] for batch in batches)


def test_ragged_outputs_arrive_as_lists(manager):
    def sample(info):
        return np.arange(info.idx_in_epoch)

    factory = partial(factories.external, sample, batch=False)
    loader = manager.add("data", factory, epoch_size=3, outputs=["a", "b"], ragged=["a", "b"])
    assert loader.peek_sample()["a"].shape == (0,)
    assert [item.tolist() for item in loader.run()["a"]] == [[], [0], [0, 1]]


def test_reader_name_chooses_the_epoch(manager, arrays):
    @small
    def pipeline():
        few = fn.readers.numpy(file_root=str(arrays), files=["1.npy", "2.npy"], name="few")
        return few, fn.readers.numpy(file_root=str(arrays), name="all")

    assert manager.add("few", pipeline, reader_name="few").num_samples == 2
    assert manager.add("all", pipeline, reader_name="all").num_samples == 10
    with pytest.raises(ValueError, match=r'"few" \(2 samples\).*reader_name='):
        len(manager.add("neither", pipeline))
    with pytest.raises(ValueError, match='no reader named "other"'):
        len(manager.add("other", pipeline, reader_name="other"))


@pytest.mark.parametrize("style", factories.SHUFFLING)
@pytest.mark.parametrize("seeded", [False, True])
def test_a_source_that_shuffles_itself_is_exact_or_gets_a_warning(style, seeded):
    counter = itertools.count()

    def factory(context):
        seed = context.seed if seeded else next(counter)
        return factories.SHUFFLING[style](np.random.default_rng(seed))

    state, found = None, []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for batches in (1, 2):
            with PipelineManager() as manager:
                loader = manager.add("data", factory, epoch_size=10)
                if state:
                    loader.load_state_dict(json.loads(state))
                found += [loader.teardown() or loader.run() for _ in range(batches)]
                state = json.dumps(loader.state_dict())
    messages = [str(item.message) for item in caught if item.category is LifecycleWarning]
    if seeded:
        assert sorted(numbers(found)) == list(range(10)) and not messages
    else:
        assert ["default_rng(context.seed)" in message for message in messages] == [True]


def hidden_state(arrays):
    shared = iter([[np.zeros(1)] * 4] * 100)
    draw = ops.random.Uniform(seed=1)
    return {
        "same iterator": partial(factories.external, shared),
        "without arguments": partial(factories.external, lambda: [np.zeros(1)] * 4),
        "outside the factory": small(lambda: draw()),
    }


@pytest.mark.parametrize("fault", list(hidden_state("")))
def test_hidden_state_gets_one_warning(manager, arrays, fault):
    loader = manager.add("data", hidden_state(arrays)[fault], epoch_size=8)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [len(list(loader)) for _ in range(3)] == [2, 2, 2]
    (message,) = [str(item.message) for item in caught if item.category is LifecycleWarning]
    assert fault in message and ("vanish" in message or "repeats its draws" in message)


def test_a_factory_that_shuffles_its_files_anew_in_each_build(manager, arrays):
    generator = np.random.default_rng(0)

    def factory():
        return factories.reading(arrays, files=[f"{n}.npy" for n in generator.permutation(10)])

    loader = manager.add("train", factory)
    assert sorted(numbers(loader)) == sorted(numbers(loader)) == list(range(10))
    with pytest.warns(LifecycleWarning, match="another order.*random_shuffle") as caught:
        for _ in loader:
            loader.teardown()
    assert len([entry for entry in caught if entry.category is LifecycleWarning]) == 1


def test_a_state_notices_a_reordered_list_but_not_a_moved_one(manager, arrays):
    def listing(files):
        return partial(factories.reading, arrays, files=files)

    files = [f"{number}.npy" for number in range(10)]
    first = manager.add("first", listing(files))
    first.run()
    moved = manager.add("moved", listing([f"../{arrays.name}/{file}" for file in files]))
    moved.load_state_dict(first.state_dict())
    assert numbers(moved) == [4, 5, 6, 7, 8, 9]
    reordered = manager.add("reordered", listing(files[::-1]))
    of_another_rank = with_bookmark(first.state_dict(), rank=1)
    reordered.load_state_dict(of_another_rank)
    assert len(numbers(reordered)) == 6
    reordered.load_state_dict(first.state_dict())
    with pytest.warns(LifecycleWarning, match="another order"):
        reordered.run()


def test_seeds_from_a_clock_are_kept_by_a_rebuild_and_a_resume(manager, arrays):
    def add(name, time):
        factory = partial(factories.seeded_by_a_clock, arrays, itertools.count(time))
        return manager.add(name, factory)

    calm, loader, resumed = add("calm", 0), add("rough", 0), add("resumed", 99)
    expected = [calm.run() for _ in range(3)]
    first = loader.run()
    loader.teardown()
    second = loader.run()
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert plain([first, second, *resumed]) == plain(expected)
