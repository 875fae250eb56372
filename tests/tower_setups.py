"""Models whose step is twelve micro-batches, which 1, 2, 3, 4 and 6 processes can divide."""

from pathlib import Path

from harness import OWN, config, scheduler

_COMMON = {
    "data": {"_target_": "towers.Sentences"},
    "loader": {"batch_size": 24, "micro_batch_size": 2},
    "callbacks": ["toys.Saboteur"],
    "validation": {"every_steps": 2, "batch_size": 3},
    "checkpoint": {"every_steps": 1},
    "stages": [{"name": "a", "steps": 5}],
}
ENTROPY = "torch.nn.CrossEntropyLoss"


def tower(model=None, **sections):
    return config(config(model={"_target_": "towers.Tower", **(model or {})}, **_COMMON), **sections)


def learner(model=None, **sections):
    return config(config(OWN, model={"_target_": "towers.Learner", **(model or {})}, **_COMMON), **sections)


def stack(habit=None, **sections):
    """A quicker one, for up to three processes."""
    small = tower(loader={"batch_size": 12}, stages=[{"name": "a", "steps": 3}])
    return config(config(small, model={"_target_": "towers.Stack", "habit": habit}), **sections)


def kill_after(step):
    """Let the next attempt die after this step. Its checkpoint may or may not be written by then."""
    Path("trouble").write_text(f"on_train_batch_start {step} SIGKILL")


def assert_same(found, expected):
    """As `==` would, but without a diff of all bits."""
    others = [key for key in expected if found[key] != expected[key]]
    assert not others, f"{others} differ; the rows are {found['rows']}, and not {expected['rows']}"


TOWERS = {
    "masked, clipped and averaged": tower(
        {"norm": "batch"},
        trainer={"gradient_clip_val": 0.1},
        ema={"decay": 0.7},
        frozen=["blocks.0.up.*"],
        metrics={
            "accuracy": {
                "_target_": "torchmetrics.Accuracy",
                "task": "multiclass",
                "num_classes": 23,
                "ignore_index": -100,
            }
        },
        monitors={"_target_": "stagewise.NoImprovement", "patience": 99},
    ),
    "two terms in bf16": tower(
        {"norm": "cumulative", "repeats": 2},
        loss=None,
        losses={"words": {"loss": ENTROPY}, "size": {"loss": "towers.penalty", "weight": 0.1}},
        trainer={"precision": "bf16-mixed", "gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"},
    ),
    "a gradient scaler": tower(
        optimizer={"_target_": "torch.optim.SGD", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.1},
        scheduler=scheduler("ReduceLROnPlateau", monitor="val_loss", patience=0, threshold=0.5),
        trainer={"precision": "16-mixed", "gradient_clip_val": 1},
        frozen=["blocks.0.*", "embedding.*"],
    ),
    "a LightningModule": learner({"norm": "batch"}, trainer={"gradient_clip_val": 0.5}),
}
