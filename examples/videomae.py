"""Fine-tune VideoMAE from an ordinary torch Dataset, with the augmentations of its paper.

python examples/videomae.py [VIDEOS [OUTPUT [MODEL]]]

MODEL is a pretrained one, such as MCG-NJU/videomae-base. Without it, a tiny model starts from
scratch. Run it again with the same OUTPUT, and it goes on from the last checkpoint.
"""

import math
import random
import sys
from pathlib import Path

import numpy as np
import torch
from common import scratch
from nvidia.dali import fn
from nvidia.dali import math as dali_math
from nvidia.dali.auto_aug.rand_augment import rand_augment
from torch.nn.functional import cross_entropy, one_hot
from transformers import (
    VideoMAEConfig,
    VideoMAEForVideoClassification,
    get_cosine_schedule_with_warmup,
)

from dali_lifecycle import Clip, DatasetSource, PipelineManager, VideoSet, open_video
from dali_lifecycle.video.synthetic import make_clips

PRETRAINED = sys.argv[3] if len(sys.argv) > 3 else None
FRAMES, SIZE, EPOCHS, SAVE_EVERY = (16, 224, 75, 1000) if PRETRAINED else (4, 32, 2, 1)
STRIDE, VIEWS = 4, 2


class Kinetics(torch.utils.data.Dataset):
    """Two views of the same frames, which are decoded once. Each has its own crop and flip."""

    def __init__(self, paths, labels):
        self.paths, self.labels = paths, labels

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, i):
        video = open_video(self.paths[i])
        first = random.randint(0, max(0, video.frames - 1 - (FRAMES - 1) * STRIDE))
        frames = [min(first + n * STRIDE, video.frames - 1) for n in range(FRAMES)]
        views = [
            Clip(video, frames, box=random_box(video), size=SIZE, hflip=random.random() < 0.5)
            for _ in range(VIEWS)
        ]
        return views, self.labels[i]


def random_box(video):
    """A random resized crop: 8% of the picture or more, with an aspect from 3:4 to 4:3."""
    for _ in range(10):
        area = video.height * video.width * random.uniform(0.08, 1)
        aspect = (4 / 3) ** random.uniform(-1, 1)
        height, width = math.sqrt(area / aspect), math.sqrt(area * aspect)
        if height <= video.height and width <= video.width:
            break
    else:
        height = width = min(video.height, video.width)
    top, left = random.uniform(0, video.height - height), random.uniform(0, video.width - width)
    return top, left, height, width


def augment(clips):
    """RandAugment, and for a quarter of the clips a box of noise. DALI runs it beside the model."""
    clips = rand_augment(clips, n=4, m=7, shape=(SIZE, SIZE))
    if fn.random.coin_flip(probability=0.25):
        area = fn.random.uniform(range=(0.02, 1 / 3))
        aspect = 3 ** fn.random.uniform(range=(-1, 1))
        shape = dali_math.sqrt(fn.stack(area * aspect, area / aspect))
        anchor = fn.random.uniform(range=(0, 1), shape=[2]) * (1 - shape)
        box = {"anchor": anchor, "shape": shape, "axis_names": "HW", "normalized": True}
        grey = fn.brightness(clips, brightness=0, brightness_shift=0.45)
        noise = fn.noise.gaussian(grey, stddev=0.225 * 255)
        clips = fn.erase(clips, **box) + (noise - fn.erase(noise, **box))
    return clips


def mix(batch, generator):
    """Mixup or CutMix, each for half of the batches. Drawn from `generator`, they resume too."""
    rng = np.random.default_rng(torch.randint(2**62, (), generator=generator).item())
    views, labels = batch
    video, target = torch.cat(views), one_hot(labels.repeat(VIEWS), len(videos.classes)).float()
    if rng.random() < 0.5:
        share = rng.beta(0.8, 0.8)
        video = video.lerp(video.flip(0), share)
    else:
        side = round(SIZE * math.sqrt(rng.beta(1, 1)))
        rows, columns = (slice(at, at + side) for at in rng.integers(SIZE - side + 1, size=2))
        video[..., rows, columns] = video[..., rows, columns].flip(0)
        share = (side / SIZE) ** 2
    return video, target.lerp(target.flip(0), share)


videos = VideoSet(sys.argv[1] if len(sys.argv) > 1 else make_clips(scratch.name, per_class=4))
output = Path(sys.argv[2] if len(sys.argv) > 2 else scratch.name)
output.mkdir(parents=True, exist_ok=True)
source = DatasetSource(
    Kinetics([video.path for video in videos], [video.label for video in videos]),
    batch_size=8 if PRETRAINED else 4, shuffle=True, num_workers=2, augment=augment,
    dtype=torch.float32, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225),
)  # fmt: skip

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
head = {"num_labels": len(videos.classes), "use_mean_pooling": True}
if PRETRAINED:
    model = VideoMAEForVideoClassification.from_pretrained(PRETRAINED, **head)
else:
    tiny = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 1}
    config = VideoMAEConfig(image_size=SIZE, num_frames=FRAMES, **tiny, **head)
    model = VideoMAEForVideoClassification(config)
model.to(device).train()
optimiser = torch.optim.AdamW(model.parameters(), 1e-4, weight_decay=0.05)

with PipelineManager(seed=0) as manager:
    train = manager.add("train", source, transform=mix)
    steps = EPOCHS * len(train)
    schedule = get_cosine_schedule_with_warmup(optimiser, steps // 15, steps)
    parts = {"model": model, "optimiser": optimiser, "schedule": schedule, "data": manager}
    if saved := sorted(output.glob("step-*.pt")):
        for name, state in torch.load(saved[-1], weights_only=True).items():
            parts[name].load_state_dict(state)
    for epoch in range(train.epoch, EPOCHS):
        train.set_epoch(epoch)
        for step, (video, target) in enumerate(train, epoch * len(train) + train.position + 1):
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                loss = cross_entropy(model(video).logits, target, label_smoothing=0.1)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
            if step % SAVE_EVERY == 0 or step == steps:
                print(f"step {step}: loss {loss.item():.4f}")
                torch.save(
                    {name: part.state_dict() for name, part in parts.items()}, output / "part"
                )
                (output / "part").replace(output / f"step-{step:08}.pt")
