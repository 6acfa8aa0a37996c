"""`per_video`, and the loader of a source with `whole_videos=True`."""

from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch

from ._core.epochs import Cursor
from ._core.interrupts import warn_if_stuck
from ._core.seeds import derive
from ._core.source import Source
from ._core.state import LoaderState
from ._core.warn import log
from ._runtime.gate import one_at_a_time
from ._runtime.session import Fetched, StreamSession
from .errors import ConfigurationError, StateError, UsageError
from .loader import Loader
from .video.index.video import Video
from .video.manifest.messages import printable
from .video.planning.whole import WholeOrder

_Rows = dict[Any, torch.Tensor]
"""A function's result. A lone tensor has the key None."""
_ONE_RANK_ALONE = (
    "With whole_videos=True, every rank must add it. For one rank to take all the videos, give its "
    "manager data_group=dist.new_group([dist.get_rank()], use_local_synchronization=True)."
)


def per_video(loader: Loader, function: Callable[[Any], Any]) -> Iterator[tuple[Video, Any]]:
    """Run a function over one pass of a loader, and gather its results by video.

    A state that is saved during the loop goes on with the first video that was not yet yielded.

    Args:
        loader: What `PipelineManager.add` returned for a `VideoSource` with `whole_videos=True`.
        function: Called with each batch, under `torch.no_grad()`. It returns a tensor with a row
            for each sample, or a dict of such tensors.

    Returns:
        An iterator over this rank's videos, in the order of their list. Each `Video` comes with
        the rows of its samples, joined in order, in new tensors on the CPU. With `skip_bad`, a
        video with a damaged clip is left out and logged.

    Raises:
        UsageError: The loader is of another kind, the function's rows do not fit, or something
            else moved the loader during the loop.
        ConfigurationError: The ranks have different lists of videos.
    """
    if not isinstance(loader, WholeLoader) or not callable(function):
        raise UsageError(
            f"per_video takes a loader of whole videos and a function, not {loader!r:.80} and "
            f"{function!r:.80}. Pass manager.add(name, VideoSource(..., whole_videos=True)) first."
        )
    return loader.results(function)


def has_whole_videos(source: Source) -> bool:
    return isinstance(getattr(source, "order", None), WholeOrder)


class WholeLoader(Loader):
    """It counts its place in samples, since a batch may end anywhere within a video.

    `per_video` reads ahead of what it yields, and keeps the count of the latter in the cursor's
    bookmark, as `yielded`. A state is saved at that count.
    """

    _source: Any

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        if self.placement.drop_last:
            raise ConfigurationError(
                "drop_last=True would cut a video short, which whole_videos=True forbids. Leave "
                "it out."
            )
        self.placement = replace(self.placement, pad_shards=False)
        self._met = False
        self._meet_ranks()

    def _meet_ranks(self) -> None:
        """Wait until all ranks have listed their videos, before any can save a result.

        Otherwise a late rank would find more of them finished, and share the rest out otherwise.
        """
        group, device = self._residency.data_group, self._residency.device
        if self._met or (place := group.place()) is None or place[1] == 1:
            return
        waits = f'Loader "{self.name}" waits for the other ranks to list their videos'
        with warn_if_stuck(lambda: waits, _ONE_RANK_ALONE):
            try:
                self._met = group.agrees_on(derive(*self._source.identity.values()), device)
            except RuntimeError as error:
                raise ConfigurationError(f"{waits}, but in vain. {_ONE_RANK_ALONE}") from error
        if not self._met:
            raise ConfigurationError(
                f'The ranks have different videos for loader "{self.name}", so sharing them out '
                "would lose some and repeat others. Give every rank the same list, in the same "
                "order. If ranks may still be saving results, call barrier() before listing."
            )

    def results(self, function: Callable[[Any], Any]) -> Iterator[tuple[Video, Any]]:
        """What `per_video` yields."""
        self._meet_ranks()
        self._place()
        batches = iter(self)
        while (again := (yield from self._until_replaced(function, batches))) is not None:
            self._go_back_to(again)

    def _until_replaced(
        self, function: Callable[[Any], Any], batches: Iterator[Any]
    ) -> Generator[tuple[Video, Any], None, int | None]:
        """If a video's file changed while it was read, it returns that video's first sample."""
        numbers, bounds = self._source.order.share(self.placement)
        # A state from a plain loop may stand within a video, whose earlier rows are gone.
        done = int(bounds.searchsorted(self._delivered(), "right")) - 1
        if bounds[done] < self._delivered():
            self._go_back_to(int(bounds[done]))
        self._note_yielded(int(bounds[done]))
        rows: _Rows = {}
        valid: list[bool] = []
        place = self._cursor.place
        spans = pairwise(map(int, bounds[done:]))
        for number, (first, end) in zip(numbers[done:].tolist(), spans, strict=True):
            video, joined, at, is_sound = self._source.recipe.videos[number], _Joined(), first, True
            while at < end:
                if not valid:
                    self._require_at(place)
                    rows = self._rows(function, next(batches))
                    valid, place = self.last_valid, self._cursor.place
                count = min(len(valid), end - at)
                joined.add({key: part[:count] for key, part in rows.items()}, end - first)
                is_sound &= all(valid[:count])
                rows = {key: part[count:] for key, part in rows.items()}
                valid, at = valid[count:], at + count
            self._require_at(place)
            if self._source.versions.forget_if_mixed(video.path):
                return first
            self._note_yielded(end)
            if is_sound:
                yield video, joined.rows.get(None, joined.rows)
            else:
                log.warning('"%s" has a damaged clip, and is left out.', printable(video.path))
        if self._cursor.place == place:
            next(batches, None)  # This ends the pass, so the next one starts from the top.
        return None

    @one_at_a_time
    def check_state(self, state: Mapping[str, Any]) -> Cursor:
        saved = LoaderState.parse(self.name, state)
        self._place()
        if (cursor := self._reshard(saved)) is None and saved.kind == self._source.kind:
            raise StateError(
                f'Loader "{self.name}" is rank {self.placement.rank} of {self.placement.ranks}, '
                f"but the state is from the middle of an epoch of another rank, of {saved.ranks}. "
                "With whole_videos, each rank must load its own state. Or load none, and list "
                "only the videos that are still to do."
            )
        checked = super().check_state(state)
        return cursor or checked

    def _rows(self, function: Callable[[Any], Any], batch: Any) -> _Rows:
        """Copies, since a model may reuse its output, and a view would hold on to the batch."""
        count = len(self.last_valid)
        with torch.no_grad():
            result = function(batch)
        parts = dict(result) if isinstance(result, Mapping) and result else {None: result}
        for key, part in parts.items():
            if not isinstance(part, torch.Tensor) or part.shape[:1] != (count,):
                found = part.shape if isinstance(part, torch.Tensor) else type(part).__name__
                raise UsageError(
                    f"per_video's function returned {found}{f' for {key!r}' if key else ''}. It "
                    f"must return a tensor with a row for each of the batch's {count} samples, or "
                    "a dict of such tensors."
                )
        return {key: part.detach().to("cpu", copy=True) for key, part in parts.items()}

    def _require_at(self, place: tuple[Any, ...]) -> None:
        if self._cursor.place != place:
            raise UsageError(
                f'Loader "{self.name}" was moved during per_video, so rows would go to the wrong '
                "video. Read from it, reset it and load its state only outside the loop."
            )

    def _go_back_to(self, sample: int) -> None:
        self._cursor = Cursor(self.epoch, sample // self.batch_size, {"seen": sample})

    def _note_yielded(self, samples: int) -> None:
        bookmark = {**(self._cursor.bookmark or {}), "yielded": samples}
        self._cursor = replace(self._cursor, bookmark=bookmark)

    def _delivered(self) -> int:
        """This rank's samples that lie before the cursor."""
        assert self._size is not None
        seen: int = (self._cursor.bookmark or {}).get("seen", 0)
        return min(max(seen, self.position * self._size.batch_size), self._size.samples)

    def _fetch(self, cursor: Cursor) -> tuple[StreamSession, Fetched]:
        session, fetched = super()._fetch(cursor)
        return session, fetched._replace(bookmark=cursor.bookmark)

    def _state(self) -> LoaderState:
        state, size = super()._state(), self._size
        if size is None:
            return state
        seen = (state.bookmark or {}).get("yielded", self._delivered())
        position = size.batches if seen == size.samples else seen // size.batch_size
        bookmark = {"seen": seen, "rank": self.placement.rank} if seen else None
        return replace(state, position=position, bookmark=bookmark)


class _Joined:
    """One video's rows. They are written into place, since joining parts needs twice the memory."""

    def __init__(self) -> None:
        self.rows: _Rows = {}
        self._filled = 0

    def add(self, parts: _Rows, total: int) -> None:
        self.rows = self.rows or {k: p.new_empty(total, *p.shape[1:]) for k, p in parts.items()}
        before, now = (
            {key: (*part.shape[1:], part.dtype) for key, part in rows.items()}
            for rows in (self.rows, parts)
        )
        if before != now:
            raise UsageError(
                f"per_video's function gave rows of {before} and then of {now} for one video. "
                "To be joined, they need the same keys, shapes and types."
            )
        for key, part in parts.items():
            self.rows[key][self._filled : self._filled + len(part)] = part
        self._filled += len(part)
