"""The iterators on GPU pipelines. tests/plugin runs here too, with pipelines on the CPU."""

import pytest
import torch
from nvidia.dali import fn, pipeline_def, types
from nvidia.dali.plugin import pytorch as dali

import dali_lifecycle as dl
from dali_lifecycle.memory import nvml
from dali_lifecycle.plugin import pytorch as ours

from ..support import plain
from .test_factories import ClassStyle, augmented

pytestmark = pytest.mark.gpu
KINDS = {
    "default": (lambda files: augmented(files, seed=1), list("abcd")),
    "class style": (ClassStyle, list("ab")),
}


@pytest.mark.parametrize("kind", KINDS)
def test_batches_are_dalis_through_teardowns_and_on_a_busy_stream(videos, kind):
    make, names = KINDS[kind]
    reference = dali.DALIGenericIterator(make(videos[:10]), names)
    expected = [plain(next(reference)) for _ in range(7)]
    del reference
    pipeline, found = make(videos[:10]), []
    with ours.DALIGenericIterator(pipeline, names) as iterator:
        with torch.cuda.stream(torch.cuda.Stream()):
            for number in range(7):
                found.append(next(iterator))
                torch.cuda._sleep(50_000_000)
                if number in (0, 2):
                    iterator.teardown()
            assert found[0][0]["a"].is_cuda and plain(found) == expected
        assert iterator.manager.device == torch.device("cuda", 0)
    dl.release_memory()
    assert dl.find_holders() == []


def test_a_pipeline_object_as_a_loader(manager, videos):
    from_object = manager.add("object", augmented(videos[:10], seed=1))
    from_factory = manager.add("factory", lambda: augmented(videos[:10], seed=1))
    assert plain(list(from_object)) == plain(list(from_factory))


def test_ragged_outputs_on_the_gpu():
    @pipeline_def(batch_size=4, num_threads=1, device_id=0, seed=1)
    def pipeline():
        length = fn.cast(fn.random.uniform(range=(1, 9), shape=[1]), dtype=types.INT32)
        return fn.random.uniform(shape=length).gpu()

    expected, found = (
        plain(next(module.DALIRaggedIterator(pipeline(), ["a"], output_types=["sparse_list"])))
        for module in (dali, ours)
    )
    assert found == expected


def test_a_manager_of_another_device(videos):
    with pytest.raises(dl.DeviceError, match="device_id=0, but its manager is on cpu"):
        ours.DALIGenericIterator(augmented(videos), list("abcd"), manager=dl.PipelineManager("cpu"))


def test_nvml_knows_the_card_by_torchs_uuid():
    assert nvml.used_bytes(nvml.card_id(torch.device("cuda", 0))) is not None
