"""The manual's examples run as they stand, and its links and its reference are whole.

A page's Python and its `dali-lifecycle` commands run in order, in a folder with the files that the
pages speak of. A comment after a `print` is what it must print. test_recipes.py runs the recipes.
"""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import dali_lifecycle
from dali_lifecycle.plugin.pytorch import DALIGenericIterator
from dali_lifecycle.video.synthetic import make_clips

from .cli.test_commands import run
from .storage.conftest import bucket, isolated, s3_endpoint, write_tar  # noqa: F401
from .support import ROOT
from .trainers.conftest import one_thread  # noqa: F401

PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
BLOCK = re.compile(r"^(<!-- Not run: .*\n)?```(\w+)\n((?s:.*?))^```", re.MULTILINE)
TESTED_APART = ["docs/index.md", "docs/storage.md", "docs/recipes.md", "docs/performance.md"]
NEEDS = {"docs/trainers.md": ["lightning", "transformers"], "docs/memory.md": ["matplotlib"]}


def run_page(name, text, capsys):
    """Returns the page's variables."""
    variables = {"__name__": "page"}
    if not torch.cuda.is_available():  # As the pages tell their readers.
        text = text.replace('device="gpu"', 'device="cpu"').replace("device_id=0", "device_id=None")
    try:
        for not_run, language, code in BLOCK.findall(text):
            if language == "diff":
                language, code = "python", re.sub(r"(?m)^-.*\n|^[+ ]", "", code)
            if language == "sh":
                run_commands(code)
            elif language == "python":
                compiled = compile(code, name, "exec")
                if not not_run:
                    exec(compiled, variables)
                    printed = capsys.readouterr().out
                    for expected in re.findall(r"print\(.*\)  # (.*)", code):
                        assert expected in printed.splitlines()
    finally:
        for value in list(variables.values()):
            if isinstance(value, dali_lifecycle.PipelineManager):
                value.close()
            elif isinstance(value, DALIGenericIterator):
                value.teardown()
    return variables


def run_commands(code):
    """`doctor`, `demo` and `run` take seconds, and have their own tests."""
    joined = code.replace("\\\n", "")
    for line in re.findall(r"(?m)^dali-lifecycle (?!doctor|demo|run)(.*)", joined):
        words = shlex.split(line)
        run(*words, *(["--seconds", 0.1] if words[0] == "bench" else []))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    make_clips(folder / "videos/val", per_class=1)
    videos = sorted(make_clips(folder / "videos/train", per_class=2).glob("*/*.mp4"))
    captions = {video: f"A square moves {video.parent.name}." for video in videos}
    rows = [f"{v.relative_to(folder)},{v.parent.name},{text}\n" for v, text in captions.items()]
    (folder / "train.csv").write_text("".join(["file,action,text\n", *rows]))
    for name in ("shards", "frames/up/000"):
        (folder / name).mkdir(parents=True)
    for number, video in enumerate(videos[::2]):
        members = {"a.mp4": video, "a.cls": str(number), "a.txt": captions[video]}
        write_tar(folder / f"shards/train-{number:03}.tar", members)
        Image.new("RGB", (128, 96), "teal").save(folder / f"frames/up/000/{number + 1}.jpg")
    Image.fromarray(np.full((96, 128), 40000, np.uint16)).save(folder / "depth.png")
    return folder


@pytest.fixture
def among_files(files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "files"))


def test_the_first_page_needs_nothing_and_learns(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert run_page("index.md", PAGES["docs/index.md"], capsys)["right"] > 8


@pytest.mark.parametrize(
    "name", [name for name, text in PAGES.items() if "```" in text and name not in TESTED_APART]
)
def test_a_page_runs(name, among_files, capsys):
    for package in NEEDS.get(name, []):
        pytest.importorskip(package)
    assert not any("://" in code for _, _, code in BLOCK.findall(PAGES[name]))
    run_page(name, PAGES[name], capsys)


def test_the_page_on_storage_runs_against_a_local_server(among_files, bucket, capsys):  # noqa: F811
    bucket.upload(Path("shards"))
    options = json.dumps(bucket.options)
    text = PAGES["docs/storage.md"].replace("s3://my-bucket", bucket.url)
    text = text.replace('{"profile": "training"}', options)
    for _, _, code in BLOCK.findall(text):
        assert "://" not in code.replace(bucket.url, "").replace(options, "")
        assert (bucket.url in code) == (options in code)
    batch = run_page("storage.md", text, capsys)["batch"]
    directions = [caption.split()[-1] for caption in batch["caption"]]
    labelled = dict(zip(batch["label"].tolist(), directions, strict=True))
    assert labelled == {0: "down.", 1: "left.", 2: "right.", 3: "up."}


@pytest.mark.parametrize("name", PAGES)
def test_links_and_named_files_exist(name):
    """`make docs` checks the site. This covers the README too. No link to the web is followed."""
    prose = BLOCK.sub("", PAGES[name])
    for target, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\((?!https?:)(.*?)\)", prose)
    ):
        path = (ROOT / name).parent / target if target else ROOT / name
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", BLOCK.sub("", path.read_text()))
            slugs = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in slugs, target
    for path in re.findall(r"`((?:examples|tests|benchmarks)/[\w/.]+)`", prose):
        assert (ROOT / path).exists(), path


def test_the_reference_has_every_public_name():
    shown = set(re.findall(r"(?m)^::: dali_lifecycle\.(\S+)", "".join(PAGES.values())))
    assert "errors" in shown
    assert set(dali_lifecycle.__all__) - set(vars(dali_lifecycle.errors)) <= shown


def test_the_changelog_starts_with_this_version():
    assert re.search(r"(?m)^## (\S+)", PAGES["CHANGELOG.md"])[1] == dali_lifecycle.__version__
