"""Programs depend on these names and arguments. They may grow, and never shrink."""

import inspect

import pytest

import dali_lifecycle as dl

from .support import script


def test_exported_names():
    names = """
        Audio BudgetError BuildContext Callback Clip ClipSource
        ConfigurationError DatasetSource DeviceError Estimate Holder
        LifecycleError LifecycleWarning ListError Loader MemoryGuard MemoryTimeline MemoryUsage
        OutOfMemoryError PipelineError PipelineManager Released SessionReport StateError
        StorageError
        UnknownLoaderError UsageError Video VideoError VideoSet VideoSource contact_sheet
        find_holders install memory_usage open_video per_clip per_video release_memory
    """.split()
    assert dl.__all__ == names
    for name in names:
        assert getattr(dl, name).__name__ == name
        assert not name.endswith("Error") or issubclass(getattr(dl, name), dl.LifecycleError)


@pytest.mark.parametrize(
    ("function", "parameters"),
    [
        (dl.PipelineManager, "device seed memory_budget callbacks empty_torch_cache data_group"),
        (dl.PipelineManager.add, """self name source outputs drop_last transform ragged reader_name
            epoch_size pad_shards seed"""),
        (dl.BuildContext, "device_id seed shard_id num_shards epoch"),
        (dl.SessionReport, """name batches build_seconds wait_seconds teardown_seconds peak_bytes
            freed_bytes seconds busy_seconds"""),
        (dl.VideoSet, """videos root classes labels segments columns multi_label encoding skip_bad
            folder_fps storage_options index"""),
        (dl.VideoSource, """videos frames batch_size root classes labels segments stride fps
            clips_per_video clip_step shuffle random_start resize crop crop_mode scale ratio hflip
            dtype mean std layout skip_bad decoders columns multi_label encoding extras weights
            augment cpu_threads folder_fps storage_options index interpolation whole_videos"""),
        (dl.Audio, "video start seconds rate channels"),
        (dl.Clip, "video frames times box size hflip interpolation format"),
        (dl.ClipSource, """items sample batch_size shuffle weights bucket augment dtype mean std
            layout skip_bad decoders cpu_threads collate num_workers timeout"""),
        (dl.DatasetSource, "dataset batch_size shuffle num_workers options"),
    ],
)  # fmt: skip
def test_parameters(function, parameters):
    assert list(inspect.signature(function).parameters) == parameters.split()


@pytest.mark.slow
def test_importing_starts_no_cuda_and_loads_no_trainer():
    code = """
        import sys
        import dali_lifecycle as dl

        dl.memory_usage(), dl.release_memory(), dl.MemoryGuard(0).step(), dl.find_holders()
        print({"torch", "nvidia.dali", "cupy", "cvcuda"} & set(sys.modules))
        from dali_lifecycle import *
        import nvidia.dali.backend, torch

        PipelineManager().add("data", lambda: None)
        print(torch.cuda.is_initialized(), nvidia.dali.backend.IsDriverInitialized())
        print({"lightning", "pytorch_lightning", "transformers", "matplotlib"} & set(sys.modules))
    """
    assert script(code).stdout.split() == ["set()", "False", "False", "set()"]


def test_a_fault_in_a_dependency_is_not_taken_for_a_missing_name():
    code = """
        import sys, types

        sys.modules["torch"] = types.ModuleType("torch")
        from dali_lifecycle import PipelineManager
    """
    last_line = script(code, status=1).stderr.splitlines()[-1]
    assert "could not be imported: module 'torch' has no attribute" in last_line
