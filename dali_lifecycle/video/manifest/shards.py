"""Archives in the layout of WebDataset, where the members that share a stem are one row."""

import json
import logging
import posixpath
from collections.abc import Iterator, Sequence
from typing import Any

from ...errors import VideoError
from ..storage import Storage, Unreadable, in_parallel
from ..storage.archives import MOST_TEXT_BYTES, TEXTS, Listing
from .folder import is_hidden
from .messages import list_error, listed, printable
from .options import ReadOptions
from .paths import looks_like_video
from .sequences import read_items
from .table import Columns, Table

Samples = dict[str, dict[str, str]]
"""By stem: each member, by what follows the stem in its name."""

log = logging.getLogger("dali_lifecycle")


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
    return any(name.lower().endswith(TEXTS) for sample in samples for name in sample.values())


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
    for archive, listing in zip(archives, listings, strict=True):
        samples = _samples(listing)
        yield from _rows(archive, listing, samples, options)
        used = {name for sample in samples.values() for name in sample.values()}
        unused += (f"{archive}/{n}" for n in listing.texts if n not in used and not is_hidden(n))
    if unused:
        message = '%d labels or texts have no video beside them, and are left out. One is "%s".'
        log.warning(message, len(unused), printable(unused[0]))


def _rows(
    archive: str, listing: Listing, samples: Samples, options: ReadOptions
) -> Iterator[tuple[str, Any]]:
    chosen = options.selection.names if options.selection else set()
    for stem, sample in samples.items():
        where = f"{posixpath.basename(archive)}/{stem}"
        videos = {
            key: f"{archive}/{name}" for key, name in sample.items() if looks_like_video(name)
        }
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


def _samples(listing: Listing) -> Samples:
    """A stem ends at the first dot, unless a video and a text share more of their names."""
    names = [name for name in listing.members if not is_hidden(name)]
    videos = {name: name.rpartition(".")[0] for name in names if looks_like_video(name)}
    texts = {name: name.rpartition(".")[0] for name in names if name.lower().endswith(TEXTS)}
    shared = set(videos.values()) & set(texts.values())
    # As 0.cls describes 0.left.mp4, even if there is a 0.left.json too.
    whole_samples = set(texts.values()) - shared
    shared = {stem for stem in shared if _first_stem(f"{stem}.") not in whole_samples}
    described = {_first_stem(name) for name, stem in texts.items() if stem not in shared}
    samples: Samples = {}
    for name, stem in videos.items():
        stem = _first_stem(name) if stem not in shared and _first_stem(name) in described else stem
        samples.setdefault(stem, {})[name[len(stem) + 1 :].lower()] = name
    for name, stem in texts.items():
        stem = stem if stem in shared else _first_stem(name)
        if stem in samples:
            samples[stem][name[len(stem) + 1 :].lower()] = name
    return samples


def _first_stem(name: str) -> str:
    return name[: name.index(".", name.rfind("/") + 1)]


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
    text = text.removeprefix("\ufeff").rstrip("\r\n")
    try:
        return json.loads(text) if where.endswith(".json") else text
    except (ValueError, RecursionError) as error:
        raise list_error(f"{where} is not valid JSON: {error}. Correct it.") from None
