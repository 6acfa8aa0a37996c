"""Whether this release of DALI has the private attributes that the package uses."""

from nvidia.dali import Pipeline, backend, ops

from ..._core.patching import require

_PIPELINE_ATTRIBUTES = (
    "_backend_prepared", "_build_graph", "_built", "_bytes_per_sample", "_check_api_type_scope",
    "_checkpoint", "_consumer_epoch_idx", "_device_id", "_enable_checkpointing", "_epoch_idx",
    "_feed_input", "_first_iter", "_get_checkpoint", "_graph_outputs", "_input_callbacks",
    "_last_iter", "_ops", "_pipe", "_pipes", "_py_callback_pickler", "_py_graph_built", "_py_pool",
    "_py_start_method", "_seed", "_shutdown",
)  # fmt: skip
_NATIVE_METHODS = (
    "GetSerializedCheckpoint", "Outputs", "ReleaseOutputs", "RestoreFromSerializedCheckpoint",
    "Run", "SerializeToProtobuf", "SetExternalTLInput", "SetExternalTensorInput", "ShareOutputs",
    "Shutdown", "output_dtype", "output_ndim", "reader_meta", "requires_gpu",
)  # fmt: skip


def check_compatible(pipeline: Pipeline) -> None:
    require(pipeline, *_PIPELINE_ATTRIBUTES)
    require(backend.Pipeline, *_NATIVE_METHODS)


def check_operators(pipeline: Pipeline) -> None:
    for operator in pipeline._ops or ():
        require(operator, "_op", "inputs", "name", "pipeline", "spec")
        if not isinstance(operator._op, ops.ExternalSource):
            require(operator._op, "_init_args", "device", "schema_name")


def is_fresh(pipeline: Pipeline) -> bool:
    """Whether nothing of the pipeline is built, so that its seeds can still be set."""
    return not (pipeline._built or pipeline._backend_prepared or pipeline._py_graph_built)
