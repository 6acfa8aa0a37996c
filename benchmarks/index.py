"""Opening large collections, scanning, and fetching tables. Needs no GPU.

python benchmarks/make_collections.py FOOTAGE
python benchmarks/index.py [part of a case's name ...]

With BENCHMARK_BASELINE set to a checkout of another release, "scanning" runs that too.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

from harness import DATA, Peak, collection, host_mib, main, video

from dali_lifecycle import PipelineManager, VideoSource
from dali_lifecycle.video.index.cache import IndexCache
from dali_lifecycle.video.index.file import write_file
from dali_lifecycle.video.scanning.packets import PacketTable
from dali_lifecycle.video.scanning.scan import scan

ROOT = Path(__file__).resolve().parents[1]
MILLION = DATA / "million"
SCANNING = """
import json, os, sys, time
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from dali_lifecycle import VideoSet
started, used = time.perf_counter(), sum(os.times()[:4])
count = len(VideoSet(sys.argv[1]))
seconds, cpu = time.perf_counter() - started, sum(os.times()[:4]) - used
print(json.dumps({"files/s": round(count / seconds), "files a CPU second": round(count / cpu)}))
"""
FIRST_BATCH = """
import json, os, re, sys, time
from dali_lifecycle import PipelineManager, VideoSource
peak = lambda: int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) // 1024
result = {"import CPU seconds": round(time.process_time(), 1), "import MiB": peak()}
touched = set()
sys.addaudithook(lambda event, args: event == "open" and touched.add(str(args[0])))
clips = dict(frames=16, batch_size=8, crop=224, shuffle=True)
source = VideoSource(sys.argv[1], index=sys.argv[2], **clips)
PipelineManager().add("data", source).run()
result |= {"CPU seconds": round(time.process_time(), 1), "MiB": peak()}
result["videos opened"] = sum(name.endswith(".mp4") for name in list(touched))
print(json.dumps(result), flush=True)
os._exit(0)
"""


def prepare():
    return {"files": len(collection("256p", 200_000))}


def open_collection(count):
    files = collection("256p", count)
    with Peak(host_mib) as peak:
        started = time.perf_counter()
        source = VideoSource(files, frames=16, batch_size=8, clip_step=16, shuffle=True)
        batches = len(PipelineManager("cpu").add("data", source))
        seconds = time.perf_counter() - started
    return {"seconds": round(seconds, 2), "host MiB": peak.mib, "batches": batches}


def costs_of_a_video():
    """A scan is paid once. Fetching and unpacking a table is paid for each clip."""
    files = collection("256p", 256)
    with closing(IndexCache()) as cache:
        times = [time.perf_counter()]
        tables = cache.load_tables(files)
        times.append(time.perf_counter())
    packets = sum(len(PacketTable.unpack(packed).sizes) for packed in tables.values())
    times.append(time.perf_counter())
    for path in files:
        scan(path)
    times.append(time.perf_counter())
    costs = [round((end - start) / len(files) * 1e6) for start, end in itertools.pairwise(times)]
    return {
        "packets": packets // len(files),
        **dict(zip(["fetch µs", "unpack µs", "scan µs"], costs, strict=True)),
    }


def run(script, *arguments, root=ROOT, **variables):
    environment = {**os.environ, "PYTHONPATH": str(root), **variables}
    command = [sys.executable, "-c", script, *arguments]
    return json.loads(subprocess.check_output(command, cwd=root, env=environment))


def scanning(count=1000):
    """Kinetics, on one core and from an empty cache, with the start of the worker process."""
    roots = {"now": ROOT, "baseline": os.environ.get("BENCHMARK_BASELINE")}
    with tempfile.TemporaryDirectory() as folder:
        originals = itertools.cycle(sorted((DATA / "kinetics").glob("*.mp4")))
        for number, original in zip(range(count), originals, strict=False):
            os.symlink(original, f"{folder}/{number}.mp4")
        return {
            name: run(SCANNING, folder, root=root, XDG_CACHE_HOME=f"{folder}/.{name}")
            for name, root in roots.items()
            if root
        }


def prepare_a_million():
    """A table and an index of a million paths. Links make them all one short video."""
    import pyarrow.parquet

    if not (MILLION / "videos.index").exists():
        (MILLION / "files").mkdir(parents=True, exist_ok=True)
        original = video("256p", frames=20)
        for number in range(1000):
            for link, target in (
                (f"class-{number:03}", "files"),
                (f"files/{number:011}.mp4", original),
            ):
                if not (MILLION / link).exists():
                    os.symlink(target, MILLION / link)
        paths = [f"class-{n % 1000:03}/{n // 1000:011}.mp4" for n in range(10**6)]
        table = pyarrow.table({"path": paths, "label": [n % 1000 for n in range(10**6)]})
        pyarrow.parquet.write_table(table, MILLION / "train.parquet")
        found = scan(str(original))
        # As in a real collection, the videos are of some thousands of kinds.
        infos = itertools.cycle(found.info._replace(missing_frames=n) for n in range(5000))
        with open(MILLION / "part", "wb") as file:
            records = ((path, next(infos), b"", found.packed_table) for path in paths)
            write_file(file, "", records, {}, [])
        os.rename(MILLION / "part", MILLION / "videos.index")
    return {"index MiB": os.path.getsize(MILLION / "videos.index") // 2**20}


def a_million_rows():
    """From the start of a script to its first batch."""
    started = time.perf_counter()
    result = run(FIRST_BATCH, MILLION / "train.parquet", MILLION / "videos.index")
    return {"seconds": round(time.perf_counter() - started, 1), **result}


CASES = {
    "prepare": prepare,
    "one video": costs_of_a_video,
    "scanning": scanning,
    "a million: writing": prepare_a_million,
    "a million: first batch": a_million_rows,
    **{f"open {count:,}": partial(open_collection, count) for count in (20_000, 200_000)},
}

if __name__ == "__main__":
    main(CASES, gpu=False)
