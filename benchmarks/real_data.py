"""VideoSource and ClipSource beside their peers, on collections like real data sets. Needs a GPU.

python benchmarks/make_collections.py FOOTAGE
python benchmarks/real_data.py [part of a case's name ...]
"""

import itertools
import math
import os
import time
from contextlib import closing
from functools import partial

import peers
import torch
from harness import DATA, Peak, linked, main

from dali_lifecycle import Clip, ClipSource, PipelineManager, VideoSet, VideoSource

PATHS = 8000
"""Links make each collection so long that no path is read twice in a case."""
SECONDS = 3
CLIPS = {
    "kinetics": {"frames": 16, "stride": 4},
    "web": {"frames": 16, "stride": 4},
    "ssv2": {"frames": 16, "stride": "spread"},
    "ucf": {"frames": 16, "stride": 4},
    "robot": {"frames": 4, "stride": 1},
}
FRAMING = {"resize": 256, "crop": 224, "crop_mode": "random"}
BUCKETS = {"wide": (192, 336), "square": (224, 288), "tall": (336, 192)}


def files(name):
    originals = sorted((DATA / name).glob("*.*"))
    if not originals:
        raise SystemExit("Run benchmarks/make_collections.py first.")
    return linked(originals, DATA / f"{name}-links", PATHS)


def prepare():
    return {name: len(files(name)) for name in CLIPS}


def draw(name, count, random):
    """The frames of one clip, drawn as VideoSource draws them."""
    frames, stride = CLIPS[name].values()
    if stride == "spread":
        return [
            random.randrange(count * n // frames, count * (n + 1) // frames) for n in range(frames)
        ]
    start = random.randint(0, count - (frames - 1) * stride - 1)
    return list(range(start, start + frames * stride, stride))


def rate_of(batches, seconds=SECONDS, warm_up=1.5):
    """Samples a second, once decoders are made and queues are empty."""
    next(batches)
    for span in (warm_up, seconds):
        started, count = time.perf_counter(), 0
        while time.perf_counter() - started < span:
            count += len(next(batches))
        if torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()
    return round(count / (time.perf_counter() - started))


def steady(batches, seconds=SECONDS, warm_up=1.5):
    """That rate, and the peak of memory from the start."""
    with Peak() as peak:
        rate = rate_of(batches, seconds, warm_up)
    return {"clips/s": rate, "MiB": peak.mib}


def endless(source, key="video"):
    with PipelineManager() as manager:
        loader = manager.add("data", source)
        for batch in itertools.chain.from_iterable(itertools.repeat(loader)):
            yield batch[key]


def video_source(name, **settings):
    return VideoSource(
        files(name), batch_size=8, shuffle=True, **CLIPS[name], **FRAMING, **settings
    )


def ours(name):
    return steady(endless(video_source(name)))


def peer(read, name, *finish):
    # CPU workers start slowly, and each has two batches ready when the first is taken.
    warm_up = 3 if read is peers.torchcodec_cpu else 2
    return steady(read(VideoSet(files(name)), partial(draw, name), *finish), warm_up=warm_up)


def trainer(width=384):
    """A step of VideoMAE in bfloat16. Its small model is 384 wide, and its base model 768."""
    from transformers import VideoMAEConfig, VideoMAEForVideoClassification

    config = VideoMAEConfig(
        hidden_size=width, num_attention_heads=width // 64, intermediate_size=4 * width,
        num_labels=400,
    )  # fmt: skip
    model = VideoMAEForVideoClassification(config).cuda().train()
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)
    labels = torch.zeros(8, dtype=torch.long, device="cuda")

    def step(video):
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(pixel_values=video / 255, labels=labels).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return video

    return step


def training(threads):
    """The model's pace alone and fed, in turn. Memory is not sampled, as that would slow it.

    The model casts a table on the CPU in each step, so torch's `threads` matter.
    """
    torch.set_num_threads(threads)
    step = trainer()
    batch = torch.zeros(8, 16, 3, 224, 224, dtype=torch.uint8, device="cuda")
    alone = [rate_of(map(step, itertools.repeat(batch)), 2, 1.5)]
    rates = {}
    for name in ("kinetics", "ssv2", "web"):
        with closing(endless(video_source(name))) as batches:
            fed = rate_of(map(step, batches), 4)
        alone.append(rate_of(map(step, itertools.repeat(batch)), 2, 0.5))
        rates[name] = {"clips/s": fed, "share": round(2 * fed / sum(alone[-2:]), 2)}
    return {"alone": alone, **rates}


def on_four_cores(case):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:4])
    return case()


def random_crop(video, rng, frames):
    side = min(video.height, video.width) * 224 // 256
    box = rng.integers(video.height - side + 1), rng.integers(video.width - side + 1), side, side
    return Clip(video, frames, box=box, size=(224, 224))


def strided(video, rng):
    start = rng.integers(video.frames - 60)
    return range(start, start + 61, 4)


def crops(count):
    def sample(video, rng):
        frames = strided(video, rng)
        views = {f"view {n}": random_crop(video, rng, frames) for n in range(count)}
        return {**views, "label": video.label}

    source = ClipSource(VideoSet(files("kinetics")), sample, batch_size=8, shuffle=True)
    return steady(endless(source, "view 0"))


def bucket_size(height, width):
    return BUCKETS["wide" if width > 1.5 * height else "tall" if height > width else "square"]


def captions():
    def sample(video, rng):
        clip = Clip(video, strided(video, rng), size=bucket_size(video.height, video.width))
        return {"video": clip, "caption": video.columns["caption"]}

    rows = [{"file": path, "text": f"The video {path}."} for path in files("web")]
    videos = VideoSet(rows, columns={"path": "file", "caption": "text"})
    bucket = lambda video: bucket_size(video.height, video.width)  # noqa: E731
    return steady(endless(ClipSource(videos, sample, batch_size=8, shuffle=True, bucket=bucket)))


def own_shape(video, most_pixels):
    scale = min(1, math.sqrt(most_pixels / (video.height * video.width)))
    return round(video.height * scale), round(video.width * scale)


def pack(samples):
    clips = [sample["video"] for sample in samples]
    return {
        "pixels": torch.cat([clip.flatten() for clip in clips]),
        "shapes": torch.tensor([clip.shape for clip in clips]),
    }


def own_shapes(most_pixels, collate):
    """web at each video's own shape or, without `collate`, at a square with as many pixels."""
    videos = VideoSet(files("web"))
    pixels = [math.prod(own_shape(video, most_pixels)) for video in videos]
    side = round(math.sqrt(sum(pixels) / len(pixels)))

    def sample(video, rng):
        size = own_shape(video, most_pixels) if collate else side
        return {"video": Clip(video, strided(video, rng), size=size)}

    source = ClipSource(videos, sample, batch_size=8, shuffle=True, collate=collate)
    return steady(endless(source, "shapes" if collate else "video"))


def to_bucket(frames, random):
    return peers.resized(frames, bucket_size(*frames.shape[-2:]))


PEERS = {
    "PyNvVideoCodec": peers.pynvvideocodec,
    "torchcodec GPU": peers.torchcodec_gpu,
    "torchcodec CPU": peers.torchcodec_cpu,
}
CASES = {"prepare": prepare}
for name in CLIPS:
    CASES[f"{name}, VideoSource"] = partial(ours, name)
    CASES |= {f"{name}, {title}": partial(peer, read, name) for title, read in PEERS.items()}
for name in ("kinetics", "web"):
    CASES[f"{name}, SPDL"] = partial(
        peer, partial(peers.spdl, size=(256, 256)), name, peers.crop_224
    )
CASES |= {
    name.replace("kinetics", "four cores"): partial(on_four_cores, case)
    for name, case in CASES.items()
    if name.startswith("kinetics")
}
CASES |= {
    "VideoMAE, one thread as under torchrun": partial(training, 1),
    "VideoMAE, torch's default threads": partial(training, torch.get_num_threads()),
    "one crop, ClipSource": partial(crops, 1),
    "two crops, ClipSource": partial(crops, 2),
    "own shapes, full size, collate": partial(own_shapes, math.inf, pack),
    "own shapes, full size, reference": partial(own_shapes, math.inf, None),
    "own shapes, up to 448 x 448, collate": partial(own_shapes, 448 * 448, pack),
    "own shapes, up to 448 x 448, reference": partial(own_shapes, 448 * 448, None),
    "captions, ClipSource": captions,
    "captions, torchcodec GPU": partial(peer, peers.torchcodec_gpu, "web", to_bucket),
}

if __name__ == "__main__":
    main(CASES)
