from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from harness import OWN, config, load, result, run_all, train, train_through, uninterrupted
from stagewise.errors import ConfigError

BASE = {"name": "base", "steps": 4}
CODE = {"name": "code", "parent": "base", "steps": 3, "data": {"shift": 1}}
CHAT = {"name": "chat", "parent": "base", "steps": 7, "data": {"shift": -1}}
SOUP = {"name": "soup", "parent": "base", "steps": 0, "average": {"code": 1, "chat": 3}}


def weights(name):
    return load_file(f"results/toy/{name}/model.safetensors")


@pytest.mark.parametrize("chosen", [config(), config(ema={"decay": 0.5}), OWN], ids=["plain", "ema", "own module"])
def test_a_soup_is_the_weighted_mean_of_what_the_stages_export(chosen):
    run_all(config(chosen, stages=[BASE, CODE, CHAT, SOUP]))
    code, chat, soup = weights("code"), weights("chat"), weights("soup")
    assert soup.keys() == code.keys()
    for key in soup:
        torch.testing.assert_close(
            soup[key].double(), (code[key].double() + 3 * chat[key].double()) / 4, rtol=0, atol=2e-7
        )


@pytest.mark.slow
def test_a_soup_trains_on_with_a_fresh_optimizer_also_through_a_kill():
    chosen = config(stages=[BASE, CODE, CHAT, {**SOUP, "steps": 9}], checkpoint={"every_steps": 1})
    folder = train_through(chosen, "on_train_batch_start 12 crash")
    assert result(folder.path) == uninterrupted(chosen)
    checkpoint = load(folder.path)
    assert checkpoint["global_step"] == 13
    assert {int(state["step"]) for state in checkpoint["optimizer_states"][0]["state"].values()} == {9}


def test_members_may_be_steps_and_have_other_arguments():
    soup = {**SOUP, "parent": "none", "average": ["base@2", "code"]}
    run_all(config(stages=[BASE, {**CODE, "model": {"dropout": 0.5}}, soup]))
    early = load(Path("results/toy/base@2"))["state_dict"]["model.head.bias"]
    torch.testing.assert_close(weights("soup")["head.bias"], (early + weights("code")["head.bias"]) / 2)


@pytest.mark.parametrize(
    ("chat", "soup", "message"),
    [
        ({"handoff": "none", "model": {"width": 5}}, {}, r"average.c\w+ .* c\w+: body.0.\w+ is \[[58]"),
        ({"model": {"extra": True}}, {}, "average.c.*: only chat has extra"),
        ({}, {"model": {"extra": True}}, "does not fit the stage's own model: only this model has extra"),
    ],
)
def test_unlike_weights_are_refused(chat, soup, message):
    with pytest.raises(ConfigError, match=rf"config.yaml:\d+: .*{message}.*use init"):
        train(config(stages=[BASE, CODE, {**CHAT, **chat}, {**SOUP, **soup}]))


def test_whole_numbers_that_differ_are_refused():
    stages = [BASE, CODE, {**CHAT, "handoff": "none", "model": {"order": [2, 0]}}, SOUP]
    with pytest.raises(ConfigError, match="cannot average order"):
        train(config(model={"_target_": "chores.Indexed", "order": [0, 2]}, stages=stages))
