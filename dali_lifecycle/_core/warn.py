"""The package's logger, its warnings, and the one way to say something only once."""

import contextlib
import inspect
import logging
import os
import warnings
from collections.abc import Hashable

from ..errors import LifecycleWarning

log = logging.getLogger("dali_lifecycle")

_NOT_THE_USERS = (os.path.dirname(os.path.dirname(__file__)) + os.sep, contextlib.__file__)


def warn(message: str) -> None:
    """Issue a `LifecycleWarning` at the line that called into the package."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, LifecycleWarning, stacklevel=level)


class Once(set[Hashable]):
    """The topics that its owner has spoken of. `topic in once` can spare a costly check."""

    def warn(self, topic: Hashable, message: str) -> None:
        if topic not in self:
            self.add(topic)
            warn(message)

    def log(self, topic: Hashable, message: str, level: int = logging.WARNING) -> None:
        if topic not in self:
            self.add(topic)
            log.log(level, "%s", message)
