"""Large clips, and long videos read in order, beside the peers. Needs a GPU.

python benchmarks/make_collections.py FOOTAGE web
python benchmarks/shapes.py [part of a case's name ...]
"""

import itertools
import time
from functools import partial

import av
import peers
import torch
from harness import DATA, Peak, host_mib, linked, main
from real_data import files, rate_of

from dali_lifecycle import PipelineManager, VideoSet, VideoSource

FRAMES = 3600
LARGE, SMALL = (480, 832), (224, 224)
FOLDER = DATA / "long"


def join(path, originals, frames):
    """The packets of videos with the same settings, one after the other, so nothing is encoded."""
    with av.open(str(path), "w") as target:
        stream, count = None, 0
        for original in itertools.cycle(originals):
            with av.open(original) as source:
                video = source.streams.video[0]
                stream = stream or target.add_stream_from_template(video)
                shift = round(count / video.average_rate / video.time_base)
                for packet in (packet for packet in source.demux(video) if packet.size):
                    packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                    packet.stream, count = stream, count + 1
                    target.mux(packet)
            if count >= frames:
                return path


def prepare():
    """Two minutes of 720p, forty minutes of it, and a small video that has one key frame."""
    FOLDER.mkdir(exist_ok=True)
    web = VideoSet(files("web")[:24])
    same = [v.path for v in web if (v.height, v.width, v.fps) == (720, 1280, 30)]
    linked([join(FOLDER / "long.mp4", same, FRAMES)], FOLDER / "links", 64)
    join(FOLDER / "single.mp4", same, 20 * FRAMES)
    with av.open(same[0]) as source, av.open(str(FOLDER / "lone.mp4"), "w") as target:
        pictures = [frame.reformat(320, 180).to_ndarray() for frame in source.decode(video=0)]
        options = {"preset": "superfast", "g": "99999", "sc_threshold": "0"}
        stream = target.add_stream("libx264", 30, options, width=320, height=180)
        for picture in itertools.islice(itertools.cycle(pictures), 8000):
            target.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "yuv420p")))
        target.mux(stream.encode())
    return {name: videos(name)[0].frames for name in ("links", "single.mp4", "lone.mp4")}


def videos(name):
    path = FOLDER / name
    return VideoSet(sorted(map(str, path.iterdir())) if path.is_dir() else [str(path)])


def measured(clips, peak, seconds=2):
    """Of batches of clips. The cores are counted from the end of the warm-up."""
    frames = (batch.flatten(0, 1) for batch in clips)
    with peak:
        rate_of(frames, 0.1, 1.4)
        started, used = time.perf_counter(), time.process_time()
        rate = rate_of(frames, seconds, 0)
        cores = (time.process_time() - used) / (time.perf_counter() - started)
    return {"frames/s": rate, "MiB": peak.mib, "cores": round(cores, 1)}


def ours(source, device="cuda", seconds=2):
    with PipelineManager(device) as manager:
        loader = manager.add("data", source)
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        peak = Peak() if device == "cuda" else Peak(host_mib)
        result = measured((batch["video"] for batch in batches), peak, seconds)
        result["ceiling"] = loader.estimate().ceiling >> 20
    report = manager.reports[-1]
    return result | {k: round(busy / report.seconds, 2) for k, busy in report.busy_seconds.items()}


def text_to_video(device="cuda", seconds=2):
    source = VideoSource(
        videos("links"), frames=81, batch_size=1, shuffle=True, clips_per_video=20,
        resize=LARGE, dtype=torch.bfloat16,
    )  # fmt: skip
    return ours(source, device, seconds)


def in_order(name, **settings):
    return VideoSource(
        videos(name), frames=16, clip_step=16, batch_size=8, resize=SMALL, **settings
    )


def every_frame(name, **settings):
    return ours(in_order(name, **settings), seconds=3)


def lone_key_frame():
    """The seconds for each quarter of the video."""
    with PipelineManager() as manager:
        times = [time.perf_counter() for _ in manager.add("data", in_order("lone.mp4"))]
    ends = times[:: (len(times) - 1) // 4][:5]
    return [round(end - start, 3) for start, end in itertools.pairwise(ends)]


def random_clip(count, random):
    start = random.randint(0, count - 81)
    return list(range(start, start + 81))


def whole_stretch(keys, count, random):
    """From a key frame to the next, which is the peers' best case: they need keep no order."""
    return list(range(*random.choice(keys)))


def peer(name, size):
    collection = videos("links")
    keys = [pair for pair in itertools.pairwise(collection[0].key_frames) if pair[1] - pair[0] > 1]
    draw = random_clip if size == LARGE else partial(whole_stretch, keys)

    def finish(frames, random):
        frames = peers.resized(frames, size)
        return frames.bfloat16() if size == LARGE else frames

    read = partial(peers.spdl, size=size) if name == "SPDL" else peers.torchcodec_gpu
    return measured(read(collection, draw, finish, batch_size=1), Peak())


CASES = {
    "prepare": prepare,
    "text to video": text_to_video,
    "text to video, peer torchcodec": partial(peer, "torchcodec", LARGE),
    "text to video, peer SPDL": partial(peer, "SPDL", LARGE),
    "text to video, without a GPU": partial(text_to_video, "cpu", 3),
    "every frame, long videos": partial(every_frame, "links"),
    "every frame, a single video": partial(every_frame, "single.mp4"),
    "every frame, engines alone": partial(every_frame, "links", cpu_threads=0),
    "every frame, peer torchcodec": partial(peer, "torchcodec", SMALL),
    "every frame, peer SPDL": partial(peer, "SPDL", SMALL),
    "after a lone key frame": lone_key_frame,
}

if __name__ == "__main__":
    main(CASES)
