"""`ClipSource`: samples of any shape, described by a function."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from .._core.arguments import whole_number
from ..errors import ConfigurationError
from .engine.source import EngineSource
from .index.video import Video
from .index.videoset import VideoSet, numberings_of
from .manifest.messages import printable
from .planning.epoch import EpochOrder, checked_weights
from .sampling.custom import CustomRecipe
from .sampling.items import leaves, listed
from .sampling.pixels import OutputOptions, Pixels


class ClipSource(EngineSource):
    """Samples that a function describes, for `PipelineManager.add`.

    A batch is what torch's `default_collate` would make of the samples, with pixels in the place
    of each `Clip`, sound in the place of each `Audio`, and with `valid`. Clips of one sample that
    share frames are decoded once.

    Args:
        items: Any sequence, such as a `VideoSet` or a range. An epoch has a sample for each.
        sample: Called as `sample(item, rng)`, it returns a dict in which lists and dicts may nest.
            `rng` is a `numpy.random.Generator` that depends on the seed, the epoch and the sample's
            place in it. It may be called ahead of time, again, and on another thread.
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

    Raises:
        ConfigurationError: An argument cannot work, or `bucket` or `batch_size` raised.
    """

    kind = "clips"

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
    ) -> None:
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
        order = EpochOrder(
            len(items),
            _batch_sizes(batch_size, keys),
            bool(shuffle),
            None if weights is None else checked_weights(weights, len(items), "items"),
            buckets,
        )
        pixels = Pixels.of(dtype, layout, mean, std)
        in_order = not shuffle and weights is None
        recipe = CustomRecipe(
            items, sample, in_order, pixels.dtype.itemsize, stacked=collate is None
        )
        options = OutputOptions(pixels, augment, bool(skip_bad), decoders, cpu_threads)
        videos = items if isinstance(items, VideoSet) else leaves(listed(items), Video)
        super().__init__(recipe, order, options, numberings_of(videos))
        self.collate = collate

    def __repr__(self) -> str:
        return f"<ClipSource of {len(self)} samples an epoch>"


def _batch_sizes(given: Any, keys: dict[Hashable, int] | None) -> int | list[int]:
    """One for all, or one for each bucket. `keys` has the first item of each."""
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
