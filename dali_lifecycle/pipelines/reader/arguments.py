"""The arguments of DALI's video readers, checked."""

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from nvidia.dali import types
from nvidia.dali.data_node import DataNode

from ...errors import ConfigurationError
from .listing import INT32_LIMIT, Listing
from .order import Sharding
from .windows import PAD_MODES, Windows

RESIZE = set(
    """antialias interp_type mag_filter max_size min_filter minibatch_size mode resize_longer
    resize_shorter resize_x resize_y resize_z roi_end roi_relative roi_start size subpixel_scale
    temp_buffer_hint""".split()
)
_OF_BOTH = set(
    """device enable_frame_num enable_timestamps file_list file_root filenames image_type index
    labels name num_shards pad_last_batch random_shuffle seed sequence_length shard_id skip_bad
    step stick_to_shard storage_options stride""".split()
)
_OF_CLASSIC = set(
    "dtype file_list_frame_num file_list_include_preceding_frame normalized pad_sequences".split()
)
_OF_EXPERIMENTAL = set(
    """file_list_format file_list_include_end file_list_rounding fill_value pad_mode
    uniform_sample""".split()
)
_WITHOUT_EFFECT = set(
    """additional_decode_surfaces bytes_per_sample_hint channels dont_use_mmap initial_fill
    lazy_init prefetch_queue_depth preserve read_ahead skip_cached_images skip_vfr_check
    tensor_init_bytes""".split()
)
_FRAME_NUMBERS = {"True": "scalar", "False": "none"}
_ROUNDS_UP = {
    "start_down_end_up": (False, True),
    "start_up_end_down": (True, False),
    "all_up": (True, True),
    "all_down": (False, False),
}


class Arguments:
    """All but those of the resize."""

    def __init__(self, given: dict[str, Any], experimental: bool) -> None:
        """`given` holds no None, which DALI takes for an argument that was left out."""
        supported = _OF_BOTH | _WITHOUT_EFFECT | (_OF_EXPERIMENTAL if experimental else _OF_CLASSIC)
        for name, value in given.items():
            if name not in supported:
                raise ConfigurationError(
                    f"The video reader does not support the argument {name}. {_advice(name)}, or "
                    "take the reader from nvidia.dali."
                )
            if isinstance(value, DataNode):
                raise ConfigurationError(f"{name} must be a constant, not an operator's output.")
        self.name: str | None = given.get("name")
        self.device: str = _one_of("device", given.get("device", "cpu"), ["gpu", "cpu"])
        self.windows = _windows(given, experimental)
        self.length = self.windows.length
        self.fill = _fill(given) if self.windows.pad_mode == "constant" else [0]
        seed = _integer("seed", given.get("seed", -1), -(2**63), 2**63)
        self.seed = seed if seed >= 0 else None
        self.listing = _listing(given, experimental)
        self.sharding = _sharding(given)

        self.labelled = "labels" in given or not self.listing.filenames
        form = str(given.get("enable_frame_num", False))
        self.frame_numbers = _FRAME_NUMBERS.get(form, form)
        _one_of("enable_frame_num", self.frame_numbers, ["none", "scalar", "sequence"])
        self.timestamps = bool(given.get("enable_timestamps"))
        numbered = self.frame_numbers != "none" or self.timestamps
        if numbered and not (experimental or self.listing.file_list or "labels" in given):
            raise ConfigurationError(
                "enable_frame_num and enable_timestamps need file_list, or filenames with labels. "
                "Pass one of those; labels=[] numbers the files."
            )

        dtype, colours = given.get("dtype", types.UINT8), given.get("image_type", types.RGB)
        self.floats = _one_of("dtype", dtype, [types.UINT8, types.FLOAT]) == types.FLOAT
        self.normalized = bool(given.get("normalized"))  # As in DALI, it applies to floats alone.
        self.ycbcr = _one_of("image_type", colours, [types.RGB, types.YCbCr]) == types.YCbCr


def _advice(name: str) -> str:
    if name in _OF_CLASSIC:
        return "Call fn.readers.video for it"
    if name in _OF_EXPERIMENTAL:
        return "Call fn.experimental.readers.video for it"
    return "Call video_resize for it" if name in RESIZE else "Check its spelling"


def _windows(given: dict[str, Any], experimental: bool) -> Windows:
    length = _integer("sequence_length", given.get("sequence_length"), 1)
    stride = _integer("stride", given.get("stride", 1), 1)
    step = _integer("step", given.get("step", -1))
    if step == 0 and not experimental:
        raise ConfigurationError("step=0 would never move on. Pass 1 or more, or leave it out.")
    step = step if step > 0 else length * stride
    if not experimental:
        if given.get("pad_sequences"):
            return Windows(length, stride, step, 1, "constant")
        return Windows(length, stride, step, 1 + (length - 1) * stride, "none")
    mode = PAD_MODES[_one_of("pad_mode", given.get("pad_mode", "none"), list(PAD_MODES))]
    uniform = bool(given.get("uniform_sample"))
    return Windows(length, stride, step, length * stride, mode, mode != "none", uniform)


def _fill(given: dict[str, Any]) -> list[int]:
    levels = [_integer("fill_value", each, 0, 256) for each in _several(given.get("fill_value", 0))]
    if len(levels) not in (1, 3):
        raise ConfigurationError(
            f"fill_value has {len(levels)} values. Pass one, or one for each of the 3 channels."
        )
    return levels


def _listing(given: dict[str, Any], experimental: bool) -> Listing:
    filenames = _paths("filenames", _several(given.get("filenames", ())))
    (file_list,), (file_root,) = (
        _paths(name, [given.get(name, "")]) for name in ("file_list", "file_root")
    )
    if (count := sum(map(bool, (filenames, file_list, file_root)))) != 1:
        raise ConfigurationError(
            f"The video reader needs one of filenames, file_list and file_root, and has {count} "
            "that are not empty. Pass exactly one."
        )
    labels = tuple(_integer("A label", label) for label in _several(given.get("labels", ())))
    if "labels" in given and not (filenames and len(labels) in (0, len(filenames))):
        raise ConfigurationError(
            f"There are {len(labels):,} labels for {len(filenames):,} filenames. Pass filenames "
            "with one label each, or with labels=[] to number them."
        )
    outwards = experimental or given.get("file_list_include_preceding_frame")
    usual = "start_down_end_up" if outwards else "start_up_end_down"
    rounding, unit = given.get("file_list_rounding", usual), given.get("file_list_format")
    _one_of("file_list_format", unit or "timestamps", ["timestamps", "frames"])
    return Listing(
        filenames,
        labels,
        file_list,
        file_root,
        in_frames=unit == "frames" or bool(given.get("file_list_frame_num")),
        rounds_up=_ROUNDS_UP[_one_of("file_list_rounding", rounding, list(_ROUNDS_UP))],
        experimental=experimental,
        skip_bad=bool(given.get("skip_bad")),
        index=_paths("index", [given["index"]])[0] if given.get("index") else None,
        storage_options=given.get("storage_options"),
    )


def _sharding(given: dict[str, Any]) -> Sharding:
    shard = _integer("shard_id", given.get("shard_id", 0), 0)
    shards = _integer("num_shards", given.get("num_shards", 1), 1)
    if shard >= shards:
        raise ConfigurationError(f"shard_id={shard} must be below num_shards={shards}.")
    flags = ("stick_to_shard", "pad_last_batch", "random_shuffle")
    return Sharding(shard, shards, *(bool(given.get(name)) for name in flags))


def _integer(name: str, value: Any, least: int = -INT32_LIMIT, limit: int = INT32_LIMIT) -> int:
    """DALI takes whatever `int` takes, such as 16.0, or "3" for a label."""
    with suppress(TypeError, ValueError, OverflowError):
        if least <= (number := int(value)) < limit:
            return number
    raise ConfigurationError(
        f"{name} must be a whole number from {least:,} to {limit - 1:,}, not {value!r}."
    )


def _one_of(name: str, value: Any, allowed: Iterable[Any]) -> Any:
    if value not in allowed:
        listed = ", ".join(map(str, allowed))
        raise ConfigurationError(f"{name} must be one of {listed}, not {value!r}.")
    return value


def _several(value: Any) -> Iterable[Any]:
    """DALI takes a single value for a list of one."""
    return [value] if isinstance(value, str | bytes) or not isinstance(value, Iterable) else value


def _paths(name: str, values: Iterable[Any]) -> tuple[str, ...]:
    try:
        return tuple(map(os.fsdecode, values))
    except TypeError as error:
        raise ConfigurationError(f"{name} takes paths: {error}.") from None
