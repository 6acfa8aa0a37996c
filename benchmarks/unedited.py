"""One DALI script with no edit, alone and under `dali-lifecycle run`. Needs a GPU.

python benchmarks/make_collections.py FOOTAGE kinetics web
python benchmarks/unedited.py [part of a case's name ...]

The script is unedited_script.py. DALI's experimental reader opens every file as it is built, so
the collections are short. A case that takes over 35 s is ended, and has no figures.
"""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import real_data
from harness import collection, main

ROOT = Path(__file__).resolve().parents[1]
SCRIPT = [sys.executable, str(ROOT / "benchmarks/unedited_script.py")]
FILES = 200


def inputs():
    real = {name: real_data.files(name)[:FILES] for name in ("kinetics", "web")}
    return {"small": collection("256p", 2), "situation 1": collection("720p", 16), **real}


def prepare():
    return {name: len(files) for name, files in inputs().items()}


def figures(*launcher):
    """Each case's figures. The script's errors stand in for those that are missing."""
    cases = inputs()
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    result = subprocess.run(
        [*launcher, *SCRIPT], input=json.dumps(cases), capture_output=True, text=True,
        env=os.environ | {"PYTHONPATH": paths},
    )  # fmt: skip
    lines = [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]
    found = {name: value for line in lines for name, value in line.items()}
    if len(found) < len(cases) - 1:
        found["errors"] = result.stderr[-3000:]
    return found | {"fell back": "stays DALI's" in result.stderr}


CASES = {
    "prepare": prepare,
    "under run": partial(figures, sys.executable, "-m", "dali_lifecycle", "run"),
    "peer, DALI alone": figures,
}

if __name__ == "__main__":
    main(CASES, gpu=False, timeout=120)
