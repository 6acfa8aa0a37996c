"""The package installs outside the checkout and runs the demo, with a compiler and without.

The dependencies, which are gigabytes, come from this environment.
"""

import re
import shutil
import subprocess
import sysconfig
import venv
from functools import partial
from pathlib import Path

import pytest

from .run import test_unedited
from .support import ROOT, python, script

pytestmark = [pytest.mark.slow, pytest.mark.cpu]
WARNING = "The compiled core cannot be used"
PIP_INSTALL = "-m pip install --no-deps --no-index --no-build-isolation --no-cache-dir".split()


def new_checkout(home):
    """A repository of the package's sources, in which nothing is built."""
    folder, built = home / "checkout", shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "dali_lifecycle", folder / "dali_lifecycle", ignore=built)
    for name in ("LICENSE", "README.md", "pyproject.toml", "setup.cfg", "setup.py"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "-m", "All"]):
        subprocess.run([*git, *command], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture
def checkout(tmp_path):
    return new_checkout(tmp_path)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    home = tmp_path_factory.mktemp("wheel")
    # Without --wheel, this makes the sdist and then builds the wheel from it.
    python("-m", "build", "--no-isolation", "--outdir", home, cwd=(checkout := new_checkout(home)))
    shutil.rmtree(checkout)
    (built,) = home.glob("*-py3-none-linux_*.whl")
    return built


@pytest.fixture(scope="module")
def environment(wheel):
    """The programs of a virtual environment that has the wheel."""
    venv.create(folder := wheel.parent / "environment", symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    command = [folder / "bin/python", *PIP_INSTALL, "--ignore-installed", wheel]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return folder / "bin"


@pytest.fixture
def outside(environment):
    """Runs a command under the wheel's `run`, with no way to the checkout."""
    settings = {"program": environment / "dali-lifecycle", "cwd": environment, "PYTHONPATH": ""}
    return partial(python, "run", **settings)


@pytest.fixture
def start(outside, environment):
    return partial(outside, environment / "python")


def install_and_run(package, checkout, **variables):
    """What the demo and the doctor print once the checkout is gone."""
    home, site = checkout.parent, checkout.parent / "site"
    python(*PIP_INSTALL, "--target", site, package, cwd=home, **variables)
    shutil.rmtree(checkout)

    outside = {"cwd": home, "PYTHONPATH": str(site), **variables}
    found = script("import dali_lifecycle as dl; print(dl.__file__)", **outside).stdout
    assert Path(found.strip()).is_relative_to(site) and (site / "dali_lifecycle/py.typed").exists()
    demo = python(site / "bin/dali-lifecycle", "demo", "--epochs", 1, **outside)
    assert "Epoch 1: loss" in demo.stdout
    doctor = python(site / "bin/dali-lifecycle", "doctor", **outside)
    return demo.stdout + demo.stderr, doctor.stdout


def test_a_wheel_from_the_sdist_has_the_core_for_every_python(wheel, checkout):
    demo, doctor = install_and_run(wheel, checkout)
    assert WARNING not in demo and re.search("ok +core +compiled", doctor)


test_the_class_style = test_unedited.test_the_class_style
test_every_way_to_a_reader = test_unedited.test_every_way_to_a_reader_and_what_stays_dalis
test_two_ranks_share_no_sample = test_unedited.test_two_ranks_share_no_sample


@pytest.mark.parametrize("launch", ["{} -I", "{} -E", "PYTHONPATH=. {}"])
def test_run_covers_a_python_with_a_path_of_its_own(launch, outside, environment):
    code = """
import sys
assert "dali_lifecycle" not in sys.modules
import nvidia.dali, dali_lifecycle
assert dali_lifecycle.__file__.startswith(sys.prefix)
"""
    result = outside("sh", "-c", launch.format('"$0"') + ' -c "$1"', environment / "python", code)
    assert "dali-lifecycle replaced nothing" in result.stderr


def test_the_wheel_changes_nothing_until_it_is_asked(environment):
    settings = {"program": environment / "python", "cwd": environment, "PYTHONPATH": ""}
    code = """
        import subprocess, sys
        child = "import sys, nvidia.dali; print(any('dali_lifecycle' in m for m in sys.modules))"
        subprocess.run([sys.executable, "-I", "-c", child])
        __import__("dali_lifecycle").install()
        subprocess.run([sys.executable, "-I", "-c", child])
    """
    result = script(code, **settings)
    assert (result.stdout.split(), result.stderr) == (["False", "True"], "")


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
