"""A stock Trainer of the same import name is the yardstick, for the weights and for the order of the hooks."""

import csv
from pathlib import Path

import pytest
import torch

import idioms
import stagewise
from harness import (
    bits,
    config,
    elsewhere,
    evaluate,
    load,
    plan,
    result,
    rows,
    run_all,
    stop_at,
    train,
    train_through,
    uninterrupted,
)
from stagewise.checkpoints.state_dicts import result_weights
from stagewise.config.instantiate import build
from stagewise.errors import StagewiseError

EPOCHS = 3
NAMES = pytest.mark.parametrize("name", ["new", "old"])
MODULES = [
    *("Base", "EpochSchedule", "OneCycle", "Plateau", "LowersRateInValidation", "WarmsUpInOptimizerStep"),
    *("SkipsBatches", "ByHand", "Unfreezes", "ReadsMetrics", "BuildsInSetup", "BringsItsCallbacks", "Closure"),
]
STOPS_EARLY = {"_target_": "pl.callbacks.EarlyStopping", "monitor": "val_loss", "min_delta": 10, "patience": 1}
# Each has what Stagewise's config says, and what the Trainer is told.
SETUPS = {
    **{module: ({"model": module}, {}) for module in MODULES},
    "batch hooks": ({"data": {"shift": 0.3}}, {}),
    "a callback that changes weights": ({"callbacks": [{"_target_": "Shrinks"}]}, {}),
    "EarlyStopping": ({"callbacks": [STOPS_EARLY]}, {}),
    "BaseFinetuning": ({"model": "TunedInParts", "callbacks": [{"_target_": "Finetuning"}]}, {}),
    "clipping": ({"trainer": {"gradient_clip_val": 0.1}}, {"gradient_clip_val": 0.1}),
    "bf16": ({"trainer": {"precision": "bf16-mixed"}}, {"precision": "bf16-mixed"}),
    "double": ({"trainer": {"precision": "64-true"}}, {"precision": "64-true"}),
    "accumulation": ({"loader": {"batch_size": 16, "micro_batch_size": 8}}, {"accumulate_grad_batches": 2}),
    "half epochs": ({"validation": {"every_epochs": 0.5}}, {"val_check_interval": 0.5}),
    "second epochs": ({"validation": {"every_epochs": 2}}, {"check_val_every_n_epoch": 2}),
    "one batch": ({"validation": {"every_epochs": 1, "limit_batches": 1}}, {"limit_val_batches": 1}),
}


def project_of(name, model="Base", data=None, callbacks=(), **sections):
    def target(spec):
        return {**spec, "_target_": f"idioms.{name}.{spec['_target_']}"}

    return {
        "model": target({"_target_": model}),
        "data": target({"_target_": "Data", **(data or {})}),
        "callbacks": [*map(target, [{"_target_": "Watcher"}, *callbacks])],
        "validation": {"every_epochs": 1},
        "stages": [{"name": "a", "epochs": EPOCHS}],
        **sections,
    }


def stock_fit(name, settings, **options):
    """The weights, and the hooks that were called."""
    with elsewhere("stock"):
        module = build(settings["model"])
        trainer = getattr(idioms, name).pl.Trainer(
            max_epochs=EPOCHS,
            callbacks=[build(spec) for spec in settings["callbacks"]],
            num_sanity_val_steps=0,
            accelerator="cpu",
            **dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False),
            **options,
        )
        trainer.fit(module, datamodule=build(settings["data"]))
        return bits(dict(module.state_dict())), Path("hooks.txt").read_text().splitlines()


@pytest.mark.filterwarnings("ignore")
@NAMES
@pytest.mark.parametrize("setup", SETUPS)
def test_an_idiom_has_a_stock_trainers_hooks_and_weights_also_through_a_stop(name, setup):
    sections, options = SETUPS[setup]
    settings = project_of(name, **sections)
    weights, hooks = stock_fit(name, settings, **options)
    assert bits(load(train(settings).path)["state_dict"]) == weights
    assert Path("hooks.txt").read_text().splitlines() == hooks

    settings["callbacks"].append({"_target_": "toys.Saboteur"})
    folder = train_through(settings, "on_train_batch_start 2 SIGTERM")
    assert folder.record().attempts == 2
    assert bits(load(folder.path)["state_dict"]) == weights


@NAMES
def test_a_module_is_validated_as_a_stock_trainer_does_it(name):
    settings = project_of(name, data={"shift": 0.3})
    found = evaluate(settings)
    model = stagewise.load("results/default/a")
    assert type(model) is getattr(idioms, name).Base
    trainer = getattr(idioms, name).pl.Trainer(logger=False, enable_progress_bar=False, accelerator="cpu")
    (expected,) = trainer.validate(model, datamodule=build(settings["data"]), verbose=False)
    assert found["metrics"]["val_loss"] == pytest.approx(expected["val_loss"], rel=1e-6)


def test_a_module_of_the_old_name_with_objects_for_arguments_pickles_and_loads():
    model = {
        "_target_": "idioms.Picklable",
        "net": {"_target_": "idioms.perceptron"},
        "optimizer": {"_target_": "torch.optim.SGD", "_partial_": True, "lr": 0.1},
    }
    folder = train({**project_of("old", validation=None), "model": model})
    weights = bits(load(folder.path)["state_dict"])
    assert bits(dict(stagewise.load(folder.path).state_dict())) == weights
    assert bits(dict(torch.load("whole.pt", weights_only=False).state_dict())) == weights


PLAIN = {
    "model": "idioms.perceptron",
    "data": "idioms.table",
    "loader": {"batch_size": 8, "shuffle": False},
    "loss": "torch.nn.MSELoss",
    "optimizer": {"_target_": "torch.optim.AdamW", "lr": 0.05},
    "callbacks": ["toys.Saboteur"],
    "stages": [{"name": "a", "epochs": EPOCHS}],
}


def test_a_module_of_the_old_name_takes_no_loss_from_the_config():
    with pytest.raises(StagewiseError, match="config.yaml:.* loss .*SkipsBatches is a LightningModule"):
        train({**PLAIN, "model": "idioms.old.SkipsBatches"})


def by_hand(optimizer_of, *, autocast=False, clip=None):
    model = idioms.perceptron()
    optimizer = optimizer_of(model.parameters())
    getattr(optimizer, "train", lambda: None)()
    for inputs, target in list(torch.utils.data.DataLoader(idioms.table("training"), 8)) * EPOCHS:
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = torch.nn.functional.mse_loss(model(inputs), target)
        optimizer.zero_grad()
        loss.backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    getattr(optimizer, "eval", lambda: None)()
    return model


def test_fused_adamw_trains_with_mixed_precision_and_clipping():
    trainer = {"precision": "bf16-mixed", "gradient_clip_val": 0.1}
    folder = train({**PLAIN, "optimizer": {**PLAIN["optimizer"], "fused": True}, "trainer": trainer})
    expected = by_hand(lambda weights: torch.optim.AdamW(weights, 0.05, fused=True), autocast=True, clip=0.1)
    assert bits(list(load(folder.path)["state_dict"].values())) == bits(list(expected.state_dict().values()))


def test_fused_adamw_clips_unscaled_gradients_in_16_bits():
    settings = {**PLAIN, "trainer": {"precision": "16-mixed", "gradient_clip_val": 0.1}}
    fused = load(train({**settings, "optimizer": {**PLAIN["optimizer"], "fused": True}}).path)
    torch.testing.assert_close(fused["state_dict"], load(train(settings).path)["state_dict"], atol=2e-3, rtol=0)


@pytest.mark.slow
def test_a_schedule_free_optimizer_is_validated_and_exported_at_its_average_and_resumes():
    import schedulefree

    optimizer = {"_target_": "schedulefree.AdamWScheduleFree", "lr": 0.05}
    stages = [{"name": "a", "epochs": 1}, {"name": "b", "epochs": EPOCHS - 1}]
    settings = {**PLAIN, "optimizer": optimizer, "validation": {"every_steps": 2}, "stages": stages}
    folder = train_through(settings, "on_train_batch_start 2 SIGTERM", "on_train_batch_start 6 SIGTERM")
    expected = by_hand(lambda weights: schedulefree.AdamWScheduleFree(weights, 0.05))
    assert bits(list(result_weights(load(folder.path)).values())) == bits(list(expected.state_dict().values()))
    inputs, target = idioms.table("validation").tensors
    error = pytest.approx(torch.nn.functional.mse_loss(expected(inputs), target).item(), rel=1e-5)
    assert rows(folder.path)[-1]["val_loss"] == error
    assert evaluate(settings)["metrics"]["loss"] == error
    with pytest.raises(StagewiseError, match="ema would average"):
        train({**settings, "seed": 1, "ema": {"decay": 0.9}})


@NAMES
def test_a_step_that_takes_an_iterator_is_refused_by_name(name):
    with pytest.raises(StagewiseError, match="training_step takes dataloader_iter"):
        train(project_of(name, "TakesAnIterator"))


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        ({"validation": None}, "set validation.every_epochs to 1"),
        ({"data": {"count": 35}}, "3 samples are left out of each epoch"),
        ({"model": "ByHand"}, "global_step counts each batch once"),
        ({"stages": [{"name": "z", "steps": 1}, {"name": "a", "steps": 9}]}, "this stage starts at step 1."),
    ],
)
def test_a_difference_is_said_once_and_only_where_it_applies(sections, words, caplog):
    train(project_of("new"))
    assert words not in caplog.text
    settings = project_of("new", **sections)
    settings["callbacks"].append({"_target_": "toys.Saboteur"})
    train_through(settings, "on_train_batch_start 2 SIGTERM")
    assert caplog.text.count(words) == 1


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_a_csv_logger_has_each_row_once_through_a_stop_a_second_stage_and_evaluations(package):
    stages = [{"name": "a", "steps": 10}, {"name": "b", "steps": 5}]
    settings = config(loggers=[f"{package}.loggers.CSVLogger"], stages=stages)
    stop_at(settings, 4)
    run_all(settings)
    (file,) = Path("results/toy/_loggers").glob("*/*/metrics.csv")
    logged = [(int(row["step"]), float(row["loss"])) for row in csv.DictReader(file.read_text().splitlines())]
    expected = [(row["step"], row["loss"]) for name in "ab" for row in rows(f"results/toy/{name}")]
    assert [step for step, _ in logged] == list(range(1, 16))
    assert logged == [(step, pytest.approx(loss)) for step, loss in expected]


@pytest.mark.parametrize("profiler", ["simple", "advanced", "pytorch"])
def test_a_profiler_writes_its_report_and_changes_no_bit(profiler):
    settings = config(trainer={"profiler": profiler})
    folder = train(settings)
    assert "training_step" in "".join(file.read_text() for file in folder.profile.iterdir())
    assert result(folder.path) == uninterrupted(config())
    assert plan(config()).stages[0].fingerprint == folder.fingerprint


@pytest.mark.filterwarnings("ignore:Error detected")
def test_detect_anomaly_names_the_operation_behind_a_nan():
    with pytest.raises(RuntimeError, match="PowBackward0' returned nan"):
        train({**PLAIN, "loss": "idioms.root_of_nothing", "trainer": {"detect_anomaly": True}})
    assert not torch.is_anomaly_enabled()
