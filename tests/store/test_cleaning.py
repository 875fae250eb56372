"""`clean` keeps whatever a config of the project would use."""

import json
import shutil
from pathlib import Path

import pytest

from harness import STORE, command, config, plan, run_all, stop_at, train, write
from stagewise.jobs.output_links import link_results
from stagewise.workflow.planning import read_plan

OTHER = config(optimizer={"_target_": "torch.optim.AdamW", "lr": 0.5})


def remove_links():
    for path in [path for path in Path("results").rglob("*") if path.is_symlink()]:
        path.unlink()


def test_the_result_of_a_config_whose_edit_was_undone_stays():
    first = train(config())
    stop_at(OTHER, 3)
    write(config())
    command("clean", "--delete")
    assert first.final_checkpoint()


def test_results_stay_without_any_link():
    chosen = config(tasks={"t": {"shell": "date +%N > ${out}/time"}})
    old = train(OTHER)
    run_all(chosen)
    remove_links()
    command("clean", "--delete")
    assert not old.path.exists()
    assert run_all(chosen) == []
    assert json.loads(command("status", "--json"))["tasks"][0]["state"] == "done"


def test_the_results_of_two_configs_with_one_name_both_stay():
    first = train(OTHER)
    shutil.move("config/config.yaml", "other.yaml")
    second = train(config())
    command("clean", "--delete")
    assert first.final_checkpoint()
    assert second.final_checkpoint()
    Path("other.yaml").unlink()
    command("clean", "--delete")
    assert not first.path.exists()


def test_a_config_that_cannot_be_planned_keeps_all_results_with_its_names():
    folder = train(config(stages=[{"name": "theirs", "steps": 2}]))
    write(config(seed="${oc.env:STAGEWISE_UNSET}", stages=[{"name": "theirs", "steps": 2}]), "theirs.yaml")
    link_results(STORE, plan(config()))
    remove_links()
    command("clean", "--delete")
    assert folder.final_checkpoint()


@pytest.mark.parametrize("text", ["stages: [", ""])
def test_nothing_is_removed_while_the_config_cannot_be_read(text):
    folder = train(config())
    remove_links()
    write(text)
    assert "Nothing was removed" in command("clean", "--delete", ok=False)
    assert folder.final_checkpoint()


def test_the_steps_that_a_longer_stage_will_go_on_from_stay():
    folder = train(config())
    write(config(stages=[{"name": "a", "steps": 20}]))
    link_results(STORE, read_plan(STORE))
    command("clean", "--delete")
    assert folder.final_checkpoint()
