"""The examples and the notebooks run."""

import re

import pytest
import torch

from .support import ROOT, script, torchrun

pytestmark = pytest.mark.slow
REPORT = re.compile(r"^(train|val): \d+ batch", re.MULTILINE)


@pytest.mark.parametrize("name", ["plain_loop", "with_lightning", "with_transformers"])
def test_an_example_runs_and_leaves_no_loader_memory(name):
    code = """
        import runpy, sys, torch
        import dali_lifecycle as dl

        path, sys.argv[1:] = sys.argv[1], []
        sys.path.insert(0, "examples")
        # The first run loads cuDNN and other code, which stays.
        for _ in range(2 if torch.cuda.is_available() else 1):
            kept = runpy.run_path(path, run_name="__main__")
            print("outside torch:", dl.memory_usage().other, "DALI:", dl.release_memory().dali)
    """
    output = script(code, f"examples/{name}.py").stdout
    assert set(REPORT.findall(output)) == {"train", "val"}
    if torch.cuda.is_available():
        first, second = re.findall(r"outside torch: (\d+) DALI: (\d+)", output)
        left = (int(second[0]) - int(first[0]) + int(first[1])) / 2**20
        print(f"{name}: {left:.0f} MiB left")
        assert left <= 32


def test_the_torchrun_example_counts_each_clip_once():
    output = torchrun(2, "examples/with_torchrun.py").stdout
    assert re.findall(r"epoch (\d): \d+ of (\d+) right", output) == [("0", "16"), ("1", "16")]


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs(path, tmp_path):
    code = """
        import sys, nbclient, nbformat, traitlets.config

        # Jupyter picks TCP ports long before it binds them, and another test may take one.
        config = traitlets.config.Config(KernelManager={"transport": "ipc", "ip": "kernel"})
        notebook = nbclient.NotebookClient(nbformat.read(sys.argv[1], 4), config=config).execute()
        print(sum(len(cell.get("outputs", ())) for cell in notebook.cells))
    """
    assert int(script(code, path, cwd=tmp_path, JUPYTER_RUNTIME_DIR=str(tmp_path)).stdout) > 2
