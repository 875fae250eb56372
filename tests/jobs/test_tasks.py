import json
import shutil
from pathlib import Path

import pytest
import torch

from harness import STORE, command, config, load, plan, result, run_all, run_job, uninterrupted
from stagewise.errors import ConfigError, StagewiseError
from stagewise.jobs.check import check_plan
from stagewise.jobs.graph import jobs_of
from stagewise.jobs.output_links import link_results
from stagewise.store import invalidation

POINTS = {"run": {"_target_": "chores.write_points", "shift": 1}}
READER = config(
    data={"_target_": "chores.StoredPoints", "folder": "${result:points}"},
    tasks={"points": POINTS},
    stages=[{"name": "a", "steps": 3}],
)
AWKWARD = "a  b'c\"d $(touch broken) `touch broken` * ; \\ \n-e"


def run_task(task, **sections):
    """Run one task that needs nothing, and return its folder."""
    made = plan(config(tasks={"t": task}, **sections))
    link_results(STORE, made)
    run_job("task", made.tasks[0])
    return Path("results/toy/t")


def task_status():
    return json.loads(command("status", "--json"))["tasks"][0]


def test_a_stage_waits_for_its_task_and_trains_on_what_it_has_written():
    assert run_all(READER)[:2] == ["task_points", "train_a"]
    by_hand = config(data={"_target_": "toys.Points", "shift": 1}, stages=READER["stages"])
    assert result("results/toy/a") == uninterrupted(by_hand)
    assert Path("results/toy/points/shift.json").read_text() == "1"


def test_an_edit_of_the_task_reruns_what_depends_on_it_and_undoing_it_nothing():
    run_all(READER)
    edited = config(READER, tasks={"points": {"run": {**POINTS["run"], "shift": 2}}})
    assert {"task_points", "train_a"} < set(run_all(edited))
    assert run_all(READER) == []
    assert Path("results/toy/points/shift.json").read_text() == "1"
    renamed = config(
        READER, tasks={"p": {**POINTS, "resources": {"threads": 2}}}, data={**READER["data"], "folder": "${result:p}"}
    )
    assert run_all(renamed) == []


def test_a_moved_project_has_nothing_to_do(monkeypatch, project):
    chosen = config(READER, tasks={"points": POINTS, "copy": {"shell": "cp ${result:points}/shift.json ${out}"}})
    Path("here").mkdir()
    monkeypatch.chdir("here")
    run_all(chosen)
    (project / "here").rename(project / "there")
    assert run_all(chosen) == []


def test_a_tracked_file_and_a_version_count():
    Path("input").write_text("one")
    task = {"shell": "cp input ${out}/copy", "track": "input"}
    first = run_task(task).resolve()
    Path("input").write_text("two")
    assert (run_task(task) / "copy").read_text() == "two"
    Path("input").write_text("one")
    assert run_task(task).resolve() == first != run_task({**task, "version": "2"}).resolve()


def test_a_tracked_file_that_changes_under_a_task_fails_it():
    Path("input").write_text("one")
    with pytest.raises(StagewiseError, match="has changed since this run began"):
        run_task({"shell": "echo two > input", "track": "input"})


def test_a_failed_task_leaves_nothing_that_counts_and_starts_afresh():
    with pytest.raises(ValueError, match="the chore has a bug"):
        run_task({"run": "chores.fail_halfway"})
    assert not Path("results/toy/t").exists()
    assert (task_status()["state"], task_status()["error"]) == ("failed", "ValueError: the chore has a bug")
    (
        STORE.folder(plan(config(tasks={"t": {"run": "chores.fail_halfway"}})).tasks[0].fingerprint).path / "out/stale"
    ).touch()
    Path("mended").touch()
    assert sorted(path.name for path in run_task({"run": "chores.fail_halfway"}).iterdir()) == ["half", "whole"]


@pytest.mark.parametrize("shell", ["false; true", "false | cat", "echo $UNSET_VARIABLE", "kill -9 $$"])
def test_any_part_of_a_command_fails_it(shell):
    with pytest.raises(StagewiseError, match="The command (exited with status|was killed by SIGKILL)"):
        run_task({"shell": shell})


def test_a_task_with_a_file_missing_runs_again_and_the_rest_is_set_aside():
    (run_task(POINTS) / "shift.json").unlink()
    assert task_status()["state"] == "waiting"
    assert (run_task(POINTS) / "shift.json").exists()
    assert len(list(STORE.set_aside.glob("*/out/started"))) == 1
    run_task(POINTS)
    assert Path("ran").read_text().split() == ["write_points"] * 2


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("${vars.x}", "{}"),
        ("--x=${vars.x}.", "--x={}."),
        ('"a ${vars.x} b"', "a {} b"),
        ("'a ${vars.x} b'", "a {} b"),
        ('"it\'s ${vars.x}"', "it's {}"),
        ("\\'${vars.x}", "'{}"),
        ('"$(printf %s ${vars.x})"', "{}"),
        ("${vars.empty}", ""),
        ('"\\${HOME:+home}"', "home"),
    ],
)
def test_what_a_reference_gives_stays_one_word_of_text(word, expected):
    shell = f"# it's a comment\nprintf '[%s]' {word} > ${{out}}/words"
    folder = run_task({"shell": shell}, vars={"x": AWKWARD, "empty": ""})
    assert (folder / "words").read_text() == f"[{expected.format(AWKWARD)}]"
    assert not Path("broken").exists()


@pytest.mark.parametrize(
    ("task", "metrics"),
    [
        (POINTS, {"shift": 1, "samples/training": 40, "debug": 0}),
        ({"shell": """echo '{"a": 0.5, "b": NaN, "c": "text"}' > ${out}/metrics.json"""}, {"a": 0.5, "b": None}),
        ({"shell": """echo '{"step": 3, "metrics": {"a": 1}}' > ${out}/metrics.json"""}, {"a": 1}),
        ({"run": "chores.wander"}, {}),
    ],
)
def test_the_numbers_that_it_returns_or_writes_are_its_metrics(task, metrics, project):
    run_task(task)
    assert Path.cwd() == project
    assert (task_status()["state"], task_status()["metrics"]) == ("done", metrics)


def test_metrics_that_are_no_json_fail_the_task():
    with pytest.raises(StagewiseError, match="metrics.json .*JSON"):
        run_task({"shell": "echo 'a: 1' > ${out}/metrics.json"})


def test_each_attempt_draws_the_same_numbers():
    first, second = (
        json.loads((run_task({"run": "chores.draw", "version": v}) / "metrics.json").read_text()) for v in "ab"
    )
    assert first == second
    assert first["torch"] == torch.rand((), generator=torch.Generator().manual_seed(0))


def test_a_tasks_gate_holds_back_what_depends_on_it_and_debug_mode_does_not_open_it_for_good():
    gated = config(READER, tasks={"points": {**POINTS, "require": {"shift": "> 1"}}})
    assert "train_a" in run_all(config(gated, debug=True))
    with pytest.raises(StagewiseError, match='Task "points" misses its gate: shift is 1, and must be > 1'):
        run_all(gated)
    assert not Path("results/toy/a/checkpoint.ckpt").exists()
    assert Path("ran").read_text().split() == ["write_points"]


def test_a_task_that_reads_debug_has_a_result_of_its_own_in_debug_mode():
    task = {"shell": "echo ${debug} > ${out}/mode"}
    run_task(task, debug=True)
    assert (run_task(task) / "mode").read_text() == "false\n"
    assert Path("results/toy-debug/t/mode").read_text() == "true\n"


def test_variants_share_a_task_unless_it_differs():
    tasks = {"points": POINTS, "loss": {"run": {"_target_": "chores.read_loss", "file": "${result:a}/validation.json"}}}
    chosen = config(READER, tasks=tasks, sweep={"seed": [0, 1], "tasks.points.run.shift": [1, 2]})
    rules = [job.rule for job in jobs_of(STORE, plan(chosen)) if job.kind == "task"]
    assert [rule for rule in rules if "points" in rule] == ["task_points_shift_1", "task_points_shift_2"]
    assert len(rules) == 6


def test_a_task_that_names_an_evaluation_waits_for_it_and_runs_again_when_that_changes():
    chosen = config(
        tasks={"t": {"run": {"_target_": "chores.read_loss", "file": "${result:a}/test.json"}}},
        stages=[{"name": "a", "steps": 2}, {"name": "b", "steps": 1}],
    )
    run_all(chosen)
    edited = config(chosen, data={"_target_": "toys.Points", "splits": {"test": {"shift": 2}}})
    assert set(run_all(edited)) == {"test_a", "test_b", "task_t"}
    assert (
        task_status()["metrics"]["value"] == json.loads(Path("results/toy/a/test.json").read_text())["metrics"]["loss"]
    )


def test_a_task_that_gets_a_folder_finds_its_evaluations_and_follows_those_that_it_reads():
    chosen = config(tasks={"t": {"run": {"_target_": "chores.read_folder", "folder": "${result:a}"}}})
    (job,) = [job for job in jobs_of(STORE, plan(chosen)) if job.kind == "task"]
    assert {file.name for file in job.waits_for} == {"validation.json", "test.json"}
    run_all(chosen)
    assert run_all(config(chosen, test={"precision": "bf16"})) == ["test_a"]
    assert run_all(config(chosen, validation={"precision": "bf16"})) == ["validate_a", "task_t"]


def test_a_stage_starts_from_weights_that_a_task_has_written():
    run_all(
        config(
            tasks={"t": {"run": "chores.write_weights"}}, init="${result:t}/net.pt", stages=[{"name": "a", "steps": 0}]
        )
    )
    assert torch.equal(
        load("results/toy/a")["state_dict"]["model.head.bias"], torch.load("results/toy/t/net.pt")["head.bias"]
    )


def test_blocks_are_fitted_on_a_table_that_a_task_has_written():
    table = {"shell": "(echo x,y; for n in 1 2 3 4 5 6 7 8 9 10; do echo $n,$((n % 2)); done) > ${out}/t.csv"}
    data = {"_target_": "stagewise.Table", "path": "${result:t}/t.csv", "target": "y", "splits": {"test": None}}
    blocks = {"target": {"steps": "stagewise.Labels"}}
    ran = run_all(
        config(tasks={"t": table}, data=data, blocks=blocks, model="torch.nn.Linear", holdout={"validation": 0.2})
    )
    assert ran[:3] == ["task_t", "fit_a", "train_a"]


@pytest.mark.parametrize(("offset", "is_outdated"), [("0", False), ("1", True)])
def test_a_stage_is_outdated_only_if_its_task_comes_out_otherwise_the_next_time(offset, is_outdated):
    Path("offset").write_text("0")
    run_all(READER)
    made = plan(READER)
    shutil.rmtree(STORE.folder(made.tasks[0].fingerprint).path)
    Path("offset").write_text(offset)
    run_job("task", made.tasks[0])
    assert invalidation.built_on_replaced(STORE, made) == (made.stages if is_outdated else [])


def test_clean_removes_an_old_task_and_keeps_one_that_a_linked_stage_was_built_on():
    run_all(READER)
    old = Path("results/toy/points").resolve()
    run_all(config(READER, name="other", tasks={"points": {"run": {**POINTS["run"], "shift": 2}}}))
    Path("results/toy/points").unlink()
    command("clean", "--delete")
    assert old.exists()
    Path("results/toy/a").unlink()
    assert 'old result of "points"' in command("clean", "--delete")
    assert not old.exists()
    assert Path("results/other/points/shift.json").exists()


@pytest.mark.parametrize(
    ("run", "message"),
    [
        ("chores.nothing", r"tasks.t.run is wrong: chores.nothing cannot be imported"),
        (
            {"_target_": "chores.write_points", "shfit": 1},
            'tasks.t.run.shfit is not an argument .* Did you mean "shift"',
        ),
        ({"_target_": "chores.no_folder", "size": 1}, "takes no `out`"),
    ],
)
def test_a_mistake_in_a_tasks_function_is_found_before_anything_runs(run, message):
    with pytest.raises(ConfigError, match=message):
        check_plan(STORE, plan(config(tasks={"t": {"run": run}})))
