"""Scripts that know nothing of this package, under `dali-lifecycle run` and `install()`."""

import json
import os
import re
import signal
import sys
import textwrap
import venv
from functools import partial
from pathlib import Path

import pytest
import torch

from .. import clips
from ..support import ROOT, python, script

pytestmark = pytest.mark.slow
SCRIPTS = Path(__file__).parent / "scripts"
DEVICE = "gpu" if torch.cuda.is_available() else "cpu"


def run(*command, **settings):
    return python("-m", "dali_lifecycle", "run", *command, **settings)


@pytest.fixture
def start():
    """Starts Python under `run`. The wheel's tests have another, and use the tests that take it."""
    return partial(run, sys.executable)


def test_arguments_and_status_pass_through_and_nothing_is_loaded(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import builtins; builtins.runs = [__file__]")
    code = """
        import sitecustomize, sys
        print(sys.argv[1:], runs == [sitecustomize.__file__])
        print([name for name in sys.modules if name.startswith(("dali_lifecycle", "torch"))])
        sys.exit(3)
    """
    arguments = ["--help", "--", "a b", "", "*"]
    nested = [sys.executable, "-m", "dali_lifecycle", "run", sys.executable, "-c"]
    paths = os.pathsep.join([str(ROOT), str(tmp_path)])
    result = run(*nested, textwrap.dedent(code), *arguments, status=3, PYTHONPATH=paths)
    assert result.stdout.splitlines() == [f"{arguments} True", "[]"] and not result.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGPIPE])
def test_a_signal_ends_the_command_itself(number):
    run("sh", "-c", f"kill -{int(number)} $$", status=-number)


def test_a_command_that_cannot_start(tmp_path):
    (tmp_path / "train.py").touch()
    assert "run python train.py" in run("train.py", cwd=tmp_path, status=127).stderr
    assert "Permission denied" in run("./train.py", cwd=tmp_path, status=126).stderr


def test_an_interpreter_without_the_package_works_on(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    result = run(tmp_path / "bare/bin/python", "-c", "print(1)", PYTHONPATH="")
    assert (result.stdout, result.stderr) == ("1\n", "")
    code = "import sys; sys.modules['dali_lifecycle'] = None; import nvidia.dali"
    assert "nvidia.dali stays DALI's in" in run(sys.executable, "-c", code).stderr


def test_dali_alone_loads_no_torch():
    code = "import sys, nvidia.dali; sys.exit('torch' in sys.modules)"
    assert "replaced nothing" in run(sys.executable, "-c", code).stderr


def test_the_class_style(start, videos):
    result = start(SCRIPTS / "class_style.py", DEVICE, *videos[:3])
    assert json.loads(result.stdout) == [[0, 0, 0, 1, 1, 1], [0, 0, 0]] * 2
    (line,) = re.findall("dali-lifecycle .*", result.stderr)
    assert "replaced DALIGenericIterator, fn.readers.video. Teardowns: 3. GPU memory back" in line
    assert ("back: 0 MiB" in line) == (DEVICE == "cpu")


def test_every_way_to_a_reader_and_what_stays_dalis(start, videos, tmp_path):
    vp9 = clips.write(tmp_path / "vp9.mp4", size=(160, 192), codec="libvpx-vp9")
    (broken := tmp_path / "broken.mp4").write_text("No video.")
    command = SCRIPTS / "by_attribute.py", DEVICE, videos[0], vp9, broken
    result = start(*command, cwd=tmp_path, PYTORCH_NVML_BASED_CUDA_CHECK="1")
    found, clip = json.loads(result.stdout.splitlines()[-1]), [4, 96, 128, 3]
    assert "without `dali-lifecycle run`" in found.pop("serialize")
    assert not (tmp_path / "graph.dali").exists()
    assert found == {
        "fork": 4, "spawn": 4, "forkserver": 4, "subclass": [[[3, *clip], [7, 7, 7]]] * 2,
        "isinstance": True, "zipped": [8, 2], "live after them": 1,
        "ragged": 1, "resized": [4, 24, 32, 3], "experimental": clip, "conditionals": clip,
        "with a broken file": 3, "dynamic": [4, 160, 192, 3], "text as a label": [4, 160, 192, 3],
    }  # fmt: skip
    debug, dynamic, label, decoder = re.findall(".* stays DALI's operator: .*", result.stderr)
    assert "debug=True" in debug and "dynamic mode" in dynamic and "list.txt line 1" in label
    assert decoder.startswith("fn.decoders.video") and "VideoSource" in decoder
    assert "broken.mp4" in result.stderr and result.stderr.count("dali-lifecycle replaced") == 4
    assert result.stderr.count("now stay live together") == 1


@pytest.mark.parametrize("launcher", ["torchrun", "lightning"])
def test_two_ranks_share_no_sample(start, launcher, videos, tmp_path):
    options = []
    if launcher == "torchrun":
        options += ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
        options += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    else:
        pytest.importorskip("lightning")
    command = *options, SCRIPTS / "ranks.py", launcher, *videos[:8]
    start(*command, cwd=tmp_path, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert len(first) == 4 and sorted(first + second) == list(range(8))


def test_a_late_install_says_what_it_cannot_reach(videos):
    code = """
        import subprocess, sys
        from nvidia.dali import Pipeline
        from nvidia.dali.fn.readers import video
        from nvidia.dali.plugin import pytorch
        from nvidia.dali.plugin.pytorch import DALIGenericIterator
        import dali_lifecycle.plugin.pytorch as ours

        def graph():
            with Pipeline(1, 1, None) as pipeline:
                pipeline.set_outputs(video(filenames=sys.argv[1:], sequence_length=4, name="r"))
            return pipeline

        class Early(pytorch.DALIRaggedIterator): ...

        early = graph()
        from dali_lifecycle import install
        install()
        install()
        assert pytorch.DALIGenericIterator is ours.DALIGenericIterator
        assert len(list(pytorch.DALIGenericIterator(graph(), ["video"], reader_name="r"))) == 3
        child = "import sys, nvidia.dali; assert 'dali_lifecycle' in sys.modules"
        subprocess.run([sys.executable, "-c", child], check=True)
    """
    said = script(code, videos[0]).stderr
    assert said.count("fn.readers.video stays DALI's operator: it came from nvidia.dali") == 1
    missed = "__main__.DALIGenericIterator, __main__.Early, a video reader that exists"
    assert f"install() came too late for {missed}" in said and said.count("too late") == 1
    assert "dali-lifecycle replaced" not in said


def test_an_operator_that_is_made_before_its_graph(videos):
    code = """
        import sys
        from nvidia.dali import Pipeline, ops
        from dali_lifecycle import install

        early = ops.readers.Video(device="gpu", filenames=sys.argv[1:], sequence_length=4)
        install()
        files = sys.argv[1:]
        exec("reader = ops.readers.Video(filenames=files, sequence_length=4)", config := {
            "ops": ops, "files": files
        })
        files *= 2
        with Pipeline(1, 1, None) as pipeline:
            pipeline.set_outputs(config["reader"](name="r"))
        print(pipeline.epoch_size("r"))
    """
    result = script(code, videos[0])
    assert result.stdout == "3\n" and "too late for a video reader that exists" in result.stderr


def test_a_source_that_waits_for_an_iterator_on_another_thread(videos):
    code = """
        import queue, sys, threading
        from nvidia.dali import Pipeline, fn
        from nvidia.dali.plugin.pytorch import DALIGenericIterator

        with Pipeline(1, 1, None) as first:
            given = dict(filenames=sys.argv[1:], labels=[], sequence_length=2, name="r")
            first.set_outputs(*fn.readers.video(**given))
        clips = DALIGenericIterator(first, ["video", "label"], reader_name="r", auto_reset=True)
        wanted, labels = threading.Semaphore(0), queue.Queue()

        def produce():
            while wanted.acquire():
                (batch,) = next(clips, None) or next(clips)
                labels.put(batch["label"].numpy())

        def source():
            for _ in range(len(clips)):
                wanted.release()
                yield labels.get(timeout=30)

        threading.Thread(target=produce, daemon=True).start()
        with Pipeline(1, 1, None) as second:
            second.set_outputs(fn.external_source(source, cycle="raise"))
        last = DALIGenericIterator(second, ["label"], auto_reset=True)
        print([[int(batch["label"]) for (batch,) in last] for _ in range(2)])
    """
    result = run(sys.executable, "-c", textwrap.dedent(code), *videos[:2])
    assert json.loads(result.stdout) == [[0] * 6 + [1] * 6] * 2


def test_each_process_ends_with_its_own_line_and_nothing_else(videos):
    code = """
        import multiprocessing, sys, threading
        from nvidia.dali import Pipeline, fn
        from nvidia.dali.plugin.pytorch import DALIGenericIterator

        def clips():
            with Pipeline(1, 1, None) as pipeline:
                given = dict(filenames=sys.argv[1:], sequence_length=4, name="r")
                pipeline.set_outputs(fn.readers.video(**given))
            return DALIGenericIterator(pipeline, ["video"], reader_name="r", auto_reset=True)

        def read_ahead(iterator):
            while list(iterator):
                started.set()

        list(clips())
        child = multiprocessing.get_context("fork").Process(target=lambda: list(clips()))
        child.start(), child.join()
        started = threading.Event()
        threading.Thread(target=read_ahead, args=[clips()], daemon=True).start()
        started.wait()
    """
    options = "-W", "ignore::DeprecationWarning", "-c"
    said = run(sys.executable, *options, textwrap.dedent(code), videos[0], CUDA_VISIBLE_DEVICES="")
    assert ["Teardowns: 1." in line for line in said.stderr.splitlines()] == [True, True]
