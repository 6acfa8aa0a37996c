"""The data and the model that the examples share."""

import sys
import tempfile
from pathlib import Path

import av
import torch
from torch import nn

from dali_lifecycle import PipelineManager, VideoSource
from dali_lifecycle.video.synthetic import make_clips

scratch = tempfile.TemporaryDirectory()


def sources(layout="CTHW"):
    """Training and validation clips from the folder on the command line, or from generated ones.

    Both come from the same videos, to keep the examples short.
    """
    folder = sys.argv[1] if len(sys.argv) > 1 else make_clips(scratch.name, per_class=4)
    clips = {"frames": 8, "stride": 2, "batch_size": 4, "resize": 72, "crop": 64, "layout": layout}
    clips |= {"dtype": torch.float32, "mean": 0.45, "std": 0.225}
    train = VideoSource(folder, shuffle=True, clips_per_video=2, crop_mode="random", **clips)
    return train, VideoSource(folder, **clips)


def captioned_videos(folder, images=False, damaged=False):
    """A table of generated videos in three shapes, perhaps with images or with a damaged video."""
    paths = []
    for number, size in enumerate([(64, 112), (96, 96), (144, 80)]):
        made = make_clips(Path(folder, str(number)), 1, 24 + 18 * number, size)
        paths += sorted(made.glob("*/*.mp4"))
    rows = [f"{path.relative_to(folder)},A square moves {path.parent.name}." for path in paths]
    for path in paths if images else ():
        save_first_frame(path, path.with_suffix(".png"))
        rows.append(f"{path.with_suffix('.png').relative_to(folder)},A square.")
    if damaged:
        spoil_frames(paths[5])
    Path(folder, "captions.csv").write_text("\n".join(["path,caption", *rows]))
    return Path(folder, "captions.csv")


def save_first_frame(video, image):
    with av.open(video) as source, av.open(image, "w", format="image2pipe") as target:
        frame = next(source.decode(video=0))
        stream = target.add_stream("png", width=frame.width, height=frame.height, pix_fmt="rgb24")
        target.mux(stream.encode(frame) + stream.encode())


def spoil_frames(video):
    """Zero its second frame's data. The file still opens."""
    with av.open(video) as file:
        start, size = [(packet.pos, packet.size) for packet in file.demux()][1]
    with open(video, "r+b") as file:
        file.seek(start)
        file.write(bytes(size))


def small_model(classes):
    return nn.Sequential(
        nn.Conv3d(3, 16, 3, stride=(1, 2, 2)),
        nn.ReLU(),
        nn.AdaptiveAvgPool3d(1),
        nn.Flatten(),
        nn.Linear(16, classes),
    )


def train_with_checkpoints(model, source, folder, epochs=2):
    """`model(batch)` gives the loss. Each step is saved, and a new run goes on from the last."""
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    optimiser = torch.optim.Adam(model.parameters())
    folder.mkdir(parents=True, exist_ok=True)
    with PipelineManager(seed=0) as manager:
        train = manager.add("train", source)
        parts = {"model": model, "optimiser": optimiser, "data": manager}
        if saved := sorted(folder.glob("step-*.pt")):
            for name, state in torch.load(saved[-1], weights_only=True).items():
                parts[name].load_state_dict(state)
        for epoch in range(train.epoch, epochs):
            train.set_epoch(epoch)
            for step, batch in enumerate(train, epoch * len(train) + train.position + 1):
                optimiser.zero_grad()
                (loss := model(batch)).backward()
                optimiser.step()
                print(f"step {step}: loss {loss.item():.4f}")
                states = {name: part.state_dict() for name, part in parts.items()}
                torch.save(states, folder / "step.part")
                (folder / "step.part").replace(folder / f"step-{step:08}.pt")
