"""`VideoSource`: a collection of videos, and how to cut batches from it."""

import os
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch

from .._core.arguments import whole_number
from ..errors import ConfigurationError
from .index.catalog import Skipped
from .index.videoset import VideoSet
from .sampling.framing import Framing
from .sampling.pixels import Pixels
from .sampling.recipe import Recipe
from .sampling.timing import Sampling

PathLike = str | os.PathLike[str]


class VideoSource:
    """Clips from a folder or list of videos, for `PipelineManager.add`.

    Making one reads the list and indexes the videos. It uses no GPU. A batch is a dict of `video`,
    `label`, `index`, `start` and `valid`. docs/video.md describes each argument.

    Attributes:
        files: Every row's absolute path, skipped ones included. A batch's `index` points here.
        classes: The class names, in label order.
        skipped: The videos that `skip_bad` left out, with their causes.
    """

    def __init__(
        self,
        videos: PathLike | Iterable[Any],
        *,
        frames: int,
        batch_size: int,
        root: PathLike | None = None,
        classes: PathLike | Sequence[str] | None = None,
        labels: Literal["folder"] | None = None,
        segments: Literal["frames", "seconds"] | None = None,
        stride: int | Literal["spread"] = 1,
        fps: float | None = None,
        clips_per_video: int = 1,
        clip_step: int | None = None,
        shuffle: bool = False,
        random_start: bool | None = None,
        resize: int | range | tuple[int, int] | None = None,
        crop: int | tuple[int, int] | None = None,
        crop_mode: Literal["center", "random", "random_resized", "three"] = "center",
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        hflip: float = 0.0,
        dtype: torch.dtype = torch.uint8,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        layout: Literal["TCHW", "THWC", "CTHW"] = "TCHW",
        skip_bad: bool = False,
        decoders: int | None = None,
    ) -> None:
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self.shuffle = bool(shuffle)
        self.skip_bad = bool(skip_bad)
        self.decoders = None if decoders is None else whole_number("decoders", decoders, 1)
        drawn = self.shuffle if random_start is None else bool(random_start)
        sampling = Sampling.of(frames, stride, fps, clips_per_video, clip_step, drawn)
        framing = Framing.of(resize, crop, crop_mode, hflip, scale, ratio)
        pixels = Pixels.of(dtype, layout, mean, std)

        readable = VideoSet(
            videos, root=root, classes=classes, labels=labels, segments=segments, skip_bad=skip_bad
        )
        self.files: list[str] = readable.files
        self.classes: list[str] = readable.classes
        self.skipped: list[Skipped] = readable.skipped
        self.recipe = Recipe(
            readable, sampling, framing, pixels,
            self.batch_size, self.shuffle, self.skip_bad, self.decoders,
        )  # fmt: skip
        """Internal: what a loader is made from."""
        self._check_sizes()

    def __len__(self) -> int:
        """Samples in an epoch, over all ranks."""
        return len(self.recipe)

    def __repr__(self) -> str:
        return f"<VideoSource of {len(self.recipe.videos)} videos, {len(self)} samples an epoch>"

    def _check_sizes(self) -> None:
        framing = self.recipe.framing
        examples = {video.info.upright_size: video.path for video in reversed(self.recipe.videos)}
        sizes = {
            size: path
            for upright, path in examples.items()
            for size in framing.resized_sizes(upright)
        }
        described = {size: f'{size[1]}x{size[0]} ("{path}")' for size, path in sizes.items()}
        if framing.crop is None and len(sizes) > 1 and self.batch_size > 1:
            first, second = list(described.values())[:2]
            raise ConfigurationError(
                f"Clips of {first} and of {second} cannot share a batch. Pass crop=224, or "
                "resize=(height, width)."
            )
        if framing.crop is not None and framing.mode != "random_resized":
            for size, description in described.items():
                if size[0] < framing.crop[0] or size[1] < framing.crop[1]:
                    raise ConfigurationError(
                        f"A crop of {framing.crop[1]}x{framing.crop[0]} does not fit frames of "
                        f"{description}. Pass resize={max(framing.crop)} or more, or crop less."
                    )
