"""Each setting is in the training fingerprint, or out of it, on purpose. A new one fails here until it is listed."""

from pathlib import Path

import pytest
import torch

from harness import ACCURACY, config, plan, scheduler
from stagewise.config.schema.schema_errors import SECTIONS, keys_of
from stagewise.config.schema.settings import Settings

L1 = {"loss": "torch.nn.L1Loss"}
SGD = {"optimizer": "torch.optim.SGD"}
MONITOR = "gadgets.after_five"
# For each key, another value than its default; or two values, and whatever else the stage needs for them.
COUNTS = {
    "seed": 1,
    "version": "2",
    "track": ["a.pt"],
    "model": {"width": 9},
    "data": {"noise": 0},
    "loader.batch_size": 4,
    "loader.shuffle": False,
    "loader.whole_batch_loss": True,
    "loader.collate": "toys.summed",
    "loader.rebuild_every_epochs": 1,
    "loader.stream_shards": 2,
    "adapter": {"_target_": "peft.LoraConfig", "r": 2},
    "loss": "torch.nn.L1Loss",
    "objective": "aims.denoise",
    "losses.loss": "torch.nn.MSELoss",
    "losses.output": 0,
    "losses.target": 0,
    "losses.weight": 2,
    "losses.each": True,
    "batch_transforms": "stagewise.Mixup",
    "optimizer": {"lr": 1},
    "scheduler": scheduler("StepLR", step_size=1),
    "optimizers.keys": "head.*",
    "optimizers.optimizer": "torch.optim.Adam",
    "optimizers.scheduler": scheduler("StepLR", step_size=1),
    "warmup_steps": 1,
    "ramps": {"optimizer.lr": {0: 0.5}},
    "tokens": 100,
    "ema.decay": 0.5,
    "ema.use": False,
    "score.direction": "max",
    "score.weight": 2,
    "select": "best",
    "monitors": MONITOR,
    "stopping.min_steps": 1,
    "stopping.max_minutes": 1,
    "blocks.columns": "x",
    "blocks.steps": "gadgets.Centre",
    "holdout.validation": 0.1,
    "holdout.test": 0.1,
    "holdout.seed": 1,
    "callbacks": ["toys.Slow"],
    "trainable": ["head.*"],
    "frozen": ["head.*"],
    "modes.frozen": "eval",
    "modes.trainable": "train",
    "trainer.precision": "bf16",
    "trainer.matmul_precision": "high",
    "trainer.gradient_clip_val": 2,
    "trainer.gradient_clip_algorithm": "value",
    "trainer.deterministic": True,
    "until_step": 99,
    "steps": 99,
    "epochs": 1,
    "handoff": "weights",
    "average": ["a"],
    "init.from": "b.pt",
    "init.key": "ema",
    "init.prefix": "net",
    "init.rename": {"a": "b"},
    "init.into": "head",
    "init.ignore": "a",
    "init.optional": "a",
    "init.strict": False,
    "zero.keys": "b",
    "zero.chunks": 4,
    "zero.at": 1,
    "zero.dim": 1,
    "zero.if_not_loaded": True,
    "skip.at": 2,
    "skip.steps": 2,
    "continue": "a.pt",
    "debug": True,
}
COUNTS_IF_VALIDATION_STEERS = {
    "validation.every_steps": 2,
    "validation.every_epochs": 2,
    "validation.every_minutes": 2,
    "validation.limit_batches": 2,
    "validation.batch_size": 2,
    "validation.precision": "bf16",
    "validation.inference_mode": False,
    "metrics": ACCURACY,
}
LEFT_OUT = {
    "vars": {"unused": 1},
    "untracked": ["optimizer.lr"],
    "loader.micro_batch_size": 2,
    "loader.workers": 2,
    "recovery.spike": 6,
    "recovery.back_steps": 1,
    "recovery.skip_steps": 1,
    "recovery.limit": 1,
    "export.tokenizer": "org/repo",
    "loggers": "tensorboard",
    "trainer.compile": True,
    "trainer.accelerator": "cpu",
    "trainer.strategy": "zero",
    "trainer.gradient_sum": "fastest",
    "trainer.shard": "body.*",
    "trainer.recompute": "body",
    "trainer.build_on_disk": True,
    "trainer.log_every_steps": 7,
    "trainer.detect_anomaly": True,
    "trainer.profiler": "simple",
    "checkpoint.every_steps": 1,
    "checkpoint.every_epochs": 1,
    "checkpoint.every_minutes": 1,
    "checkpoint.keep_last": 9,
    "checkpoint.keep_best": 9,
    "checkpoint.keep_every_steps": 9,
    "checkpoint.milestones": [1],
    "test.batch_size": 2,
    "test.precision": "bf16",
    "test.inference_mode": False,
    "test.divided": False,
    "validation.divided": False,
    "evaluations.split": "validation",
    "evaluations.data": {"noise": 1},
    "evaluations.metrics": ACCURACY,
    "evaluations.batch_size": 2,
    "evaluations.precision": "bf16",
    "evaluations.at": 2,
    "resources.gpus": 1,
    "resources.nodes": 2,
    "resources.processes": 2,
    "resources.threads": 2,
    "resources.runtime": 2,
    "resources.mem_mb": 2,
    "require": {"loss": "< 1"},
    "export.onnx": False,
    "export.optimize": True,
    "export.opset": 20,
    "export.predictions": ["test"],
    "export.dtype": "float16",
    "export.submodule": "head",
    "export.shard_mb": 1,
    "export.publish": "org/net",
    "export.private": False,
}
# What a section holds before one of its keys is changed, and what the stage needs beside it.
STARTS = {
    "losses": (L1, {"loss": None}),
    "optimizers": (SGD, {"optimizer": None}),
    "ema": ({"decay": 0.9}, {}),
    "score": ({"direction": "min"}, {"select": "best"}),
    "stopping": ({}, {"monitors": MONITOR}),
    "trainer": ({"gradient_clip_val": 1}, {}),
    "init": ({"from": "a.pt"}, {}),
    "zero": ({"keys": "a", "chunks": 2, "at": 0}, {}),
    "skip": ({"at": 1, "steps": 1}, {"steps": 5}),
    "export": ({"onnx": True}, {}),
}
NAMED_ENTRIES = ("losses", "optimizers", "score", "blocks", "evaluations")


@pytest.fixture(autouse=True)
def sources():
    for name in ("a.pt", "b.pt"):
        torch.save({"weight": torch.randn(2)}, Path(name))


def changes_fingerprint(key, value, **more):
    section, _, inner = key.partition(".")
    start, needs = STARTS.get(section, ({}, {}))
    before, after = {}, {key: value}
    if inner:
        before, after = ({section: entry} for entry in (start, {**start, inner: value}))
    if section in NAMED_ENTRIES:
        before, after = ({section: {"loss": side[section]}} for side in (before, after))
    return fingerprint({**needs, **more, **before}) != fingerprint({**needs, **more, **after})


def fingerprint(sections):
    top = {key: sections.pop(key) for key in ("continue", "debug") if key in sections}
    length = {} if sections.keys() & {"until_step", "epochs", "tokens"} else {"steps": 1}
    stages = [{"name": "a", "steps": 1}, {"name": "b", **length, **sections}]
    return plan(config(stages=stages, **top)).stages[1].fingerprint


def test_every_setting_is_listed_once():
    inner = [f"{name}.{key}" for name, section in SECTIONS.items() for key in keys_of(section)]
    settings = [key for key in keys_of(Settings) if key not in SECTIONS] + inner
    assert sorted([*COUNTS, *COUNTS_IF_VALIDATION_STEERS, *LEFT_OUT]) == sorted(settings)


@pytest.mark.parametrize("key", COUNTS)
def test_a_setting_that_decides_weights_counts(key):
    assert changes_fingerprint(key, COUNTS[key])


@pytest.mark.parametrize("key", COUNTS_IF_VALIDATION_STEERS)
def test_a_setting_of_validation_counts_only_where_training_steers_by_it(key):
    assert not changes_fingerprint(key, COUNTS_IF_VALIDATION_STEERS[key])
    assert changes_fingerprint(key, COUNTS_IF_VALIDATION_STEERS[key], monitors=MONITOR)


@pytest.mark.parametrize("key", LEFT_OUT)
def test_a_setting_that_decides_no_weight_is_left_out(key):
    assert not changes_fingerprint(key, LEFT_OUT[key], monitors=MONITOR)
