"""The commands' options and help. `run`, in the module of a command's name, does its work.

That module is imported late, so that `--help` and `doctor` run where torch or DALI is broken.
"""

import functools
import inspect
import json
import re
import warnings
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from .. import __version__
from ..errors import ConfigurationError, LifecycleError, LifecycleWarning

VIDEOS_HELP = "A video, a folder, a list, an archive or a pattern, as a path or a URL."
COLUMNS_HELP = (
    "Which column is the path, label, start and end, by name or position from 0, as in "
    "'path={id}.mp4,label=2'. A JSON object works too."
)
STORAGE_HELP = (
    "Options for fsspec, as a JSON object. '{}' allows the URLs that a list's rows name. "
    "Other users can see a command line, so put secrets in the environment."
)
CropMode = Literal["center", "random", "random_resized"]
Dtype = Literal["uint8", "float16", "bfloat16", "float32"]

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _list_options(
    root: Annotated[
        str | None, Option(help="Where a list's relative paths start. Default: at the list.")
    ] = None,
    segments: Annotated[
        Literal["frames", "seconds"] | None,
        Option(help="The unit of the start and end in a list's rows."),
    ] = None,
    columns: Annotated[
        list[str] | None, Option(metavar="ROLE=COLUMN,...", help=COLUMNS_HELP)
    ] = None,
    encoding: Annotated[
        str | None, Option(help="The list's encoding. Default: Unicode or Windows-1252.")
    ] = None,
    multi_label: Annotated[
        str | None, Option(help="The separator between a cell's labels. Any will do for lists.")
    ] = None,
    storage_options: Annotated[
        str | None,
        Option(metavar="JSON", envvar="DALI_LIFECYCLE_STORAGE_OPTIONS", help=STORAGE_HELP),
    ] = None,
    index: Annotated[str | None, Option(help="A file that the command `index` wrote.")] = None,
) -> None:
    """The options of every command that reads a collection. They are `VideoSet`'s arguments."""


def _reads_videos(*, without: str = "") -> Callable[[Callable[..., None]], Any]:
    """Make a command with the list's options added, but for one. `run` gets them as `listing`."""
    shared = [p for p in inspect.signature(_list_options).parameters.values() if p.name != without]

    def register(declared: Callable[..., None]) -> Any:
        @functools.wraps(declared)
        def command(**options: Any) -> None:
            run = import_module(f".{declared.__name__}", __package__).run
            listing = {parameter.name: options.pop(parameter.name) for parameter in shared}
            try:
                with warnings.catch_warnings():
                    warnings.showwarning = functools.partial(_show_warning, warnings.showwarning)
                    warnings.simplefilter("default", LifecycleWarning)
                    succeeded = run(listing=_parsed(listing), **options)
            except (LifecycleError, OSError) as error:
                typer.echo(f"Error: {error}", err=True)
                succeeded = False
            raise typer.Exit(0 if succeeded else 1)

        own = inspect.signature(declared).parameters.values()
        vars(command)["__signature__"] = inspect.Signature([*own, *shared])
        return app.command()(command)

    return register


def _show_warning(show: Any, message: Any, category: Any, *rest: Any, **named: Any) -> None:
    if issubclass(category, LifecycleWarning):
        typer.echo(f"Warning: {message}", err=True)
    else:
        show(message, category, *rest, **named)


def _parsed(listing: dict[str, Any]) -> dict[str, Any]:
    columns, storage = listing["columns"], listing["storage_options"]
    try:
        storage = None if storage is None else json.loads(storage)
    except ValueError:
        raise ConfigurationError(
            """--storage-options must be a JSON object, such as '{"anon": true}'."""
        ) from None
    columns = dict(pair for text in columns for pair in _pairs(text)) if columns else None
    return {**listing, "columns": columns, "storage_options": storage}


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


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"dali-lifecycle {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Training and validation pipelines of NVIDIA DALI that take turns on one GPU."""


@_reads_videos(without="multi_label")
def demo(
    videos: Annotated[str | None, Argument(help=f"{VIDEOS_HELP} Default: generated clips.")] = None,
    epochs: Annotated[int, Option(min=1, help="Passes over the training clips.")] = 3,
    plot: Annotated[Path | None, Option(help="Save a timeline of memory here.")] = None,
) -> None:
    """Peek, then train and validate a small model, and print each session's report."""


@_reads_videos()
def check(
    videos: Annotated[str, Argument(help=VIDEOS_HELP)],
    decode: Annotated[bool, Option("--decode", help="Also decode every frame.")] = False,
) -> None:
    """Print what a collection holds. Exit with 1 if a video cannot be read."""


@_reads_videos(without="multi_label")
def bench(
    videos: Annotated[str, Argument(help=VIDEOS_HELP)],
    frames: Annotated[int, Option(help="Frames in a clip.")] = 16,
    batch_size: Annotated[int, Option(help="Clips in a batch.")] = 8,
    stride: Annotated[str, Option(help="The distance between frames, or 'spread'.")] = "1",
    fps: Annotated[float | None, Option(help="Count the stride at this rate.")] = None,
    clip_step: Annotated[int | None, Option(help="Take every clip, so far apart.")] = None,
    shuffle: Annotated[bool, Option(help="Random clips in a random order.")] = True,
    resize: Annotated[int, Option(help="The short side. 0 keeps the size.")] = 256,
    crop: Annotated[int, Option(help="The side of a square. 0 keeps all.")] = 224,
    crop_mode: Annotated[CropMode, Option(help="Where to crop.")] = "center",
    dtype: Annotated[Dtype, Option(help="Of the pixels.")] = "uint8",
    decoders: Annotated[int | None, Option(help="Decoders side by side.")] = None,
    cpu_threads: Annotated[int | None, Option(help="CPU threads that may decode.")] = None,
    memory_budget: Annotated[str | None, Option(help="On the GPU, such as 1GiB.")] = None,
    seconds: Annotated[float, Option(min=0, help="How long to measure.")] = 10,
) -> None:
    """Measure a VideoSource alone, and say what limits it and what to do."""


@_reads_videos(without="index")
def index(
    videos: Annotated[list[str] | None, Argument(help=VIDEOS_HELP)] = None,
    output: Annotated[
        str | None, Option(metavar="FILE", help="The index to write or update. Or a URL.")
    ] = None,
    ray: Annotated[bool, Option("--ray", help="Scan on a Ray cluster.")] = False,
    prune: Annotated[
        bool, Option("--prune", help="Instead, drop files that are gone from this user's cache.")
    ] = False,
) -> None:
    """Write the index that moves with a collection, for index=. A stopped run goes on."""


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[list[str], Argument(help="A program and its arguments.")],
) -> None:
    """Run a command in whose Python processes DALI's video readers and iterators are ours."""
    from .run import run

    raise typer.Exit(run(command))


@app.command()
def doctor() -> None:
    """Check the installation, and say how to fix what is wrong. Exit with 1 if something is."""
    from .doctor import run

    raise typer.Exit(0 if run() else 1)
