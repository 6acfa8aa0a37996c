"""What the iterators add to DALI's, and the cases that the oracle does not draw."""

import gc
import inspect
import itertools
import shutil
from functools import partial

import numpy as np
import pytest
from nvidia.dali import Pipeline, fn
from nvidia.dali.plugin import pytorch as dali

import dali_lifecycle as dl
from dali_lifecycle.plugin import pytorch as ours
from dali_lifecycle.plugin.pytorch import DALIGenericIterator, LastBatchPolicy

from .. import factories
from ..support import plain, resources, settles_to
from ..test_manager import Recorder

NAMES = ["sample", "draw"]
EXACT = {"reader_name": "Reader", "last_batch_policy": LastBatchPolicy.PARTIAL}


@pytest.fixture
def make(arrays):
    return factories.shuffled(arrays, name="Reader", pad_last_batch=True, seed=1)


def numbers(batches):
    return [number for (batch,) in batches for number in batch["sample"][:, 0].tolist()]


def interrupted(iterator):
    return [iterator.teardown() or batch for batch in iterator]


@pytest.mark.parametrize("kind", ["Generic", "Classification", "Ragged"])
def test_the_arguments_are_dalis(both, kind):
    theirs, mine = both(f"DALI{kind}Iterator")
    expected, found = (
        [(p.name, p.default) for p in inspect.signature(each).parameters.values()]
        for each in (theirs, mine)
    )
    assert found == [*expected, ("manager", None)] and issubclass(mine, theirs)


def test_iterators_take_turns_without_a_manager(make):
    train, val = (DALIGenericIterator(make(), NAMES, **EXACT) for _ in range(2))
    assert train.manager is val.manager and train.name not in train.manager.live
    for iterator in (train, val, train):
        assert sorted(numbers(iterator)) == list(range(10))
        assert train.manager.live == [iterator.name]
    reports = [(report.name, report.batches) for report in train.manager.reports[-2:]]
    assert reports == [(train.name, 3), (val.name, 3)]


@pytest.mark.usefixtures("quick_search")
@pytest.mark.parametrize("ending", ["teardown", "with", "del", "close"])
def test_nothing_is_held_though_the_script_keeps_pipeline_and_batch(manager, make, ending):
    with DALIGenericIterator(make(), NAMES, manager=manager) as first:
        next(first)  # The first use loads what stays.
    gc.collect()
    before, pipeline = resources(), make()
    pipeline.build()
    iterator = DALIGenericIterator([pipeline], NAMES, **EXACT, manager=manager)
    assert settles_to(before)
    batch = next(iterator)
    copy = plain(batch)
    assert resources() != before
    if ending == "with":
        with iterator:
            next(iterator)
    elif ending == "del":
        del iterator
    else:
        iterator.teardown() if ending == "teardown" else manager.close()
    assert manager.live == [] and settles_to(before) and plain(batch) == copy
    assert pipeline.epoch_size("Reader") == 10 and dl.find_holders() == []
    with pytest.raises(dl.UsageError, match="handed to dali_lifecycle"):
        pipeline.run()


@pytest.mark.parametrize("live", [True, False])
def test_the_pipeline_object_gives_the_checkpoint_of_its_copy(make, live):
    found = []
    for kind in (dali.DALIGenericIterator, DALIGenericIterator):
        iterator = kind(pipeline := make(enable_checkpointing=True), NAMES, **EXACT)
        next(iterator), next(iterator)
        if kind is DALIGenericIterator and not live:
            iterator.teardown()
        outputs = make(enable_checkpointing=True, checkpoint=pipeline.checkpoint()).run()
        found.append([output.as_cpu().as_array().tolist() for output in outputs])
    assert found[0] == found[1]


def test_it_shares_a_managers_turns_and_hooks_with_loaders(manager, make):
    manager.callbacks.append(recorder := Recorder())
    iterator = DALIGenericIterator(make(), NAMES, **EXACT, auto_reset=True, manager=manager)
    list(iterator), list(iterator), manager.add("val", make).run()
    assert [event.replace(iterator.name, "it") for event in recorder.events] == [
        "build it", "start it 0", "end it 0", "start it 1", "end it 1", "teardown it 6",
        "build val", "start val 0",
    ]  # fmt: skip


@pytest.mark.parametrize("hook", ["on_build", "on_epoch_start", "on_epoch_end"])
def test_a_hook_may_tear_down_or_raise(manager, make, hook):
    expected = plain(list(dali.DALIGenericIterator(make(), NAMES, **EXACT)))
    faults = [ZeroDivisionError()]

    def act(handle):
        handle.teardown()
        if faults:
            raise faults.pop()

    manager.callbacks.append(callback := dl.Callback())
    setattr(callback, hook, act)
    iterator, found = DALIGenericIterator(make(), NAMES, **EXACT, manager=manager), []
    with pytest.raises(ZeroDivisionError):
        found.extend(iterator)
    found += [next(iterator) for _ in range(3 - len(found))]
    assert plain(found) == expected


def test_zip_gets_a_warning_that_a_budget_ends(make):
    def run(manager):
        a, b = (
            DALIGenericIterator(make(batch_size=1), NAMES, **EXACT, manager=manager) for _ in "ab"
        )
        assert all(plain(x) == plain(y) for x, y in zip(a, b, strict=True))
        return len(manager.live)

    with pytest.warns(dl.LifecycleWarning, match="memory_budget="):
        assert run(dl.PipelineManager()) == 1
    assert run(dl.PipelineManager(memory_budget="1GiB")) == 2


@pytest.mark.parametrize("kind", ["separated queues", "conditionals", "deep queue"])
def test_other_kinds_of_pipeline(both, arrays, kind):
    make = partial(factories.kinds(arrays)[kind][0], seed=2)
    theirs, mine = (each(make(), NAMES) for each in both())
    assert all(plain(next(theirs)) == plain(mine.teardown() or next(mine)) for _ in range(7))


def test_a_deserialised_pipeline(both, make):
    theirs, mine = (
        each(Pipeline.deserialize(make().serialize()), NAMES, **EXACT) for each in both()
    )
    assert plain(interrupted(mine)) == plain(list(theirs))


def test_a_pipeline_without_a_seed_keeps_its_order_in_a_replay(tmp_path):
    pipeline = factories.decoding(factories.short_videos(tmp_path), seed=None)
    pipeline = DALIGenericIterator(pipeline, NAMES, **EXACT)
    assert sorted(numbers(interrupted(pipeline))) == list(range(6))


def test_an_operator_without_a_checkpoint_is_replayed(both, tmp_path, monkeypatch):
    files = factories.short_videos(tmp_path)
    theirs, mine = (each(factories.decoding(files), NAMES, **EXACT) for each in both())
    for _ in range(2):
        assert plain(interrupted(mine)) == plain(list(theirs))
    factories.seem_slow(monkeypatch, "share_outputs", seconds=11)
    with pytest.warns(dl.LifecycleWarning, match="all epochs so far are read again"):
        assert plain(list(mine)) == plain(list(theirs))


@pytest.mark.parametrize("kind", ["python_function", "iter_setup", "per-batch source"])
def test_a_pipeline_with_python_parts_stays_and_its_factory_does_not(manager, arrays, kind):
    def make():
        pipeline = factories.kinds(arrays)[kind][0]()
        pipeline._seed = 4
        return pipeline

    expected = plain(list(itertools.islice(dali.DALIGenericIterator(make(), NAMES), 3)))
    with pytest.warns(dl.LifecycleWarning, match=r"stays on the GPU.*Pass a factory") as caught:
        staying = DALIGenericIterator(make(), NAMES, manager=manager)
    assert [item.filename for item in caught] == [__file__]
    for iterator in (staying, DALIGenericIterator(make, NAMES, manager=manager)):
        assert plain([iterator.teardown() or next(iterator) for _ in range(3)]) == expected


@pytest.mark.parametrize("style", factories.SHUFFLING)
def test_a_factory_whose_source_shuffles_anew_gets_a_warning(style):
    seeds = itertools.count()
    iterator = DALIGenericIterator(
        lambda: factories.SHUFFLING[style](np.random.default_rng(next(seeds))), NAMES
    )
    next(iterator), iterator.teardown()
    with pytest.warns(dl.LifecycleWarning, match="other data after a rebuild"):
        next(iterator)


@pytest.mark.slow
def test_parallel_workers(manager):
    iterator = DALIGenericIterator(factories.parallel, NAMES, auto_reset=True, manager=manager)
    orders = [np.random.default_rng(epoch).permutation(10)[:8].tolist() for epoch in range(2)]
    assert [numbers(interrupted(iterator)), numbers(iterator)] == orders


def test_a_new_iterator_over_the_same_pipeline_goes_on(make):
    reference, pipeline = dali.DALIGenericIterator(make(), NAMES, **EXACT), make()
    for _ in range(3):
        assert plain(list(DALIGenericIterator(pipeline, NAMES, **EXACT))) == plain(list(reference))


def test_the_classification_iterator_and_a_subclass_of_it(both, make):
    def wrapped(base):
        class Wrapper(base):
            def __init__(self, *arguments, **keywords):
                self.name, self.epoch = "mine", 7
                super().__init__(*arguments, **keywords)

            def __next__(self):
                return super().__next__()[0]["data"]

        return Wrapper(make(), **EXACT)

    theirs, mine = map(wrapped, both("DALIClassificationIterator"))
    assert plain(interrupted(mine)) == plain(list(theirs))
    assert (mine.name, mine._size, mine.batch_size) == ("mine", theirs._size, 4)


def test_the_ragged_iterator(both, tmp_path):
    for number in range(10):
        np.save(tmp_path / f"{number}.npy", np.arange(number + 1))

    @factories.small
    def pipeline():
        sample = fn.readers.numpy(file_root=str(tmp_path), name="Reader", pad_last_batch=True)
        return sample, sample + 1, fn.reductions.sum(sample)

    kinds = ["sparse_list", "sparse_coo", ours.DALIRaggedIterator.DENSE_TAG]
    theirs, mine = (
        each(pipeline(), ["list", "coo", "sum"], reader_name="Reader", output_types=kinds)
        for each in both("DALIRaggedIterator")
    )
    assert mine.peek_sample()[0]["list"].tolist() == [0]
    for (found,), (expected,) in zip(interrupted(mine), theirs, strict=True):
        found["coo"], expected["coo"] = found["coo"].to_dense(), expected["coo"].to_dense()
        assert plain(found) == plain(expected)


def test_a_read_error_names_the_file_and_nothing_is_lost(manager, arrays, tmp_path):
    folder = shutil.copytree(arrays, tmp_path / "data")
    pipeline = factories.reading(folder, name="Reader", batch_size=1)
    iterator, found = DALIGenericIterator(pipeline, NAMES, **EXACT, manager=manager), []
    (folder / "9.npy").write_bytes(b"not an array at all")
    with pytest.raises(dl.PipelineError, match=r"9\.npy"):
        found.extend(iterator)
    assert manager.live == []
    shutil.copy(arrays / "9.npy", folder)
    found.extend(iterator)
    assert numbers(found) == list(range(10))


def test_bad_arguments(manager, make):
    for pipelines, message in (([], "empty"), ("videos/", "not str"), (lambda: 1, "returned int")):
        with pytest.raises(dl.ConfigurationError, match=message):
            DALIGenericIterator(pipelines, NAMES)
    with pytest.raises(dl.ConfigurationError, match="manager must be"):
        DALIGenericIterator(make(), NAMES, manager="cuda")
    with pytest.raises(dl.UsageError, match=r"no reader named \"reader\"; it has \['Reader'\]"):
        DALIGenericIterator(make(), NAMES, reader_name="reader")
    with pytest.raises(ValueError, match="checkpointing disabled"):
        DALIGenericIterator(make(), NAMES).checkpoints()
    (pipeline := make()).run()
    with pytest.raises(RuntimeError, match="Mixing pipeline API"):
        DALIGenericIterator(pipeline, NAMES)
    iterator = DALIGenericIterator(make(), NAMES, manager=manager)
    manager.close()
    with pytest.raises(dl.UsageError, match="closed"):
        next(iterator)


def test_a_factory_that_shuffles_its_files_anew_in_each_build(arrays):
    generator = np.random.default_rng(0)

    def factory():
        files = [f"{number}.npy" for number in generator.permutation(10)]
        return factories.reading(arrays, files=files, name="Reader")

    with DALIGenericIterator(factory, ["x", "draw"], reader_name="Reader") as iterator:
        iterator.peek_sample()
        next(iterator)
        iterator.teardown()
        with pytest.warns(dl.LifecycleWarning, match="another order"):
            next(iterator)


@pytest.mark.parametrize("name", ["feed_ndarray", "to_torch_type", "TorchPythonFunction"])
def test_what_scripts_import_beside_the_iterators(name):
    assert getattr(ours, name) is getattr(dali, name)


def test_seeds_from_a_clock_are_kept_by_a_rebuild(manager, arrays):
    def iterator():
        factory = partial(factories.seeded_by_a_clock, arrays, itertools.count())
        return DALIGenericIterator(factory, NAMES, **EXACT, manager=manager)

    assert plain(interrupted(iterator())) == plain(list(iterator()))
