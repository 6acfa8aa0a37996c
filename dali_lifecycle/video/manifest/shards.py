"""Archives in the layout of WebDataset, where the members that share a stem are one row."""

import itertools
import json
import posixpath
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..._core.warn import log
from ...errors import VideoError
from ..storage import Storage, Unreadable, in_parallel
from ..storage.archives import MOST_TEXT_BYTES, TEXTS, Listing, first_stem, stored_name
from .columns import Columns, Table
from .folders import METADATA, is_hidden
from .messages import list_error, listed, printable
from .options import ReadOptions
from .paths import looks_like_image, looks_like_video
from .tables import read_items

Samples = dict[tuple[int, str], dict[str, str]]
"""By turn and stem: each member, by what follows the stem in its name."""

_ROOM_FOR_A_TEXT = 2048
"""A header, a block of text and the two blocks that end a tar."""


def list_archives(archives: Sequence[str], storage: Storage) -> list[Listing]:
    def listing(archive: str) -> Listing:
        try:
            return storage.listing(archive)
        except Unreadable as error:
            raise VideoError(f'"{printable(archive)}" {error}.') from None

    return in_parallel(listing, archives)


def has_samples(listing: Listing) -> bool:
    """Whether any video has a member beside it that describes it."""
    samples = _samples(listing).values()
    return any(_is_text(name) for sample in samples for name in sample.values())


def read_shards(
    archives: Sequence[str], listings: Sequence[Listing], options: ReadOptions
) -> Table:
    """One table for all, so that a shard need not have each key."""
    rows = _all_rows(archives, listings, options)
    if options.selection is not None:
        return read_items(posixpath.basename(archives[0]), rows, options)
    records = ((where, (row["path"], row.get("cls", row.get("label")))) for where, row in rows)
    return Table(records, Columns(0, 1))


def _all_rows(
    archives: Sequence[str], listings: Sequence[Listing], options: ReadOptions
) -> Iterator[tuple[str, Any]]:
    unused: list[str] = []
    all_samples = list(map(_samples, listings))
    _refuse_lost_ends(archives, listings, all_samples)
    for archive, listing, samples in zip(archives, listings, all_samples, strict=True):
        _refuse_doubles(archive, listing)
        yield from _rows(archive, listing, samples, options)
        used = {name for sample in samples.values() for name in sample.values()}
        left = (stored_name(name) for name in listing.texts if name not in used)
        unused += (f"{archive}/{name}" for name in left if not is_hidden(name))
    if unused:
        message = '%d labels or texts have no video beside them, and are left out. One is "%s".'
        log.warning(message, len(unused), printable(unused[0]))


def _rows(
    archive: str, listing: Listing, samples: Samples, options: ReadOptions
) -> Iterator[tuple[str, Any]]:
    chosen = options.selection.names if options.selection else set()
    for (_, stem), sample in samples.items():
        where = f"{posixpath.basename(archive)}/{stem}"
        videos = {key: f"{archive}/{name}" for key, name in sample.items() if not _is_text(name)}
        if len(videos) > 1 and not chosen & videos.keys():
            raise list_error(
                f"{where} has the videos {listed(videos)}. Choose one, as in "
                f'columns={{"path": "{next(iter(videos))}"}}.'
            )
        row: dict[str, Any] = {"path": next(iter(videos.values())), "__key__": stem, **videos}
        objects = []
        for key, name in sample.items():
            if key not in videos:
                row[key] = _content(f"{where}.{key}", listing.texts.get(name), options.encoding)
                objects += [key] if isinstance(row[key], dict) else []
        for key in objects:
            # A key that is taken, such as "path", is the column "json.path".
            row |= {f"{key}.{k}" if k in row else k: value for k, value in row[key].items()}
        yield where, row


def _runs(listing: Listing) -> Iterator[list[str]]:
    """The members that follow each other under one key, which WebDataset takes for one row."""
    shown = (name for name in listing.members if not is_hidden(stored_name(name)))
    for _, run in itertools.groupby(shown, lambda name: first_stem(stored_name(name))):
        yield list(run)


def _refuse_doubles(archive: str, listing: Listing) -> None:
    for run in _runs(listing):
        if len(set(map(stored_name, run))) < len(run):
            ((name, _),) = Counter(map(stored_name, run)).most_common(1)
            raise list_error(
                f'"{printable(archive)}" has "{printable(name)}" twice in one row. Pack it again '
                "with a key for each row."
            )


def _refuse_lost_ends(
    archives: Sequence[str], listings: Sequence[Listing], all_samples: list[Samples]
) -> None:
    """Zeros in the place of a tar's last small members pass for its padding.

    So a last row may lack a label, or all texts, only if some other row does.
    """
    rows = [list(samples.values()) for samples in all_samples]
    for endings in (("cls",), ("cls", "txt", "json")):
        have = [[any(key.endswith(endings) for key in row) for row in some] for some in rows]
        earlier = [has for some in have for has in some[:-1]]
        if len(earlier) < 2 or not all(earlier):
            continue
        for archive, listing, some in zip(archives, listings, have, strict=True):
            if some and not some[-1] and archive.lower().endswith(".tar"):
                last = next(reversed(listing.members.values()))
                if listing.version.size - last.offset - last.size >= _ROOM_FOR_A_TEXT:
                    raise list_error(
                        f'"{printable(archive)}" seems cut off: zeros follow its last row, which '
                        "alone lacks its label or texts. Fetch it again, or complete that row."
                    )


def _samples(listing: Listing) -> Samples:
    """A row's members may lie apart, unless one of its names comes again."""
    repeated = {first_stem(stored_name(n)) for n in listing.members if stored_name(n) != n}
    turns: dict[int, dict[str, str]] = {}
    for turn, run in enumerate(_runs(listing), 1):
        turn = turn if first_stem(stored_name(run[0])) in repeated else 0
        turns.setdefault(turn, {}).update((stored_name(name), name) for name in run)
    # Images are the rows where there is neither a video nor a table that names them.
    names = [name for members in turns.values() for name in members]
    of_images = not any(looks_like_video(n) or posixpath.basename(n) in METADATA for n in names)
    is_video = looks_like_image if of_images else looks_like_video
    samples = [
        ((turn, stem), sample)
        for turn, members in turns.items()
        for stem, sample in _by_stem(members, is_video).items()
    ]
    places = {name: place for place, name in enumerate(listing.members)}
    return dict(sorted(samples, key=lambda pair: places[next(iter(pair[1].values()))]))


def _by_stem(members: dict[str, str], is_video: Callable[[str], bool]) -> dict[str, dict[str, str]]:
    """A stem ends at the first dot, unless a video and a text share more of their names."""
    videos = {name: name.rpartition(".")[0] for name in members if is_video(name)}
    texts = {name: name.rpartition(".")[0] for name in members if _is_text(name)}
    shared = set(videos.values()) & set(texts.values())
    # As 0.cls describes 0.left.mp4, even if there is a 0.left.json too.
    whole_samples = set(texts.values()) - shared
    shared = {stem for stem in shared if first_stem(stem) not in whole_samples}
    described = {first_stem(name) for name, stem in texts.items() if stem not in shared}
    samples: dict[str, dict[str, str]] = {}
    for name, stem in videos.items():
        stem = first_stem(name) if stem not in shared and first_stem(name) in described else stem
        samples.setdefault(stem, {})[name[len(stem) + 1 :].lower()] = members[name]
    for name, stem in texts.items():
        stem = stem if stem in shared else first_stem(name)
        if stem in samples:
            samples[stem][name[len(stem) + 1 :].lower()] = members[name]
    return samples


def _is_text(name: str) -> bool:
    return name.lower().endswith(TEXTS)


def _content(where: str, text: str | None, encoding: str | None) -> Any:
    if text is None:
        raise list_error(
            f"{where} is encrypted, compressed in a rare way, or past the limit of "
            f"{MOST_TEXT_BYTES // 2**20} MiB for a text. Pack the archive again without it."
        )
    try:
        text = text.encode(errors="surrogateescape").decode(encoding or "utf-8")
    except UnicodeError:
        raise list_error(
            f"{where} is not valid {encoding or 'UTF-8'}. Pass the encoding= that it was saved in."
        ) from None
    if text.endswith("\0"):
        raise list_error(f"{where} ends in zeros, as after an unfinished download. Fetch it again.")
    text = text.removeprefix("\ufeff").rstrip("\r\n")
    try:
        return json.loads(text) if where.endswith(".json") else text
    except (ValueError, RecursionError) as error:
        raise list_error(f"{where} is not valid JSON: {error}. Correct it.") from None
