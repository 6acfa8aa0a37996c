"""Finding the reader that defines an epoch, and noticing one that is slow to build."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nvidia.dali import Pipeline

from .._dali.private import Graph
from ..errors import ConfigurationError

SLOW_BUILD_SECONDS = 2.0

log = logging.getLogger("dali_lifecycle")


@dataclass(frozen=True)
class Reader:
    size: int
    shard: int
    shards: int


def choose_reader(loader: str, meta: Mapping[str, Mapping[str, Any]], wanted: str | None) -> Reader:
    """Pick from `Pipeline.reader_meta()`. Readers that agree, as of images and masks, are one."""
    readers = {
        name: Reader(entry["epoch_size"], entry["shard_id"], entry["number_of_shards"])
        for name, entry in meta.items()
    }
    sizes = ", ".join(f'"{name}" ({reader.size} samples)' for name, reader in readers.items())
    if wanted is not None:
        if wanted not in readers:
            raise ConfigurationError(
                f'The pipeline of loader "{loader}" has no reader named "{wanted}"; it has '
                f"{sizes or 'none'}. Pass the reader's name= as reader_name."
            )
        return readers[wanted]
    if not readers:
        raise ConfigurationError(
            f'The pipeline of loader "{loader}" has no reader to tell how long an epoch is. '
            "Pass epoch_size=, this rank's number of samples, to add()."
        )
    if len(set(readers.values())) > 1:
        raise ConfigurationError(
            f'The pipeline of loader "{loader}" has readers that disagree: {sizes}. '
            "Pass reader_name= to add() to say which one defines an epoch."
        )
    return next(iter(readers.values()))


class BuildWatch:
    """Builds one loader's pipelines, and says once if DALI's video reader makes that slow."""

    def __init__(self) -> None:
        self._said = False

    def build(self, loader: str, pipeline: Pipeline, graph: Graph) -> None:
        started = time.perf_counter()
        pipeline.build()
        seconds = time.perf_counter() - started
        if seconds > SLOW_BUILD_SECONDS and not self._said and graph.has_dali_video_reader:
            self._said = True
            log.warning(
                '"%s" took %.1f s to build, and DALI\'s video reader opens every file again at '
                "each turn. `from dali_lifecycle import fn, ops` has one that does not.",
                loader, seconds,
            )  # fmt: skip
