"""docs/timeline.png: two epochs of two large pipelines, by hand and managed. Needs a GPU.

python benchmarks/timeline.py FILE
"""

import gc
import sys
import time

import torch
from lifecycle import ClipPipeline
from matplotlib.figure import Figure
from nvidia.dali.plugin.pytorch import DALIGenericIterator

from dali_lifecycle import MemoryTimeline, PipelineManager, release_memory

TURNS = ["train", "val"] * 2
PAUSE_SECONDS = 0.5


def by_hand():
    with MemoryTimeline() as timeline:
        for _ in TURNS:
            time.sleep(PAUSE_SECONDS)
            batches = DALIGenericIterator(ClipPipeline(), ["video", "label"], reader_name="Reader")
            sum(1 for _ in batches)
            del batches
            gc.collect()
            torch.cuda.empty_cache()
        time.sleep(PAUSE_SECONDS)
    return timeline


def managed():
    with PipelineManager() as manager, MemoryTimeline(manager) as timeline:
        manager.add("train", ClipPipeline), manager.add("val", ClipPipeline)
        for name in TURNS:
            time.sleep(PAUSE_SECONDS)
            with manager.session(name) as loader:
                sum(1 for _ in loader)
        time.sleep(PAUSE_SECONDS)
    return timeline


torch.zeros(1, device="cuda")
figure = Figure(figsize=(10, 3), layout="constrained")
titles = {by_hand: "DALI by hand: del, gc.collect(), empty_cache()", managed: "dali-lifecycle"}
for axes, (run, title) in zip(figure.subplots(1, 2, sharey=True), titles.items(), strict=True):
    run().plot(axes=axes)
    axes.set_title(title)
    axes.label_outer()
    release_memory()
figure.axes[0].set_ylim(0, 1.05 * max(axes.dataLim.y1 for axes in figure.axes))
figure.savefig(sys.argv[1], dpi=100)
