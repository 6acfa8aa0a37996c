"""The commands and their options. Each imports late, so that `--help` and `doctor` always run."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from .. import __version__
from ..errors import LifecycleError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


class Segments(str, Enum):
    frames = "frames"
    seconds = "seconds"


RootOption = Annotated[
    str | None, typer.Option(help="Where a list's relative paths start. Default: at the list.")
]
SegmentsOption = Annotated[
    Segments | None, typer.Option(help="The unit of the start and end in a list's rows.")
]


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
        yield
    except (LifecycleError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None


@app.command()
def demo(
    videos: Annotated[
        str | None, typer.Argument(help="A video, a folder or a list. Default: generated clips.")
    ] = None,
    epochs: Annotated[int, typer.Option(min=1, help="Passes over the training clips.")] = 3,
    plot: Annotated[Path | None, typer.Option(help="Save a timeline of memory here.")] = None,
    root: RootOption = None,
    segments: SegmentsOption = None,
) -> None:
    """Peek, then train and validate a small model, and print each session's report."""
    from .demo import run

    with _plain_errors():
        run(videos, epochs, plot, root, segments.value if segments else None)


@app.command()
def check(
    videos: Annotated[str, typer.Argument(help="A video, a folder or a list.")],
    decode: Annotated[bool, typer.Option("--decode", help="Also decode every frame.")] = False,
    root: RootOption = None,
    segments: SegmentsOption = None,
) -> None:
    """Print what a collection holds. Exit with 1 if a video cannot be read."""
    from .check import run

    with _plain_errors():
        healthy = run(videos, decode, root, segments.value if segments else None)
    raise typer.Exit(0 if healthy else 1)


@app.command()
def doctor() -> None:
    """Check the installation, and say how to fix what is wrong. Exit with 1 if something is."""
    from .doctor import run

    raise typer.Exit(0 if run() else 1)
