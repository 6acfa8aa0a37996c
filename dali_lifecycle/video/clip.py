"""`Clip` and `Audio` as users have them: what `sampling` plans from, and a way to read it now."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import torch

from ..errors import ConfigurationError
from .engine.single import read_clip, read_sound
from .sampling.clip import AudioSpec, ClipSpec, stack_audio, stack_clips
from .sampling.pixels import Pixels


@dataclass(frozen=True, eq=False)
class Clip(ClipSpec):
    """Describes pixels, and holds none. A source puts them in its place, and `read` gives them.

    Args:
        video: A `Video`, from `open_video` or a `VideoSet`.
        frames: Frame numbers in the whole file, in any order and with repeats. Without `frames`
            and `times`, all frames of the video's segment.
        times: Instead, seconds from the first frame. Each takes the frame that is showing then.
        box: Top, left, height and width in the upright picture. Default: all of it.
        size: The height and width to which the box is stretched. Default: its own.
        hflip: Mirror the result.
        interpolation: "bilinear" or "bicubic", both antialiased, or "nearest" for masks.
        format: "rgb24"; "rgb48", uint16 over its full range; or "gray" (uint8) and "gray16"
            (uint16), one channel of the stored values, for masks and depth. Only "rgb24" has HDR
            mapped to ordinary tones, and gets the source's `dtype`, `mean`, `std` and `augment`.
    """

    def read(
        self,
        device: str | int | torch.device = "cpu",
        *,
        dtype: torch.dtype = torch.uint8,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        layout: Literal["TCHW", "THWC", "CTHW"] = "TCHW",
    ) -> torch.Tensor:
        """Decode the clip now, to the bytes that a source would give. It needs no manager.

        On the CPU it uses one core, and works in a `DataLoader`'s workers. On a GPU it waits for
        the current stream. A loop over a video's clips goes on from the last one. For that, up to
        four videos that were read repeatedly keep a decoder. These, and idle hardware decoders,
        stay until `release_memory()`.

        Args:
            device: Where it is decoded, and where the tensor lies.
            dtype: As for a source: uint8 gives 0..255, and floats give 0..1.
            mean: One number or three, subtracted from the floats.
            std: Likewise; the floats are then divided by it.
            layout: The order of the axes.

        Returns:
            A new tensor, with no axis for the batch.

        Raises:
            ConfigurationError: An argument cannot work, here or in the `Clip`.
            VideoError: The frames are damaged, or the file has changed or gone.
            StorageError: A disk or a server keeps failing, or refuses access.
            DeviceError: The process has no such GPU, or was forked after CUDA had started.
        """
        pixels = Pixels.of(dtype, layout, mean, std)
        with _as_a_sentence():
            plan = stack_clips([self], pixels.dtype.itemsize).clips[0]
        return read_clip(plan, device, pixels)


@dataclass(frozen=True, eq=False)
class Audio(AudioSpec):
    """Describes a stretch of a video's sound. A source puts that in its place, and `read` gives it.

    That is float32, of the shape (channels, round(seconds * rate)). It is silent where the file
    has no sound: before its start, after its end, and throughout unless `video.has_audio`.

    Args:
        video: A `Video`, from `open_video` or a `VideoSet`.
        start: Seconds from the first frame of the whole file, as `Video.time_of` gives them.
        seconds: The length.
        rate: Samples a second, from 1,000 to 384,000.
        channels: From 1 to 8. The file's own are mixed to these as FFmpeg mixes floats, which
            keeps their power: one channel is 0.707 times the sum of two, and may pass 1.
    """

    def read(self, device: str | int | torch.device = "cpu") -> torch.Tensor:
        """Decode the sound now, to the values that a source would give. It needs no manager.

        Args:
            device: Where the tensor lies.

        Returns:
            A new tensor, with no axis for the batch.

        Raises:
            ConfigurationError: An argument of the `Audio` cannot work.
            VideoError: The sound is damaged, or the file has changed or gone.
            StorageError: A disk or a server keeps failing, or refuses access.
            DeviceError: The process has no such GPU, or was forked after CUDA had started.
        """
        with _as_a_sentence():
            plan = stack_audio([self]).sounds[0]
        return read_sound(plan, device)


@contextmanager
def _as_a_sentence() -> Iterator[None]:
    try:
        yield
    except ConfigurationError as error:
        raise ConfigurationError(f"read() cannot work: {str(error).rstrip('.')}.") from None
