"""Pictures of clips and of memory. matplotlib is optional, and is imported only to draw."""

import io
import math
import os
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ._core.arguments import whole_number
from ._core.containers import leaves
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
    clip: Any,
    file: str | Path | None = None,
    *,
    layout: str | None = None,
    columns: int = 8,
    classes: Sequence[str] = (),
) -> "Figure":
    """Draw a clip's frames in a grid, or a batch with a labelled row for each of its clips.

    Args:
        clip: A peeked sample or a batch, as a dict with "video" and perhaps "label", as a pair of
            the two, or as the video tensor alone. Of a list of views, the first is drawn. Floats
            outside 0..1 are stretched to fit.
        file: Where to save the picture.
        layout: "TCHW", "THWC" or "CTHW". By default the first of these that the shape allows.
        columns: Frames in a row. In a batch they are spread over each clip.
        classes: The names of a batch's labels, such as a source's `classes`.

    Returns:
        A matplotlib figure.

    Raises:
        ConfigurationError: `clip` is neither a clip nor a batch in such a layout.
        UsageError: matplotlib is not installed.
    """
    parts = clip if isinstance(clip, Mapping) else _named(clip)
    frames = _pictures(next(leaves(parts.get("video")), None), layout)
    length, height, width = frames.shape[-4:-1]
    columns = min(whole_number("columns", columns, 1), length)
    rows = len(frames) if frames.ndim == 5 else math.ceil(length / columns)
    figure = new_figure(1.3 * columns, rows * (1.3 * height / width + 0.2))
    if frames.ndim == 5:
        spread = frames[:, [n * (length - 1) // max(1, columns - 1) for n in range(columns)]]
        frames, columns = torch.cat(spread.unbind(1), dim=2), 1
        titles = [_title(parts, row, classes) for row in range(rows)]
    else:
        titles = list(map(str, range(length)))
    for place, (picture, title) in enumerate(zip(frames, titles, strict=True), 1):
        axes = figure.add_subplot(rows, columns, place)
        axes.imshow(picture.expand(-1, -1, 3).numpy())
        axes.set_title(title, fontsize=8, parse_math=False)
        axes.set_axis_off()
    if file is not None:
        figure.savefig(file)
    return figure


def _named(batch: Any) -> dict[str, Any]:
    """A tuple's first part is its video, and its second the label, unless that is a video too."""
    parts = list(batch) if isinstance(batch, list | tuple) else [batch]
    video, label, *_ = [*parts, None, None]
    return {"video": video, "label": label if getattr(label, "ndim", 0) < 3 else None}


def _pictures(video: Any, layout: str | None) -> torch.Tensor:
    """A clip as THWC, or a batch as NTHWC, with values from 0 to 1."""
    layouts = [layout] if layout else ["TCHW", "THWC", "CTHW"]
    shape = tuple(video.shape) if isinstance(video, torch.Tensor) else ()
    fitting = [
        name
        for channels in (3, 1)
        for name in layouts
        if sorted(name) == sorted("TCHW") and len(shape) in (4, 5)
        if shape[name.index("C") - 4] == channels and all(shape)
    ]
    if not fitting:
        raise ConfigurationError(
            f"contact_sheet needs a clip or a batch of clips, laid out as {' or '.join(layouts)}, "
            f'not {shape or type(video).__name__}. Pass that tensor, or a dict with it as "video".'
        )
    order = tuple(fitting[0].index(axis) - 4 for axis in "THWC")
    frames: torch.Tensor = video.detach().cpu().movedim(order, (-4, -3, -2, -1)).float()
    if not video.is_floating_point():
        return frames / (65535 if video.dtype == torch.uint16 else 255)
    if frames.min() < 0 or frames.max() > 1:
        return (frames - frames.min()) / (frames.max() - frames.min()).clamp(min=1e-6)
    return frames


def _title(batch: Mapping[str, Any], row: int, classes: Sequence[str]) -> str:
    label, valid = _in_row(batch.get("label"), row), _in_row(batch.get("valid"), row)
    if isinstance(label, torch.Tensor):
        # Several labels, and mixed or smoothed ones, come as a weight for each class.
        label = (label > label.max() / 10).nonzero() if label.numel() > 1 else label
        label = label.flatten().tolist()
    names: dict[Any, str] = dict(enumerate(classes))
    text = ", ".join(str(names.get(n, n)) for n in leaves(label) if n is not None)
    return text if valid is None or valid else f"{text} (not valid)"


def _in_row(values: Any, row: int) -> Any:
    """A list of tensors has one for each view. The views of a peeked sample share one value."""
    if isinstance(values, list | tuple):
        return values[0][row] if isinstance(values[0], torch.Tensor) else values[row]
    return values[row] if getattr(values, "ndim", 0) else values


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
