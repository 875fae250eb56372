"""Searches on a problem whose scores a hand-written loop gives."""

import json
import math

import torch

import searching
from harness import command, config

SCALE = {
    "name": "toy",
    "model": {"_target_": "searching.Scale"},
    "data": {"_target_": "searching.line"},
    "loader": {"batch_size": 8, "shuffle": False},
    "loss": {"_target_": "torch.nn.MSELoss"},
    "optimizer": {"_target_": "torch.optim.SGD", "lr": 0.1, "momentum": 0.5},
    "trainer": {"log_every_steps": 1},
}
RATES = {"low": 1e-3, "high": 10.0, "log": True}
TPE = {"_target_": "optuna.samplers.TPESampler", "n_startup_trials": 2}


def halving(*promotions, steps=3, **sections):
    """A stage for each promotion, and a last one."""
    stages = [{"name": name, "steps": steps, "promote": count} for name, count in zip("ab", promotions, strict=False)]
    return config(SCALE, **{"stages": [*stages, {"name": "last", "steps": steps}], **sections})


def by_hand(lr, steps, start=0.0):
    """The weight after so many steps, and its validation loss."""
    model = searching.Scale(start)
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.5)
    inputs, targets = searching.line("training").tensors
    for _ in range(steps):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    inputs, targets = searching.line("validation").tensors
    loss = torch.nn.functional.mse_loss(model(inputs), targets).item()
    return model.weight.item(), loss if math.isfinite(loss) else math.inf


def leaders():
    return json.loads(command("status", "--json"))["leaderboard"]


def outcomes():
    return {row["name"]: row["outcome"] for row in leaders()}


def trained(rules):
    return sorted(rule.removeprefix("train_") for rule in rules if rule.startswith("train_"))
