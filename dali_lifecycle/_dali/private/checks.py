"""Whether this release of DALI has the private attributes that the package uses."""

from typing import Any

import nvidia.dali
from nvidia.dali import Pipeline

from ...errors import PipelineError

TESTED_VERSION = "2.4"

_PIPELINE_ATTRIBUTES = (
    "_backend_prepared", "_build_graph", "_built", "_bytes_per_sample", "_check_api_type_scope",
    "_checkpoint", "_consumer_epoch_idx", "_device_id", "_enable_checkpointing", "_epoch_idx",
    "_feed_input", "_first_iter", "_get_checkpoint", "_graph_outputs", "_input_callbacks",
    "_last_iter", "_ops", "_pipe", "_pipes", "_py_callback_pickler", "_py_graph_built", "_py_pool",
    "_py_start_method", "_seed", "_shutdown",
)  # fmt: skip


def require(owner: Any, *names: str) -> None:
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise PipelineError(
            f"DALI {nvidia.dali.__version__} lacks the private {', '.join(missing)} that "
            "dali-lifecycle relies on. Upgrade dali-lifecycle, or install DALI "
            f"{TESTED_VERSION}, with which this release was tested."
        )


def check_compatible(pipeline: Pipeline) -> None:
    require(pipeline, *_PIPELINE_ATTRIBUTES)


def is_fresh(pipeline: Pipeline) -> bool:
    """Whether nothing of the pipeline is built, so that its seeds can still be set."""
    return not (pipeline._built or pipeline._backend_prepared or pipeline._py_graph_built)
