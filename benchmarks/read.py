"""`Clip.read` beside its peers in torch's own DataLoader, and its memory on a GPU.

python benchmarks/make_collections.py FOOTAGE
python benchmarks/read.py [part of a case's name ...]
"""

import itertools
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from random import Random

import peers
import torch
from harness import DATA, gpu_mib, host_mib, main
from real_data import draw, files, rate_of

from dali_lifecycle import Clip, open_video, release_memory

CALLS, THREADS = 2000, 4


def our_clip(video, frames, random):
    side = round(min(video.height, video.width) * 224 / 256)
    box = random.randint(0, video.height - side), random.randint(0, video.width - side), side, side
    return Clip(video, frames, box=box, size=(224, 224))


def ours(path, random):
    video = open_video(path)
    return our_clip(video, draw("kinetics", video.frames, random), random).read()


def torchcodec(path, random):
    from torchcodec.decoders import VideoDecoder

    decoder = VideoDecoder(path, seek_mode="approximate", num_ffmpeg_threads=1)
    frames = decoder.get_frames_at(draw("kinetics", len(decoder), random)).data
    return peers.crop_224(frames, random)


def decord(path, random):
    from decord import VideoReader

    reader = VideoReader(path, num_threads=1)
    frames = reader.get_batch(draw("kinetics", len(reader), random)).asnumpy()
    return peers.crop_224(torch.from_numpy(frames).permute(0, 3, 1, 2), random)


class Clips(torch.utils.data.Dataset):
    def __init__(self, read):
        self.read, self.paths = read, files("kinetics")

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, item):
        started = time.process_time()
        return self.read(self.paths[item], Random(item)), time.process_time() - started


def in_a_loader(read):
    """A worker for each core. Batches of 2 keep the workers' queues from flattering a short run."""
    data, workers, seconds = Clips(read), len(os.sched_getaffinity(0)), []
    torch.set_num_threads(1)
    if read is not decord:  # It must not have been imported when the workers are forked.
        data[0]
    loader = torch.utils.data.DataLoader(data, 2, shuffle=True, num_workers=workers)

    def batches():
        for clips, times in itertools.chain.from_iterable(itertools.repeat(loader)):
            seconds.extend(times.tolist())
            yield clips

    rate = rate_of(batches(), seconds=3, warm_up=1)
    later = seconds[len(seconds) // 4 :]
    each = sum(later) / len(later)
    return {"clips/s": rate, "CPU ms a clip": round(1000 * each, 1), "workers": workers}


def first_epoch():
    """With an empty index, so that each video is scanned before it is read."""
    files("kinetics")
    with tempfile.TemporaryDirectory(dir=DATA, ignore_cleanup_errors=True) as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        return in_a_loader(ours)


def memory(device="cuda", measure=gpu_mib):
    """The rise of this process's memory after each tenth of the calls, and after the release.

    The calls come from several threads, since one decoder would take minutes for so many clips.
    """

    def read(number):
        video, random = open_video(paths[number]), Random(number)
        our_clip(video, draw("web", video.frames, random), random).read(device)

    paths, rises = files("web"), []
    before, started = measure(), time.perf_counter()
    with ThreadPoolExecutor(THREADS) as pool:
        for first in range(0, CALLS, CALLS // 10):
            list(pool.map(read, range(first, first + CALLS // 10)))
            rises.append(round(measure() - before))
            if not first:
                host = host_mib()
    seconds, released = time.perf_counter() - started, release_memory()
    return {
        "MiB": rises,
        "MiB after release_memory": round(measure() - before),
        "released": str(released),
        "host MiB since the first tenth": round(host_mib() - host),
        "calls/s": round(CALLS / seconds),
    }


CASES = {
    "prepare": lambda: {name: len(files(name)) for name in ("kinetics", "web")},
    "loader": partial(in_a_loader, ours),
    "loader first epoch": first_epoch,
    "loader peer torchcodec": partial(in_a_loader, torchcodec),
    "loader peer decord": partial(in_a_loader, decord),
    "memory": memory,
}

if __name__ == "__main__":
    main(CASES)
