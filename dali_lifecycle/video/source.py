"""The video sources. Each turns its arguments into a recipe and an order."""

import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from .._core.arguments import whole_number
from .._core.warn import log
from ..errors import ConfigurationError
from .engine.source import EngineSource
from .index.catalog import FOLDER_FPS, Skipped
from .index.videoset import PathLike, VideoSet, empty_set, numberings_of
from .manifest.messages import printable
from .manifest.read import NoVideosError
from .planning.epoch import EpochOrder, checked_weights
from .planning.whole import WholeOrder
from .sampling.custom import CustomRecipe
from .sampling.items import videos_in
from .sampling.pixels import OutputOptions, Pixels
from .sampling.plans import check_batch_size
from .sampling.regular import Framing, RegularRecipe, Timing, checked_extras
from .scanning.info import count_kinds

MAX_WORKERS = 1024
_IN_PLACE_OF = {
    "collate_fn": "Pass it as collate=.",
    **dict.fromkeys(["drop_last", "epoch_size", "seed", "transform"], "Pass it to manager.add."),
    "sampler": "The loader divides the samples among the ranks, and takes shuffle= and weights=.",
    "batch_sampler": "Group the samples with bucket=.",
    "generator": "Pass seed= to the manager.",
    "worker_init_fn": "Each sample is seeded. Open what a worker needs in __getitem__.",
    **dict.fromkeys(["pin_memory", "prefetch_factor", "persistent_workers"], "Leave it out."),
}
"""What to do about those arguments of a `DataLoader` or a loader that a `DatasetSource` lacks."""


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
        whole_videos: For inference and testing, in order, as with `per_video`. Clips by `clip_step`
            go on to a video's last frame, and the batch's `mask` is false for frames that pad
            one. All of a video's samples go to one rank, and none pads a rank's share, so ranks
            may differ in length. An empty list gives no batch.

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
        whole_videos: bool = False,
    ) -> None:
        batch_size = whole_number("batch_size", batch_size, 1)
        shuffle = bool(shuffle)
        drawn = shuffle if random_start is None else bool(random_start)
        timing = Timing(frames, stride, fps, clips_per_video, clip_step, drawn)
        framing = Framing(resize, crop, crop_mode, hflip, scale, ratio, interpolation)
        pixels = Pixels.of(dtype, layout, mean, std)
        options = OutputOptions(pixels, augment, bool(skip_bad), decoders, cpu_threads)
        extras, whole_videos = checked_extras(extras), bool(whole_videos)
        if whole_videos:
            self.kind, extras = "whole videos", checked_extras([*extras, "mask"])
            if shuffle or weights is not None:
                raise ConfigurationError(
                    "whole_videos=True gives each video once and in order, which "
                    f"{'shuffle=True' if shuffle else 'weights='} contradicts. Leave one out."
                )

        try:
            self.videos = VideoSet(
                videos, root=root, classes=classes, labels=labels, segments=segments,
                columns=columns, multi_label=multi_label, encoding=encoding, skip_bad=skip_bad,
                folder_fps=folder_fps, storage_options=storage_options, index=index,
            )  # fmt: skip
        except NoVideosError as error:
            if not whole_videos:
                raise
            self.videos = empty_set(error)
        self.files: list[str] = self.videos.files
        self.classes: list[str] = self.videos.classes
        self.skipped: list[Skipped] = self.videos.skipped
        chances = None
        if weights is not None:
            rows = [video.row for video in self.videos]
            chances = checked_weights(weights, len(self.files), "rows")[rows]
        recipe = RegularRecipe(
            self.videos, timing, framing, extras, batch_size, shuffle, weights is not None,
            whole_videos,
        )  # fmt: skip
        if recipe.frames_left_out:
            log.log(
                logging.INFO if shuffle or weights is not None else logging.WARNING,
                "clip_step leaves out %d frames at the videos' ends, which fill no clip. "
                "whole_videos=True keeps them.",
                recipe.frames_left_out,
            )
        clips = min(batch_size, recipe.samples)
        check_batch_size(clips, timing.frames, recipe.size, pixels.dtype.itemsize)
        order = (
            WholeOrder(recipe.bounds(), batch_size)
            if whole_videos
            else EpochOrder(recipe.samples, batch_size, shuffle, chances)
        )
        super().__init__(recipe, order, options, numberings_of(self.videos))

    def __repr__(self) -> str:
        return f"<VideoSource of {len(self.videos)} videos, {len(self)} samples an epoch>"


class ClipSource(EngineSource):
    """Samples that a function describes, for `PipelineManager.add`.

    A batch is what torch's `default_collate` would make of the samples, with pixels in the place
    of each `Clip`, sound in the place of each `Audio`, and with `valid`. Clips of one sample that
    share frames are decoded once.

    Args:
        items: Any sequence, such as a `VideoSet` or a range. An epoch has a sample for each.
        sample: Called as `sample(item, rng)`, it returns a dict in which lists and dicts may nest.
            `rng` is a `numpy.random.Generator` that depends on the seed, the epoch and the sample's
            place in it, as do the global generators of Python, NumPy and torch during the call.
            It may be called ahead of time, and again.
        batch_size: Samples in a batch. With `bucket`, also a dict from a bucket's key to its batch
            size, or a function of the key.
        shuffle: A new order each epoch.
        weights: One for each item. An epoch keeps its length, and draws with replacement.
        bucket: Gives an item's key. A batch holds one key, and each key's last may be short.
        augment: A function from a DALI data node of uint8 FHWC clips to another. It is applied to
            each `Clip`, before `dtype`, `mean` and `layout`.
        dtype: uint8, or a float type, which scales the levels to 0..1.
        mean: One number or three, on the 0..1 scale.
        std: Likewise.
        layout: The order of a clip's axes.
        skip_bad: Deliver a sample whose video is damaged as black, silent and not `valid`.
            32 bad videos in a row, or a whole epoch of them, are still an error.
        decoders: How many decoders run side by side. Default: as suits the card.
        cpu_threads: How many CPU threads may decode beside the GPU's decoders. 0 leaves the CPU
            only what the GPU cannot take. Default: this process's share of the cores helps while
            the loop is waiting for batches.
        collate: Makes the batch from the list of samples, whose clips may then differ in shape. A
            sample has a tensor on the device for each `Clip` and `Audio`, and `valid` as a bool.
            Its other values are as `sample` gave them. `collate` runs like a `transform`, just
            before it: on the loop's thread and stream, and with a seeded generator if it has a
            second parameter. The tensors that it returns are moved to the device.
        num_workers: Run `sample` in so many forked processes, and not on the loop's thread. The
            batches are the same.
        timeout: The seconds after which a worker counts as hung on one sample.

    Raises:
        ConfigurationError: An argument cannot work, or `bucket` or `batch_size` raised.
    """

    kind = "clips"
    _dataset: Any = None

    def __init__(
        self,
        items: Sequence[Any],
        sample: Callable[[Any, np.random.Generator], Mapping[str, Any]],
        *,
        batch_size: int | Mapping[Any, int] | Callable[[Any], int],
        shuffle: bool = False,
        weights: Sequence[float] | None = None,
        bucket: Callable[[Any], Hashable] | None = None,
        augment: Callable[[Any], Any] | None = None,
        dtype: torch.dtype = torch.uint8,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        layout: Literal["TCHW", "THWC", "CTHW"] = "TCHW",
        skip_bad: bool = False,
        decoders: int | None = None,
        cpu_threads: int | None = None,
        collate: Callable[..., Any] | None = None,
        num_workers: int = 0,
        timeout: float = 60.0,
    ) -> None:
        workers = whole_number("num_workers", num_workers, 0, MAX_WORKERS)
        if not (isinstance(timeout, Real) and timeout > 0):
            raise ConfigurationError(
                f"timeout={timeout!r:.80} must be seconds above 0. math.inf waits without an end."
            )
        indexable = hasattr(items, "__len__") and hasattr(items, "__getitem__")
        if not indexable or isinstance(items, str | bytes | Mapping) or not len(items):
            raise ConfigurationError(
                "items must be a sequence with at least one item, such as VideoSet(folder), a list "
                f"or a range, not {items!r:.80}."
            )
        if not callable(sample) or not all(f is None or callable(f) for f in (bucket, collate)):
            raise ConfigurationError(
                "sample(item, rng), bucket(item) and collate(samples) must be functions."
            )
        if hasattr(items, "iloc"):
            raise ConfigurationError(
                'pandas looks items up by label. Pass series.tolist() or frame.to_dict("records").'
            )
        # A list that the script goes on to shuffle must not change an epoch that is under way.
        items = list(items) if isinstance(items, list) else items
        buckets, keys = (None, None) if bucket is None else _bucket_numbers(items, bucket)
        sizes = _batch_sizes(batch_size, keys)
        chances = None if weights is None else checked_weights(weights, len(items), "items")
        order = EpochOrder(len(items), sizes, bool(shuffle), chances, buckets)
        pixels = Pixels.of(dtype, layout, mean, std)
        options = OutputOptions(pixels, augment, bool(skip_bad), decoders, cpu_threads)
        videos = videos_in(items)
        kinds, in_order = count_kinds(v.info for v in videos), not shuffle and weights is None
        recipe = CustomRecipe(
            items, sample, kinds, in_order, buckets, options, collate is None, workers,
            float(timeout), self._dataset,
        )  # fmt: skip
        super().__init__(recipe, order, options, numberings_of(videos))
        self.collate = collate

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self)} samples an epoch>"


class DatasetSource(ClipSource):
    """The samples of a map-style data set, for `PipelineManager.add`. It replaces a `DataLoader`.

    A sample is a dict, a tuple or one value. It may hold `Clip`s, `Audio`s and anything that
    torch's `default_collate` takes. Only dicts gain `valid`. For each sample, the global generators
    of Python, NumPy and torch are seeded from the seed, the epoch and the sample's place in it.

    Args:
        dataset: Anything with `__len__` and `__getitem__`, such as a torch `Dataset`.
        batch_size: Samples in a batch. With `bucket`, also a dict from a bucket's key to its batch
            size, or a function of the key.
        shuffle: A new order each epoch.
        num_workers: Run `__getitem__` in so many forked processes, and not on the loop's thread.
            The batches are the same.
        **options: The other arguments of `ClipSource`. `bucket` gets an item's number, and
            `skip_bad` needs samples that are dicts.

    Raises:
        ConfigurationError: An argument cannot work, or `bucket` or `batch_size` raised.
    """

    def __init__(
        self,
        dataset: Any,
        *,
        batch_size: int | Mapping[Any, int] | Callable[[Any], int],
        shuffle: bool = False,
        num_workers: int = 0,
        **options: Any,
    ) -> None:
        for name in options:
            if advice := _IN_PLACE_OF.get(name):
                raise ConfigurationError(f"A DatasetSource takes no {name}=. {advice}")
        indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        refused = str, bytes, type, EngineSource, torch.utils.data.IterableDataset
        if not indexable or isinstance(dataset, refused) or not len(dataset):
            raise ConfigurationError(
                "dataset must be a map-style data set, with __len__, __getitem__ and at least one "
                f"sample, not {dataset!r:.80}. Keep an iterable one under a DataLoader, and call "
                "Clip.read() in it."
            )
        self._dataset = dataset = list(dataset) if type(dataset) is list else dataset
        super().__init__(
            range(len(dataset)), partial(_sample_of, dataset), batch_size=batch_size,
            shuffle=shuffle, num_workers=num_workers, **options,
        )  # fmt: skip


def _sample_of(dataset: Any, number: int, rng: None) -> Any:
    return dataset[number]


def _batch_sizes(given: Any, keys: dict[Hashable, int] | None) -> int | list[int]:
    """One size for all buckets, or one for each. `keys` maps each key to its first item."""
    if not (isinstance(given, Mapping) or callable(given)):
        return whole_number("batch_size", given, 1)
    if keys is None:
        raise ConfigurationError(
            f"batch_size={given!r:.80} goes by a bucket's key. Pass bucket= too, or one number."
        )
    sizes = []
    for key, item in keys.items():
        name = f"batch_size for the bucket {key!r:.80} of item {item}"
        try:
            size = given[key] if isinstance(given, Mapping) else given(key)
        except Exception as error:
            raise ConfigurationError(
                f"There is no {name} ({type(error).__name__}: {printable(error)}). Give a number "
                "for every key that bucket returns."
            ) from error
        sizes.append(whole_number(name, size, 1))
    return sizes


def _bucket_numbers(
    items: Sequence[Any], bucket: Callable[[Any], Hashable]
) -> tuple[NDArray[np.intp], dict[Hashable, int]]:
    """Each item's bucket, and each key's first item.

    Keys are numbered as they first appear, which is the same in every process.
    """
    numbers: dict[Hashable, int] = {}
    found = np.empty(len(items), np.intp)
    for place in range(len(items)):
        try:
            key = _plain(bucket(items[place]))
            found[place] = numbers.setdefault(key, len(numbers))
        except Exception as error:
            raise ConfigurationError(
                f"bucket must give a number, text or tuple for each item, but for item {place} "
                f"there was a {type(error).__name__}: {printable(error)}."
            ) from error
    return found, dict(zip(numbers, np.unique(found, return_index=True)[1].tolist(), strict=True))


def _plain(key: Any) -> Any:
    """Tensors and NaN are hashed by their identity, which would give each item its own bucket."""
    if isinstance(key, tuple):
        return tuple(map(_plain, key))
    key = key.item() if isinstance(key, torch.Tensor) else key
    return "nan" if key != key else key
