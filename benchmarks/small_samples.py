"""Batches of 256 small samples, where the Python for each sample is the limit. Needs a GPU.

python benchmarks/make_collections.py FOOTAGE kinetics
python benchmarks/small_samples.py [part of a case's name ...]
"""

import itertools
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import av
import peers
from harness import DATA, linked, main
from nvidia.dali import fn, pipeline_def
from real_data import FRAMING, rate_of

from dali_lifecycle import Clip, ClipSource, PipelineManager, VideoSet, VideoSource

BATCH_SIZE = 256
ORIGINALS = 16
PATHS = 8000
LAPS = 20
"""An epoch takes each file so often, so that none ends within a case."""
SECONDS, WARM_UP = 2, 1


def encode(number, footage):
    """Four JPEG images of about ImageNet's size, and a video with a key frame every 2."""
    with av.open(str(footage)) as file:
        frames = list(itertools.islice(file.decode(video=0), 100))
    for n, frame in enumerate(frames[::25]):
        image = frame.to_image(width=500, height=330 + 4 * number + n)
        image.save(DATA / "jpeg" / f"{number}-{n}.jpg", quality=90)
    with av.open(str(DATA / "pairs" / f"{number}.mp4"), "w") as file:
        stream = file.add_stream("libx264", 30, {"preset": "veryfast", "g": "2"})
        stream.width = stream.height = 256
        for frame in frames:
            planes = frame.to_ndarray(width=256, height=256, format="yuv420p")
            file.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")))
        file.mux(stream.encode())


def files(name):
    return linked(sorted((DATA / name).iterdir()), DATA / f"{name}-links", PATHS)


def prepare():
    if not (footage := sorted((DATA / "kinetics").glob("*.mp4"))[:ORIGINALS]):
        raise SystemExit("Run benchmarks/make_collections.py first.")
    for name in ("jpeg", "pairs"):
        (DATA / name).mkdir(exist_ok=True)
    with ProcessPoolExecutor() as pool:
        list(pool.map(encode, itertools.count(), footage))
    return {name: len(files(name)) for name in ("jpeg", "pairs")}


def cpu_seconds():
    """Of the process, and of its Python threads by name."""
    seconds = Counter(process=time.process_time())
    for thread in threading.enumerate():
        seconds[thread.name] += time.clock_gettime(time.pthread_getcpuclockid(thread.ident))
    return seconds


def ours(source):
    with PipelineManager() as manager:
        loader = manager.add("data", source)
        batches = (batch["video"] for batch in loader)
        rate_of(batches, WARM_UP, 0)
        before, started = cpu_seconds(), time.perf_counter()
        rate = rate_of(batches, SECONDS, 0)
        used, seconds = cpu_seconds() - before, time.perf_counter() - started
        threads = Counter(thread.name for thread in threading.enumerate())
    report = manager.reports[-1]
    return {
        "samples/s": rate,
        "cores busy": round(used.pop("process") / seconds, 1),
        "CPU us a sample": {name: round(1e6 * s / seconds / rate) for name, s in used.items()},
        "readers": threads["dali-lifecycle read"],
        "busy": {stage: round(s / report.seconds, 2) for stage, s in report.busy_seconds.items()},
    }


def video_source(name, **settings):
    common = {"batch_size": BATCH_SIZE, "shuffle": True, "clips_per_video": LAPS}
    return ours(VideoSource(files(name), **common, **settings))


def pair(video, rng):
    start = rng.integers(video.frames - 1)
    return {"video": Clip(video, [start, start + 1]), "label": video.label}


def clip_source():
    videos = list(VideoSet(files("pairs"))) * LAPS
    return ours(ClipSource(videos, pair, batch_size=BATCH_SIZE, shuffle=True))


def peer(read):
    def draw(count, random):
        return [start := random.randrange(count - 1), start + 1]

    batches = read(VideoSet(files("pairs")), draw, lambda frames, random: frames)
    return {"samples/s": rate_of(batches, SECONDS, WARM_UP)}


def dali_images(device="mixed"):
    @pipeline_def(batch_size=BATCH_SIZE, num_threads=peers.THREADS)
    def images():
        jpegs, _ = fn.readers.file(files=files("jpeg"), random_shuffle=True)
        resized = fn.resize(fn.decoders.image(jpegs, device=device), resize_shorter=256)
        across, down = (fn.random.uniform(range=(0, 1)) for _ in range(2))
        return fn.crop(resized, crop=(224, 224), crop_pos_x=across, crop_pos_y=down)

    pipeline = images(device_id=0 if device == "mixed" else None)
    pipeline.build()
    batches = (pipeline.run()[0] for _ in itertools.count())
    return {"samples/s": rate_of(batches, SECONDS, WARM_UP)}


CASES = {
    "prepare": prepare,
    "JPEG, VideoSource": partial(video_source, "jpeg", frames=1, **FRAMING),
    "JPEG, peer DALI": dali_images,
    "two frames, VideoSource": partial(video_source, "pairs", frames=2),
    "two frames, ClipSource": clip_source,
    "two frames, peer torchcodec GPU": partial(peer, peers.torchcodec_gpu),
    "two frames, peer SPDL": partial(peer, partial(peers.spdl, size=(256, 256))),
}

if __name__ == "__main__":
    main(CASES)
