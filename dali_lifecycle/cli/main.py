"""The commands and their options. Each imports late, so that `--help` and `doctor` always run."""

import json
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer

from .. import __version__
from ..errors import ConfigurationError, LifecycleError, LifecycleWarning

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


class Segments(str, Enum):
    frames = "frames"
    seconds = "seconds"


class CropMode(str, Enum):
    middle = "center"  # `center` is a method of str.
    random = "random"
    random_resized = "random_resized"


class Dtype(str, Enum):
    uint8 = "uint8"
    float16 = "float16"
    bfloat16 = "bfloat16"
    float32 = "float32"


RootOption = Annotated[
    str | None, typer.Option(help="Where a list's relative paths start. Default: at the list.")
]
SegmentsOption = Annotated[
    Segments | None, typer.Option(help="The unit of the start and end in a list's rows.")
]
ColumnsOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="ROLE=COLUMN,...",
        help="Which column is the path, label, start and end, by name or position from 0, as in "
        "'path={id}.mp4,label=2'. A JSON object works too.",
    ),
]
EncodingOption = Annotated[
    str | None, typer.Option(help="The list's encoding. Default: Unicode or Windows-1252.")
]
MultiLabelOption = Annotated[
    str | None, typer.Option(help="The separator between a cell's labels. Any will do for lists.")
]
StorageOption = Annotated[
    str | None,
    typer.Option(
        metavar="JSON",
        envvar="DALI_LIFECYCLE_STORAGE_OPTIONS",
        help="Options for fsspec, as a JSON object. '{}' allows the URLs that a list's rows name. "
        "Other users can see a command line, so put secrets in the environment.",
    ),
]
IndexOption = Annotated[str | None, typer.Option(help="A file that the command `index` wrote.")]
VIDEOS_HELP = "A video, a folder, a list, an archive or a pattern, as a path or a URL."


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"dali-lifecycle {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Training and validation pipelines of NVIDIA DALI that take turns on one GPU."""


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            show = warnings.showwarning

            def show_plainly(message: Any, category: Any, *rest: Any, **named: Any) -> None:
                if issubclass(category, LifecycleWarning):
                    typer.echo(f"Warning: {message}", err=True)
                else:
                    show(message, category, *rest, **named)

            warnings.showwarning = show_plainly
            warnings.simplefilter("default", LifecycleWarning)
            yield
    except (LifecycleError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None


def _list_options(
    root: str | None,
    segments: Segments | None,
    columns: list[str] | None,
    encoding: str | None,
    storage_options: str | None,
) -> dict[str, Any]:
    try:
        storage = None if storage_options is None else json.loads(storage_options)
    except ValueError:
        raise ConfigurationError(
            """--storage-options must be a JSON object, such as '{"anon": true}'."""
        ) from None
    return {
        "storage_options": storage,
        "root": root,
        "segments": segments.value if segments else None,
        "columns": dict(pair for text in columns for pair in _pairs(text)) if columns else None,
        "encoding": encoding,
    }


def _pairs(text: str) -> list[tuple[str, Any]]:
    """The roles and columns of one `--columns`."""
    try:
        if text.lstrip().startswith("{"):
            return list(json.loads(text).items())
        # A comma that no role follows is part of a column's name.
        parts = (part.split("=", 1) for part in re.split(r",(?=\s*\w+\s*=)", text))
        pairs = [(role.strip(), column.strip()) for role, column in parts]
    except ValueError:
        raise ConfigurationError(
            f"--columns must be like 'path=file_name,label=2', or a JSON object, not {text!r}."
        ) from None
    return [(role, int(column) if column.isdecimal() else column) for role, column in pairs]


@app.command()
def demo(
    videos: Annotated[
        str | None, typer.Argument(help=f"{VIDEOS_HELP} Default: generated clips.")
    ] = None,
    epochs: Annotated[int, typer.Option(min=1, help="Passes over the training clips.")] = 3,
    plot: Annotated[Path | None, typer.Option(help="Save a timeline of memory here.")] = None,
    root: RootOption = None,
    segments: SegmentsOption = None,
    columns: ColumnsOption = None,
    encoding: EncodingOption = None,
    storage_options: StorageOption = None,
    index: IndexOption = None,
) -> None:
    """Peek, then train and validate a small model, and print each session's report."""
    from .demo import run

    with _plain_errors():
        options = _list_options(root, segments, columns, encoding, storage_options)
        run(videos, epochs, plot, {**options, "index": index})


@app.command()
def check(
    videos: Annotated[str, typer.Argument(help=VIDEOS_HELP)],
    decode: Annotated[bool, typer.Option("--decode", help="Also decode every frame.")] = False,
    root: RootOption = None,
    segments: SegmentsOption = None,
    columns: ColumnsOption = None,
    encoding: EncodingOption = None,
    multi_label: MultiLabelOption = None,
    storage_options: StorageOption = None,
    index: IndexOption = None,
) -> None:
    """Print what a collection holds. Exit with 1 if a video cannot be read."""
    from .check import run

    with _plain_errors():
        options = _list_options(root, segments, columns, encoding, storage_options)
        healthy = run(videos, decode, {**options, "multi_label": multi_label, "index": index})
    raise typer.Exit(0 if healthy else 1)


@app.command()
def bench(
    videos: Annotated[str, typer.Argument(help=VIDEOS_HELP)],
    frames: Annotated[int, typer.Option(help="Frames in a clip.")] = 16,
    batch_size: Annotated[int, typer.Option(help="Clips in a batch.")] = 8,
    stride: Annotated[str, typer.Option(help="The distance between frames, or 'spread'.")] = "1",
    fps: Annotated[float | None, typer.Option(help="Count the stride at this rate.")] = None,
    clip_step: Annotated[int | None, typer.Option(help="Take every clip, so far apart.")] = None,
    shuffle: Annotated[bool, typer.Option(help="Random clips in a random order.")] = True,
    resize: Annotated[int, typer.Option(help="The short side. 0 keeps the size.")] = 256,
    crop: Annotated[int, typer.Option(help="The side of a square. 0 keeps all.")] = 224,
    crop_mode: Annotated[CropMode, typer.Option(help="Where to crop.")] = CropMode.middle,
    dtype: Annotated[Dtype, typer.Option(help="Of the pixels.")] = Dtype.uint8,
    decoders: Annotated[int | None, typer.Option(help="Decoders side by side.")] = None,
    cpu_threads: Annotated[int | None, typer.Option(help="CPU threads that may decode.")] = None,
    memory_budget: Annotated[str | None, typer.Option(help="On the GPU, such as 1GiB.")] = None,
    seconds: Annotated[float, typer.Option(min=0, help="How long to measure.")] = 10,
    root: RootOption = None,
    segments: SegmentsOption = None,
    columns: ColumnsOption = None,
    encoding: EncodingOption = None,
    storage_options: StorageOption = None,
    index: IndexOption = None,
) -> None:
    """Measure a VideoSource alone, and say what limits it and what to do."""
    from .bench import run

    clips = {
        "frames": frames,
        "batch_size": batch_size,
        "stride": int(stride) if stride.isdecimal() else stride,
        "fps": fps,
        "clip_step": clip_step,
        "shuffle": shuffle,
        "resize": resize or None,
        "crop": crop or None,
        "crop_mode": crop_mode.value,
        "dtype": dtype.value,
        "decoders": decoders,
        "cpu_threads": cpu_threads,
    }
    with _plain_errors():
        options = _list_options(root, segments, columns, encoding, storage_options)
        run(videos, seconds, memory_budget, {**options, "index": index}, clips)


@app.command()
def index(
    videos: Annotated[list[str] | None, typer.Argument(help=VIDEOS_HELP)] = None,
    output: Annotated[
        str | None, typer.Option(metavar="FILE", help="The index to write or update. Or a URL.")
    ] = None,
    ray: Annotated[bool, typer.Option("--ray", help="Scan on a Ray cluster.")] = False,
    prune: Annotated[
        bool,
        typer.Option("--prune", help="Instead, drop files that are gone from this user's cache."),
    ] = False,
    root: RootOption = None,
    segments: SegmentsOption = None,
    columns: ColumnsOption = None,
    encoding: EncodingOption = None,
    multi_label: MultiLabelOption = None,
    storage_options: StorageOption = None,
) -> None:
    """Write the index that moves with a collection, for index=. A stopped run goes on."""
    from . import index as command

    with _plain_errors():
        if prune and not videos and not output:
            return command.prune()
        if prune or not videos or not output:
            raise typer.BadParameter("Give VIDEOS and --output FILE, or --prune alone.")
        options = _list_options(root, segments, columns, encoding, storage_options)
        written = command.run(videos, output, ray, {**options, "multi_label": multi_label})
    raise typer.Exit(0 if written else 1)


@app.command()
def doctor() -> None:
    """Check the installation, and say how to fix what is wrong. Exit with 1 if something is."""
    from .doctor import run

    raise typer.Exit(0 if run() else 1)
