import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.nn import functional

import toys
from harness import ACCURACY, OWN, STORE, config, elsewhere, evaluate, plan, run_all, run_job
from stagewise.errors import ConfigError
from stagewise.jobs.check import check_plan
from stagewise.store import invalidation

TWO = [{"name": "a", "steps": 6}, {"name": "b", "steps": 6}]


def stored(stage, label):
    return json.loads(Path(f"results/toy/{stage}/evaluation-{label}.json").read_text())


def by_hand(stage, points):
    net = toys.Net().eval()
    net.load_state_dict(load_file(f"results/toy/{stage}/model.safetensors"))
    logits = net(points.inputs)
    return {
        "loss": functional.cross_entropy(logits, points.targets).item(),
        "accuracy": (logits.argmax(1) == points.targets).float().mean().item(),
    }


def test_adding_one_trains_nothing_and_gives_each_stage_the_value_of_a_loop_by_hand():
    run_all(config(stages=TWO))
    shifted = {"data": {"shift": 2, "count": 23}, "metrics": ACCURACY, "batch_size": 5}
    assert run_all(config(stages=TWO, evaluations={"far-off": shifted})) == ["evaluate_far_off_a", "evaluate_far_off_b"]
    for stage, step in (("a", 6), ("b", 12)):
        expected = by_hand(stage, toys.Points("test", shift=2, count=23))
        assert stored(stage, "far-off") == {"step": step, "metrics": pytest.approx(expected, abs=1e-6)}


def test_a_stage_overrides_or_drops_one_and_its_link_follows_the_config():
    chosen = config(stages=TWO, metrics=ACCURACY, evaluations={"x": {"data": {"shift": 2}}})
    run_all(chosen)
    changed = [TWO[0], {**TWO[1], "evaluations": {"x": {"metrics": {"accuracy": None}}}}]
    assert run_all(config(chosen, stages=changed)) == ["evaluate_x_b"]
    assert (list(stored("a", "x")["metrics"]), list(stored("b", "x")["metrics"])) == (["loss", "accuracy"], ["loss"])
    assert run_all(config(chosen, stages=[TWO[0], {**TWO[1], "evaluations": None}])) == []
    assert list(Path("results/toy/b").glob("evaluation-*")) == []


@pytest.mark.slow
@pytest.mark.parametrize("base", [config(ema={"decay": 0.5}), OWN], ids=["shared module", "own module"])
@pytest.mark.parametrize("length", [{"steps": 5}, {"epochs": 1}], ids=["steps", "epochs"])
def test_the_stage_that_holds_a_step_evaluates_it(base, length):
    stages = [{"name": "a", "steps": 5}, {"name": "b", **length}, {"name": "c", **length}]
    run_all(config(base, stages=stages))
    run_all(config(base, stages=stages, evaluations={"curve": {"split": "validation", "at": [2, 5, 8]}}))
    files = sorted(str(path.relative_to("results/toy")) for path in Path("results/toy").glob("*/evaluation-*"))
    assert [file for file in files if "@" not in file] == [
        "a/evaluation-curve-2.json",
        "a/evaluation-curve-5.json",
        "b/evaluation-curve-8.json",
    ]
    for stage, step in (("a", 2), ("a", 5), ("b", 8)):
        with elsewhere(f"until-{step}"):
            expected = evaluate(config(base, stages=[{"name": "a", "steps": step}]))
        assert stored(stage, f"curve-{step}") == expected


def test_a_longer_stage_evaluates_no_earlier_step_again():
    chosen = config(evaluations={"curve": {"at": 4}})
    run_all(chosen)
    assert not any("evaluate" in rule for rule in run_all(config(chosen, stages=[{"name": "a", "steps": 14}])))
    assert stored("a", "curve-4")["step"] == 4


def test_other_arguments_keep_a_held_out_portion_and_a_dataset_of_its_own_is_taken_whole():
    evaluations = {"same": {"data": {"noise": 0}}, "whole": {"data": {"_target_": "toys.Points", "count": 9}}}
    run_all(
        config(
            data={"_target_": "toys.Points", "noise": 0},
            holdout={"test": 0.2},
            metrics=ACCURACY,
            evaluations=evaluations,
        )
    )
    assert stored("a", "same") == json.loads(Path("results/toy/a/test.json").read_text())
    assert stored("a", "whole")["metrics"] == pytest.approx(by_hand("a", toys.Points("test", count=9)), abs=1e-6)


def test_its_data_may_come_from_a_task_which_training_does_not_wait_for():
    run_all(config(metrics=ACCURACY))
    tasks = {"points": {"run": {"_target_": "chores.write_points", "shift": 3}}}
    data = {"_target_": "chores.StoredPoints", "folder": "${result:points}"}
    chosen = config(metrics=ACCURACY, tasks=tasks, evaluations={"x": {"data": data}})
    assert run_all(chosen) == ["task_points", "evaluate_x_a"]
    assert stored("a", "x")["metrics"] == pytest.approx(by_hand("a", toys.Points("test", shift=3)), abs=1e-6)

    made = plan(chosen)
    shutil.rmtree(STORE.folder(made.tasks[0].fingerprint).path)
    Path("offset").write_text("1")
    run_job("task", made.tasks[0])
    invalidation.remove_stale_files(STORE, made)
    assert run_all(chosen) == ["evaluate_x_a"]
    assert stored("a", "x")["metrics"] == pytest.approx(by_hand("a", toys.Points("test", shift=4)), abs=1e-6)


def test_its_data_may_depend_on_the_stage_itself():
    tasks = {"points": {"shell": "ls ${result:a}/model.safetensors; echo 1 > ${out}/shift.json"}}
    data = {"_target_": "chores.StoredPoints", "folder": "${result:points}"}
    ran = run_all(config(tasks=tasks, evaluations={"x": {"data": data}}))
    assert ran.index("convert_a") < ran.index("task_points") < ran.index("evaluate_x_a")


@pytest.mark.parametrize(
    ("base", "evaluation", "message"),
    [
        (config(), {"data": {"nosie": 1}}, 'evaluations.x.data.nosie is not an argument .* Did you mean "noise"'),
        (OWN, {"metrics": ACCURACY}, "evaluations.x.metrics.accuracy would have no effect"),
    ],
)
def test_a_mistake_in_one_is_found_before_anything_trains(base, evaluation, message):
    with pytest.raises(ConfigError, match=message):
        check_plan(STORE, plan(config(base, evaluations={"x": evaluation})))
