import re

import pytest

from harness import STORE, config, plan, scheduler, write
from stagewise.errors import ConfigError
from stagewise.jobs.graph import jobs_of
from stagewise.workflow.planning import read_plan

BASE = {"name": "base", "steps": 10}
CODE = {"name": "code", "parent": "base", "steps": 5, "data": {"noise": 0.5}, "optimizer": {"lr": 0.1}}
CHAT = {"name": "chat", "parent": "base", "steps": 4, "data": {"shift": 1}}
EARLY = {"name": "early", "parent": "base@4", "until_step": 7}


def stages_of(*stages, **sections):
    return {stage.name: stage for stage in plan(config(stages=list(stages), **sections)).stages}


def jobs(*stages, **sections):
    return {job.rule: job for job in jobs_of(STORE, plan(config(stages=list(stages), **sections)))}


def test_a_branch_is_the_stage_that_it_would_be_in_a_line():
    tree = stages_of(BASE, CODE, CHAT)
    for branch in (CODE, CHAT):
        in_line = stages_of(BASE, {key: value for key, value in branch.items() if key != "parent"})[branch["name"]]
        found = tree[branch["name"]]
        assert (found.fingerprint, found.settings, found.start) == (in_line.fingerprint, in_line.settings, 10)


def test_each_stage_without_a_child_is_tested():
    other = {"name": "other", "parent": "none", "steps": 3}
    found = jobs(BASE, CODE, {"name": "longer", "steps": 1}, CHAT, EARLY, other)
    tested = {rule for rule, job in found.items() if job.kind == "test" and job.is_target}
    assert tested == {"test_longer", "test_chat", "test_early", "test_other"}


def test_a_stage_without_a_parent_starts_from_the_top_level():
    tree = stages_of(BASE, CODE, {"name": "other", "parent": "none", "steps": 3})
    assert tree["other"].fingerprint == stages_of({"name": "x", "steps": 3})["x"].fingerprint


def test_a_parent_may_be_written_below_its_child():
    assert stages_of(CODE, {**BASE, "parent": "none"})["code"].fingerprint == stages_of(BASE, CODE)["code"].fingerprint


def test_gates_follow_the_parents_alone():
    gate = {"require": {"loss": "< 9"}}
    found = jobs({**BASE, **gate}, {**CODE, **gate}, CHAT, EARLY, evaluations={"curve": {"at": 2}})
    assert found["train_chat"].gates == found["train_early"].gates == [found["gate_base"].output]
    assert found["train_base_at_2"].gates == []


def test_a_step_counts_from_the_start_of_the_run_and_does_not_depend_on_its_stages_length():
    early = stages_of(BASE, EARLY)["early"]
    assert (early.start, early.fingerprint) == (4, stages_of({**BASE, "steps": 99}, EARLY)["early"].fingerprint)
    assert early.fingerprint != stages_of(BASE, {**EARLY, "parent": "base@5", "until_step": 8})["early"].fingerprint


def test_a_step_depends_on_a_length_that_the_config_reads():
    cosine = {"scheduler": scheduler("CosineAnnealingLR", T_max="${steps}")}
    first, second = (stages_of({**BASE, "steps": steps}, EARLY, **cosine)["early"] for steps in (10, 20))
    assert first.fingerprint != second.fingerprint


def test_variants_of_other_lengths_share_no_step_as_their_code_may_read_the_length():
    made = plan(config(stages=[BASE, EARLY], sweep={"stages.base.steps": [10, 20]}))
    assert len({stage.fingerprint for stage in made.stages if stage.name == "early"}) == 2


def test_a_sweep_over_the_step_shares_the_stage_which_keeps_them_all():
    made = plan(config(stages=[BASE, EARLY], sweep={"stages.early.parent": ["base@2", "base@4"]}))
    (base,) = [job.owner for job in jobs_of(STORE, made) if job.general_name == "train_base"]
    assert base.checkpointing.milestones == [2, 4]


def test_a_name_that_looks_like_a_step_wins():
    tree = stages_of(BASE, {"name": "base@4", "steps": 1}, {"name": "x", "parent": "base@4", "steps": 1})
    assert tree["x"].parent == tree["base_4"].fingerprint
    assert stages_of(BASE, {"name": "base_4", "parent": "base@4", "steps": 1})["base_4"].start == 4


def test_a_stage_called_none_can_be_named_but_not_as_a_parent():
    none = {"name": "none", "steps": 1}
    tree = stages_of(none, {"name": "x", "steps": 1, "init": "stage:none"})
    assert tree["x"].sources == {"stage:none": tree["none"].fingerprint}
    with pytest.raises(ConfigError, match='parent is none, but a stage is also called "none"'):
        stages_of(none, {"name": "x", "parent": "none", "steps": 1})


def test_an_average_counts_by_its_shares_and_not_by_their_order_or_scale():
    def soup(average):
        return stages_of(BASE, CODE, CHAT, {"name": "s", "parent": "base", "steps": 0, "average": average})[
            "s"
        ].fingerprint

    assert soup({"code": 1, "chat": 1}) == soup({"chat": 3, "code": 3}) == soup(["code", "chat"])
    assert soup({"code": 1, "chat": 2}) != soup({"code": 2, "chat": 1})


def test_each_leaf_has_an_ensemble_of_its_own():
    made = plan(config(stages=[BASE, CODE, CHAT], sweep={"seed": [0, 1]}, ensemble=["seed"]))
    ensembles = {stage.name: list(stage.sources) for stage in made.stages if not stage.values}
    assert ensembles == {f"ensemble_{leaf}": [f"stage:seed={n}/{leaf}" for n in (0, 1)] for leaf in ("code", "chat")}


def test_the_fingerprints_of_a_graph_are_pinned():
    tasks = {
        "points": {"run": {"_target_": "chores.write_points", "shift": 1}},
        "copy": {"shell": "cp ${result:chat}/validation.json ${out}/metrics.json"},
    }
    soup = {"name": "soup", "parent": "base", "steps": 0, "average": {"code": 1, "early": 2}}
    reader = {"name": "reader", "steps": 1, "data": {"_target_": "chores.StoredPoints", "folder": "${result:points}"}}
    made = plan(
        config(stages=[BASE, CODE, CHAT, EARLY, soup, reader], tasks=tasks, evaluations={"x": {"batch_size": 2}})
    )
    assert {result.name: result.fingerprint for result in made.results} == {
        "points": "f834045c8f5450c3",
        "base": "b0d18ce581ae65ab",
        "base@4": "abf107ec3cd0ea43",
        "chat": "493737df3f70f9aa",
        "copy": "1e758988792c99f7",
        "code": "65c728eceaf4eda1",
        "early": "4d62e3952f47eeae",
        "soup": "d716b630fd54af65",
        "reader": "b0a20c1093f31f72",
    }
    assert made.stages[0].further_evaluation("x") == "8d02ff971ec96ae4"


START = """model: toys.Net
data: toys.Points
stages:
  - {name: base, steps: 10}
"""


@pytest.mark.parametrize(
    ("rest", "line", "message"),
    [
        ("  - {name: a, parent: bsae, steps: 1}", 5, 'names "bsae".*stage or task.*"base"'),
        ("  - {name: a, parent: a, steps: 1}", 5, "closes a cycle: a needs a. Remove"),
        ("  - {name: a, parent: b, steps: 1}\n  - {name: b, steps: 1}", 6, "a needs b, which needs a. Remove"),
        ("  - {name: a, parent: base@11, steps: 1}", 5, 'base@11, but "base" runs from step 0 to step 10. Steps count'),
        ("  - {name: a, steps: 5}\n  - {name: b, parent: a@3, steps: 1}", 6, '"a" runs from step 10 to step 15'),
        ("  - {name: a, parent: base@1e3, steps: 1}", 5, "After @ comes a whole number"),
        ("  - {name: a, parent: [base], steps: 1}", 5, "To join several stages, use `average`"),
        ("  - {name: a, parent: base@4, until_step: 3}", 5, 'stage "base@4" already ends at 4'),
        ("  - {name: a, steps: 1, init: 'stage:base@11'}", 5, "names base@11, but"),
        ("parent: base", 5, "It belongs directly in a stage."),
        ("  - {name: a, steps: 0, average: {base: 1, b: 1}}", 5, 'names "b".*stage or task'),
        ("  - {name: a, steps: 0, average: {base: 0}}", 5, "should be greater than 0"),
        ("  - {name: a, steps: 0, average: [base], handoff: full}", 5, "an average starts with a fresh optimizer"),
        (
            "  - {name: a, steps: 1, model: toys.Echo}\n  - {name: b, steps: 0, average: [base, a]}",
            6,
            "toys.Echo.* base .*toys.Net.*averaged",
        ),
        ("tasks: {Base: {shell: ls}}", 5, "same folder and rule names .* as the stage at config/config.yaml:4. Rename"),
        ("tasks: {t: {shell: ls, run: a.b}}", 5, "needs either run"),
        ("tasks: {t: {run: a.b, size: 3}}", 5, "Arguments go under run"),
        ("tasks: {t: {run: {_target_: a.b, out: x}}}", 5, "sets out"),
        ("tasks: {t: {shell: ls, resources: {nodes: 2}}}", 5, "a task is one process"),
        ("tasks: {t: {shell: 'ls ${result:u}'}}", 5, 'names "u".*stage or task'),
        ("tasks: {t: {shell: 'ls ${result:t}'}}", 5, "closes a cycle: t needs t"),
        ("tasks: {t: {shell: 'ls ${HOME}'}}", 5, '"HOME" is not set at the top level. Set it, or write'),
        ("tasks: {t: {shell: ls}, u: {shell: 'ls ${result:t@1}'}}", 5, "a task has no steps"),
        ("tasks: {t: {shell: ls, track: '${result:base}'}}", 5, "track lists a result"),
        ("tasks: [a]", 5, "tasks .*mapping"),
        ("  - {name: a, parent: t, steps: 1}\ntasks: {t: {shell: ls}}", 5, 'names the task "t", but needs a stage'),
        (
            "loss: {_target_: a.b, x: '${result:t}'}\ntasks: {t: {shell: 'ls ${result:base}'}}",
            6,
            "base needs t, which needs base",
        ),
        ("  - {name: a, steps: '${result:base}'}", 5, "which is a folder"),
        ("evaluations: {c: {at: [4, 11]}}", 5, 'has step 11, which no stage with this evaluation holds: "base" runs'),
        ("evaluations: {a/b: {}}", 5, "It names a file"),
        ("evaluations: {c: {steps: 3}}", 5, "is not a known key"),
        ("  - {name: a, steps: 1, data: {splits: {test: null}}, evaluations: {c: {}}}", 5, "there is no test split"),
    ],
)
def test_a_mistake_in_the_graph_gets_its_file_its_line_and_a_remedy(rest, line, message):
    write(START + rest)
    with pytest.raises(ConfigError) as error:
        read_plan(STORE)
    assert str(error.value).startswith(f"config/config.yaml:{line}: ")
    assert re.search(message.replace("?", r"\?"), str(error.value))
