"""Both trainers on several ranks: stopped and resumed, and with metrics over uneven shards.

torchrun -m tests.trainers.ddp_run FOLDER VIDEOS...
"""

import sys
from contextlib import suppress
from pathlib import Path

import lightning.pytorch as pl
import torch.distributed as dist

from . import test_lightning, test_transformers
from .runs import VAL, Model, Stopped, new_manager

folder, videos = Path(sys.argv[1]), sys.argv[2:]


def in_lightning(stop_after=None, checkpoint=None):
    saver = pl.callbacks.ModelCheckpoint(folder / f"{stop_after}", "last", every_n_train_steps=3)
    module = test_lightning.new_module(stop_after)
    settings = {"strategy": "ddp", "devices": 2, "accelerator": "cpu", "checkpoint": checkpoint}
    return test_lightning.fit(new_manager(videos), module, saver, **settings)


def in_trainer(stop_after=None, resume=None):
    settings = {"save_strategy": "steps", "save_steps": 3, "use_cpu": True, "ddp_backend": "gloo"}
    return test_transformers.train(
        videos, folder / f"trainer-{stop_after}", Model(stop_after), resume, **settings
    )


for run, checkpoint in ((in_lightning, "4/last.ckpt"), (in_trainer, "trainer-4/checkpoint-3")):
    whole = run()
    with suppress(Stopped):
        run(4)
    dist.barrier()
    resumed = run(None, str(folder / checkpoint))
    assert len(whole.trained) == 6 and resumed.trained == whole.trained[3:]
    assert resumed.weights() == whole.weights()

with new_manager(videos[:15]) as manager:
    trainer = test_transformers.new_trainer(manager, folder, use_cpu=True, ddp_backend="gloo")
    assert trainer.evaluate()["eval_val_clips"] == VAL
    # One clip for two ranks: the second has only padding.
    assert trainer.evaluate(manager["other"])["eval_clips"] == 1
dist.destroy_process_group()
