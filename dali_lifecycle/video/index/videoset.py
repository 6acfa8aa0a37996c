"""`VideoSet`: a collection of videos, read and indexed."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any, Literal, overload

from ..._core.arguments import positive_number
from ..._core.classes import Numbering
from ..._core.warn import log
from ...errors import ConfigurationError
from ..manifest.cells import plain_name
from ..manifest.folders import is_folder_of_videos
from ..manifest.paths import is_path
from ..manifest.read import NoVideosError
from ..manifest.tables import is_dataframe
from ..scanning.info import VideoInfo
from .catalog import FOLDER_FPS, Catalog, Skipped, read_collection, skipped_error
from .index import Index
from .joined import Joined
from .video import Video

PathLike = str | os.PathLike[str]


class VideoSet(Sequence[Video]):
    """The readable videos of a folder, list or table, as a sequence of `Video`.

    Making one reads the list and indexes the videos. It needs neither a GPU, torch nor DALI.

    Args:
        videos: A folder, whose subfolders are classes; one video; a text list, or a JSON, JSON
            Lines or Parquet file; a data frame or an Arrow table; a sequence of paths, of
            `(path, label)`, of `(path, label, start, end)` or of dicts; or a `VideoSet`, or some
            of its videos. Also a .tar or .zip, which is read in place; a pattern such as
            "train-{000..127}.tar" or "part-*.parquet"; or a sequence of tables or archives. Any
            path may be a URL that fsspec opens, and a row's may be a member: "shard.tar/a.mp4".
            A list of `VideoSet`s and folders of videos joins them, and unites classes by name.
        root: Where relative paths start. Default: at the list's file, or else the working folder.
        classes: The class names in label order, or a file of them.
        labels: "folder" labels each video by the name of its parent folder.
        segments: The unit of the rows' starts and ends: "frames" or "seconds".
        columns: A dict from role to column, by name or by position from 0. The roles are `path`,
            `label`, `start` and `end`; any other key is carried into `Video.columns` and the
            batch. `path` may be a template, such as "{id}_{first:06}.mp4". With `columns`,
            nothing is guessed: without a `label` key there are no labels. For a folder, it applies
            to the folder's metadata.csv, metadata.jsonl or metadata.parquet. The columns of a
            WebDataset shard are "cls", "txt", "__key__" and the keys of its JSON members.
        multi_label: The separator between a cell's labels, or True where cells are lists.
        encoding: Of a text list and a class file. Default: UTF-8, UTF-16 or Windows-1252.
        skip_bad: Leave out the videos that cannot be read, where otherwise they are an error.
        folder_fps: The rate of a row that names a folder of images, which are its frames in
            natural order. A row that names one image is a video of one frame.
        storage_options: Passed to fsspec. A row's own URL is fetched only if this is given (`{}`
            will do), or if it lies under a `root` or a table's folder that was given as a URL.
        index: A file or URL that `dali-lifecycle index` wrote for this collection. With it, no
            video is touched before it is decoded.

    Attributes:
        files: Every row's absolute path, skipped ones included. `Video.row` points here.
        classes: The class names, in label order.
        skipped: The rows that `skip_bad` left out, each with its `path`, `cause` and `row`.
        multi_label: Whether each video's label is a tuple of class numbers.
        column_types: The type that all values of each carried key have: `int`, `float`, `bool`,
            `str`, `list` (of numbers, all of one shape), or `object` for anything else.

    Raises:
        ConfigurationError: An argument cannot work.
        ListError: The list or the class file is malformed or ambiguous.
        VideoError: There are no videos, or one cannot be read and `skip_bad` is not set.
        StorageError: A disk or a server keeps failing, or refuses access.
    """

    def __init__(
        self,
        videos: Any,
        *,
        root: PathLike | None = None,
        classes: PathLike | Sequence[str] | None = None,
        labels: Literal["folder"] | None = None,
        segments: Literal["frames", "seconds"] | None = None,
        columns: Mapping[str, str | int] | None = None,
        multi_label: str | bool | None = None,
        encoding: str | None = None,
        skip_bad: bool = False,
        folder_fps: float = FOLDER_FPS,
        storage_options: Mapping[str, Any] | None = None,
        index: PathLike | None = None,
    ) -> None:
        reading = {"root": root, "segments": segments, "columns": columns, "encoding": encoding}
        others = {"classes": classes, "labels": labels, "multi_label": multi_label or None}
        arguments = reading | others | {"storage_options": storage_options, "index": index}
        given = [name for name, value in arguments.items() if value is not None]
        if (folder_fps := positive_number("folder_fps", folder_fps)) != FOLDER_FPS:
            given.append("folder_fps")
        videos, first = _peek(videos)
        is_read, joins = isinstance(first, Video), _joins(videos, first, root)
        videos = list(videos) if joins else videos
        if given and (is_read or (joins and not all(map(is_path, videos)))):
            raise ConfigurationError(
                f"videos has been read already, so {'=, '.join(given)}= would have no effect. "
                "Pass that to the VideoSet that reads the list."
            )
        if isinstance(videos, VideoSet):
            vars(self).update(vars(videos))
            return
        self._rows: Sequence[int]
        """The readable ones. `_video` and `_infos` go by these numbers."""
        self._video: Callable[[int], Video]
        if joins:
            parts = _parts(videos, skip_bad=skip_bad, folder_fps=folder_fps, **arguments)
            joined = Joined(parts)
            self._infos = [info for part in parts for info in infos_of(part)]
            self._rows, self._video = range(len(self._infos)), joined.video
            files, skipped = joined.paths, joined.skipped
        elif is_read:
            picked = _renumbered(videos)
            self._rows, self._video = range(len(picked)), picked.__getitem__
            self._infos = [video.info for video in picked]
            files, skipped = [video.path for video in picked], []
        else:
            opened = Index(storage_options, index)
            manifest, options = read_collection(
                videos, opened.storage, multi_label=multi_label, **reading
            )
            catalog = Catalog(manifest, options, opened, classes, labels, folder_fps)
            self._rows, self._video, self._infos = catalog.readable, catalog.video, catalog.infos
            files, skipped = list(catalog.paths), catalog.skipped
            if skipped and not skip_bad:
                raise skipped_error(manifest.rows, skipped)
            if not self._rows:
                error = NoVideosError(*skipped_error(manifest.rows, skipped).args)
                error.skipped = tuple(skipped)
                raise error
            if skipped:
                message = "Skipping %d of %d videos; .skipped lists them."
                log.warning(message, len(skipped), len(files))
        schema = self[0].schema
        self.files: list[str] = files
        self.skipped: list[Skipped] = skipped
        self.classes: list[str] = schema.classes
        self.multi_label: bool = schema.multi_label
        self.column_types: dict[str, type] = dict(schema.column_types)

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> Video: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Video]: ...
    def __getitem__(self, index: int | slice) -> Video | Sequence[Video]:
        if isinstance(index, slice):
            return list(map(self._video, self._rows[index]))
        return self._video(self._rows[index])

    def __iter__(self) -> Iterator[Video]:
        return map(self._video, self._rows)

    def __repr__(self) -> str:
        return f"<VideoSet of {len(self)} videos in {len(self.classes)} classes>"


def empty_set(cause: NoVideosError) -> VideoSet:
    """What is left of a list of videos to do once all are done, or all but the unreadable."""
    if cause.skipped:
        log.warning("%s", cause)
    videos = VideoSet.__new__(VideoSet)
    vars(videos).update(_rows=(), _infos=[], _video=[].__getitem__, classes=[], column_types={})
    videos.files, videos.skipped = [row.path for row in cause.skipped], list(cause.skipped)
    videos.multi_label = False
    return videos


def infos_of(videos: VideoSet) -> Iterable[VideoInfo]:
    """Each video's facts, without the cost of making the videos."""
    return map(videos._infos.__getitem__, videos._rows)  # noqa: SLF001


def numberings_of(videos: Iterable[Video]) -> list[Numbering]:
    """How each of the sets that the videos come from labels its classes."""
    videos = videos[:1] if isinstance(videos, VideoSet) else videos
    return [
        Numbering({plain_name(name): n for n, name in enumerate(each.classes)}, each.classes_given)
        for each in {id(video.schema): video.schema for video in videos}.values()
    ]


def _peek(videos: Any) -> tuple[Any, Any]:
    """Also the first item of a list or an iterator, without using it up, or else None."""
    if isinstance(videos, Video):
        return [videos], videos
    if is_path(videos) or is_dataframe(videos):
        return videos, None
    indexed = hasattr(videos, "__getitem__") and hasattr(videos, "__len__")
    if indexed and not isinstance(videos, Iterable):  # Such as a Subset.
        videos = map(videos.__getitem__, range(len(videos)))
    if not isinstance(videos, Sequence | Iterator):
        return videos, None
    head = list(islice(videos, 1))
    whole = chain(head, videos) if isinstance(videos, Iterator) else videos
    return whole, head[0] if head else None


def _joins(videos: Any, first: Any, root: Any) -> bool:
    """Whether `videos` lists collections, and not rows."""
    items = videos if isinstance(videos, list | tuple) else [first]
    if any(issubclass(kind, VideoSet) for kind in set(map(type, items))):
        return True
    return is_path(first) and is_folder_of_videos(_under(root, first))


def _parts(items: Sequence[Any], root: Any, **arguments: Any) -> list[VideoSet]:
    """The sets to join. Those that are still paths are read with the arguments."""
    if arguments["index"] is not None and len(items) > 1:
        raise ConfigurationError(
            "index= describes one collection. Read each folder as a VideoSet with its own index, "
            "and join those."
        )
    for number, item in enumerate(items):
        if not (isinstance(item, VideoSet) or is_path(item)):
            raise ConfigurationError(
                f"videos[{number}] is a {type(item).__name__}, and only VideoSets and folders can "
                "be joined. Make a VideoSet of it first."
            )
    parts = [VideoSet(_under(root, item), **arguments) if is_path(item) else item for item in items]
    if not any(parts):
        raise NoVideosError("There are no videos in any of the sets.")
    return parts


def _under(root: Any, path: Any) -> str:
    start = os.fsdecode(root) if is_path(root) else ""
    return os.path.expanduser(os.path.join(start, os.fsdecode(path)))


def _renumbered(videos: Iterable[Any]) -> list[Video]:
    """Videos that a user picked from sets, as the rows of a new one."""
    picked: list[Video] = []
    for row, video in enumerate(videos):
        if not isinstance(video, Video):
            raise ConfigurationError(
                f"videos[{row}] is a {type(video).__name__}, and videos[0] is a Video. Give rows "
                "of one kind."
            )
        # Whether the classes were given or found makes no difference.
        if picked and video.schema[:3] != picked[0].schema[:3]:
            raise ConfigurationError(
                f"videos[{row}] comes from a set with other classes or columns than videos[0]. "
                "Join the sets with VideoSet([a, b]), and pick the videos from that."
            )
        picked.append(dataclasses.replace(video, row=row))
    return picked
