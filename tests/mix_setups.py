"""Configs for the datasets of mixing.py."""

from harness import config

NO_SPLITS = {"validation": None, "test": None}


def member(kind, base, size=200, **arguments):
    return {"_target_": f"mixing.{kind}", "base": base, "size": size, **arguments}


def mix(members, weights, **arguments):
    return {"_target_": "stagewise.Mix", "datasets": members, "weights": weights, "splits": NO_SPLITS, **arguments}


def watched(data, stages, **sections):
    """A run whose samples `mixing.seen` returns."""
    callbacks = ["mixing.Record", "toys.Saboteur", "toys.Ledger"]
    data = {**data, "splits": NO_SPLITS}
    return config(model="mixing.Witness", loss=None, data=data, callbacks=callbacks, stages=stages, **sections)
