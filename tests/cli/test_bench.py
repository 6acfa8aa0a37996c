"""`bench`, and the verdicts of its diagnosis."""

import re

import pytest

import dali_lifecycle as dl
from dali_lifecycle.cli.bench import Measured, diagnose, frames_with_close_keys, measure

from .. import clips
from .test_commands import run

GPU, CPU, PYTHON = "GPU decoding", "CPU decoding", "Python decoding"
AV1 = {"av1": 90, "odd height": 2}
FAR_KEYS = {"decoded_frames": 140, "frames_with_close_keys": 30.5}
NEAR_KEYS = {"decoded_frames": 40, "frames_with_close_keys": 30.5}


@pytest.mark.parametrize(
    ("measured", "limit", "advice"),
    [
        (Measured({"reading": 0.95, GPU: 0.3}), "reading", "local SSD"),
        (Measured({"reading": 0.95, GPU: 0.3}, **FAR_KEYS), "reading", "local SSD"),
        (Measured({"reading": 0.2, GPU: 0.9}, **NEAR_KEYS), "the decoder engines", "size"),
        (Measured({GPU: 0.6, CPU: 0.95}), "the decoder engines", "more cores"),
        (Measured({GPU: 0.9, CPU: 0.95}, {"av1": 1}), "the decoder engines", "more cores"),
        (Measured({GPU: 0.1, CPU: 0.95}, AV1), "the CPU route", "av1 (90), odd height (2)"),
        (Measured({CPU: 0.95}), "the CPU route", "memory_budget has no room"),
        (Measured({PYTHON: 0.95}, AV1), "the CPU route", "dali-lifecycle doctor"),
        (Measured({GPU: 0.9}, **FAR_KEYS), "key frames that lie far apart", "of 140 frames"),
        (Measured({CPU: 0.9}, AV1, **FAR_KEYS), "key frames that lie far apart", "-g 30"),
        (Measured({"planning": 0.8, GPU: 0.4}), "planning", "larger batches"),
        (Measured({"reading": 0.2, GPU: 0.3}, **FAR_KEYS), "no single stage", "memory_budget"),
        (Measured({}), "no single stage", "memory_budget"),
    ],
)
def test_each_verdict(measured, limit, advice):
    verdict = diagnose(measured)
    assert verdict.limit == limit and advice in verdict.advice


def test_close_key_frames_shorten_only_long_gaps():
    assert frames_with_close_keys([100, 102, 104]) == 15.5 + 4
    assert frames_with_close_keys([0, 100, 200]) == 3 * 15.5


def test_bench_prints_rate_memory_shares_and_limit(long_video):
    output = run("bench", long_video, "--seconds", 0.2, "--frames", 4, "--dtype", "float16")
    assert output.startswith("1 video, in batches of (8, 4, 3, 224, 224), on ")
    assert float(re.search(r"clips a second +([\d.]+)\n", output)[1]) > 0
    assert re.search(r"peak memory .*\d+ MiB in the process\n", output)
    assert re.search(r"reading +\d+% busy\n.*PU decoding +\d+% busy\n(.*\n)*Limit: ", output)


@pytest.mark.parametrize(
    ("keys", "options", "least", "most"),
    [
        (250, {"shuffle": True}, 90, 160),
        (10, {"shuffle": True}, 4, 14),
        (250, {"clip_step": 4}, 4, 5),
        (250, {"clip_step": 100}, 80, 100),
    ],
)
def test_bench_counts_the_frames_that_a_clip_decodes(tmp_path, keys, options, least, most):
    path = clips.write(tmp_path / "a.mp4", frames=250, options={"g": str(keys), "bf": "0"})
    measured = measure(dl.VideoSet(path), 0, None, frames=4, batch_size=8, **options)
    assert least <= measured.decoded_frames <= most


def test_bench_takes_clips_in_order_and_at_their_own_size(videos):
    options = ["--no-shuffle", "--clip-step", 4, "--resize", 0, "--crop", 0, "--batch-size", 2]
    output = run("bench", videos[0], "--seconds", 0, "--frames", 4, *options)
    assert "in batches of (2, 4, 3, 96, 128)" in output


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--stride", "wide"], "stride"), (["--crop", 300], "does not fit"), (["--frames", 0], "0")],
)
def test_a_bad_option_gets_one_line(long_video, options, message):
    assert re.fullmatch(rf"Error: .*{message}.*\n", run("bench", long_video, *options, status=1))
