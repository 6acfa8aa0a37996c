"""The examples for Qwen-VL, text to video and VideoMAE resume mid-epoch to the same weights."""

import json
import logging
import re
import runpy
import shutil
import sys
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from unittest.mock import patch

import pytest
import torch.distributed as dist

from dali_lifecycle.video.synthetic import make_clips

from ..support import ROOT, plain
from .processes import launch

pytestmark = [pytest.mark.slow, pytest.mark.cpu]


def run(name, table, output):
    """The example's weights at its end, and what it printed and logged."""
    sys.argv[1:] = str(table), str(output)
    sys.path.insert(0, str(ROOT / "examples"))
    # `launch` still needs the process group afterwards.
    with (
        patch.object(dist, "destroy_process_group"),
        redirect_stdout(StringIO()) as text,
        redirect_stderr(text),
    ):
        logging.basicConfig(stream=text, force=True)
        names = runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    model = names["trainer"].model if "trainer" in names else names["model"]
    return plain(dict(model.state_dict())), text.getvalue()


def batches_read(text):
    return sum(map(int, re.findall(r"train: (\d+) batch", text)))


def make_table(folder, **settings):
    return runpy.run_path(str(ROOT / "examples/common.py"))["captioned_videos"](folder, **settings)


def test_qwen_vl(tmp_path):
    table, checkpoint = make_table(tmp_path, damaged=True), "checkpoint-4"
    ((whole, text),) = launch(1, run, "qwen_vl.py", table, tmp_path / "whole")
    assert batches_read(text) == 12 and "Black clips, marked not valid, stand in" in text
    shutil.copytree(tmp_path / "whole" / checkpoint, tmp_path / "cut" / checkpoint)
    ((resumed, text),) = launch(1, run, "qwen_vl.py", table, tmp_path / "cut")
    assert batches_read(text) == 8 and resumed == whole


@pytest.mark.parametrize("ranks", [1, 2])
def test_text_to_video(tmp_path, monkeypatch, ranks):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "1")
    table, checkpoint = make_table(tmp_path, images=True), "step.2"
    whole, text = launch(ranks, run, "text_to_video.py", table, tmp_path / "whole")[0]
    steps = re.findall(r"epoch .*", text)
    shapes = set(re.findall(r"\((\d), 3, (\d), ", text))
    assert shapes == {(str(4 // ranks), "1"), ("2", "9")}
    shutil.copytree(tmp_path / "whole" / checkpoint, tmp_path / "cut" / checkpoint)
    state = json.loads((tmp_path / "cut" / checkpoint / "dali_lifecycle_train_0.json").read_text())
    assert state["position"] == 4 < state["batches"]
    resumed, text = launch(ranks, run, "text_to_video.py", table, tmp_path / "cut")[0]
    assert re.findall(r"epoch .*", text) == steps[4:] and resumed == whole


def test_videomae(tmp_path):
    folder, checkpoint = make_clips(tmp_path / "videos", per_class=3), "step-00000002.pt"
    ((whole, text),) = launch(1, run, "videomae.py", folder, tmp_path / "whole")
    steps = re.findall(r"step \d.*", text)
    (tmp_path / "cut").mkdir()
    shutil.copy(tmp_path / "whole" / checkpoint, tmp_path / "cut")
    ((resumed, text),) = launch(1, run, "videomae.py", folder, tmp_path / "cut")
    assert len(steps) == 6 and re.findall(r"step \d.*", text) == steps[2:] and resumed == whole
