"""DALI's errors, cut down to their cause."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..errors import DeviceError, LifecycleError, OutOfMemoryError, PipelineError

LONGEST_CAUSE = 600
GOES_ON = "Once the cause is gone, the loader goes on from the same batch."

_LOCATION = re.compile(r"\[[^\]\s]+\.(?:cc|cu|cuh|h|cpp):\d+\] ?")
_ASSERTION = re.compile(r'Assert on ".*?" failed: ')
_TRAILER = re.compile(r"Stacktrace \(|C\+\+ context:|Current pipeline object is no longer valid")
_OUT_OF_MEMORY = re.compile(
    r"out of memory|OUT_OF_MEMORY|bad_alloc|Can't allocate|allocation failed"
)
_NO_DRIVER = re.compile(
    r"libcuda\.so|InsufficientDriver|cudaErrorNoDevice|driver version|CUDA is not available"
)


def cause_of(error: BaseException) -> str:
    """One line from an error whose text may be pages of traceback."""
    text = str(error)
    if "Exception traceback received from worker" in text and error.__cause__ is not None:
        return cause_of(error.__cause__)
    operator = re.search(r"Error in \w+ operator `(?:nvidia\.dali\.)?(.+?)`", text)
    text = _TRAILER.split(text.rpartition("encountered:")[2])[0]
    text = " ".join(_ASSERTION.sub("", _LOCATION.sub("", text)).split()).rstrip(".")
    if len(text) > LONGEST_CAUSE:
        text = text[:LONGEST_CAUSE] + "..."
    return f"{operator[1] if operator else type(error).__name__}: {text}"


def lacks_checkpoint(error: BaseException) -> bool:
    """Whether a build failed only because an operator cannot save its state."""
    return re.search(r"[Cc]heckpointing is not (implemented|supported)", str(error)) is not None


def translate(name: str, error: Exception, failure: str, fix: str) -> LifecycleError:
    cause = cause_of(error)
    opening = f'Loader "{name}" {failure}: {cause}.'
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(cause):
        return OutOfMemoryError(
            f"{opening} DALI is out of memory. Free some or lower the batch size; the loader "
            "will go on from the same batch."
        )
    if "libnvcuvid" in cause:
        return DeviceError(
            f"{opening} Decoding on the GPU needs the driver's libnvcuvid: install your "
            "distribution's libnvidia-decode package or, in a container, set "
            "NVIDIA_DRIVER_CAPABILITIES=all."
        )
    if _NO_DRIVER.search(cause):
        return DeviceError(f"{opening} Check the NVIDIA driver with `dali-lifecycle doctor`.")
    if "Workers initialization failed" in cause:
        fix = (
            "Once CUDA has started, the workers of a parallel external_source must be spawned: put "
            'the script under `if __name__ == "__main__":` and keep the callback picklable.'
        )
    return PipelineError(f"{opening} {fix}")


@contextmanager
def translated(name: str, failure: str, fix: str) -> Iterator[None]:
    try:
        yield
    except (LifecycleError, torch.cuda.OutOfMemoryError):
        raise
    except Exception as error:
        raise translate(name, error, failure, fix) from error
