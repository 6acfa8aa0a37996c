"""A library that renames something private is refused, and never runs with a wrong result."""

import sys

import pytest
import torch
from nvidia.dali import Pipeline, backend, fn, pipeline_def
from nvidia.dali.pipeline import experimental

import dali_lifecycle as dl
from dali_lifecycle.plugin.pytorch import DALIGenericIterator

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:(lightning|pytorch_lightning)")


@pytest.fixture
def rename(monkeypatch):
    def rename(owner, name):
        """Where it is defined, which may be in a base class."""
        places = owner.__mro__ if isinstance(owner, type) else [owner, *type(owner).__mro__]
        for place in [it for it in places if name in vars(it)]:
            monkeypatch.setattr(place, f"{name}_v2", vars(place)[name], raising=False)
            monkeypatch.delattr(place, name)

    return rename


@pytest.fixture
def loader(manager, videos):
    return manager.add("train", dl.VideoSource(videos[:2], frames=1, batch_size=1, resize=8))


def refused(library, name):
    message = rf"{library} \d\S+ lacks the private .*{name}.* install {library} \d"
    return pytest.raises(dl.PipelineError, match=message)


@pipeline_def(batch_size=2, num_threads=1, device_id=None)
def shuffling(folder, after_definition=lambda operator: None):
    sample = fn.readers.numpy(file_root=str(folder), shuffle_after_epoch=True, name="Reader")
    after_definition(sample.source._op)
    return sample


@pytest.mark.parametrize("name", ["_init_args", "schema_name"])
@pytest.mark.parametrize("is_factory", [True, False])
def test_an_attribute_of_an_operator(manager, arrays, rename, name, is_factory):
    """Without `_init_args`, every epoch would have the same order."""

    def make():
        return shuffling(arrays, lambda operator: rename(operator, name))

    with refused("DALI", name):
        manager.add("data", make if is_factory else make()).run()


@pytest.mark.parametrize("name", ["_seed", "_epoch_idx", "_checkpoint"])
def test_an_attribute_that_is_set_on_a_pipeline(manager, arrays, rename, name):
    pipeline = shuffling(arrays)
    rename(pipeline, name)
    with refused("DALI", name):
        manager.add("data", lambda: pipeline).run()


def test_a_native_method_that_the_reader_stands_in_for(videos, rename):
    """Its checkpoints would lack the reader's position."""
    with Pipeline(1, 1, None) as pipeline:
        pipeline.set_outputs(dl.fn.readers.video(device="cpu", filenames=videos, sequence_length=1))
    rename(backend.Pipeline, "GetSerializedCheckpoint")
    with refused("DALI", "GetSerializedCheckpoint"):
        pipeline.build()


def test_the_mark_of_debug_mode(videos, rename):
    @experimental.pipeline_def(batch_size=1, num_threads=1, device_id=None, debug=True)
    def graph():
        rename(Pipeline.current(), "_debug_on")
        return dl.fn.readers.video(device="cpu", filenames=videos, sequence_length=1)

    with refused("DALI", "_debug_on"):
        graph().run()


def test_holders_are_found_beside_a_pipeline_in_debug_mode(quick_search):
    """Its native half lacks a method that the others have."""
    define = experimental.pipeline_def(batch_size=1, num_threads=1, device_id=None, debug=True)
    before = [holder.kind for holder in dl.find_holders()]
    pipeline = define(lambda: None)()
    pipeline.build()
    assert [holder.kind for holder in dl.find_holders()] == before


def test_the_argument_that_takes_a_random_state(manager, videos, monkeypatch):
    """Without it, `augment` would draw anew after a teardown."""
    has = backend.OpSchema.HasArgument
    monkeypatch.setattr(
        backend.OpSchema, "HasArgument", lambda it, name: name != "_random_state" and has(it, name)
    )
    with refused("DALI", "_random_state"):
        source = dl.VideoSource(videos[:2], frames=1, batch_size=1, augment=fn.flip)
        manager.add("data", source).run()


@pytest.mark.parametrize("name", ["_counter_per_gpu", "_shard_sizes_per_gpu", "_shards_id"])
def test_a_counter_of_an_iterator(arrays, monkeypatch, name):
    """A peek would not put it back."""
    from nvidia.dali.plugin.base_iterator import _DaliBaseIterator as Base

    def init(iterator, *arguments, original=Base.__init__, **keywords):
        original(iterator, *arguments, **keywords)
        vars(iterator)[f"{name}_v2"] = vars(iterator).pop(name)

    monkeypatch.setattr(Base, "__init__", init)
    with refused("DALI", name):
        DALIGenericIterator(shuffling(arrays), ["sample"], reader_name="Reader")


@pytest.mark.parametrize(
    "name", ["advance", "on_run_start", "on_iteration_done", "is_last_batch", "saved key"]
)
def test_a_part_of_lightnings_loop(manager, loader, rename, monkeypatch, name):
    pl = pytest.importorskip("lightning.pytorch")
    from dali_lifecycle.lightning import LifecycleCallback

    class Module(pl.LightningModule):
        def training_step(self, batch):
            pytest.fail("It trains.")

        def configure_optimizers(self):
            return torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])

    trainer = pl.Trainer(
        max_epochs=1, devices=1, callbacks=[LifecycleCallback(manager)], logger=False,
        enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
    )  # fmt: skip
    loop = trainer.fit_loop.epoch_loop
    if name == "saved key":
        name = "_batches_that_stepped"
        monkeypatch.setattr(loop, "on_save_checkpoint", lambda: {f"{name}_v2": 0})
    elif name == "is_last_batch":
        rename(loop.batch_progress, name)
    else:
        rename(loop, name)
    with refused("Lightning", name):
        trainer.fit(Module(), loader)


@pytest.fixture
def trainer(loader, tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    from dali_lifecycle.transformers import LifecycleTrainer

    class Model(torch.nn.Linear):
        def forward(self, video):
            pytest.fail("It runs.")

    arguments = transformers.TrainingArguments(str(tmp_path), report_to="none", disable_tqdm=True)
    return LifecycleTrainer(Model(1, 1), arguments, train_dataset=loader, eval_dataset=loader)


def test_every_method_of_trainer_that_is_overridden(trainer, monkeypatch):
    from transformers import Trainer

    from dali_lifecycle.transformers import LifecycleTrainerMixin

    ours = {name for name, value in vars(LifecycleTrainerMixin).items() if callable(value)}
    names = ours & set(vars(Trainer))
    assert {"_save_rng_state", "_load_optimizer_and_scheduler", "get_resumed_dataloader"} <= names
    for name in [*sorted(names), "_issue_warnings_after_load"]:
        with monkeypatch.context() as patch, refused("transformers", name):
            patch.delattr(Trainer, name)
            trainer.train()


def test_a_method_of_trainer_in_evaluation(trainer, rename):
    rename(sys.modules["transformers"].Trainer, "_get_num_items_in_batch")
    with refused("transformers", "_get_num_items_in_batch"):
        trainer.evaluate()


def test_an_attribute_that_is_set_on_a_trainer(trainer, rename):
    """Padding would count in the metrics."""
    rename(trainer, "gather_function")
    with refused("transformers", "gather_function"):
        trainer.evaluate()


def test_accelerates_mark_of_a_prepared_loader(loader, monkeypatch):
    """`accelerator.prepare` would shard the loader a second time."""
    accelerate = pytest.importorskip("accelerate")
    from dali_lifecycle.accelerate import prepare

    method, name = accelerate.Accelerator.prepare_data_loader, "_is_accelerate_prepared"
    constants = tuple(f"{it}_v2" if it == name else it for it in method.__code__.co_consts)
    monkeypatch.setattr(method, "__code__", method.__code__.replace(co_consts=constants))
    with refused("Accelerate", name):
        prepare(accelerate.Accelerator(), loader)


@pytest.mark.parametrize("name", ["begin", "end_of_dataloader"])
def test_the_state_of_accelerates_active_loader(loader, rename, name):
    """Gradients would accumulate across the end of an epoch."""
    accelerate = pytest.importorskip("accelerate")
    from dali_lifecycle.accelerate import prepare

    rename(type(prepare(accelerate.Accelerator(), loader).dataset), name)
    with refused("Accelerate", name):
        prepare(accelerate.Accelerator(), loader)
