"""A result's project gives the same fingerprints as the config that made it, and with --run the same bits."""

import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest
import yaml

from editing import LINE, edit, forget_project_modules, plain_run, write_line_project
from harness import STORE, command, config, elsewhere, plan, result, run_all, scheduler
from remotes import with_remote
from running import BIN, CHECKOUT, ENVIRONMENT, make_project, snakemake
from setups import EXPERIMENT, SETUPS
from stagewise.config.config_writing import yaml_text
from stagewise.recipes.configs import ConfigWriter, ResultGraph
from stagewise.workflow.planning import read_plan

COSINE = scheduler("CosineAnnealingLR", T_max="${steps}")
SGD = {"_target_": "torch.optim.SGD", "lr": 0.1}
GRAPHS = {
    "a schedule that restarts": config(
        scheduler=COSINE, stages=[{"name": "a", "steps": 4}, {"name": "b", "steps": 4}, {"name": "c", "until_step": 11}]
    ),
    "settings that come and go": config(
        vars={"plain": SGD, "text": "\\${not a reference} 1e-3"},
        optimizer={**SGD, "momentum": 0.9},
        stages=[
            {"name": "a", "steps": 2, "frozen": "head.*", "ema": {"decay": 0.5}, "trainer": {"gradient_clip_val": 1}},
            {"name": "b", "steps": 2, "optimizer": "${vars.plain}", "ema": None, "version": "${vars.text}"},
            {"name": "c", "epochs": 1, "trainable": [], "trainer": {"gradient_clip_val": None}, "version": "1e-3"},
            {"name": "d", "steps": 2, "trainable": None, "optimizer": {**SGD, "dampening": 0.5}, "callbacks": []},
        ],
    ),
    "ramps": config(
        stages=[
            {"name": "a", "steps": 4, "ramps": {"data.noise": {0: 0.1, 8: 0.3}}},
            {"name": "b", "steps": 2},
            {"name": "c", "steps": 2, "ramps": {"data.noise": None}, "skip": [{"at": 7, "steps": 1}]},
        ]
    ),
    "branches, rounds and tasks": config(
        tasks={
            "size": {"shell": "echo ${vars.words} '\\${HOME}' > ${out}/n"},
            "copy": {"shell": "cat ${result:size}/n ${result:base@2}/metrics.csv > ${out}/n", "push": False},
            "unused": {"shell": "true"},
        },
        vars={"words": "two words; $(x)"},
        stages=[
            {"name": "base", "steps": 4},
            {"name": "other", "steps": 1},
            {"name": "left", "parent": "base@2", "steps": 1, "repeat": 2},
            {"name": "right", "parent": "none", "steps": 1, "init": "stage:base", "version": "${result:copy}/n"},
            {"name": "soup", "steps": 1, "average": {"left": 1, "right": 3}},
        ],
    ),
    "a variant": config(sweep={"optimizer.lr": [0.1, 0.2]}),
    "two optimizers": EXPERIMENT,
    **{name: SETUPS[name] for name in ("mix of streams", "own plateau", "validation sets", "weighted")},
}


def assert_same_fingerprints(made):
    results = ResultGraph(made).used_by(made.stages[-1])
    writer = ConfigWriter(STORE, results)
    Path("reproduced.yaml").write_text(yaml_text(writer.config(made.name)))
    again = read_plan(STORE, [Path("reproduced.yaml")])
    found = {one.name: (one.fingerprint, one.certain_conditions) for one in again.results}
    found = {name: one for name, one in found.items() if "@" not in name or name in writer.names.values()}
    assert found == {writer.names[one.fingerprint]: (one.fingerprint, one.certain_conditions) for one in results}


@pytest.mark.parametrize("name", GRAPHS)
def test_the_written_config_has_the_same_fingerprints_and_only_what_the_result_uses(name):
    assert_same_fingerprints(plan(GRAPHS[name]))


@pytest.mark.parametrize("example", ["curriculum", "fashion-mnist", "scaling", "tabular", "world-model"])
def test_so_has_that_of_each_example(example):
    shutil.copytree(CHECKOUT / "examples" / example, ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("results"))
    made = read_plan(STORE)
    assert_same_fingerprints(made.model_copy(update={"stages": [one for one in made.stages if one.name != "ensemble"]}))


def reproduce(*words, ok=True):
    done = subprocess.run([BIN / "stagewise", "reproduce", *words], capture_output=True, text=True, env=ENVIRONMENT)
    assert (done.returncode == 0) == ok, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture
def line(project, monkeypatch):
    monkeypatch.syspath_prepend(project)
    write_line_project()
    yield config(LINE, callbacks=[])
    forget_project_modules()


def test_without_run_no_code_runs_and_the_data_is_listed(line):
    edit("line.py", "GAIN = 1.0", "GAIN = 1.0; Path('imported').touch()")
    Path("unrelated.py").write_text("")
    run_all(line)
    Path("imported").unlink()
    output = command("reproduce", "results/toy/a", "paper")
    assert "It needs this data, at these paths:\n  points" in output
    assert not list(Path().rglob("imported"))
    assert [path.name for path in Path("paper").glob("*.py")] == ["line.py"]
    assert "torch==" in Path("paper/requirements.txt").read_text()
    assert "is not empty" in command("reproduce", "results/toy/a", "points", ok=False)
    shutil.copytree("points", "paper/points")
    edit("paper/points/training", "4", "5")
    assert "points/training changed" in command("reproduce", "results/toy/a", "paper", "--run", ok=False)


def test_data_that_is_untracked_is_listed_too(line):
    run_all(config(line, data={"_target_": "line.points", "folder": "points"}, untracked=["data.folder"]))
    assert "at these paths:\n  points\n" in command("reproduce", "results/toy/a", "paper")


def test_the_files_of_other_runs_that_a_config_names_are_listed(line):
    tasks = {"copy": {"shell": "cp -r points/. ${out}"}}
    run_all(config(line, tasks=tasks, data={"_target_": "line.points", "folder": "${result:copy}"}))
    command("continue", "results/toy/a/checkpoint.ckpt", "--steps", 1, "-o", "continued.yaml")
    task = plan(config(line, tasks=tasks)).tasks[0]
    run_all(yaml.safe_load(Path("continued.yaml").read_text()))
    listed = command("reproduce", "results/continued/continued", "paper").partition("at these paths:")[2].split()
    assert f"results/_store/{task.fingerprint}/files" in listed


@pytest.mark.slow
def test_the_project_of_a_task_has_no_stage_that_it_does_not_use(line):
    make_project(config(line, tasks={"count": {"shell": "wc -l < points/test > ${out}/n"}}))
    snakemake("task_count")
    reproduce("results/toy/count", "paper")
    assert not list(Path("paper").glob("*.py"))
    shutil.copytree("points", "paper/points")
    assert "count  the same bits" in reproduce("results/toy/count", "paper", "--run")


def test_a_kept_result_has_the_code_that_made_it(line):
    plain_run(config(line, ask_after_minutes=0))
    edit("line.py", "GAIN = 1.0", "GAIN = 2.0")
    command("keep")
    command("reproduce", "results/toy/a", "paper")
    assert "GAIN = 1.0" in Path("paper/line.py").read_text()


@pytest.mark.parametrize("name", ["../escaped.py", "/tmp/escaped.py", ".git/hooks/pre-commit"])
def test_a_recipe_cannot_write_outside_its_project(line, remote_folder, name):
    run_all(with_remote(line, remote_folder))
    command("push")
    with zipfile.ZipFile("results/toy/a/recipe.zip", "a") as archive:
        archive.writestr(name, "")
    assert "outside its project" in command("reproduce", "results/toy/a", "paper", ok=False)
    assert not Path("paper").exists()
    assert "has no finished result toy/b. Its names are: toy/a." in command(
        "reproduce", f"{remote_folder}/results/toy/b", "paper", ok=False
    )
    assert "Wrote the project" in command("reproduce", f"{remote_folder}/results/toy/a", "paper")


@pytest.fixture
def remote_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("remote")


@pytest.mark.slow
def test_a_handed_folder_reproduces_with_its_parent_and_task_and_a_difference_exits_with_1(line):
    Path("copy.sh").write_text(
        "mkdir $1/points; for split in training validation test; do cp points/$split $1/points; done"
    )
    data = {"_target_": "line.points", "folder": "${result:prepare}/points"}
    stages = [{"name": "a", "steps": 3}, {"name": "b", "steps": 3}]
    make_project(
        config(line, data=data, tasks={"prepare": {"shell": "bash copy.sh ${out}", "track": "points"}}, stages=stages)
    )
    snakemake("train_b")
    shutil.copytree("results/toy/b", "../" + Path.cwd().name + "-reader/b")
    points = Path("points").absolute()
    with elsewhere("../" + Path.cwd().name + "-reader"):
        assert "It lacks points" in reproduce("b", "paper", "--run", ok=False)
        shutil.copytree(points, "paper/points")
        assert "prepare  the same bits\na        the same bits\nb        the same bits" in reproduce(
            "b", "paper", "--run"
        )
        edit("paper/config/config.yaml", "0.01", "0.02")
        assert "b        DIFFERENT" in reproduce("b", "paper", "--run", ok=False)


@pytest.mark.slow
def test_the_demo_reproduces_from_s3_in_an_empty_folder(bucket):
    with elsewhere("author"):
        for name in ("Snakefile", "config", "examples/demo", "profiles", "rules"):
            (shutil.copytree if (CHECKOUT / name).is_dir() else shutil.copy)(CHECKOUT / name, name)
        snakemake("train_long", "--config", f"remote={bucket.address}")
    with elsewhere("reader"):
        output = reproduce(f"{bucket.address}/results/demo/long", "paper", "--run")
        assert "It has recorded no data files" in output
    assert "short   the same bits\nmedium  the same bits\nlong    the same bits" in output
    assert result("reader/paper/results/demo/long") == result("author/results/demo/long")
