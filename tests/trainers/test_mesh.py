"""Four gloo ranks as two replicas of two. Ranks 0 and 1 are partners, and so are 2 and 3."""

from itertools import chain

import pytest
import torch.distributed as dist
from accelerate import ParallelismConfig
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from transformers import TrainingArguments

import dali_lifecycle as dl
from dali_lifecycle.transformers import LifecycleTrainer

from ..support import plain
from .fragile import KINDS, TRAIN, VAL, AtEachHook, Model, Module, add, assert_goes_on, fit
from .processes import launch

pytestmark = [pytest.mark.slow, pytest.mark.cpu]


def assert_two_replicas(ranks):
    """Each rank has a list of epochs, each a list of (indices, pixels) for each batch."""
    assert ranks[0] == ranks[1] and ranks[2] == ranks[3]
    for epoch in zip(ranks[0], ranks[2], strict=True):
        indices = [index for indices, _ in chain(*epoch) for index in indices]
        assert sorted(indices) == list(range(TRAIN))
    assert ranks[0][0] != ranks[0][1]


def describe(batch):
    return batch["index"].tolist(), plain(batch["video"])


def jitter(batch, generator):
    return {**batch, "video": batch["video"] + batch["video"].clone().normal_(generator=generator)}


def plain_loop(data, states=None):
    group = None
    if not states:
        group = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")).get_group("dp")
    seen = {}
    for kind in KINDS:
        with dl.PipelineManager(seed=5, data_group=group) as manager:
            loader = add(manager, "train", kind, data, TRAIN, transform=jitter)
            if states:
                loader.load_state_dict(states[kind])
                seen[kind] = list(map(describe, loader))
                continue
            seen[kind] = [list(map(describe, loader)) for _ in range(2)]
            next(iter(loader))
            seen[kind, "state"] = loader.state_dict()
            seen[kind, "rest"] = [describe(loader.run())]
    return seen


def test_a_plain_loop(data):
    ranks = launch(4, plain_loop, data)
    # The same two replicas, each now on a single rank.
    states = {kind: ranks[0][kind, "state"] for kind in KINDS}
    resumed = launch(2, plain_loop, data, states)
    for kind in KINDS:
        assert_two_replicas([rank[kind] for rank in ranks])
        assert [rank[kind] for rank in resumed] == [ranks[n][kind, "rest"] for n in (0, 2)]


class Split(Module):
    """Its widest layer is cut between partners, and everything is sharded between replicas."""

    def configure_model(self):
        split = ColwiseParallel(output_layouts=Replicate())
        parallelize_module(self.model.layers[2], self.device_mesh["tensor_parallel"], split)
        fully_shard(self.model, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        optimisers, schedulers = super().configure_optimizers()
        return optimisers, schedulers[:1]

    def on_train_end(self):
        state = self.model.state_dict()
        self.final = plain([v.full_tensor() for v in state.values() if isinstance(v, DTensor)])

    def outcome(self):
        return self.trained, [step for _, step, _ in self.validations], self.final


def model_parallel(data, folder):
    def run(kind, *callbacks, **settings):
        strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=2)
        settings |= {"strategy": strategy, "devices": 4, "max_epochs": 2}
        return fit(kind, data, *callbacks, module=Split(), **settings).outcome()

    def save(trainer, name, _):
        if name == "on_after_backward" and trainer.global_step == 1:
            trainer.save_checkpoint(folder / "last")

    return {
        kind: (run(kind, AtEachHook(save)), run(kind, checkpoint=folder / "last")) for kind in KINDS
    }


def test_lightnings_model_parallel_strategy(data, tmp_path):
    ranks = launch(4, model_parallel, data, tmp_path)
    for kind in KINDS:
        trained = [rank[kind][0][0] for rank in ranks]
        assert_two_replicas([[[t[e, n][0] for n in (0, 1)] for e in (0, 1)] for t in trained])
        for whole, resumed in (rank[kind] for rank in ranks):
            assert len(resumed[0]) == 3
            assert_goes_on(resumed, whole)


class Noting(Model):
    def __init__(self):
        super().__init__()
        self.trained = []

    def forward(self, pixel_values, labels, index):
        if self.training:
            self.trained.append((index.tolist(), plain(pixel_values)))
        return super().forward(pixel_values, labels)


def under_trainer(data, folder):
    def run(kind, resume=None):
        arguments = TrainingArguments(
            folder / kind, num_train_epochs=2, save_steps=1, use_cpu=True, ddp_backend="gloo",
            disable_tqdm=True, include_for_metrics=["index"],
        )  # fmt: skip
        with dl.PipelineManager(seed=5) as manager:
            loader = add(manager, "train", kind, data, TRAIN)
            trainer = LifecycleTrainer(Noting(), arguments, train_dataset=loader)
            # Accelerate refuses a parallelism_config on the CPU, so it is put in afterwards.
            config = ParallelismConfig(dp_replicate_size=2, tp_size=2)
            trainer.accelerator.state.parallelism_config = config
            trainer.get_train_dataloader()
            trainer.accelerator.state.parallelism_config = None
            trainer.get_tp_size = lambda: 2
            assert manager.data_rank == (dist.get_rank() // 2, 2)
            trainer.train(resume_from_checkpoint=resume)
            dist.barrier()
            result = trainer.predict(add(manager, "val", kind, data, VAL))
        return trainer.model.trained, result.inputs["index"].tolist(), result.label_ids.tolist()

    return {kind: (run(kind), run(kind, str(folder / kind / "checkpoint-1"))) for kind in KINDS}


def test_transformers_trainer(data, tmp_path):
    ranks = launch(4, under_trainer, data, tmp_path)
    for kind in KINDS:
        trained = [rank[kind][0][0] for rank in ranks]
        assert_two_replicas([[batches[:2], batches[2:]] for batches in trained])
        for whole, resumed in (rank[kind] for rank in ranks):
            assert resumed[0] == whole[0][1:]
            assert sorted(whole[1]) == list(range(VAL))
            assert whole[2] == [index % 2 for index in whole[1]]
        files = sorted(path.name for path in tmp_path.glob(f"{kind}/checkpoint-1/dali*"))
        assert files == ["dali_lifecycle_0.json", "dali_lifecycle_1.json"]
