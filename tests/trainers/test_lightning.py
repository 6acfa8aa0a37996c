"""Loaders under the real Lightning."""

from importlib import import_module

import lightning.pytorch as pl
import pytest

from dali_lifecycle.lightning import LifecycleCallback, LifecycleDataModule

from .runs import TRAIN, VAL, Model, Stopped, assert_exact_epochs, new_manager, passes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:(lightning|pytorch_lightning)")
WHOLE = list(range(VAL))


def new_module(stop_after=None, package=pl):
    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model(stop_after)

        def training_step(self, batch, batch_idx, dataloader_idx=0):
            return self.model(batch["video"], batch["label"])["loss"]

        validation_step = test_step = predict_step = training_step

        def configure_optimizers(self):
            return self.model.optimiser()

    return Module()


@pytest.fixture
def manager(videos):
    with new_manager(videos) as manager:
        yield manager


def new_trainer(manager, *callbacks, package=pl, **settings):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return package.Trainer(
        callbacks=[*([LifecycleCallback(manager)] if manager else []), *callbacks],
        enable_checkpointing=bool(callbacks),
        **{"max_epochs": 3, "devices": 1, **quiet, **settings},
    )


def fit(manager, module=None, *callbacks, checkpoint=None, **settings):
    module = module or new_module()
    try:
        trainer = new_trainer(manager, *callbacks, **settings)
        trainer.fit(module, manager["train"], manager["val"], ckpt_path=checkpoint)
    finally:
        assert manager.live == []
    return module.model


@pytest.mark.parametrize(
    ("settings", "validations"),
    [
        ({}, 3),
        ({"val_check_interval": 2}, 6),
        ({"val_check_interval": 3, "check_val_every_n_epoch": None}, 4),
        ({"accumulate_grad_batches": 3}, 3),
        ({"reload_dataloaders_every_n_epochs": 1}, 3),
    ],
)
def test_every_pass_is_whole_after_the_sanity_check(manager, settings, validations):
    model = fit(manager, **settings)
    assert_exact_epochs(model.trained, 3)
    assert passes(model.evaluated[:2], 2) == [WHOLE[:8]]
    assert passes(model.evaluated[2:], 3) == [WHOLE] * validations


def test_limits_cut_each_pass_and_the_next_starts_from_the_top(manager, videos):
    whole = fit(new_manager(videos)).trained
    model = fit(manager, limit_train_batches=2, limit_val_batches=1)
    assert model.trained == whole[0:2] + whole[4:6] + whole[8:10]
    assert model.evaluated == [WHOLE[:4]] * 4


def test_overfitting_repeats_the_first_batches(manager, videos, tmp_path):
    first = fit(new_manager(videos)).trained[:3]
    saver = pl.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=4, save_top_k=-1)
    assert fit(manager, None, saver, overfit_batches=3).trained == first * 3
    resumed = fit(new_manager(videos), checkpoint=tmp_path / "step=4.ckpt", overfit_batches=3)
    assert resumed.trained == (first * 3)[4:]


@pytest.mark.parametrize("name", ["lightning.pytorch", "pytorch_lightning"])
def test_a_data_module_with_two_validation_loaders_test_and_predict(manager, name, tmp_path):
    package = import_module(name)
    data = LifecycleDataModule(manager, val=["val", "other"], test="val", predict="other")
    logger = package.loggers.CSVLogger(tmp_path)
    trainer = new_trainer(manager, package=package, num_sanity_val_steps=0, logger=logger)
    module = new_module(package=package)
    for stage in (trainer.fit, trainer.test, trainer.predict):
        stage(module, datamodule=data)
        assert manager.live == []
    assert_exact_epochs(module.model.trained, 3)
    assert passes(module.model.evaluated, 5) == [[*WHOLE, *range(TRAIN, TRAIN + 5)]] * 4
    logged = next(tmp_path.rglob("metrics.csv")).read_text()
    assert all(f"dali/{loader}/wait_seconds" in logged for loader in manager)


def test_loggers_get_only_numbers(manager):
    logged = {}

    class Logger(pl.loggers.logger.DummyLogger):
        def log_metrics(self, metrics, step):
            logged.update(metrics)

    fit(manager, logger=Logger(), max_epochs=1)
    assert {"dali/train/seconds", "dali/train/busy_seconds/planning"} <= logged.keys()
    assert all(isinstance(value, int | float) for value in logged.values())


def test_loaders_alternate_without_the_callback(manager):
    module = new_module()
    new_trainer(None, val_check_interval=2).fit(module, manager["train"], manager["val"])
    assert_exact_epochs(module.model.trained, 3)
    assert passes(module.model.evaluated[2:], 3) == [WHOLE] * 6


def test_under_a_budget_validation_costs_no_teardown(videos):
    with new_manager(videos, "8GiB") as manager:
        assert_exact_epochs(fit(manager, val_check_interval=1).trained, 3)
        assert sorted(report.name for report in manager.reports) == ["train", "val"]


@pytest.mark.parametrize(
    ("saving", "stop_after", "goes_on_at"),
    [
        pytest.param({"every_n_train_steps": 6}, 7, 6, id="mid-epoch"),
        pytest.param({"every_n_train_steps": 4}, 5, 4, id="last batch"),
        pytest.param({"save_on_train_epoch_end": True}, 6, 4, id="epoch's end"),
        pytest.param({"save_on_train_epoch_end": False}, 6, 4, id="after validation"),
    ],
)
@pytest.mark.parametrize("settings", [{}, {"val_check_interval": 2}], ids=["", "checks"])
def test_a_resumed_run_is_the_run_never_stopped(
    videos, tmp_path, saving, stop_after, goes_on_at, settings
):
    if settings and saving == {"save_on_train_epoch_end": False}:
        goes_on_at = 6
    whole = fit(new_manager(videos), **settings)
    saver = pl.callbacks.ModelCheckpoint(tmp_path, **saving)
    with pytest.raises(Stopped):
        fit(new_manager(videos), new_module(stop_after), saver, **settings)
    resumed = fit(new_manager(videos), checkpoint=saver.best_model_path, **settings)
    assert resumed.trained == whole.trained[goes_on_at:]
    assert resumed.weights() == whole.weights()


def test_the_learning_rate_finder_leaves_the_run_whole(manager, tmp_path):
    module = new_module()
    module.lr = 1e-4
    finder = pl.callbacks.LearningRateFinder(num_training_steps=5, update_attr=False)
    model = fit(manager, module, finder, default_root_dir=tmp_path)
    assert_exact_epochs(model.trained[5:], 3)


def test_a_second_fit_goes_on_with_new_epochs(manager):
    module, trainer = new_module(), new_trainer(manager, max_epochs=1)
    trainer.fit(module, manager["train"], manager["val"])
    trainer.validate(module, manager["val"], verbose=False)
    trainer.fit_loop.max_epochs = 3
    trainer.fit(module, manager["train"], manager["val"])
    assert_exact_epochs(module.model.trained, 3)
