"""Every kind of model, schedule and data for which a cut must change nothing."""

import pytest

from harness import ACCURACY, OWN, SHARED, config, scheduler

EVERYTHING = {
    "loader": {"micro_batch_size": 4},
    "validation": {"every_steps": 3, "every_epochs": 1},
    "checkpoint": {"every_steps": 1},
}
PLATEAU = scheduler("ReduceLROnPlateau", monitor="val_loss", patience=0, threshold=0.2, factor=0.5)


SCOPES = {
    "body": {
        "optimizer": {"_target_": "torch.optim.AdamW", "lr": 0.01, "groups": [{"keys": "*.bias", "weight_decay": 0}]},
        "scheduler": scheduler("CosineAnnealingLR", T_max=12),
    },
    "head": {
        "keys": "head.*",
        "optimizer": {"_target_": "torch.optim.SGD", "lr": 0.1, "momentum": 0.9},
        "scheduler": PLATEAU,
    },
}
EXPERIMENT = config(
    optimizer=None,
    optimizers=SCOPES,
    ema={"decay": 0.8},
    warmup_steps=5,
    batch_transforms="stagewise.Mixup",
    trainer={"gradient_clip_val": 1},
)


def own(schedule):
    return config(OWN, model={"_target_": "toys.Algorithm", "cfg": {"lr": 0.01, "schedule": schedule}})


def mix(first, second, **arguments):
    members = {"a": {"_target_": first}, "b": {"_target_": second, "count": 13}}
    return {"_target_": "stagewise.Mix", "datasets": members, "weights": {"a": 3, "b": 1}, **arguments}


def combined(first, second, mode):
    members = {"a": {"_target_": first}, "b": {"_target_": second, "count": 17}}
    data = {"_target_": "stagewise.Combine", "datasets": members, "mode": mode}
    return config(model={"_target_": "toys.TwoSources"}, loss=None, data=data, validation=None)


SETUPS = {
    "step schedule": config(scheduler=scheduler("CosineAnnealingLR", T_max=12), metrics=ACCURACY),
    "epoch schedule": config(scheduler=scheduler("MultiStepLR", milestones=[1, 2], interval="epoch")),
    "plateau": config(scheduler=PLATEAU),
    "experiment": config(EXPERIMENT, monitors={"_target_": "stagewise.NoImprovement", "patience": 99}),
    "two optimizers with a gradient scaler": config(EXPERIMENT, trainer={"precision": "16-mixed"}),
    "gradient scaler": config(trainer={"precision": "16-mixed", "gradient_clip_val": 1}),
    "64 bits": config(trainer={"precision": "64-true"}),
    "own warm-up": own("warm-up"),
    "own epoch schedule": own("epoch"),
    "own plateau": own("plateau"),
    "own one-cycle": own("one-cycle"),
    "by hand": config(OWN, model={"_target_": "toys.ByHand"}, loader={"micro_batch_size": 8}),
    "weight averaging": config(
        callbacks=[*SHARED["callbacks"], {"_target_": "lightning.pytorch.callbacks.EMAWeightAveraging", "decay": 0.9}]
    ),
    "stream": config(data={"_target_": "toys.Stream"}),
    "stateful stream": config(data={"_target_": "toys.StatefulStream"}),
    "rebuilt": config(data={"_target_": "toys.growing"}, loader={"rebuild_every_epochs": 2}),
    "mix": config(data=mix("toys.Points", "toys.Points")),
    "mix of streams": config(data=mix("toys.Points", "toys.StatefulStream", samples_per_epoch=40)),
    "endless mix": config(data=mix("toys.Stream", "toys.Points")),
    "weighted": config(data={"_target_": "stagewise.Weighted", "dataset": SHARED["data"], "weights": "targets"}),
    "combined": combined("toys.Points", "toys.Points", "max_size_cycle"),
    "combined to the longest": combined("toys.Points", "toys.Points", "max_size"),
    "combined streams": combined("toys.Points", "toys.StatefulStream", "max_size_cycle"),
    "data module": config(data={"_target_": "toys.Loaders"}),
    "weighted sampler": config(data={"_target_": "toys.Loaders", "sampler": "weighted"}),
    "own sampler": config(data={"_target_": "toys.Loaders", "sampler": "subset"}),
    "own batch sampler": config(
        data={"_target_": "toys.Loaders", "sampler": "buckets"}, loader={"batch_size": 1, "micro_batch_size": 1}
    ),
    "combined loaders": config(
        model={"_target_": "toys.TwoSources"},
        loss=None,
        data={"_target_": "toys.Loaders", "sampler": "combined"},
        validation=None,
    ),
    "validation sets": config(
        OWN,
        data={
            **SHARED["data"],
            "splits": {"validation": {"_target_": "stagewise.Combine", "datasets": [SHARED["data"]] * 2}},
        },
    ),
}


def setup(name, **sections):
    chosen = SETUPS[name]
    return config({**EVERYTHING, **chosen, "loader": {**EVERYTHING["loader"], **chosen["loader"]}}, **sections)


TWO_STAGES = setup(
    "step schedule",
    loader={"workers": 1},
    checkpoint={"every_steps": 2},
    stages=[{"name": "a", "steps": 6}, {"name": "b", "steps": 6, "data": {"noise": 0.2}}],
)

# It trains on the CPU, whatever its resources.
PORTABLE = setup(
    "step schedule",
    model={"_target_": "toys.WithUnused", "norm": False},
    loader={"micro_batch_size": 2},
    callbacks=["toys.Saboteur", "toys.Slow", "toys.Census"],
    trainer={"accelerator": "cpu"},
)


def quick_and_slow(names):
    """As a test's parameters. One of each family is in `make test`, and the others are in `make test-slow`."""
    quick = ("step schedule", "two optimizers with a gradient scaler", "own plateau", "mix of streams", "data module")
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]
