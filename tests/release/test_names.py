"""Names, arguments and flags may be added. Those that a release documented stay as they are."""

import pytest
from typer.testing import CliRunner

import dali_lifecycle as dl
from dali_lifecycle.cli.main import app
from dali_lifecycle.video.synthetic import make_clips

from . import surface
from .recipes import STEADY
from .samples import RELEASES, recorded

NEEDS = {
    "core": [],
    "commands": [],
    "estimates": [],
    "plugin": [],
    "readers": [],
    "accelerate": ["accelerate"],
    "lightning": ["lightning", "pytorch_lightning"],
    "transformers": ["transformers", "accelerate"],
}
CHANGED = {"readers": {"fn.experimental.readers.video": {"is": "ours"}}}
"""On purpose. The changelog has the upgrade step."""


@pytest.mark.parametrize("part", NEEDS)
def test_the_names_of_the_releases(part):
    for package in NEEDS[part]:
        pytest.importorskip(package)
    now = getattr(surface, part)()
    samples = [recorded(release, "names") for release in RELEASES]
    then = [sample[part] | CHANGED.get(part, {}) for sample in samples if part in sample]
    faults = [surface.breaks(names, now) for names in then]
    assert faults and not any(faults), faults


def test_a_report_is_made_by_position():
    fields = "name batches build_seconds wait_seconds teardown_seconds peak_bytes freed_bytes"
    values = ["train", 1, 2.0, 3.0, 4.0, 5, 6]
    report = dl.SessionReport(*values)
    assert [getattr(report, field) for field in fields.split()] == values


@pytest.mark.parametrize("command", ["check", "demo"])
@pytest.mark.parametrize(("unit", "status"), [("frames", 1), ("seconds", 1), ("furlongs", 2)])
def test_the_units_of_segments(tmp_path, command, unit, status):
    """A unit that is taken gets as far as the missing list. Status 2 is for a wrong flag."""
    result = CliRunner().invoke(app, [command, str(tmp_path / "missing.txt"), "--segments", unit])
    assert (result.exit_code, type(result.exception)) == (status, SystemExit)


def test_the_logger(caplog):
    dl.VideoSource([STEADY, "missing.mp4"], frames=1, batch_size=1, skip_bad=True)
    assert {record.name for record in caplog.records} == {"dali_lifecycle"}


def test_make_clips_gives_a_folder_of_classes(tmp_path):
    folder = make_clips(tmp_path, 1, 3, (48, 64))
    source = dl.VideoSource(folder, frames=1, clip_step=1, batch_size=1)
    assert (folder, source.classes, len(source)) == (tmp_path, ["down", "left", "right", "up"], 12)


@pytest.mark.parametrize(
    ("later", "fault"),
    [
        (lambda a, b=1, *, c=2, d=3: None, None),
        (lambda a, b=1, d=3, *, c=2: None, None),
        (lambda a, b=1, *, d=3, c=2, **rest: None, None),
        (lambda a, b=1: None, "c was keyword = 2, and is gone"),
        (lambda a, b=0, *, c=2: None, "b was either = 1, and is either = 0"),
        (lambda a, b=1, *, c: None, "c was keyword = 2, and is keyword"),
        (lambda a, /, b=1, *, c=2: None, "a was either, and is positional"),
        (lambda a, b=1, *, c=2, d: None, "d is new and required"),
        (lambda a, d=3, b=1, *, c=2: None, "the order was ['a', 'b'], and is ['a', 'd', 'b']"),
    ],
)
def test_the_comparison_passes_additions_only(later, fault):
    old = {"f": {"parameters": surface.parameters(lambda a, b=1, *, c=2: None)}}
    new = {"f": {"parameters": surface.parameters(later)}, "g": {"is": "attribute"}}
    assert surface.breaks(old, new) == ([f"f: {fault}"] if fault else [])
    assert "g is gone" in surface.breaks(new, old)
