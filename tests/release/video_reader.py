"""The drop-in reader in a user's graph, and the sequences that it gives, as plain data.

The samples hold DALI checkpoints of this graph, so its operators must stay as they are.
"""

import base64

from nvidia.dali import pipeline_def, types

from dali_lifecycle import fn

from .recipes import FILES

BATCHES, SAVED_AFTER = 9, 2
"""There are 13 sequences, so the batches reach into a third epoch, even without shards."""

SHUFFLED = {"random_shuffle": True}
READERS = {
    "in order": {},
    "shuffled": SHUFFLED,
    "its own seed": {**SHUFFLED, "seed": 3},
    "three shards": {**SHUFFLED, "num_shards": 3},
    "three padded shards that stick": {
        **SHUFFLED, "num_shards": 3, "stick_to_shard": True, "pad_last_batch": True,
    },
}  # fmt: skip


@pipeline_def(batch_size=3, num_threads=1, device_id=None)
def graph(reader):
    """The label and the first frame of each sequence, and a draw that follows the reader's."""
    _, label, first = fn.readers.video(
        device="cpu", filenames=FILES[:5], labels=[], sequence_length=2, stride=2, step=13,
        enable_frame_num=True, name="Reader", **reader,
    )  # fmt: skip
    return label, first, fn.random.uniform(range=(0, 10**6), dtype=types.INT32)


def factory(context):
    return graph({**SHUFFLED, "shard_id": context.shard_id, "num_shards": context.num_shards})


def run(pipeline, batches):
    outputs = (pipeline.run() for _ in range(batches))
    return [[part.as_array().flatten().tolist() for part in batch] for batch in outputs]


def by_shard(name):
    """The batches of each shard, from pipelines that are run by hand."""
    reader = READERS[name]
    shards = range(reader.get("num_shards", 1))
    return [run(graph({**reader, "shard_id": shard}, seed=5), BATCHES) for shard in shards]


def stop():
    """A checkpoint of the shuffled reader from mid-epoch, as text."""
    pipeline = graph(SHUFFLED, seed=5, enable_checkpointing=True)
    run(pipeline, SAVED_AFTER)
    return base64.b64encode(pipeline.checkpoint()).decode()


def resume(checkpoint):
    """The rest of its batches. The pipeline has no seed, so that must come from the checkpoint."""
    pipeline = graph(SHUFFLED, enable_checkpointing=True, checkpoint=base64.b64decode(checkpoint))
    return run(pipeline, BATCHES - SAVED_AFTER)
