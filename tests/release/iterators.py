"""The iterators of `dali_lifecycle.plugin.pytorch`, and their batches as plain data.

The samples hold DALI checkpoints of these graphs, so their operators must stay as they are.
"""

import base64
from functools import partial

from dali_lifecycle.plugin import pytorch as plugin

from . import factories

SAVED_AFTER = 2
"""Batches before the checkpoint, in the first epoch."""

READER = {"name": "Reader", "random_shuffle": True, "initial_fill": 5, "pad_last_batch": True}
OUTPUTS = {"output_map": ["sample", "draw"]}
PARTIAL = {"last_batch_policy": plugin.LastBatchPolicy.PARTIAL}
ITERATORS = {
    "generic": partial(plugin.DALIGenericIterator, **OUTPUTS),
    "classification, from a factory": partial(plugin.DALIClassificationIterator, **PARTIAL),
    "ragged": partial(plugin.DALIRaggedIterator, **OUTPUTS, **PARTIAL),
}


def new_iterator(name, folder, checkpoint=None):
    saved = checkpoint and base64.b64decode(checkpoint)
    factory = partial(
        factories.reading, folder, reader=READER, seed=5, enable_checkpointing=True,
        checkpoint=saved,
    )  # fmt: skip
    return ITERATORS[name](factory if "factory" in name else factory(), reader_name="Reader")


def epochs(name, folder, checkpoint=None):
    """The batches of two epochs. The pipeline is torn down after each batch."""
    found = [[], []]
    with new_iterator(name, folder, checkpoint) as iterator:
        for batches in found:
            for (batch,) in iterator:
                batches.append(factories.describe(batch))
                iterator.teardown()
            iterator.reset()
    return found


def stop(name, folder):
    """A checkpoint from mid-epoch, as text."""
    with new_iterator(name, folder) as iterator:
        for _ in range(SAVED_AFTER):
            next(iterator)
        (checkpoint,) = iterator.checkpoints()
    return base64.b64encode(checkpoint).decode()
