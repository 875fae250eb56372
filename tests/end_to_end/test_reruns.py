import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import command, config, load, result, uninterrupted, write
from running import CHECKOUT, ENVIRONMENT, make_project, snakemake, started
from setups import TWO_STAGES

A, B = TWO_STAGES["stages"]
OF_A = {"train_a", "convert_a", "validate_a"}
OF_B = {"train_b", "convert_b", "validate_b", "test_b"}
FILES = {"checkpoint.ckpt", "metrics.csv", "config.yaml", "train.log", "model.safetensors", "validation.json"}


def attempts(stage):
    return json.loads(Path(f"results/toy/{stage}/stage.json").read_text())["attempts"]


def test_one_command_trains_converts_validates_and_tests(finished):
    assert {path.name for path in Path("results/toy/a").iterdir()} >= FILES
    assert not Path("results/toy/a/test.json").exists()
    test = json.loads(Path("results/toy/b/test.json").read_text())
    assert (test["step"], sorted(test["metrics"])) == (12, ["accuracy", "loss"])
    assert result("results/toy/b") == uninterrupted(TWO_STAGES)
    assert f"test: loss {test['metrics']['loss']:.4g}" in finished
    assert "Results are in results/toy/" in finished
    assert "warning" not in finished.lower()


def test_a_moved_folder_with_touched_files_and_other_resources_has_nothing_to_do(finished):
    shutil.rmtree(".snakemake")
    for name in ("b/model.safetensors", "b/checkpoint.ckpt", "a/checkpoint.ckpt"):
        os.utime(f"results/toy/{name}")
    write(config(TWO_STAGES, resources={"threads": 2, "mem_mb": 100}, loader={"workers": 0}))
    assert "Nothing to be done" in snakemake().output


def test_an_edit_reruns_what_it_affects_and_undoing_it_nothing(finished):
    before = Path("results/toy/b").resolve()
    write(config(TWO_STAGES, stages=[A, {**B, "optimizer": {"lr": 0.5}}]))
    assert snakemake("-n").jobs == OF_B
    assert Path("results/toy/b").resolve() == before
    assert snakemake("--until", "train_b").jobs == {"train_b"}
    assert load("results/toy/b")["stagewise"]["config"]["optimizer"]["lr"] == 0.5
    write(TWO_STAGES)
    assert "Nothing to be done" in snakemake().output
    assert Path("results/toy/b").resolve() == before


def test_a_new_metric_evaluates_again_and_a_new_seed_trains_all(finished):
    assert snakemake("-n", "--config", "metrics={accuracy: {top_k: 2}}").jobs == {"validate_a", "validate_b", "test_b"}
    assert snakemake("-n", "--config", "seed=1").jobs == OF_A | OF_B


def test_a_configfile_replaces_the_default_one():
    make_project(TWO_STAGES)
    write(config(stages=[{"name": "only one", "steps": 1}]), "my file.yaml")
    jobs = snakemake("-n", "--configfile", "my file.yaml").jobs
    assert jobs == {f"{kind}_only_one" for kind in ("train", "convert", "validate", "test")}


def test_a_failed_stage_shows_its_cause_and_reruns_alone():
    make_project(TWO_STAGES)
    Path("trouble").write_text("on_train_batch_start 9 bug")
    first = snakemake("--keep-going", ok=False)
    assert 'Stage "b" failed: ValueError: the toy has a bug' in first.output
    assert Path("results/toy/a/validation.json").exists()
    assert snakemake("-n").jobs == OF_B
    assert "Resuming at step 8" in snakemake("--until", "train_b").output
    assert (attempts("a"), attempts("b")) == (1, 2)
    assert result("results/toy/b") == uninterrupted(TWO_STAGES)


def test_the_dag_has_each_rule_and_needs_neither_torch_nor_the_users_code():
    write(TWO_STAGES)
    command = [sys.executable, "-X", "importtime", "-m", "snakemake", "-s", CHECKOUT / "Snakefile", "--dag"]
    run = subprocess.run(command, capture_output=True, text=True, check=True, env=ENVIRONMENT)
    names = dict(re.findall(r'(\d+)\[label = "(\w+)"', run.stdout))
    edges = {(names[a], names[b]) for a, b in re.findall(r"(\d+) -> (\d+)", run.stdout)}
    chain = {("train_a", "train_b"), ("train_b", "convert_b"), ("convert_b", "validate_b"), ("convert_b", "test_b")}
    assert edges >= chain
    assert re.search(r"\| +stagewise.plan.stages$", run.stderr, re.MULTILINE)
    assert not re.search(r"\| +(torch|toys)$", run.stderr, re.MULTILINE)
    assert not Path("results").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("last", "message"),
    [({"step": 1}, 'Did you mean "steps"'), ({"model": {"widht": 1}}, 'Did you mean "width"')],
    ids=["key", "argument"],
)
def test_a_mistake_in_the_last_stage_stops_the_run_before_the_first_trains(last, message):
    make_project(config(TWO_STAGES, stages=[A, {**B, **last}]))
    run = snakemake(ok=False)
    assert re.search(rf"config/config.yaml:\d+: stages\[1\].*{message}", run.output)
    assert "Traceback" not in run.output
    assert not run.jobs


def test_a_comment_runs_nothing_and_a_dry_run_names_an_edit(finished):
    Path("toys.py").write_text(Path("toys.py").read_text() + "\n# edited\n")
    assert not snakemake().jobs
    Path("toys.py").write_text(Path("toys.py").read_text().replace("nn.Tanh()", "nn.ReLU()"))
    run = snakemake("-n")
    assert 'Stage "a" is outdated: Net in toys.py changed' in run.output
    assert {"train_a", "train_b"} <= run.jobs


@pytest.mark.slow
def test_a_lost_output_comes_back_without_training(finished):
    before = result("results/toy/a")
    Path("results/toy/a/checkpoint.ckpt").unlink()
    Path("results/toy/b/model.safetensors").unlink()
    snakemake()
    assert (attempts("a"), attempts("b")) == (1, 1)
    assert result("results/toy/a") == before
    assert Path("results/toy/b/model.safetensors").exists()


@pytest.mark.slow
def test_forcing_trains_again_sets_the_old_result_aside_and_outdates_later_stages(finished):
    before = result("results/toy/a")
    Path("toys.py").write_text(Path("toys.py").read_text().replace("nn.Tanh()", "nn.ReLU()"))
    command("keep")
    snakemake("--forcerun", "train_a", "--until", "train_a")
    assert result("results/toy/a") != before
    kept = [result(path) for path in Path("results/_store/set-aside").iterdir()]
    assert len(kept) == 2
    assert before in kept
    assert not Path("results/toy/b/checkpoint.ckpt").exists()
    assert snakemake("-n").jobs == OF_A - {"train_a"} | OF_B


def test_touching_everything_changes_no_result(finished):
    before = result("results/toy/b")
    snakemake("--touch", "--forceall")
    assert result("results/toy/b") == before
    assert not Path("results/_store/set-aside").exists()
    assert "Nothing to be done" in snakemake().output


@pytest.mark.slow
def test_after_ctrl_c_in_a_forced_run_the_command_that_is_named_resumes(finished):
    Path("trouble").write_text("on_train_batch_start 2 SIGINT-all")
    with started("--forcerun", "train_a") as run:
        run.process.wait()
    assert re.search("Stopped at step 3.*snakemake.* without --forcerun", run.output)
    assert "Resuming at step 3" in snakemake().output
    assert result("results/toy/a") == uninterrupted(config(TWO_STAGES, stages=[A]))
