"""The first release left a module's unsaved weights out of its checkpoints, also where something had set them."""

import pytest
import torch

import habits
from harness import OWN, STORE, config, plan, train
from stagewise import StagewiseError, read_weights
from stagewise.training.model.initialization import reinitialize_lost_weights


def test_they_come_from_the_stage_before_and_are_an_error_without_it():
    chosen = config(OWN, model={"_target_": "habits.HeadOnly", "refills": False}, data="habits.line", callbacks=None)
    train({**chosen, "stages": [{"name": "a", "steps": 2, "trainable": ["*"]}]})
    first, second = plan(
        {**chosen, "stages": [{"name": "a", "steps": 2, "trainable": ["*"]}, {"name": "b", "steps": 1}]}
    ).stages
    model, parent = habits.HeadOnly(refills=False), STORE.folder(first.fingerprint)
    reinitialize_lost_weights(STORE, second, model, ["body.weight"])
    assert torch.equal(model.body.weight, read_weights(parent.checkpoint)["body.weight"])
    parent.set_aside()
    with pytest.raises(StagewiseError, match="leaves out body.weight.* --forcerun train_b"):
        reinitialize_lost_weights(STORE, second, model, ["body.weight"])
