"""VideoSource beside one raw DALI pipeline and PyNvVideoCodec. Needs a GPU.

python benchmarks/video.py [part of a case's name ...]
"""

import ctypes
import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from harness import SIZES, Peak, collection, frames_per_second, host_mib, main
from nvidia.dali import fn, pipeline_def
from nvidia.dali.plugin.pytorch import DALIGenericIterator

from dali_lifecycle import PipelineManager, VideoSource

EVERY_CLIP = {"frames": 16, "batch_size": 8, "clip_step": 16, "resize": (224, 224)}
ONE_CLIP = {"frames": 16, "batch_size": 8, "shuffle": True, "resize": 256, "crop": 224}
STEP_SECONDS = 0.05
RAW_SECONDS = 20
"""At 720p that is 80 batches. Over a dozen, the rate varies by 15% from run to run."""


@pipeline_def(batch_size=8, num_threads=4, device_id=0)
def raw_pipeline(files, shuffle, crop=False):
    frames = fn.readers.video(
        device="gpu",
        filenames=files,
        sequence_length=16,
        random_shuffle=shuffle,
        file_list_include_preceding_frame=False,
    )
    if crop:
        return fn.crop(fn.resize(frames, resize_shorter=256), crop=(224, 224))
    return fn.resize(frames, size=(224, 224))


def raw_batches(size, count, shuffle, crop=False):
    return DALIGenericIterator(raw_pipeline(collection(size, count), shuffle, crop), ["video"])


def raw(size, count, shuffle, crop=False):
    """Its start is left out, which favours it."""
    with Peak() as peak:
        batches = raw_batches(size, count, shuffle, crop)
        rate = frames_per_second(batches, lambda batch: 8 * 16, RAW_SECONDS)
    return {"frames/s": rate, "MiB": peak.mib}


def raw_epoch(size, count):
    """As many clips as a managed epoch of one clip each, with the build and the teardown."""
    collection(size, count)
    started = time.perf_counter()
    batches = sum(1 for _ in itertools.islice(raw_batches(size, count, True, True), count // 8))
    return {"frames/s": round(8 * 16 * batches / (time.perf_counter() - started))}


def managed(files, epochs=2, **settings):
    """Whole epochs, each with its build and its teardown."""
    source = VideoSource(files, **settings)
    with PipelineManager() as manager, Peak() as peak:
        manager.add("data", source)
        started, frames = time.perf_counter(), 0
        for _ in range(epochs):
            with manager.session("data") as loader:
                for batch in loader:
                    frames += 16 * len(batch["video"])
        rate = frames / (time.perf_counter() - started)
    return {"frames/s": round(rate), "MiB": peak.mib, "last epoch": str(manager.reports[-1])}


def every_clip(size, count, shuffle, epochs=2, bt709=False):
    return managed(collection(size, count, bt709), epochs, shuffle=shuffle, **EVERY_CLIP)


def mixed_sizes():
    """Half of the videos have one size, and the rest are spread over 15 more."""
    groups = [collection((256, 340 + 8 * number), 40 if number else 600) for number in range(16)]
    return managed(list(itertools.chain(*groups)), 1, **ONE_CLIP)


def pynvvideocodec(size, count, seconds=3.0):
    """14 threads, each with one decoder that it points at file after file."""
    import PyNvVideoCodec as nvc

    files = collection(size, count)
    height, width = SIZES[size]
    streams, context = [torch.cuda.Stream() for _ in range(14)], ctypes.c_void_p()
    ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context))

    def work(seed, decoder, stream):
        torch.cuda.set_stream(stream)
        stream.synchronize()  # Makes the context current on this thread.
        draw = random.Random(seed)
        started, frames = time.perf_counter(), 0
        while time.perf_counter() - started < seconds:
            decoder.reconfigure_decoder(draw.choice(files))
            start = 16 * draw.randrange(18)
            decoded = decoder.get_batch_frames_by_index(list(range(start, start + 16)))
            clip = torch.stack([torch.from_dlpack(frame) for frame in decoded])
            torch.nn.functional.interpolate(clip.half(), (224, 224), mode="bilinear").byte()
            frames += 16
        return frames / (time.perf_counter() - started)

    with Peak() as peak, ThreadPoolExecutor(14) as threads:
        decoders = [
            nvc.SimpleDecoder(
                files[0],
                cuda_context=context.value,
                cuda_stream=stream.cuda_stream,
                max_width=-(-width // 16) * 16,
                max_height=-(-height // 16) * 16,
                output_color_type=nvc.OutputColorType.RGBP,
            )
            for stream in streams
        ]
        for decoder in decoders:
            decoder.get_batch_frames_by_index([0])
        rate = sum(threads.map(work, range(14), decoders, streams))
    return {"frames/s": round(rate), "MiB": peak.mib}


def raw_switch(count):
    collection("256p", count)
    with Peak(host_mib) as peak:
        started = time.perf_counter()
        next(raw_batches("256p", count, True))
        seconds = time.perf_counter() - started
    return {"seconds": round(seconds, 2), "host MiB": peak.mib}


def switch(count):
    """From a live loader to the first batch of a large one, the teardown included."""
    with PipelineManager() as manager:
        manager.add("small", VideoSource(collection("256p", 64), shuffle=True, **EVERY_CLIP))
        manager.add("large", VideoSource(collection("256p", count), shuffle=True, **EVERY_CLIP))
        before = host_mib()
        for _ in range(20):
            manager.run("small")
        with Peak(host_mib) as peak:
            small = host_mib() - before
            started = time.perf_counter()
            manager.run("large")
            torch.cuda.synchronize()
            seconds = time.perf_counter() - started
            for _ in range(20):
                manager.run("large")
    return {"seconds": round(seconds, 2), "host MiB": peak.mib, "host MiB before": round(small)}


def waiting(batches, count):
    """The share of the time that is not the step: matrix products for 50 ms, then a sync."""
    matrix = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)

    def step():
        started = time.perf_counter()
        while time.perf_counter() - started < STEP_SECONDS:
            for _ in range(8):
                matrix @ matrix
            torch.cuda.current_stream().synchronize()
        return time.perf_counter() - started

    step()
    started = time.perf_counter()
    busy = sum(step() for _ in itertools.islice(batches(), count))
    return {"waiting %": round(100 * (1 - busy / (time.perf_counter() - started)), 1)}


def managed_waiting():
    source = VideoSource(collection("720p", 128), shuffle=True, **EVERY_CLIP)
    manager = PipelineManager()

    def epoch():
        with manager.session("data") as loader:
            yield from loader

    manager.add("data", source)
    return waiting(epoch, None)


CASES = {
    "shuffled 720p, raw": partial(raw, "720p", 128, True),
    "shuffled 720p, managed": partial(every_clip, "720p", 128, True, 1),
    "shuffled 720p BT.709, managed": partial(every_clip, "720p", 128, True, 1, bt709=True),
    "shuffled 256p, raw": partial(raw, "256p", 224, True),
    "shuffled 256p, PyNvVideoCodec": partial(pynvvideocodec, "256p", 224),
    "shuffled 256p, managed": partial(every_clip, "256p", 224, True),
    "in order 720p, raw": partial(raw, "720p", 128, False),
    "in order 720p, managed": partial(every_clip, "720p", 128, False),
    "one clip each 256p, raw": partial(raw, "256p", 2000, True, crop=True),
    "one clip each 256p, managed": lambda: managed(collection("256p", 2000), **ONE_CLIP),
    "one clip each 256p, raw epoch": partial(raw_epoch, "256p", 2000),
    "one clip each of 12,000, managed": lambda: managed(collection("256p", 12_000), 1, **ONE_CLIP),
    "one clip each 720p, raw": partial(raw, "720p", 2000, True, crop=True),
    "one clip each 720p, managed": lambda: managed(collection("720p", 2000), 1, **ONE_CLIP),
    "16 frame sizes, managed": mixed_sizes,
    "switch to 20,000, raw": partial(raw_switch, 20_000),
    "switch to 20,000, managed": partial(switch, 20_000),
    "switch to 200,000, managed": partial(switch, 200_000),
    "50 ms step, raw": lambda: waiting(partial(raw_batches, "720p", 128, True), 12),
    "50 ms step, managed": managed_waiting,
}

if __name__ == "__main__":
    main(CASES)
