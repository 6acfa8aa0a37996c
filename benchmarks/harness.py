"""What the benchmarks share: test videos, an independent memory probe, and a case runner."""

import gc
import itertools
import json
import multiprocessing
import os
import sys
import tempfile
import threading
import time
from contextlib import closing
from pathlib import Path

DATA = Path(os.environ.get("BENCHMARK_DATA", Path(tempfile.gettempdir(), "dali-lifecycle-bench")))
os.environ["XDG_CACHE_HOME"] = str(DATA / "cache")
# Otherwise asking whether there is a GPU would start CUDA, which the forked cases cannot share.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import av  # noqa: E402
import numpy as np  # noqa: E402
import pynvml  # noqa: E402
import torch  # noqa: E402

from dali_lifecycle.video.index.cache import IndexCache  # noqa: E402
from dali_lifecycle.video.scanning.scan import scan  # noqa: E402

MIB = 2**20
SIZES = {"256p": (256, 340), "360p": (360, 640), "480p": (480, 854), "720p": (720, 1280)}
SIZES["1080p"] = 1080, 1920


def video(size, bt709=False, frames=300):
    """10 s of H.264 at 30 fps, a key frame every 60: a texture that slides across itself."""
    height, width = SIZES.get(size, size)
    path = DATA / f"{width}x{height}{'-bt709' * bt709}{f'-{frames}' * (frames != 300)}.mp4"
    if path.exists():
        return path
    DATA.mkdir(parents=True, exist_ok=True)
    coarse = np.random.default_rng(0).integers(0, 256, (height // 12, width // 12, 3), np.uint8)
    texture = av.VideoFrame.from_ndarray(coarse, "rgb24").reformat(width, height, "yuv420p")
    planes = texture.to_ndarray()
    with av.open(str(path.with_suffix(".part")), "w", format="mp4") as file:
        options = {"preset": "veryfast", "crf": "30", "g": "60", "sc_threshold": "0"}
        stream = file.add_stream("libx264", 30, options)
        context = stream.codec_context
        context.height, context.width, context.thread_type = height, width, "FRAME"
        if bt709:
            context.colorspace = 1
        for number in range(frames):
            picture = planes.copy()
            picture[:height] = np.roll(planes[:height], 3 * number, 1) // 2
            picture[:height] += np.roll(planes[:height], -number, 0) // 2
            file.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "yuv420p")))
        file.mux(stream.encode())
    return path.with_suffix(".part").rename(path)


def collection(size, count, bt709=False):
    """`count` links to one video, already in the index cache."""
    original = video(size, bt709)
    return linked([original], original.with_suffix(""), count)


def linked(originals, folder, count):
    """`count` links that go round the originals, already in the index cache."""
    folder.mkdir(exist_ok=True)
    cycle = itertools.islice(itertools.cycle(originals), count)
    targets = {f"{folder}/{n:06}{original.suffix}": original for n, original in enumerate(cycle)}
    present = set(os.listdir(folder))
    new = {path: to for path, to in targets.items() if os.path.basename(path) not in present}
    scans = {original: scan(str(original)) for original in set(new.values())}
    for path, original in new.items():
        os.symlink(original, path)
    with closing(IndexCache()) as cache:
        cache.store((path, scans[original]) for path, original in new.items())
    return list(targets)


def card_mib():
    """The card's used memory, which is quick to ask for. Nothing else may run on the card."""
    return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).used / MIB


def gpu_mib():
    """This process's memory as nvidia-smi lists it, or the card's where a container hides it."""
    for entry in pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0)):
        if entry.pid == os.getpid() and entry.usedGpuMemory:
            return entry.usedGpuMemory / MIB
    return card_mib()


def host_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / MIB


class Peak:
    """The highest rise of `measure` during a `with` block, sampled every 5 ms."""

    def __init__(self, measure=card_mib):
        self._measure = measure
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._sample)
        self.mib = 0

    def __enter__(self):
        self._start = self._measure()
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self._done.set()
        self._thread.join()

    def _sample(self):
        while not self._done.wait(0.005):
            self.mib = max(self.mib, round(self._measure() - self._start))


def frames_per_second(batches, frames_in, seconds=3.0, warm_up=2):
    """The steady rate of an iterator, without its start."""
    for _ in range(warm_up):
        next(batches)
    torch.cuda.synchronize()
    started, frames = time.perf_counter(), 0
    while time.perf_counter() - started < seconds:
        frames += frames_in(next(batches))
    torch.cuda.synchronize()
    return round(frames / (time.perf_counter() - started))


def _run_case(name, case, gpu):
    if gpu:
        pynvml.nvmlInit()
        torch.zeros(1, device="cuda").add_(1).item()
        torch.cuda.empty_cache()
    started = time.perf_counter()
    result = case()
    print(f"{name}: {json.dumps(result)}  [{time.perf_counter() - started:.0f} s]", flush=True)
    os._exit(0)  # The peers' threads are still decoding.


def main(cases, gpu=True, timeout=90):
    """Run the cases whose names contain an argument, or all, each in a process of its own."""
    failed = False
    gc.collect()  # Or the first full collection after the imports falls into some case's timing.
    for name, case in cases.items():
        if sys.argv[1:] and not any(word in name for word in sys.argv[1:]):
            continue
        process = multiprocessing.get_context("fork").Process(
            target=_run_case, args=(name, case, gpu)
        )
        process.start()
        process.join(timeout)
        if process.exitcode != 0:
            cause = "timed out" if process.exitcode is None else f"exit code {process.exitcode}"
            process.kill()
            failed = True
            print(f"{name}: FAILED, {cause}", flush=True)
    sys.exit(failed)
