"""Five collections with the formats of well-known data sets, encoded from footage of your own.

python benchmarks/make_collections.py FOOTAGE [NAME ...]

The mixes of sizes and rates follow the data sets' descriptions, and were not counted from them.
Every file is an encode of its own. They go where the benchmarks look: to BENCHMARK_DATA.
"""

import functools
import itertools
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from fractions import Fraction
from pathlib import Path
from random import Random

import av

DATA = Path(os.environ.get("BENCHMARK_DATA", Path(tempfile.gettempdir(), "dali-lifecycle-bench")))
NTSC = Fraction(30000, 1001)

ENCODERS = {
    "web": ("mp4", "libx264", {"preset": "veryfast", "crf": "26", "g": "150"}),
    "robot": ("mp4", "libsvtav1", {"preset": "12", "crf": "30", "g": "2", "svtav1-params": "lp=2"}),
    "kinetics": ("mp4", "libx264", {"preset": "fast"}),
    "ssv2": ("webm", "libvpx-vp9", {"deadline": "realtime", "cpu-used": "8", "b": "300k"}),
    "ucf": ("avi", "mpeg4", {"g": "12", "bf": "2", "b": "600k"}),
}


def shapes(name):
    """Each file's width, height, rate and seconds."""
    random, rates, seconds = Random(0), [30], (10, 10)
    if name == "kinetics":
        counts = {(454, 256): 44, (456, 256): 8, (342, 256): 14, (256, 454): 8}
        others = [(width, 256) for width in random.sample(range(256, 620, 2), 16)]
        others += [(256, height) for height in random.sample(range(300, 460, 2), 6)]
        rates = [30] * 8 + [NTSC] * 7 + [25, 25, 25, 24, 15]
    elif name == "web":
        counts = {(1920, 1080): 3, (1280, 720): 12, (640, 360): 2}
        others = [
            (720, 1280),
            (960, 720),
            (406, 720),
            (854, 480),
            (640, 480),
            (480, 360),
            (320, 240),
        ]
        rates = [30, 30, NTSC, NTSC, 25, 24]
    elif name == "ssv2":
        counts = {(427, 240): 20, (320, 240): 6}
        others = [(width, 240) for width in (360, 400, 424, 426, 293, 135)]
        rates, seconds = [12], (2, 6)
    elif name == "ucf":
        counts, others, rates, seconds = {(320, 240): 8}, [], [25], (4, 10)
    else:
        counts, others, seconds = {(640, 480): 3}, [], (20, 20)
    sizes = [size for size, count in counts.items() for _ in range(count)] + others
    return [(*size, random.choice(rates), random.uniform(*seconds)) for size in sizes]


@functools.cache
def there_and_back(footage):
    with av.open(footage) as file:
        frames = list(itertools.islice(file.decode(video=0), 300))
    return frames + frames[::-1]


def encode(footage, name, number, width, height, rate, seconds):
    extension, codec, options = ENCODERS[name]
    frames = there_and_back(footage)
    start = Random(number).randrange(len(frames))
    chosen = itertools.islice(itertools.cycle(frames), start, start + round(rate * seconds))
    scaler = av.video.reformatter.VideoReformatter()
    with av.open(str(DATA / name / f"{number:02}.{extension}"), "w") as file:
        stream = file.add_stream(codec, rate, options)
        context = stream.codec_context
        context.width, context.height, context.thread_count = width, height, 1
        context.pix_fmt, context.colorspace = "yuv420p", 1 if height >= 720 else 2
        for tick, source in enumerate(chosen):
            frame = scaler.reformat(source, width, height, "yuv420p")
            frame.pts, frame.time_base, frame.pict_type = tick, 1 / Fraction(rate), 0
            file.mux(stream.encode(frame))
        file.mux(stream.encode())


if __name__ == "__main__":
    os.environ["SVT_LOG"] = "1"
    jobs = []
    with ProcessPoolExecutor() as pool:
        for name in sys.argv[2:] or ENCODERS:
            (DATA / name).mkdir(parents=True, exist_ok=True)
            for number, shape in enumerate(shapes(name)):
                jobs.append(pool.submit(encode, sys.argv[1], name, number, *shape))
    print(f"{len([job.result() for job in jobs])} videos in {DATA}")
