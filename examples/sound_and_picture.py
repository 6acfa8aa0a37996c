"""Sound and picture together: a model learns which second of sound belongs to which clip.

python examples/sound_and_picture.py [VIDEOS [CHECKPOINTS]]

Run again with the same CHECKPOINTS, it goes on exactly from the last one.
"""

import sys
from pathlib import Path

import av
import numpy as np
import torch
from common import scratch, small_model, train_with_checkpoints
from torch import nn

from dali_lifecycle import Audio, Clip, ClipSource, VideoSet

FRAMES, SECONDS, WIDTH = 8, 1.0, 16


def make_videos(folder):
    """Each shows a light that blinks at its own pace, and hums while that is on."""
    for number in range(12):
        with av.open(f"{folder}/{number:02}.mp4", "w") as file:
            video = file.add_stream("libx264", 25, width=96, height=64)
            audio = file.add_stream("aac", 48000, layout="mono")
            for index in range(50):
                lit = index // (2 + number) % 2
                picture = np.full((64, 96, 3), 30 + 200 * lit, np.uint8)
                file.mux(video.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
                hum = lit * np.sin(np.arange(1920, dtype=np.float32) * 2 * np.pi / 96) / 2
                frame = av.AudioFrame.from_ndarray(hum[None], "fltp", "mono")
                frame.sample_rate, frame.pts = 48000, 1920 * index
                file.mux(audio.encode(frame))
            file.mux(video.encode() + audio.encode())
    return folder


def sample(video, rng):
    span = min(video.frames, round(SECONDS * video.fps))
    first = rng.integers(video.frames - span + 1)
    return {
        "video": Clip(video, first + np.arange(FRAMES) * span // FRAMES, size=(32, 48)),
        "sound": Audio(video, video.time_of(first), SECONDS, rate=16000),
    }


class Matcher(nn.Module):
    def __init__(self):
        super().__init__()
        self.see = small_model(WIDTH)
        self.hear = nn.Sequential(
            nn.Conv1d(1, WIDTH, 400, stride=160), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten()
        )

    def forward(self, batch):
        """The contrastive loss: each clip should pick its own sound from the batch's."""
        scores = self.see(batch["video"]) @ self.hear(batch["sound"]).T
        return nn.functional.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


videos = VideoSet(sys.argv[1] if len(sys.argv) > 1 else make_videos(scratch.name))
source = ClipSource(
    [video for video in videos if video.has_audio],
    sample,
    batch_size=4,
    shuffle=True,
    dtype=torch.float32,
    layout="CTHW",
)
torch.manual_seed(0)
model = Matcher()
train_with_checkpoints(model, source, Path(sys.argv[2] if len(sys.argv) > 2 else scratch.name))
