"""Pictures of clips and of memory. matplotlib is optional, and is imported only to draw."""

import io
import math
import os
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ._core.arguments import whole_number
from ._core.devices import resolve_device
from ._core.sizes import MIB
from .callbacks import Callback
from .errors import ConfigurationError, UsageError
from .memory import nvml

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from ._core.report import SessionReport
    from .loader import Loader
    from .manager import PipelineManager


def _png(figure: "Figure") -> bytes:
    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    return picture.getvalue()


def new_figure(width: float, height: float) -> "Figure":
    """A figure that needs no display, and that a notebook shows without pyplot."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise UsageError("Pictures need matplotlib: pip install matplotlib") from error

    class InlineFigure(Figure):
        _repr_png_ = _png

    return InlineFigure(figsize=(width, height), layout="constrained")


def contact_sheet(
    clip: Any, file: str | Path | None = None, *, layout: str | None = None, columns: int = 8
) -> "Figure":
    """Draw a clip's frames in a grid, and save it if `file` is given.

    Args:
        clip: A peeked sample, or its video tensor. Floats outside 0..1 are stretched to fit.
        file: Where to save the picture.
        layout: "TCHW", "THWC" or "CTHW". By default the first of these that the shape allows.
        columns: Frames in a row.

    Returns:
        A matplotlib figure.

    Raises:
        ConfigurationError: `clip` is not one clip in such a layout.
        UsageError: matplotlib is not installed.
    """
    video = clip.get("video") if isinstance(clip, dict) else clip
    layouts = [layout] if layout else ["TCHW", "THWC", "CTHW"]
    shape = tuple(video.shape) if isinstance(video, torch.Tensor) else ()
    fitting = [
        name
        for channels in (3, 1)
        for name in layouts
        if sorted(name) == sorted("TCHW") and len(shape) == 4 and shape[name.index("C")] == channels
    ]
    if not fitting:
        raise ConfigurationError(
            f"contact_sheet needs one clip, laid out as {' or '.join(layouts)}, not "
            f'{shape or type(clip).__name__}. Pass what peek_sample() gave, or batch["video"][0].'
        )
    assert isinstance(video, torch.Tensor)
    frames = video.detach().cpu().permute(*(fitting[0].index(axis) for axis in "THWC")).float()
    if not video.is_floating_point():
        frames = frames / 255
    elif frames.min() < 0 or frames.max() > 1:
        frames = (frames - frames.min()) / (frames.max() - frames.min()).clamp(min=1e-6)

    columns = min(whole_number("columns", columns, 1), len(frames))
    rows = math.ceil(len(frames) / columns)
    figure = new_figure(1.3 * columns, rows * (1.3 * frames.shape[1] / frames.shape[2] + 0.2))
    for number, frame in enumerate(frames):
        axes = figure.add_subplot(rows, columns, number + 1)
        axes.imshow(frame.expand(-1, -1, 3).numpy())
        axes.set_title(str(number), fontsize=8)
        axes.set_axis_off()
    if file is not None:
        figure.savefig(file)
    return figure


class Span(NamedTuple):
    """A session, in seconds since the timeline began."""

    name: str
    start: float
    end: float


class MemoryTimeline(Callback):
    """Samples GPU memory on a thread while its `with` block runs. Without a GPU: host memory.

    Args:
        manager: The manager whose sessions are marked, and whose device is sampled.
        interval: Seconds between samples.

    Raises:
        ConfigurationError: `interval` is not above 0.

    Attributes:
        samples: Pairs of seconds and bytes.
        spans: The sessions of `manager`, if one was given.
    """

    def __init__(self, manager: "PipelineManager | None" = None, interval: float = 0.02) -> None:
        if not isinstance(interval, int | float) or not interval > 0:
            raise ConfigurationError(f"interval must be seconds above 0, not {interval!r}.")
        self.samples: list[tuple[float, int]] = []
        self.spans: list[Span] = []
        self._manager = manager
        self._interval = interval
        self._card: str | None = None
        self._began = 0.0
        self._open: dict[str, float] = {}
        self._sampling = threading.RLock()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="memory timeline", daemon=True)

    def __enter__(self) -> "MemoryTimeline":
        if self._began:
            raise UsageError("A MemoryTimeline records once. Make a new one.")
        device = resolve_device(self._manager.device if self._manager else None)
        card = nvml.card_id(device) if device.type == "cuda" else None
        self._card = card if card and nvml.used_bytes(card) is not None else None
        self._began = time.perf_counter()
        if self._manager is not None:
            self._manager.callbacks.append(self)
            self._open = dict.fromkeys(self._manager.live, 0.0)
        self._sample()
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.set()
        self._thread.join()
        self._sample()
        self.spans += [Span(name, start, self._now()) for name, start in self._open.items()]
        if self._manager is not None:
            self._manager.callbacks.remove(self)

    def on_build(self, loader: "Loader") -> None:
        since = loader.live_since
        self._open[loader.name] = self._now() if since is None else max(0, since - self._began)
        self._sample()

    def on_epoch_end(self, loader: "Loader") -> None:
        # DALI holds the GIL while it frees a pipeline, so the thread could miss the peak.
        self._sample()

    def on_teardown(self, loader: "Loader", report: "SessionReport") -> None:
        self._sample()
        if loader.name in self._open:
            self.spans.append(Span(loader.name, self._open.pop(loader.name), self._now()))

    @property
    def peak(self) -> int:
        """The highest sample, in bytes."""
        return max((size for _, size in self.samples), default=0)

    def plot(self, file: str | Path | None = None, *, axes: "Axes | None" = None) -> "Figure":
        """Draw the timeline.

        Args:
            file: Where to save the picture.
            axes: The matplotlib axes to draw on, in place of a new figure.

        Returns:
            The figure.

        Raises:
            UsageError: matplotlib is not installed.
        """
        if axes is None:
            axes = new_figure(9, 3.2).subplots()
        samples = list(self.samples)
        times, sizes = [at for at, _ in samples], [size / MIB for _, size in samples]
        axes.step(times, sizes, where="post", color="black")
        names = list(dict.fromkeys(span.name for span in self.spans))
        shades = {
            name: axes.axvspan(start, end, color=f"C{names.index(name)}", alpha=0.25, linewidth=0)
            for name, start, end in self.spans
        }
        if shades:
            legend = axes.legend(shades.values(), shades, loc="upper left", bbox_to_anchor=(1, 1))
            for text in legend.get_texts():
                text.set_parse_math(False)
        axes.set_xlabel("seconds")
        axes.set_ylabel("GPU memory (MiB)" if self._card else "host memory (MiB); no GPU figures")
        axes.set_ylim(bottom=0)
        figure = axes.get_figure(root=True)
        assert figure is not None
        if file is not None:
            figure.savefig(file)
        return figure

    def _repr_png_(self) -> bytes:
        return _png(self.plot())

    def _now(self) -> float:
        return time.perf_counter() - self._began

    def _run(self) -> None:
        while not self._stop.wait(self._interval):
            self._sample()

    def _sample(self) -> None:
        with self._sampling:
            size = nvml.used_bytes(self._card) if self._card else _resident_bytes()
            if size is not None:
                self.samples.append((self._now(), size))


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
