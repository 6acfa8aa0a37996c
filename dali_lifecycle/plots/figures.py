"""Pictures. matplotlib is optional, and is imported only to draw."""

import io
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from .._core.arguments import whole_number
from ..errors import ConfigurationError, UsageError

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def new_figure(width: float, height: float) -> "Figure":
    """A figure that needs no display, and that a notebook shows without pyplot."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise UsageError("Pictures need matplotlib: pip install matplotlib") from error

    class InlineFigure(Figure):
        def _repr_png_(self) -> bytes:
            picture = io.BytesIO()
            self.savefig(picture, format="png")
            return picture.getvalue()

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
