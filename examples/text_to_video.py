"""Text to video on Accelerate, with images and videos in buckets of different batch sizes.

python examples/text_to_video.py [TABLE [OUTPUT]]
accelerate launch examples/text_to_video.py TABLE OUTPUT

TABLE has the columns `path` and `caption`, and its paths name videos and images. Run it again with
the same OUTPUT, and it goes on from the last checkpoint.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from common import captioned_videos, scratch
from torch import nn

from dali_lifecycle import Clip, ClipSource, PipelineManager, VideoSet
from dali_lifecycle.accelerate import prepare

EPOCHS, SAVE_EVERY = 2, 2
SIZES = [(24, 40), (32, 32), (40, 24)]
BATCH_SIZES = {1: 4, 9: 2}
"""By a clip's frames. An image is a video of one frame."""


def bucket(video):
    """The most frames that it has, and the size of the nearest shape."""
    frames = max(count for count in BATCH_SIZES if count <= video.frames)
    size = min(SIZES, key=lambda size: abs(np.log(size[0] / size[1] * video.width / video.height)))
    return frames, size


def sample(video, rng):
    frames, size = bucket(video)
    scale = min(video.height / size[0], video.width / size[1])
    height, width = size[0] * scale, size[1] * scale
    box = (video.height - height) / 2, (video.width - width) / 2, height, width
    start = rng.integers(video.frames - frames + 1)
    clip = Clip(video, range(start, start + frames), box=box, size=size)
    text = video.columns["caption"].encode()[:32].ljust(32)
    return {"video": clip, "text": torch.tensor(list(text))}


class Denoiser(nn.Module):
    """Stands in for a diffusion transformer, with its text encoder and its autoencoder."""

    def __init__(self, width=16):
        super().__init__()
        self.text, self.time = nn.EmbeddingBag(256, width), nn.Linear(1, width)
        self.first, self.last = nn.Conv3d(3, width, 3, padding=1), nn.Conv3d(width, 3, 1)

    def forward(self, noisy, time, text):
        condition = self.text(text) + self.time(time[:, None])
        return self.last(nn.functional.silu(self.first(noisy) + condition[..., None, None, None]))


def flow_matching_loss(model, batch):
    video = batch["video"]
    noise, time = torch.randn_like(video), torch.rand(len(video), device=video.device)
    velocity = model(video.lerp(noise, time.view(-1, 1, 1, 1, 1)), time, batch["text"])
    losses = (velocity - (noise - video)).square().flatten(1).mean(1)
    return (losses * batch["valid"]).mean()


table = sys.argv[1] if len(sys.argv) > 1 else captioned_videos(scratch.name, images=True)
output = Path(sys.argv[2] if len(sys.argv) > 2 else scratch.name)
source = ClipSource(
    VideoSet(table, columns={"path": "path", "caption": "caption"}), sample,
    bucket=bucket, batch_size=lambda key: BATCH_SIZES[key[0]], shuffle=True,
    dtype=torch.float32, mean=0.5, std=0.5, layout="CTHW",
)  # fmt: skip

accelerator = Accelerator(gradient_accumulation_steps=2)
set_seed(0, device_specific=True)
model = Denoiser()
model, optimiser = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 3e-3))

with PipelineManager(seed=0) as manager:
    batches, step = prepare(accelerator, manager.add("train", source)), 0
    if saved := [int(folder.suffix[1:]) for folder in output.glob("step.*")]:
        step = max(saved)
        accelerator.load_state(output / f"step.{step}")
    for epoch in range(batches.iteration, EPOCHS):
        for batch in batches:
            with accelerator.accumulate(model):
                loss = flow_matching_loss(model, batch)
                accelerator.backward(loss)
                optimiser.step()
                optimiser.zero_grad()
            accelerator.print(f"epoch {epoch}: {tuple(batch['video'].shape)}, loss {loss:.4f}")
            # A checkpoint holds no gradients, so save only when the optimiser has used them.
            step += accelerator.sync_gradients
            if accelerator.sync_gradients and step % SAVE_EVERY == 0:
                accelerator.save_state(output / f"step.{step}")
accelerator.print(*manager.reports, sep="\n")
accelerator.end_training()
