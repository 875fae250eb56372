"""What users stored with a release opens in every later one.

Each archive is a project that `snakemake --cores 2` ran on when its format was current, without its logs. Its first
stage is finished, and its second was stopped by SIGTERM, or killed. `expected.json` holds what that release then went
on to compute. An archive is never written again: a new format adds its own, with make_archive.py.

format-<n> trains on a table, and format-<n>-<kind> says what else it has. Of format 1, ab600f1 wrote sharded, adapter,
killed, beside and secrets, and 0f6e392 the others. The tests that open the last two say what those hold.
"""

import csv
import io
import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import yaml
from safetensors.torch import load_file

import forks
from harness import STORE, command, evaluate, rows, run_all
from running import CHECKOUT
from stagewise.jobs.graph import jobs_of
from stagewise.store.records import FORMAT
from stagewise.workflow.planning import read_plan

FORMATS = [f"format-{number}" for number in range(1, FORMAT + 1)]
OTHER_KINDS = [f"{name}-{kind}" for name in FORMATS for kind in ("module", "stream", "optimizers", "monitors")]
OTHER_KINDS += ["format-1-killed", "format-1-first-killed", "format-1-sharded"]
OTHER_KINDS += [pytest.param("format-1-adapter", marks=pytest.mark.slow)]  # which needs PEFT


def unpack(name):
    with tarfile.open(Path(__file__).with_name(f"{name}.tar.gz")) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall()
    return json.loads(Path("expected.json").read_text())


@pytest.fixture(params=FORMATS)
def expected(request, monkeypatch, project):
    monkeypatch.syspath_prepend(project)
    yield unpack(request.param)
    sys.modules.pop("stopper", None)


@pytest.fixture(params=OTHER_KINDS)
def expected_of_kind(request, monkeypatch, project):
    monkeypatch.syspath_prepend(project)
    yield unpack(request.param)
    sys.modules.pop("project", None)


def submitted_plan():
    (path,) = Path("results/_store/plans").glob("*.yaml")
    return path


def assert_ends_as_expected(expected):
    folder = Path("results/stored/second")
    record = json.loads((folder / "stage.json").read_text())
    assert {key: record[key] for key in expected["record"]} == expected["record"]
    assert rows(folder) == [pytest.approx(row, abs=1e-5) for row in expected["rows"]]
    weights = {key: tensor.flatten().tolist() for key, tensor in load_file(folder / "model.safetensors").items()}
    assert weights == {key: pytest.approx(values, abs=1e-5) for key, values in expected["weights"].items()}
    validation = json.loads((folder / "validation.json").read_text())
    assert validation["metrics"] == pytest.approx(expected["validation"], abs=1e-5)


def test_a_finished_stage_has_nothing_to_do(expected):
    plan = read_plan(STORE)
    assert {job.rule for job in jobs_of(STORE, plan) if job.output.exists()} == set(expected["done"])
    states = [(stage["state"], stage["step"]) for stage in json.loads(command("status", "--json"))["stages"]]
    assert states == [("done", 20), ("interrupted", expected["stopped_at"])]


def test_a_stored_model_predicts_with_its_fitted_blocks(expected):
    predictions = list(csv.DictReader(io.StringIO(command("predict", "results/stored/first", "new.csv"))))
    assert [row["kind"] for row in predictions] == expected["labels"]
    assert [float(row["probability"]) for row in predictions] == pytest.approx(expected["probabilities"], abs=1e-5)


def test_a_stopped_stage_resumes_to_the_same_end(expected, caplog):
    result = evaluate(Path("config/config.yaml").read_text())
    assert f"Resuming at step {expected['stopped_at']}" in caplog.text
    assert "Training from" not in caplog.text
    assert result["metrics"] == pytest.approx(expected["validation"], abs=1e-4)
    assert [row["step"] for row in rows(STORE.folder(read_plan(STORE).stages[1].fingerprint).path)] == expected[
        "logged"
    ]


@pytest.mark.parametrize("name", [*FORMATS, *OTHER_KINDS])
def test_this_release_plans_the_folders_that_were_planned_then(name):
    unpack(name)
    stored = yaml.safe_load(submitted_plan().read_text())["stages"]
    planned = [(stage.name, stage.fingerprint, stage.lineage) for stage in read_plan(STORE).stages]
    assert planned == [(stage["name"], stage["fingerprint"], stage["lineage"]) for stage in stored]


def log_of_run(caplog):
    """Run what is missing. Several processes have a log of their own."""
    assert "train_first" not in run_all(Path("config/config.yaml").read_text())
    return forks.LOG.read_text() if forks.LOG.exists() else caplog.text


def test_each_kind_of_stopped_stage_resumes_to_the_same_end(expected_of_kind, caplog):
    log = log_of_run(caplog)
    assert f"Resuming at step {expected_of_kind['stopped_at']}" in log
    assert "Training from" not in log
    assert_ends_as_expected(expected_of_kind)


def test_each_kind_of_stopped_stage_moves_through_a_remote(expected_of_kind, caplog, tmp_path_factory):
    remote = f"remote={tmp_path_factory.mktemp('remote')}"
    command("push", "--config", remote)
    shutil.rmtree("results")
    command("pull", "--config", remote)
    log = log_of_run(caplog)
    assert f"Resuming at step {expected_of_kind['stopped_at']}" in log
    assert "Training from" not in log
    assert_ends_as_expected(expected_of_kind)


def test_each_kind_of_finished_stage_hands_off_to_the_same_end(expected_of_kind, caplog):
    shutil.rmtree(Path("results/stored/second").resolve())
    log = log_of_run(caplog)
    assert log.count("Training from step") == log.count("Training from step 20") == 1
    assert_ends_as_expected(expected_of_kind)


def test_a_job_that_an_earlier_release_has_queued_says_to_run_the_command_again():
    unpack("format-1")
    words = [sys.executable, CHECKOUT / "scripts" / "job.py", "--kind=train", submitted_plan(), "second"]
    job = subprocess.run(words, capture_output=True, text=True)
    assert job.returncode == 1
    assert "run your command again" in job.stderr
    assert "Traceback" not in job.stderr


def test_a_result_of_format_1_is_judged_by_its_hashes_and_can_be_kept(monkeypatch, project):
    expected = unpack("format-1-module")
    monkeypatch.syspath_prepend(project)
    with Path("project.py").open("a") as file:
        file.write("# Only a hash of this file is known.\n")
    (first, _) = json.loads(command("status", "--json"))["stages"]
    assert (first["state"], first["outdated_because"]) == ("outdated", ["project.py changed"])
    command("keep")
    with Path("project.py").open("a") as file:
        file.write("# From here on, its definitions are.\n")
    try:
        evaluate(Path("config/config.yaml").read_text())
    finally:
        sys.modules.pop("project", None)
    assert STORE.folder(read_plan(STORE).stages[1].fingerprint).record().attempts == 2
    assert_ends_as_expected(expected)


def test_results_that_format_1_put_beside_another_are_found_also_once_that_is_cleaned_away():
    """Both were trained with `track: [a, b]`, the second after the two files had swapped their contents."""
    folders = unpack("format-1-beside")
    for contents, folder in reversed(folders.items()):
        for name, text in zip("ab", contents, strict=True):
            Path(name).write_text(text)
        assert read_plan(STORE).stages[0].fingerprint == folder
    for name, text in zip("ab", "ba", strict=True):
        Path(name).write_text(text)
    command("clean", "--delete")
    assert not STORE.folder(folders["ab"]).path.exists()
    assert read_plan(STORE).stages[0].fingerprint == folders["ba"]
