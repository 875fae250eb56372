"""What users stored with a release opens in every later one.

Each archive is a project that `snakemake --cores 2` ran on when its format was current, without its logs. Its first
stage is finished, and its second was stopped by SIGTERM. `expected.json` holds what that release then went on to
compute. An archive is never written again: a new format adds its own.
"""

import csv
import io
import json
import tarfile
from pathlib import Path

import pytest

from harness import STORE, command, evaluate, rows
from stagewise.jobs.graph import jobs_of
from stagewise.store.plans import load_plan
from stagewise.store.records import FORMAT
from stagewise.workflow.planning import read_plan


@pytest.fixture(params=range(1, FORMAT + 1))
def expected(request):
    with tarfile.open(Path(__file__).with_name(f"format-{request.param}.tar.gz")) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall()
    return json.loads(Path("expected.json").read_text())


def test_a_finished_stage_has_nothing_to_do_and_a_queued_job_reads_its_plan(expected):
    plan = read_plan(STORE)
    assert {job.rule for job in jobs_of(STORE, plan) if job.output.exists()} == set(expected["done"])
    states = [(stage["state"], stage["step"]) for stage in json.loads(command("status", "--json"))["stages"]]
    assert states == [("done", 20), ("interrupted", expected["stopped_at"])]
    (submitted,) = Path("results/_store/plans").glob("*.yaml")
    assert [stage.settings for stage in load_plan(submitted).stages] == [stage.settings for stage in plan.stages]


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
