"""A result of the first release that can be seen to rest on a corrected fault is named, and kept."""

import json
from pathlib import Path

import pytest

from harness import OWN, STORE, config, evaluate, plan, scheduler, train
from stagewise.workflow.corrections import warn_of_corrected_faults

SUMMED = {"_target_": "torch.nn.CrossEntropyLoss", "reduction": "sum"}
SWA = {"_target_": "lightning.pytorch.callbacks.StochasticWeightAveraging", "swa_lrs": 0.1, "swa_epoch_start": 1}
TWO = [{"name": "a", "steps": 2}, {"name": "b", "steps": 2}]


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


def warnings_for(settings, caplog):
    caplog.clear()
    warn_of_corrected_faults(STORE, plan(settings))
    return caplog.messages


@pytest.mark.parametrize(
    ("sections", "finding", "rules"),
    [
        ({"loss": SUMMED, "loader": {"micro_batch_size": 4}}, "micro-batches counted equally", "train_a"),
        ({"loss": SUMMED}, "batches counted by their samples", "validate_a"),
        ({"callbacks": [SWA]}, "the last weights, not their average", "train_a"),
        ({"scheduler": scheduler("LinearLR", total_iters="${steps}"), "stages": TWO}, "went on from", "train_b"),
    ],
)
def test_an_old_result_is_named_with_its_remedy_and_a_new_one_is_not(sections, finding, rules, caplog):
    evaluate(chosen := config(**sections))
    assert warnings_for(chosen, caplog) == []
    as_the_first_release_left_it()
    (message,) = warnings_for(chosen, caplog)
    assert finding in message
    assert message.endswith(f"snakemake --forcerun {rules}")
    assert train(chosen).record().attempts == 1


@pytest.mark.parametrize(("base", "name"), [(config(), "loss"), (OWN, "val_loss")])
def test_an_old_validation_that_disagrees_with_trainings_is_named_until_it_is_computed_again(base, name, caplog):
    found = evaluate(chosen := config(base, validation={"every_steps": 6}))
    as_the_first_release_left_it()
    assert warnings_for(chosen, caplog) == []
    Path("results/toy/a/validation.json").write_text(json.dumps({**found, "metrics": {name: 9}}))
    assert f"{name} is 9 there and was {found['metrics'][name]:.4g} in training" in warnings_for(chosen, caplog)[0]
    evaluate(chosen)
    assert warnings_for(chosen, caplog) == []


def test_an_old_result_without_a_record_of_its_tracked_files_is_kept():
    for name in "ab":
        Path(name).write_text(name)
    folder = train(chosen := config(track=["a", "b"]))
    as_the_first_release_left_it()
    for name, text in zip("ab", "ba", strict=True):
        Path(name).write_text(text)
    assert train(chosen) == folder
