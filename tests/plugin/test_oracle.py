"""Whatever a script does between batches, it sees what DALI's own iterator would show it."""

from functools import partial

import numpy as np
import pytest
from hypothesis import Phase, given, reject, settings
from hypothesis import strategies as st
from nvidia.dali import Pipeline, fn, ops
from nvidia.dali.plugin import pytorch as dali

from dali_lifecycle import PipelineManager, UsageError
from dali_lifecycle.plugin import pytorch as ours
from dali_lifecycle.plugin.pytorch import LastBatchPolicy

from .. import factories
from ..support import plain

pytestmark = pytest.mark.filterwarnings("ignore:Please set `reader_name`", "ignore:.*take turns")

NAMES = ["sample", "draw"]
CALLS = ["next"] * 6 + ["loop", "reset", "iter", "switch", "switch", "teardown", "peek"]
PROGRAMS = st.lists(st.sampled_from(CALLS), min_size=15, max_size=30)
EXECUTORS = [{}, {"exec_dynamic": False}, {"exec_async": False, "exec_pipelined": False}]
quick = partial(settings, phases=[Phase.generate])


class ClassStyle(Pipeline):
    def __init__(self, reader, **settings):
        super().__init__(**settings)
        self.reader, self.draw = ops.readers.Numpy(**reader), ops.random.Uniform()

    def define_graph(self):
        return self.reader(name="Reader"), self.draw()


def function_style(reader, **settings):
    with (pipeline := Pipeline(**settings)):
        pipeline.set_outputs(fn.readers.numpy(name="Reader", **reader), fn.random.uniform())
    return pipeline


def observe(iterator, call):
    """What a script sees of a call."""
    try:
        if call == "next":
            seen = plain(next(iterator))
        elif call == "loop":
            seen = [plain(batch) for batch, _ in zip(iterator, range(12), strict=False)]
        else:
            seen = iterator.reset() if call == "reset" else iter(iterator) is iterator
    except StopIteration:
        seen = "stop"
    return seen, iterator.size, iterator.size > 0 and len(iterator)


def compare(expected, found, program, arrays):
    other = ours.DALIGenericIterator(factories.reading(arrays), NAMES, manager=found.manager)
    peeked = None
    for call in program:
        if call == "switch":
            next(other)
        elif call == "teardown":
            found.teardown()
        elif call == "peek":
            live = found.manager.live
            peeked = plain(found.peek_sample())
            assert sorted(found.manager.live) == sorted(live)
        else:
            if call == "next" and peeked and (batch := next(expected, None)) is not None:
                assert plain(next(found)) == plain(batch)
                firsts = [{k: v[0] if len(v) else v for k, v in one.items()} for one in batch]
                assert peeked == plain(firsts)
            elif call == "next" and peeked:
                assert next(found, None) is None
            else:
                assert observe(found, call) == observe(expected, call)
            peeked = None


@st.composite
def scripts(draw):
    def choose(*values):
        return draw(st.sampled_from(values))

    order = choose({}, {"random_shuffle": True, "initial_fill": 4}, {"shuffle_after_epoch": True})
    reader = {**order, "num_shards": choose(1, 2, 3), "pad_last_batch": choose(False, True)}
    if "shuffle_after_epoch" not in order:
        reader["stick_to_shard"] = choose(False, True)
    shards = choose([reader["num_shards"] - 1], range(reader["num_shards"]))
    pipeline = {"batch_size": choose(1, 2, 3), "num_threads": 1, "seed": 5, **choose(*EXECUTORS)}
    # Checkpointing changes the order of shuffle_after_epoch in DALI itself.
    pipeline["enable_checkpointing"] = "shuffle_after_epoch" in order or choose(False, True)
    by_size = {"size": 10 * len(shards) // reader["num_shards"]}
    by_size["last_batch_padded"] = choose(False, True)
    iterator = {
        **choose({"reader_name": "Reader"}, {"reader_name": "Reader"}, by_size),
        "last_batch_policy": choose(*LastBatchPolicy),
        "auto_reset": choose(False, True),
        "prepare_first_batch": choose(False, True),
    }
    return choose(ClassStyle, function_style), reader, shards, pipeline, iterator


def test_pipelines_with_readers(arrays):
    @quick(max_examples=80)
    @given(scripts(), PROGRAMS, st.sampled_from(["unbuilt", "built", "factory"]), st.booleans())
    def check(script, program, form, budget):
        style, reader, shards, pipeline, iterator = script
        readers = [{**reader, "file_root": str(arrays), "shard_id": shard} for shard in shards]
        makers = [partial(style, each, **pipeline) for each in readers]
        expected = dali.DALIGenericIterator([make() for make in makers], NAMES, **iterator)
        given = makers if form == "factory" else [make() for make in makers]
        for each in given if form == "built" else ():
            each.build()
        with PipelineManager(memory_budget="1GiB" if budget else None) as manager:
            found = ours.DALIGenericIterator(given, NAMES, **iterator, manager=manager)
            compare(expected, found, program, arrays)

    check()


def numbered(info):
    if info.idx_in_epoch >= 12:
        raise StopIteration
    return np.array([info.epoch_idx, info.idx_in_epoch])


@factories.small
def cycling():
    return fn.external_source(factories.generated, cycle="raise"), fn.random.uniform()


SOURCES = {
    "indexed": partial(factories.external, numbered, batch=False),
    "generator": cycling,
}


@pytest.mark.parametrize("source", SOURCES)
def test_factories_of_pipelines_with_python_sources(arrays, source):
    @quick(max_examples=25)
    @given(PROGRAMS, st.sampled_from(EXECUTORS), st.sampled_from([-1, 8]), st.booleans())
    def check(program, executor, size, auto_reset):
        factory = partial(SOURCES[source], seed=3, **executor)
        if source == "generator":
            size = -1  # DALI wants full batches with a size.
        expected = dali.DALIGenericIterator(factory(), NAMES, size, auto_reset=auto_reset)
        with PipelineManager() as manager:
            found = ours.DALIGenericIterator(
                factory, NAMES, size, auto_reset=auto_reset, manager=manager
            )
            compare(expected, found, [call for call in program if call != "peek"], arrays)

    check()


@pytest.mark.parametrize("form", ["object", "factory"])
def test_peeks_at_a_python_source(arrays, manager, form, recwarn):
    factory = partial(SOURCES["indexed"], seed=3)
    expected = dali.DALIGenericIterator(factory(), NAMES)
    given = factory() if form == "object" else factory
    found = ours.DALIGenericIterator(given, NAMES, manager=manager)
    compare(expected, found, ["peek", "switch", "next"] * 3, arrays)
    if form == "object":
        with pytest.raises(UsageError, match=r"call reset\(\)"):
            found.peek_sample()
    else:
        assert found.peek_sample()[0]["sample"].tolist() == [1, 0]
    compare(expected, found, ["next", "reset", "peek", "next", "next"], arrays)


def test_checkpoints_restore_as_dalis_do(arrays):
    @quick(max_examples=30)
    @given(scripts(), PROGRAMS, PROGRAMS)
    def check(script, before, after):
        style, reader, shards, pipeline, iterator = script
        reader = {**reader, "file_root": str(arrays), "shard_id": shards[0]}
        make = partial(style, reader, **{**pipeline, "enable_checkpointing": True})
        with PipelineManager() as manager:
            expected = dali.DALIGenericIterator(make(), NAMES, **iterator)
            found = ours.DALIGenericIterator(make(), NAMES, **iterator, manager=manager)
            compare(expected, found, before[:8], arrays)
            (theirs,), (mine,) = expected.checkpoints(), found.checkpoints()
            try:
                expected = dali.DALIGenericIterator(make(checkpoint=theirs), NAMES, **iterator)
            except RuntimeError:
                reject()  # DALI refuses its own checkpoint of a synchronous pipeline's last batch.
            found = ours.DALIGenericIterator(
                make(checkpoint=mine), NAMES, **iterator, manager=manager
            )
            compare(expected, found, after[:8], arrays)

    check()
