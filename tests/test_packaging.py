"""The package installs outside the checkout and runs the demo, with a compiler and without.

The dependencies, which are gigabytes, come from this environment.
"""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from .run.test_unedited import CLASS_STYLE_EPOCHS, SCRIPTS
from .support import ROOT, python, script

pytestmark = [pytest.mark.slow, pytest.mark.cpu]
WARNING = "The compiled core cannot be used"


@pytest.fixture
def checkout(tmp_path):
    """A repository of the package's sources, in which nothing is built."""
    folder, built = tmp_path / "checkout", shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "dali_lifecycle", folder / "dali_lifecycle", ignore=built)
    for name in ("LICENSE", "README.md", "pyproject.toml", "setup.cfg", "setup.py"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "-m", "All"]):
        subprocess.run([*git, *command], cwd=folder, check=True, capture_output=True)
    return folder


def install_and_run(package, checkout, **variables):
    """What the demo and the doctor print once the checkout is gone."""
    home, site = checkout.parent, checkout.parent / "site"
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
    python("-m", "pip", "install", *options, "--target", site, package, cwd=home, **variables)
    shutil.rmtree(checkout)

    outside = {"cwd": home, "PYTHONPATH": str(site), **variables}
    found = script("import dali_lifecycle as dl; print(dl.__file__)", **outside).stdout
    assert Path(found.strip()).is_relative_to(site) and (site / "dali_lifecycle/py.typed").exists()
    demo = python(site / "bin/dali-lifecycle", "demo", "--epochs", 1, **outside)
    assert "Epoch 1: loss" in demo.stdout
    doctor = python(site / "bin/dali-lifecycle", "doctor", **outside)
    return demo.stdout + demo.stderr, doctor.stdout


def test_a_wheel_from_the_sdist_has_the_core_for_every_python_and_runs_a_script(checkout, videos):
    # Without --wheel, this makes the sdist and then builds the wheel from it.
    python("-m", "build", "--no-isolation", cwd=checkout)
    (wheel,) = checkout.glob("dist/*-py3-none-linux_*.whl")
    demo, doctor = install_and_run(wheel, checkout)
    assert WARNING not in demo and re.search("ok +core +compiled", doctor)
    home, site = checkout.parent, checkout.parent / "site"
    command = "run", sys.executable, shutil.copy(SCRIPTS / "class_style.py", home), "cpu"
    result = python(site / "bin/dali-lifecycle", *command, *videos[:3], cwd=home, PYTHONPATH=site)
    assert json.loads(result.stdout) == CLASS_STYLE_EPOCHS


def test_a_git_url_builds_the_core(checkout):
    demo, doctor = install_and_run(f"git+{checkout.as_uri()}", checkout)
    assert WARNING not in demo and re.search("ok +core +compiled", doctor)


def test_a_git_url_does_without_a_compiler(checkout, tmp_path):
    programs = tmp_path / "programs"
    programs.mkdir()
    (programs / "git").symlink_to(shutil.which("git"))
    demo, doctor = install_and_run(f"git+{checkout.as_uri()}", checkout, PATH=str(programs))
    assert demo.count(WARNING) == 1 and "decoded and resized in Python" in demo
    assert re.search(r"note +core .*not built\. Install g\+\+", doctor)
