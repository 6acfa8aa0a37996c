"""`demo`, `check` and `doctor`."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from dali_lifecycle.cli.main import app

from ..support import python


def run(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def test_the_demo_learns_from_its_own_clips(tmp_path):
    output = run("demo", "--plot", tmp_path / "memory.svg")
    assert re.findall(r"(\w+): \d+ batches, build", output) == ["train", *["train", "val"] * 3]
    assert ("no GPU memory to report" in output) != torch.cuda.is_available()
    assert int(re.findall(r"accuracy (\d+)%", output)[-1]) >= 60  # Chance is 25.
    assert "<svg" in (tmp_path / "memory.svg").read_text()


def test_the_demo_takes_one_video_or_a_list(long_video, videos, tmp_path):
    assert "upside down" in run("demo", long_video, "--epochs", 1)
    (tmp_path / "list.txt").write_text("".join(f"{v} {n % 3}\n" for n, v in enumerate(videos)))
    assert "tell 3 classes apart" in run("demo", tmp_path / "list.txt", "--epochs", 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["demo", "nowhere"], "does not exist"),
        (["check", "nowhere"], "does not exist"),
        (["check", ".", "--columns", "path"], "--columns must be like"),
        (["demo", "--plot", "nowhere/memory.png"], "folder that exists"),
    ],
)
def test_bad_input_gets_one_line(arguments, message):
    assert re.fullmatch(rf"Error: .*{message}.*\n", run(*arguments, status=1))


def test_check_tells_what_is_there_and_what_cannot_be_read(videos, tmp_path):
    (tmp_path / "run").mkdir()
    for video in videos[:2]:
        shutil.copy(video, tmp_path / "run")
    output = run("check", tmp_path, "--decode")
    for fact in ("2 of 2", "run (2)", "h264 (2)", "128x96 (2)", "30 fps (2)", "12 to 12 each"):
        assert fact in output
    (tmp_path / "run/\x1b[2J.mp4").touch()
    assert r'\x1b[2J.mp4" is empty' in run("check", tmp_path, status=1)


@pytest.fixture
def table(videos, tmp_path):
    rows = [f"{n:02};{'走る 歩く'.split()[n % 2]};x,y\n" for n in range(8)]
    (tmp_path / "list.csv").write_text("id;verb;a,b\n" + "".join(rows), encoding="shift_jis")
    return [tmp_path / "list.csv", "--root", Path(videos[0]).parent, "--encoding", "shift_jis"]


@pytest.mark.parametrize(
    "columns",
    [
        ["--columns", "path={id}.mp4,note=a,b,label=1"],
        ["--columns", "path={0}.mp4", "--columns", "label=verb, note=2"],
        ["--columns", '{"path": "{id}.mp4", "label": "verb", "note": 2}'],
    ],
)
def test_check_takes_columns_and_an_encoding(table, columns):
    output = run("check", *table, *columns)
    assert "8 of 8" in output and "走る (4)" in output and "note (str)" in output


def test_the_demo_takes_columns_and_an_encoding(table):
    output = run("demo", *table, "--columns", "path={id}.mp4,label=verb", "--epochs", 1)
    assert "tell 2 classes apart" in output


def test_check_counts_several_labels_and_prints_warnings_plainly(videos, tmp_path):
    (tmp_path / "list.csv").write_text(f"{videos[0]},run;sit\n{videos[1]},run;Sit\n")
    output = run("check", tmp_path / "list.csv", "--multi-label", ";")
    assert "run (2)" in output and output.startswith("Warning: Labels that differ")


def test_check_finds_hidden_damage_by_decoding(damaged):
    run("check", damaged)
    assert re.search(
        r'damaged\.mp4" is damaged.*frame 2\d', run("check", damaged, "--decode", status=1)
    )


def test_doctor_finds_all_well():
    lines = run("doctor").splitlines()
    assert len(lines) == 10 and re.match("ok +trial decode +trial: 2 batches", lines[-1])
    assert re.fullmatch("ok +core +compiled", lines[4])


@pytest.mark.slow
def test_doctor_runs_where_a_dependency_is_broken(tmp_path):
    (tmp_path / "av.py").write_text("raise ImportError('libavcodec is gone')")
    output = python("-m", "dali_lifecycle", "doctor", cwd=tmp_path, status=1).stdout
    assert re.search(r"FAIL +PyAV .*libavcodec is gone\n +Fix: pip install", output)
