"""The core's pool of threads, as an object that owns it."""

import ctypes
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from ..._core.interrupts import uninterrupted
from . import driver, native
from .assignment import DecoderSpec
from .capabilities import CODECS
from .config import DecoderConfig

_RESULTS_A_CALL = 256
_LOOK_SECONDS = 0.1


@dataclass
class SpareDecoder:
    """A hardware decoder on its way from one stream to the next."""

    specs: tuple[DecoderSpec, ...]
    """It holds no more memory than the largest of these."""
    handle: int | None

    def close(self) -> None:
        handle, self.handle = self.handle, None
        native.checked(native.load().library.decoder_free(handle))


class CorePool:
    """Threads may share it until `close`. It makes no decoder before it has work."""

    def __init__(self, device: torch.device, config: DecoderConfig) -> None:
        self._library, self._quick = native.load()
        self._decoders = config.decoders
        self._results = (native.Result * _RESULTS_A_CALL)()
        self._handle = ctypes.c_void_p()
        settings = native.PoolSettings(
            native.lookup(driver.address_of),
            driver.context_of(device),
            driver.kernel_of(device) if config.decoders else None,
            config.threads,
            not native.ffmpeg_problem(),
        )
        try:
            with uninterrupted():
                native.checked(self._library.pool_create(settings, self._handle))
        except BaseException:
            self._library.pool_free(self._handle)
            raise

    def add_decoders(self, spares: dict[str, Any], larger: bool) -> None:
        """Take over the spare decoders that fit, and `larger` ones if no budget counts them."""
        for specs in self._decoders:
            handle = None
            for key, spare in spares.items():
                if isinstance(spare, SpareDecoder) and _fits(spare.specs, specs, larger):
                    handle = spares.pop(key).handle
                    break
            packed = b"".join(
                native.DECODER_SPEC.pack(
                    CODECS[spec.family.codec], spec.family.bit_depth, *spec[1:3]
                )
                for spec in specs
            )
            native.checked(self._quick.pool_add_decoder(self._handle, packed, len(specs), handle))

    def submit(self, jobs: Sequence[native.JobRequest], urgent: bool = False) -> None:
        array = (native.JobRequest * len(jobs))(*jobs)
        native.checked(self._quick.pool_submit(self._handle, array, len(jobs), urgent))

    def set_helpers(self, count: int) -> None:
        native.checked(self._quick.pool_set_helpers(self._handle, count))

    def replace_stalled(self, ticks: int) -> None:
        native.checked(self._quick.pool_replace_stalled(self._handle, ticks))

    def wait(self, seconds: float, trainer: int) -> list[native.Result]:
        """For one thread. The results hold until its next call."""
        count, wait = ctypes.c_int32(), self._library.pool_wait
        native.checked(wait(self._handle, seconds, trainer, self._results, _RESULTS_A_CALL, count))
        return self._results[: count.value]

    def wake(self) -> None:
        native.checked(self._quick.pool_wake(self._handle))

    def busy_seconds(self) -> tuple[float, float]:
        """Of all threads together: on the CPU, and on the GPU."""
        totals = native.Totals()
        native.checked(self._quick.pool_totals(self._handle, totals))
        return totals[0] / 1e9, totals[1] / 1e9

    def stop(self) -> None:
        native.checked(self._quick.pool_stop(self._handle))

    def join(self, seconds: float) -> int:
        """Returns how many threads are stuck."""
        native.checked(self._library.pool_close(self._handle, seconds, stuck := ctypes.c_int32()))
        return stuck.value

    def keep_while_abandoned(self, ticket: int, *memory: object) -> None:
        """Keep what a job reads and writes, for as long as a thread that was given up has it."""

        def is_abandoned() -> bool:
            native.checked(self._quick.job_is_abandoned(ticket, answer := ctypes.c_int32()))
            return bool(answer)

        def keep(*_: object) -> None:
            while is_abandoned():
                time.sleep(_LOOK_SECONDS)

        if is_abandoned():
            with suppress(RuntimeError):  # Python starts no thread while it exits.
                threading.Thread(target=keep, args=memory, daemon=True).start()

    def close(self, keep: dict[str, Any] | None) -> None:
        """After `join`. The decoders are freed too, unless there is a `keep` to put them in."""
        if keep is not None:
            for number, specs in enumerate(self._decoders):
                held = ctypes.c_void_p()
                native.checked(self._quick.pool_release_decoder(self._handle, number, held))
                if held:
                    keep[f"decoder {held.value}"] = SpareDecoder(specs, held.value)
        handle, self._handle = self._handle, ctypes.c_void_p()
        native.checked(self._library.pool_free(handle))


def _fits(held: Sequence[DecoderSpec], wanted: Sequence[DecoderSpec], larger: bool) -> bool:
    return held == wanted or (larger and any(one.covers(spec) for one in held for spec in wanted))
