"""The share of its own pace that VideoMAE keeps when each clip gets RandAugment. Needs a GPU.

python benchmarks/make_collections.py FOOTAGE
python benchmarks/augment.py [part of a case's name ...]

Memory is not sampled, as that would slow the model.
"""

import itertools
import os
from contextlib import closing
from functools import partial

import peers
import torch
from harness import main
from nvidia.dali.auto_aug.rand_augment import rand_augment
from real_data import draw, endless, files, rate_of, trainer, video_source

from dali_lifecycle import VideoSet

OPERATIONS, MAGNITUDE = 4, 7
TARGETS = {
    ("base", "kinetics"): 0.90,
    ("base", "web"): 0.82,
    ("small", "kinetics"): 0.78,
}
WIDTHS = {"small": 384, "base": 768}


def prepare():
    return {name: len(files(name)) for name in ("kinetics", "web")}


def ours(step, name):
    augment = partial(rand_augment, n=OPERATIONS, m=MAGNITUDE)
    with closing(endless(video_source(name, augment=augment))) as batches:
        return rate_of(map(step, batches), 3, 1.5)


def peer(step, name):
    """A DataLoader's workers deliver in rounds of one batch each, so whole rounds are timed."""
    from torchvision.transforms import v2

    augment = v2.RandAugment(OPERATIONS, MAGNITUDE, interpolation=v2.InterpolationMode.BILINEAR)
    finish = lambda frames, random: augment(peers.crop_224(frames, random))  # noqa: E731
    batches = peers.torchcodec_cpu(VideoSet(files(name)), partial(draw, name), finish)

    def one_round():
        return range(sum(len(step(next(batches))) for _ in os.sched_getaffinity(0)))

    with closing(batches):
        return rate_of(iter(one_round, None), 2, 0)


def share(feed, size, name):
    """The model runs alone before and after it is fed, on one thread as under torchrun."""
    torch.set_num_threads(1)
    step = trainer(WIDTHS[size])
    batch = torch.zeros(8, 16, 3, 224, 224, dtype=torch.uint8, device="cuda")
    steps = map(step, itertools.repeat(batch))
    before, fed, after = rate_of(steps, 1, 0.5), feed(step, name), rate_of(steps, 1, 0.3)
    figures = {"clips/s": fed, "alone": [before, after]}
    figures["share"] = round(2 * fed / (before + after), 2)
    return figures | {"target": TARGETS[size, name]} if feed is ours else figures


CASES = {"prepare": prepare}
for title, feed in {"augment=": ours, "peer DataLoader": peer}.items():
    CASES |= {
        f"{size} on {name}, {title}": partial(share, feed, size, name) for size, name in TARGETS
    }

if __name__ == "__main__":
    # Imported once, for all the forked cases.
    from transformers import VideoMAEForVideoClassification  # noqa: F401

    main(CASES)
