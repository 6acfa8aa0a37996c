"""`dali-lifecycle demo`."""

import math
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from ..errors import ConfigurationError
from ..loader import Loader
from ..manager import PipelineManager
from ..plots import MemoryTimeline, new_figure
from ..video.index.video import Video
from ..video.index.videoset import VideoSet
from ..video.source import VideoSource
from ..video.synthetic import make_clips

CLIPS: dict[str, Any] = {"frames": 8, "stride": 2, "batch_size": 8, "resize": 72, "crop": 64}
PIXELS: dict[str, Any] = {"dtype": torch.float32, "mean": 0.45, "std": 0.225, "layout": "CTHW"}
TRAINING_CLIPS, VALIDATION_CLIPS = 192, 48
"""The least that an epoch should have, however few the videos."""


def run(videos: str | None, epochs: int, plot: Path | None, listing: dict[str, Any]) -> bool:
    if plot is not None:  # It is checked now, so that no training is wasted.
        kinds = new_figure(1, 1).canvas.get_supported_filetypes()
        if plot.suffix[1:].lower() not in kinds or not plot.parent.is_dir():
            raise ConfigurationError(
                f"--plot needs a .png, .svg or .pdf in a folder that exists: {plot}"
            )
    with ExitStack() as stack:
        if videos is None:
            videos = str(make_clips(stack.enter_context(tempfile.TemporaryDirectory())))
        found = VideoSet(videos, skip_bad=True, **listing)
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        manager = stack.enter_context(PipelineManager(device))
        classes = _add_loaders(manager, found)
        if device.type == "cuda":
            print(f"Decoding and training on {torch.cuda.get_device_name()}.")
        else:
            print("No GPU: DALI and the model run on the CPU, so there is no GPU memory to report.")
        timeline = stack.enter_context(MemoryTimeline(manager)) if plot is not None else None

        print(f"Peeked at a clip of shape {tuple(manager.peek_sample('train')['video'].shape)}.")
        print(f"  {manager.reports[-1]}")
        torch.manual_seed(0)
        model = _model(classes).to(device)
        optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
        for epoch in range(1, epochs + 1):
            with manager.session("train") as train:
                loss, _ = _run_pass(model.train(), train, optimiser)
            with manager.session("val") as val, torch.no_grad():
                _, accuracy = _run_pass(model.eval(), val, None)
            print(f"Epoch {epoch}: loss {loss:.3f}, validation accuracy {accuracy:.0%}")
            print(*(f"  {report}" for report in manager.reports[-2:]), sep="\n")
    if timeline is not None:
        timeline.plot(plot)
        print(f"Saved the timeline to {plot}.")
    return True


def _add_loaders(manager: PipelineManager, videos: Sequence[Video]) -> int:
    """Split the videos, or with few of them each video's time. Returns the number of classes."""
    labels = {video.label for video in videos if isinstance(video.label, int)}
    labelled = len(labels) > 1 and min(labels) >= 0
    if len(videos) >= 8:
        train, val = [video for i, video in enumerate(videos) if i % 4], list(videos[::4])
    else:
        cuts = [(video, video.end - len(video.segment) // 4) for video in videos]
        train = [replace(video, end=max(video.first + 1, cut)) for video, cut in cuts]
        val = [replace(video, first=min(video.end - 1, cut)) for video, cut in cuts]
    for name, part, clips in (("train", train, TRAINING_CLIPS), ("val", val, VALIDATION_CLIPS)):
        order: dict[str, Any] = {"shuffle": True, "crop_mode": "random"} if name == "train" else {}
        each = math.ceil(clips / len(part))
        source = VideoSource(part, clips_per_video=each, skip_bad=True, **order, **CLIPS, **PIXELS)
        manager.add(name, source, transform=None if labelled else _flip_some)
    task = f"tell {len(labels)} classes apart" if labelled else "tell if a clip is upside down"
    print(f"{len(videos)} video{'s' * (len(videos) > 1)}; the model learns to {task}.")
    return max(labels) + 1 if labelled else 2


def _flip_some(batch: dict[str, torch.Tensor], generator: torch.Generator) -> dict[str, Any]:
    video = batch["video"]
    label = torch.randint(2, (len(video),), generator=generator).to(video.device)
    video = torch.where(label.bool().view(-1, 1, 1, 1, 1), video.flip(3), video)
    return {**batch, "video": video, "label": label}


def _model(classes: int) -> nn.Module:
    first, second = nn.Conv3d(3, 16, 3, (1, 2, 2)), nn.Conv3d(16, 32, 3, (1, 2, 2))
    head = nn.AdaptiveMaxPool3d(1), nn.Flatten(), nn.Linear(32, classes)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), *head)


def _run_pass(
    model: nn.Module, loader: Loader, optimiser: torch.optim.Optimizer | None
) -> tuple[float, float]:
    """The mean loss and the accuracy."""
    total = right = 0.0
    for batch in tqdm(loader, loader.name, leave=False, unit="batch"):
        logits = model(batch["video"])
        loss = nn.functional.cross_entropy(logits, batch["label"])
        if optimiser is not None:
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        total += loss.item() * len(logits)
        right += (logits.argmax(1) == batch["label"]).sum().item()
    return total / loader.num_samples, right / loader.num_samples
