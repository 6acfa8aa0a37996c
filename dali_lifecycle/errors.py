"""The errors and the warning that the package raises."""


def shortened(text: str, limit: int = 1000) -> str:
    """Internal: `text` with the middle of each line that is longer than `limit` left out."""
    keep = limit // 2 - 3
    return "\n".join(
        line if len(line) <= limit else f"{line[:keep]} ... {line[-keep:]}"
        for line in text.split("\n")
    )


class _ShortMessage(Exception):
    """Messages quote users' values, which can be of any length. The start and the fix are kept."""

    def __init__(self, *args: object) -> None:
        """Internal: the package raises these."""
        super().__init__(*(shortened(arg) if isinstance(arg, str) else arg for arg in args))


class LifecycleError(_ShortMessage):
    """Base of every error raised by this package."""


class ConfigurationError(LifecycleError, ValueError):
    """An argument, or what a factory returned, cannot work."""


class UnknownLoaderError(LifecycleError, KeyError):
    """No loader has this name."""

    def __str__(self) -> str:
        # KeyError would print the message in quotes.
        return Exception.__str__(self)


class UsageError(LifecycleError, RuntimeError):
    """A call came at the wrong time, or from the wrong process."""


class DeviceError(LifecycleError, RuntimeError):
    """The GPU, its driver or its video library is missing, or is not the manager's."""


class PipelineError(LifecycleError, RuntimeError):
    """A factory or its pipeline failed. The original error is `__cause__`."""


class OutOfMemoryError(PipelineError):
    """DALI could not allocate memory."""


class StateError(LifecycleError, ValueError):
    """A saved state does not fit the loader or manager that it was given to."""


class BudgetError(LifecycleError, ValueError):
    """A source cannot run within `memory_budget`."""


class ListError(LifecycleError, ValueError):
    """A list of videos or classes is malformed or ambiguous."""


class VideoError(LifecycleError, RuntimeError):
    """A video is missing, unreadable or damaged."""


class LifecycleWarning(_ShortMessage, UserWarning):
    """A loader works but may be inexact or over its budget, or a list is read but is doubtful."""
