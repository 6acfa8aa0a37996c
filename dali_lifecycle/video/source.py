"""`VideoSource`: a collection of videos, and how to cut batches from it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch

from .._core.arguments import whole_number
from .engine.source import EngineSource
from .index.catalog import FOLDER_FPS, Skipped
from .index.videoset import PathLike, VideoSet, numberings_of
from .planning.epoch import EpochOrder, checked_weights
from .sampling.framing import Framing
from .sampling.pixels import OutputOptions, Pixels
from .sampling.plans import check_batch_size
from .sampling.regular import RegularRecipe, checked_extras
from .sampling.timing import Sampling


class VideoSource(EngineSource):
    """Clips from a folder, list or table of videos, for `PipelineManager.add`.

    Making one reads the list and indexes the videos. It uses no GPU. A batch is a dict of `video`,
    `label`, `index` (the video's row), `start` (the first frame) and `valid` (false for padding,
    and for a clip that stands in for a damaged one).

    Args:
        videos: A video, a folder, a list or table, a sequence of paths, pairs or dicts, or a
            `VideoSet`. Also archives, patterns and URLs, as `VideoSet` takes them.
        frames: Frames in a clip. A video that is too short repeats its last.
        batch_size: Clips in a batch.
        root: Where relative paths start. Default: at the list.
        classes: The class names in label order, or a file of them.
        labels: "folder" takes each video's label from the folder that holds it.
        segments: The unit of a row's start and end.
        stride: The distance between a clip's frames. "spread" takes one from each equal part.
        fps: Count `stride` and `clip_step` at this rate, whatever the video's.
        clips_per_video: One clip is centred; several run evenly from the start to the end.
        clip_step: Instead, take every clip, so many frames apart.
        shuffle: A new order each epoch.
        random_start: Draw each clip's place anew each epoch. Default: as `shuffle`.
        resize: The short side, a range to draw it from, or (height, width).
        crop: One side or (height, width), after any resize.
        crop_mode: Where to crop. "three" gives three samples along the long side.
        scale: The share of the area that "random_resized" takes, as (low, high).
        ratio: Its width over its height, as (low, high).
        hflip: The chance of mirroring.
        dtype: uint8, or a float type, which scales the levels to 0..1.
        mean: One number or three, on the 0..1 scale.
        std: Likewise.
        layout: The order of a clip's axes.
        skip_bad: Leave out unreadable videos, and deliver damaged clips as black and not `valid`.
            32 bad videos in a row, or a whole epoch of them, are still an error.
        decoders: How many decoders run side by side. Default: as suits the card.
        columns: A table's column for each of `path`, `label`, `start` and `end`. Any other key
            is carried into the batch.
        multi_label: The separator between a cell's labels, or True where cells are lists.
        encoding: Of a text list and a class file. Default: Unicode, or Windows-1252.
        extras: More keys for the batch: any of "frames", "times", "mask", "box" and "flipped".
        weights: One for each row. An epoch keeps its length, and draws with replacement.
        augment: A function from a DALI data node of uint8 FHWC clips to another. It comes after
            the crop and flip, and before `dtype`, `mean` and `layout`.
        cpu_threads: How many CPU threads may decode beside the GPU's decoders. 0 leaves the CPU
            only what the GPU cannot take. Default: this process's share of the cores helps while
            the loop is waiting for batches.
        folder_fps: The rate of a row that names a folder of images, which are its frames in
            natural order. A row that names one image is a video of one frame.
        storage_options: Passed to fsspec. It also allows the URLs that a list's rows name.
        index: A file or URL that `dali-lifecycle index` wrote for this collection. With it, no
            video is touched before it is decoded.
        interpolation: Of the resize: "bilinear" or "bicubic", both antialiased, or "nearest".

    Attributes:
        videos: The readable videos, as a `VideoSet`.
        files: Every row's absolute path, skipped ones included. A batch's `index` points here.
        classes: The class names, in label order.
        skipped: The videos that `skip_bad` left out, with their causes.

    Raises:
        ConfigurationError: An argument cannot work, or clips could not share a batch.
        ListError: The list is malformed or ambiguous.
        VideoError: A video cannot be read, and `skip_bad` is off.
        StorageError: A disk or a server keeps failing, or refuses access.
    """

    kind = "video"

    def __init__(
        self,
        videos: Any,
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
        columns: Mapping[str, str | int] | None = None,
        multi_label: str | bool | None = None,
        encoding: str | None = None,
        extras: Sequence[str] = (),
        weights: Sequence[float] | None = None,
        augment: Callable[[Any], Any] | None = None,
        cpu_threads: int | None = None,
        folder_fps: float = FOLDER_FPS,
        storage_options: Mapping[str, Any] | None = None,
        index: PathLike | None = None,
        interpolation: Literal["bilinear", "bicubic", "nearest"] = "bilinear",
    ) -> None:
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self.shuffle = bool(shuffle)
        drawn = self.shuffle if random_start is None else bool(random_start)
        sampling = Sampling.of(frames, stride, fps, clips_per_video, clip_step, drawn)
        framing = Framing.of(resize, crop, crop_mode, hflip, scale, ratio, interpolation)
        pixels = Pixels.of(dtype, layout, mean, std)
        options = OutputOptions(pixels, augment, bool(skip_bad), decoders, cpu_threads)
        self.skip_bad, self.decoders = options.skip_bad, options.decoders
        extras = checked_extras(extras)

        self.videos = VideoSet(
            videos, root=root, classes=classes, labels=labels, segments=segments, columns=columns,
            multi_label=multi_label, encoding=encoding, skip_bad=self.skip_bad,
            folder_fps=folder_fps,
            storage_options=storage_options, index=index,
        )  # fmt: skip
        self.files: list[str] = self.videos.files
        self.classes: list[str] = self.videos.classes
        self.skipped: list[Skipped] = self.videos.skipped
        chances = None
        if weights is not None:
            rows = [video.row for video in self.videos]
            chances = checked_weights(weights, len(self.files), "rows")[rows]
        recipe = RegularRecipe(
            self.videos, sampling, framing, extras, self.shuffle, weights is not None
        )
        clips, size = min(self.batch_size, recipe.samples), recipe.largest_size(self.batch_size)
        check_batch_size(clips, sampling.frames, size, pixels.dtype.itemsize)
        order = EpochOrder(recipe.samples, self.batch_size, self.shuffle, chances)
        super().__init__(recipe, order, options, numberings_of(self.videos))

    def __repr__(self) -> str:
        return f"<VideoSource of {len(self.videos)} videos, {len(self)} samples an epoch>"
