"""Each fault gets an error that names the cause, and leaves the manager usable."""

import shutil
from functools import partial

import numpy as np
import pytest
from nvidia.dali import Pipeline, fn, pipeline_def

import dali_lifecycle as dl
from dali_lifecycle._dali import failures

from .. import factories
from ..factories import numbers, reading, small
from ..support import plain


def test_a_pipeline_with_python_parts_needs_a_factory(manager, arrays):
    for part, pipeline in {
        "external_source": factories.external(factories.by_batch, batch_info=True),
        "python_function": factories.with_python_function(arrays),
        "iter_setup": factories.FedByHand(),
    }.items():
        with pytest.raises(dl.ConfigurationError, match=rf"pipeline with an? {part}.*partial\("):
            manager.add("data", pipeline)
    with pytest.raises(dl.ConfigurationError, match="not str"):
        manager.add("data", "videos/")
    assert len(manager.add("data", partial(reading, arrays))) == 3


def built(arrays):
    pipeline = reading(arrays)
    pipeline.build()
    return pipeline


@pytest.mark.parametrize(
    ("factory", "arguments", "message"),
    [
        (lambda arrays: 1 / 0, {}, "factory that raised: ZeroDivisionError"),
        (lambda arrays: None, {}, "returned NoneType"),
        (lambda arrays: reading, {}, "returned function"),
        (built, {}, "already built"),
        (reading, {"outputs": ["one"]}, r"has 2 outputs, but outputs=\['one'\] names 1"),
        (lambda arrays: reading(arrays / "missing"), {}, "could not be built.*missing"),
        (lambda arrays: factories.external(factories.generated), {}, "Pass epoch_size="),
        (lambda arrays: pipeline_def(fn.random.uniform)(), {}, "needs a batch_size"),
        (lambda _: factories.external(factories.generated), {"epoch_size": 4 * 9}, "epoch_size="),
    ],
)
def test_faulty_factories(manager, arrays, factory, arguments, message):
    loader = manager.add("bad", partial(factory, arrays), **arguments)
    with pytest.raises(dl.LifecycleError, match=message) as caught:
        list(loader)
    assert '"bad"' in str(caught.value) and "\n" not in str(caught.value)
    assert manager.live == []
    assert numbers(manager.add("good", partial(reading, arrays))) == list(range(10))


def test_the_same_pipeline_twice(manager, arrays):
    pipeline = reading(arrays)
    loader = manager.add("data", lambda: pipeline)
    loader.run()
    loader.teardown()
    with pytest.raises(dl.ConfigurationError, match="same pipeline twice"):
        loader.run()


def test_samples_of_different_shapes(manager):
    factory = partial(factories.external, lambda info: np.zeros(1 + info.idx_in_epoch), batch=False)
    with pytest.raises(dl.PipelineError, match=r'"clip".*\(1,\) and \(2,\).*ragged='):
        manager.add("data", factory, epoch_size=4, outputs=["clip", "draw"]).run()


def test_gpu_operators_on_a_cpu_manager():
    loader = dl.PipelineManager("cpu").add("data", small(lambda: fn.random.uniform().gpu()))
    with pytest.raises(dl.DeviceError, match=r"GPU operators.*doctor"):
        loader.run()


def test_a_cpu_pipeline_may_name_a_gpu_that_it_does_not_use(arrays):
    with dl.PipelineManager("cpu") as manager:
        assert numbers(manager.add("a", partial(reading, arrays, device_id=0))) == list(range(10))


@pytest.mark.parametrize("settings", [{}, {"exec_async": False, "exec_pipelined": False}])
def test_a_read_error_names_the_file_and_nothing_is_lost(manager, arrays, tmp_path, settings):
    folder = shutil.copytree(arrays, tmp_path / "data")
    factory = partial(reading, folder, **settings)
    expected = list(manager.add("undisturbed", factory))
    loader, found = manager.add("data", factory), []
    (folder / "9.npy").write_bytes(b"not an array at all")
    batches = iter(loader)
    with pytest.raises(dl.PipelineError, match=r"9\.npy") as caught:
        found.extend(batches)
    assert caught.value.__cause__ is not None and len(str(caught.value)) < 600
    assert manager.live == []
    shutil.copy(arrays / "9.npy", folder)
    found.extend(batches)
    assert [plain(batch[0]) for batch in found] == [plain(batch[0]) for batch in expected]


def test_a_failing_callback_costs_none_of_the_batches_before_it(manager):
    broken = {9}

    def sample(info):
        if info.idx_in_epoch in broken:
            raise OSError("9.mp4 is gone")
        return np.array([info.idx_in_epoch])

    loader = manager.add("data", partial(factories.external, sample, batch=False), epoch_size=14)
    batches, found = iter(loader), []
    with pytest.raises(dl.PipelineError, match=r"9\.mp4 is gone"):
        found.extend(batches)
    broken.clear()
    found.extend(batches)
    assert numbers(found) == list(range(14))


def test_data_that_changes_size(manager, arrays, tmp_path):
    folder = shutil.copytree(arrays, tmp_path / "data")
    loader = manager.add("data", partial(reading, folder))
    assert len(loader) == 3
    (folder / "9.npy").unlink()
    with pytest.raises(dl.PipelineError, match="has 9 samples, but had 10"):
        loader.run()


def test_a_dali_that_lacks_something_private(manager, arrays, monkeypatch):
    pipeline = reading(arrays)
    monkeypatch.delattr(Pipeline, "_build_graph")
    with pytest.raises(dl.PipelineError, match=r"lacks the private _build_graph.*Upgrade"):
        manager.add("data", lambda: pipeline).run()


@pytest.mark.parametrize(
    ("text", "kind", "advice"),
    [
        ("Can't allocate 6GB on device 0", dl.OutOfMemoryError, "lower the batch size"),
        ("[/opt/a.cc:9] Failed to load libnvcuvid.so", dl.DeviceError, "libnvidia-decode"),
        ("dlopen libcuda.so failed!\nStacktrace (9 entries):\n[0]", dl.DeviceError, "driver"),
    ],
)
def test_missing_gpu_parts_are_told_apart(text, kind, advice):
    error = failures.translate("data", RuntimeError(text), "failed", "")
    assert type(error) is kind and advice in str(error)
    assert "a.cc" not in str(error) and "Stacktrace" not in str(error)
