"""Hooks into a loader's life."""

from ._core.report import SessionReport
from .loader import Loader


class Callback:
    """Override the hooks that you need, and pass an instance to `PipelineManager`.

    A hook may build or tear down loaders. For an iterator of the plugin, `loader` is a handle with
    its `name`, `epoch`, `position`, `build()` and `teardown()`.
    """

    def on_build(self, loader: Loader) -> None:
        """The loader has gone live.

        Args:
            loader: The loader.
        """

    def on_epoch_start(self, loader: Loader) -> None:
        """The loader is about to deliver an epoch's first batch.

        Args:
            loader: The loader.
        """

    def on_epoch_end(self, loader: Loader) -> None:
        """The loader is handing over an epoch's last batch; the loop has yet to work on it.

        Args:
            loader: The loader.
        """

    def on_teardown(self, loader: Loader, report: SessionReport) -> None:
        """The loader has given everything back.

        Args:
            loader: The loader.
            report: The figures of the session that has ended.
        """
