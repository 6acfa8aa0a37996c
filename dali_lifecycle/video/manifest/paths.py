"""Recognising the paths of videos, and making them absolute."""

import os
import re
import unicodedata
from collections.abc import Collection
from contextlib import suppress
from itertools import takewhile
from typing import Any

from ..storage import LocalFile, Storage, Unreadable, is_url, names_in
from ..storage.archives import ARCHIVES, COMPRESSED_ARCHIVES
from ..storage.urls import has_query, is_on_a_network, is_web, joined
from .messages import list_error, quoted

EXTENSIONS = tuple(
    f".{extension}"
    for extension in (
        "mp4 m4v mov qt mkv webm avi divx mpg mpeg m2v vob ts m2ts mts flv f4v wmv asf ogv 3gp 3g2 "
        "mxf rm rmvb dv y4m ivf h264 h265 hevc 264 265"
    ).split()
)
FRAME_EXTENSIONS = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff")
"""Beside these, an image of another kind is no frame of its folder. It may be a preview."""
IMAGE_EXTENSIONS = (*FRAME_EXTENSIONS, *".gif .avif .heic .heif .jp2 .ppm .pgm .pbm .pnm".split())
TABLES = (".csv", ".tsv", ".txt", ".list", ".lst", ".json", ".jsonl", ".ndjson", ".parquet")
_ORDINARY = re.compile(r"\w[-\w .,()+=]*(?:/[-\w][-\w .,()+=]*)*", re.ASCII)
"""A relative path that needs no more than joining."""


def looks_like_table(name: str) -> bool:
    return name.lower().endswith(TABLES)


def looks_like_archive(name: str) -> bool:
    return name.lower().endswith(ARCHIVES + COMPRESSED_ARCHIVES)


def looks_like_video(name: str) -> bool:
    return _ends_with(name.lower(), EXTENSIONS)


def looks_like_image(name: str) -> bool:
    return _ends_with(name.lower(), IMAGE_EXTENSIONS)


def _ends_with(name: str, endings: tuple[str, ...]) -> bool:
    """A question mark in a URL may start its query, or belong to the file's name."""
    return name.endswith(endings) or (is_url(name) and name.split("?")[0].endswith(endings))


def shared_folder(paths: Collection[str]) -> str:
    """The deepest folder that holds them all, with its slash. Empty if there is none."""
    # What the first and the last in the alphabet share, all do.
    ends = (path.split("/")[:-1] for path in (min(paths, default=""), max(paths, default="")))
    shared = takewhile(lambda pair: pair[0] == pair[1], zip(*ends, strict=False))
    return "".join(f"{folder}/" for folder, _ in shared)


def is_path(value: Any) -> bool:
    return isinstance(value, (str, bytes, os.PathLike))


def is_file(root: str, cell: str) -> bool:
    return bool(cell) and os.path.isfile(resolve(root, cell))


def may_be_file(root: str, cell: str) -> bool:
    """A URL or an archive's member is too slow to look up, so its extension has to do."""
    path = resolve(root, cell)
    if is_url(path) or any(map(looks_like_archive, path.split("/")[:-1])):
        named = looks_like_video(path) or looks_like_image(path)
        return (named and "#" not in cell) or os.path.isfile(path)
    return is_file(root, cell)


def video_score(root: str, cell: str) -> float:
    """How sure it is that a cell is a video's path: 1 for its extension, 2 more if it exists.

    A folder of images has less than either, because labels and headings can name folders too.
    An image's extension has the least, because it may be that of a video's thumbnail.
    """
    score = looks_like_video(cell) + 2 * is_file(root, cell)
    return score or holds_images(root, cell) / 2 or looks_like_image(cell) / 4


def holds_images(root: str, cell: str) -> bool:
    with suppress(Unreadable, ValueError):
        folder = LocalFile(resolve(root, cell))
        return bool(cell) and any(map(looks_like_image, names_in(folder)))
    return False


def refuse_if_local(where: str, path: str, root: str) -> None:
    """For a row of a table at a URL, whose author must not choose among this machine's files."""
    under_root = root and path.startswith(f"{root.rstrip('/')}/") and "/../" not in f"{path}/"
    if not (under_root or is_on_a_network(path)):
        raise list_error(
            f"{where}: {quoted(path)} is not on a server, and a table at a URL may name no local "
            "file. Download the table if you trust it, or pass root= with its videos' folder."
        )


def resolve(root: str, path: str, storage: Storage | None = None) -> str:
    """An absolute path, or a URL. With `storage`, that is its name, which has no secrets."""
    if len(root) > 1 and _ORDINARY.fullmatch(path):
        return f"{root}/{path}"
    if is_url(root) and not is_url(path) and not os.path.isabs(path):
        if not (is_web(root) and (re.search(r"\?.*=", path) or has_query(path))):
            return joined(root, path.replace("\\", "/"))
        path = f"{root}/{path}"
    if is_url(path):
        return storage.name_of(path) if storage else path
    full = os.path.join(root, path if "\0" in path else os.path.expanduser(path))
    if "\\" in path and not os.path.lexists(full):
        full = os.path.join(root, path.replace("\\", "/"))
    if not full.isascii() and not os.path.lexists(full):
        # macOS and Windows spell accented letters differently.
        spellings = (unicodedata.normalize(form, full) for form in ("NFC", "NFD"))
        full = next(filter(os.path.lexists, spellings), full)
    # Dropping "link/.." would change the meaning.
    return full if ".." in full else os.path.normpath(full)
