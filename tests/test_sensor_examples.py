"""The examples with sound and with a depth camera read the right data, and resume exactly."""

import runpy
import shutil
import sys

import pytest
import torch

from .support import ROOT, plain

pytestmark = pytest.mark.slow


@pytest.fixture
def run(monkeypatch, capsys):
    """Gives an example's names at its end, and the lines that it printed."""
    monkeypatch.syspath_prepend(ROOT / "examples")

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        names = runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return names, capsys.readouterr().out.splitlines()

    return run


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("name", "data", "steps"), [("sound_and_picture.py", "", 6), ("lerobot_v3.py", "robot", 8)]
)
def test_an_example_resumes_from_mid_epoch(run, tmp_path, monkeypatch, name, data, steps):
    monkeypatch.setattr("common.scratch.name", str(tmp_path))
    whole, lines = run(name)
    (tmp_path / "cut").mkdir()
    shutil.copy(tmp_path / "step-00000002.pt", tmp_path / "cut")
    resumed, later = run(name, tmp_path / data, tmp_path / "cut")
    assert len(lines) == steps and later == lines[2:]
    assert plain(dict(resumed["model"].state_dict())) == plain(dict(whole["model"].state_dict()))


def test_the_hum_is_heard_while_the_light_is_on(run, tmp_path, monkeypatch, manager):
    monkeypatch.setattr("common.scratch.name", str(tmp_path))
    monkeypatch.setattr("common.train_with_checkpoints", lambda *_: None)
    for batch in manager.add("data", run("sound_and_picture.py")[0]["source"]):
        lit = batch["video"].mean((1, 3, 4)) > 0.5
        loud = batch["sound"].view(-1, 25, 640).std(2) > 0.2
        assert lit.any() and torch.equal(lit, loud[:, torch.arange(8) * 25 // 8])


def test_both_cameras_show_the_step_of_their_own_episode(run, tmp_path, monkeypatch, manager):
    monkeypatch.setattr("common.scratch.name", str(tmp_path))
    monkeypatch.setattr("common.train_with_checkpoints", lambda *_: None)
    names = run("lerobot_v3.py")[0]
    for batch in manager.add("data", names["source"]):
        column, distance = batch["state"].T
        depths = names["metres"](batch["depth"])[:, :, 0, 24]
        assert (depths[:, 1].amin(1) - distance).abs().max() < 0.002
        assert torch.equal((depths[:, 1] < 3).byte().argmax(1) * 2, column.long())
        assert torch.equal((batch["colour"][:, 1, 1, 24] > 0.5).byte().argmax(1) * 2, column.long())
        # An episode's first steps must not look back into the one before it.
        assert (depths[:, 0].amin(1) <= depths[:, 1].amin(1)).all()
