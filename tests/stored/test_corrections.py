"""A result of the first release that can be seen to rest on a corrected fault is outdated, and says why."""

import json
from pathlib import Path

import pytest
from lightning.pytorch import Callback

from harness import OWN, STORE, command, config, evaluate, run_all, scheduler, train
from setups import mix
from stagewise.config.load import load_config
from stagewise.workflow.planning import outlook_for

SUMMED = {"_target_": "torch.nn.CrossEntropyLoss", "reduction": "sum"}
SWA = {"_target_": "lightning.pytorch.callbacks.StochasticWeightAveraging", "swa_lrs": 0.1, "swa_epoch_start": 1}
ZEROED = [{"name": "a", "steps": 2}, {"name": "b", "steps": 2, "zero": {"keys": "head.bias"}}]
LORA = {"_target_": "peft.LoraConfig", "r": 2, "target_modules": ["head"]}
BODY = {"from": "stage:a", "ignore": "head.*", "optional": "head.*"}
REWEIGHTED = [{"name": "a", "steps": 2}, {"name": "b", "steps": 2, "data": {"weights": {"a": 1}}}]
THAWED = {"frozen": ["head.*"], "callbacks": [f"{__name__}.Thaw"]}
TWO = [{"name": "a", "steps": 2}, {"name": "b", "steps": 2}]


class Thaw(Callback):
    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step == 1:
            module.model.head.requires_grad_(True)
            trainer.optimizers[0].add_param_group({"params": list(module.model.head.parameters())})


def as_the_first_release_left_it():
    """Without what later releases record."""
    for folder in STORE.all_folders():
        record = json.loads((folder.path / "stage.json").read_text())
        later = ("revision", "hash_seed", "hugging_face", "made_from")
        kept = {key: value for key, value in record.items() if key not in later}
        built_on = record["made_from"]["results"]
        (folder.path / "stage.json").write_text(json.dumps({**kept, "format": 1, "built_on": built_on}))
    for record in Path("results/_store").rglob(".*.record"):
        record.unlink()


def outdated():
    """For each job that is, its causes."""
    outlook = outlook_for(STORE, load_config([], []))
    return {job.rule: outlook.edits_of(job) for job in outlook.outdated}


@pytest.mark.parametrize(
    ("sections", "cause", "rule"),
    [
        ({"loss": SUMMED, "loader": {"micro_batch_size": 4}}, "micro-batches equally", "train_a"),
        ({"loss": SUMMED}, "batches by their samples", "validate_a"),
        ({"callbacks": [SWA]}, "not their average", "train_a"),
        ({"scheduler": scheduler("LinearLR", total_iters="${steps}"), "stages": TWO}, "schedule", "train_b"),
        ({"ema": {"decay": 0.5}, "stages": ZEROED}, "moving average", "train_b"),
        ({**THAWED, "stages": TWO}, "unfrozen", "train_b"),
        ({"data": mix("toys.Points", "toys.Points"), "stages": REWEIGHTED}, "Mix", "train_b"),
        pytest.param(
            {"ema": {"decay": 0.5}, "stages": [TWO[0], {**TWO[1], "adapter": LORA}]},
            "adapter",
            "train_b",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_an_old_result_is_outdated_until_it_is_kept_and_a_new_one_is_not(sections, cause, rule):
    evaluate(chosen := config(**sections))
    assert outdated() == {}
    as_the_first_release_left_it()
    (found,) = outdated()[rule]
    assert cause in found
    command("keep", *outdated())
    assert outdated() == {}
    assert train(chosen).record().attempts == 1


@pytest.mark.parametrize(
    "sections",
    [
        {"loader": {"micro_batch_size": 4}, "scheduler": scheduler("LinearLR", total_iters=2), "stages": TWO},
        {"ema": {"decay": 0.5}, "stages": [TWO[0], {**TWO[1], "init": "stage:a"}]},  # which sets every weight
        {
            "ema": {"decay": 0.5},
            "stages": [
                TWO[0],
                {**ZEROED[1], "parent": "none", "init": BODY},
            ],
        },
        {**THAWED, "optimizer": {"_target_": "torch.optim.SGD", "lr": 0.1}, "stages": TWO},  # which has no state
        {"data": mix("toys.Points", "toys.Points"), "stages": TWO},
    ],
)
def test_an_old_result_that_shows_no_fault_is_reused(sections):
    evaluate(config(**sections))
    as_the_first_release_left_it()
    assert outdated() == {}


@pytest.mark.parametrize(("base", "name"), [(config(), "loss"), (OWN, "val_loss")])
def test_an_old_validation_that_disagrees_with_trainings_is_outdated_until_it_is_computed_again(base, name):
    found = evaluate(chosen := config(base, validation={"every_steps": 6}))
    as_the_first_release_left_it()
    assert outdated() == {}
    Path("results/toy/a/validation.json").write_text(json.dumps({**found, "metrics": {name: 9}}))
    assert f"{name} is 9 there and was {found['metrics'][name]:.4g} in training" in outdated()["validate_a"][0]
    command("redo")
    assert run_all(chosen)[0] == "validate_a"
    assert outdated() == {}


def test_an_old_result_without_a_record_of_its_tracked_files_is_kept():
    for name in "ab":
        Path(name).write_text(name)
    folder = train(chosen := config(track=["a", "b"]))
    as_the_first_release_left_it()
    for name, text in zip("ab", "ba", strict=True):
        Path(name).write_text(text)
    assert train(chosen) == folder
