"""The errors and the warning that the package raises."""

import re

_LINES_AT_EACH_END = 30
_LOGIN = re.compile(r"(?<=://)[^\s/]*@")
_NO_QUERY = r"""(?!(?:\d{1,3}|\.\w{2,4}|\.\.\.)?["'.,:;)\]]*(?:\s|$))"""
"""After a question mark: a name's number or its extension, or nothing."""
_QUOTED_QUERY = re.compile(
    rf"""(?m)((?:\A|["'])[\w+.:-]{{1,40}}://[^?\n"]{{0,2000}})\?{_NO_QUERY}.*?"""
    r"""(?=["'][.,:;)\]]*(?:\s|$)|$)"""
)
"""A URL that stands alone or between quotes may have spaces, also in its query."""
_QUERY = re.compile(
    r"(://[^\s?]{0,2000}|\.\w{2,7}|(?=\?(?:[^\s?]{0,200}=|[\w.%~-]{16})))"
    rf"""\?{_NO_QUERY}\S*[^\s"'.,:;)\]]"""
)
"""One that follows a URL or an extension, or looks like a query by itself."""


def without_secrets(text: str) -> str:
    """Internal: `text` without the passwords and the queries of its URLs."""
    text = _QUOTED_QUERY.sub(r"\1?...", _LOGIN.sub("", text))
    return _QUERY.sub(r"\1?...", text)


def shortened(text: str, limit: int = 1000) -> str:
    """Internal: `text` without the middle of a line longer than `limit`, or of too many lines.

    Every message comes through here, so this also leaves out the secrets of URLs.
    """
    keep = limit // 2 - 3
    lines = without_secrets(text).split("\n")
    if len(lines) > 2 * _LINES_AT_EACH_END:
        lines[_LINES_AT_EACH_END:-_LINES_AT_EACH_END] = ["..."]
    return "\n".join(
        line if len(line) <= limit else f"{line[:keep]} ... {line[-keep:]}" for line in lines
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
    """A call came after `close()` or `remove()`, from a forked process, or on the wrong object.

    A source must be added to a manager, and a loader cannot serve as a `Dataset`.
    """


class DeviceError(LifecycleError, RuntimeError):
    """The GPU, its driver or its video library is missing, or is not the manager's."""


class PipelineError(LifecycleError, RuntimeError):
    """A factory, a pipeline, a sample's code or a worker failed. `__cause__` has its error."""


class OutOfMemoryError(PipelineError):
    """DALI or a video decoder could not allocate memory."""


class StateError(LifecycleError, ValueError):
    """A saved state does not fit the loader or manager that it was given to."""


class BudgetError(LifecycleError, ValueError):
    """A source cannot run within `memory_budget`."""


class ListError(LifecycleError, ValueError):
    """A list of videos or classes is malformed or ambiguous."""


class VideoError(LifecycleError, RuntimeError):
    """A video is missing, unreadable or damaged."""


class StorageError(LifecycleError, OSError):
    """A disk or a server has failed, or refuses access. No video is at fault."""


class LifecycleWarning(_ShortMessage, UserWarning):
    """Something works, but may be inexact, slow, over its budget or not what was meant."""
