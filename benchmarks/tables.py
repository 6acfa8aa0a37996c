"""Opening tables of up to a million rows with captions, with a warm index cache. Needs no GPU.

python benchmarks/tables.py
"""

import csv
import json
import time
from functools import partial

from harness import DATA, Peak, collection, host_mib, main

from dali_lifecycle import VideoSet

COUNTS = (100_000, 1_000_000)
FORMATS = ("csv", "jsonl", "parquet")
FILES = 20_000
"""The rows take turns among this many files. index.py measures the cost of more files."""
COLUMNS = {"path": "file_name", "label": "label", "caption": "text", "score": "score"}


def rows(count):
    files = collection("256p", FILES)
    for number in range(count):
        yield {
            "file_name": files[number % FILES],
            "label": f"class {number % 400}",
            "text": f"In clip {number}, a brown dog runs along a beach, and a wave rolls in.",
            "score": number % 1000 / 100,
        }


def prepare(count, kind):
    path = DATA / f"table-{count}.{kind}"
    DATA.mkdir(parents=True, exist_ok=True)
    if kind == "parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows(count))), path)
    elif kind == "jsonl":
        with open(path, "w") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows(count))
    else:
        with open(path, "w", newline="") as file:
            writer = csv.DictWriter(file, list(COLUMNS.values()))
            writer.writeheader()
            writer.writerows(rows(count))
    return {"file MiB": round(path.stat().st_size / 2**20)}


def open_table(count, kind):
    with Peak(host_mib) as peak:
        started = time.perf_counter()
        videos = VideoSet(DATA / f"table-{count}.{kind}", columns=COLUMNS)
        seconds = time.perf_counter() - started
    assert len(videos) == count and f"clip {count - 1}," in videos[-1].columns["caption"]
    return {"seconds": round(seconds, 2), "peak host MiB": peak.mib}


CASES = {
    f"{kind} {count:,} {step}": partial(function, count, kind)
    for kind in FORMATS
    for count in COUNTS
    for step, function in (("prepare", prepare), ("open", open_table))
}

if __name__ == "__main__":
    main(CASES, gpu=False, timeout=180)
