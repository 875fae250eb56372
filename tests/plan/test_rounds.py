"""`repeat`, a stage's own tasks and `${result:parent}`, against the same rounds written out."""

import json
from pathlib import Path

import pytest

from harness import config, plan, run_all
from search_setups import SCALE, leaders, trained
from stagewise.errors import ConfigError

FIRST = {"name": "first", "steps": 2}


def labelling(model, shift, **more):
    return {"run": {"_target_": "searching.label", "model": model, "shift": shift, **more}}


def labelled(task):
    return {"_target_": "searching.labelled", "folder": f"${{result:{task}}}"}


def rounds(repeat, **more):
    tasks = {"samples": labelling("${result:parent}", "${round}")}
    return {"name": "round", "repeat": repeat, "steps": 2, "tasks": tasks, "data": labelled("samples"), **more}


def fingerprints(settings):
    return {result.key: result.fingerprint for result in plan(settings).results}


@pytest.mark.parametrize("sweep", [None, {"seed": [0, 1]}])
def test_rounds_are_the_stages_and_tasks_that_one_would_write_out(sweep):
    after = [{"name": "after", "steps": 1}, {"name": "side", "parent": "round_1", "steps": 1}]
    short = config(
        SCALE,
        stages=[FIRST, rounds(2), *after],
        sweep=sweep,
        tasks={"t": {"shell": "ls ${result:round} ${result:round_samples}"}},
    )
    tasks = {
        "round_1_samples": labelling("${result:first}", 1),
        "round_2_samples": labelling("${result:round_1}", 2),
        "t": {"shell": "ls ${result:round_2} ${result:round_2_samples}"},
    }
    stages = [{"name": f"round_{number}", "steps": 2, "data": labelled(f"round_{number}_samples")} for number in (1, 2)]
    assert fingerprints(short) == fingerprints(config(SCALE, stages=[FIRST, *stages, *after], sweep=sweep, tasks=tasks))


def test_each_round_labels_with_the_one_before_and_another_round_trains_only_itself():
    own = {"samples": labelling("${result:parent}", "${round}", earlier="${result:samples}")}
    seed_task = {"samples": labelling("${result:first}", 0)}
    run_all(config(SCALE, stages=[FIRST, rounds(2, tasks=own)], tasks=seed_task))
    assert trained(run_all(config(SCALE, stages=[FIRST, rounds(3, tasks=own)], tasks=seed_task))) == ["round_3"]

    weight, velocity, slope, expected = 0.0, 0.0, 3.0, []
    for number in (1, 2, 3):
        for _ in range(2):
            velocity = 0.5 * velocity + 2 * 3 / 7 * (weight - slope)  # the mean square of the inputs is 3/7
            weight -= 0.1 * velocity
        expected += [weight] * (number == 1) + [slope := weight + number]
    assert json.loads(Path("results/toy/round_3_samples/slopes.json").read_text()) == pytest.approx(expected, rel=1e-5)


def test_a_dropped_variant_runs_no_task_of_a_later_round():
    own = {"note": {"shell": "echo ${optimizer.lr} ${round} > ${out}/note"}}
    stages = [{**FIRST, "promote": 1}, {"name": "round", "repeat": 2, "steps": 1, "tasks": own}]
    ran = run_all(config(SCALE, stages=stages, sweep={"optimizer.lr": [0.01, 0.3]}))
    assert [rule for rule in ran if rule.startswith("task")] == ["task_round_1_note_lr_0_3", "task_round_2_note_lr_0_3"]
    assert Path("results/toy/best/round_2_note/note").read_text() == "0.3 2\n"


def test_a_search_can_choose_the_number_of_rounds():
    stages = [{"name": "round", "repeat": 1, "steps": 1}]
    ran = run_all(config(SCALE, stages=stages, sweep={"stages.round.repeat": [1, 2]}, search={"trials": 2}))
    assert len(trained(ran)) == 2
    assert Path("results/toy/best/round_2").exists()
    assert [(row["outcome"], *row["scores"]) for row in leaders()] == [("best", "round"), ("finished", "round")]


def test_the_parent_may_be_a_step_and_a_stage_called_parent_takes_precedence():
    own = {"t": {"shell": "ls ${result:parent}"}}
    made = plan(config(SCALE, stages=[FIRST, {"name": "b", "parent": "first@1", "steps": 1, "tasks": own}]))
    assert made.tasks[0].after == ["first@1"]
    made = plan(config(SCALE, stages=[{**FIRST, "name": "parent"}, FIRST, {"name": "b", "steps": 1, "tasks": own}]))
    assert made.tasks[0].after == ["parent"]


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([rounds(2)], "model names the parent, but only a stage that continues another has one"),
        (
            [{**FIRST, "name": "round_2"}, rounds(2)],
            r'repeat makes the stage "round_2", which gives the same .* Rename',
        ),
        (
            [FIRST, rounds(2), {**FIRST, "name": "round_1"}],
            r'name is "round_1", .* as round 1 of the stage at .* Rename',
        ),
        ([FIRST, rounds(2), {**FIRST, "name": "round"}], r'name is "round", which gives the same'),
        ([{**FIRST, "name": "round_1_samples"}, rounds(1)], r'makes the task "round_1_samples"'),
        ([FIRST, rounds(0)], "repeat should be a whole number from 1"),
        ([FIRST, rounds(10**9)], "repeat takes the config past the limit of 200 stages"),
        ([{"name": "round", "repeat": 2, "until_step": 5}], "until_step would end every round at the same step"),
        ([{**FIRST, "seed": "${round}"}], r'"round" is not set'),
    ],
)
def test_a_mistake_is_refused_at_its_line(stages, message):
    with pytest.raises(ConfigError, match=rf"config.yaml:\d+: .*{message}"):
        plan(config(SCALE, stages=stages))
