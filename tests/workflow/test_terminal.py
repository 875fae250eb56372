"""What a run prints. These tests also fail when Snakemake moves a part of its logging that the filter uses."""

import logging
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import snakemake as snakemake_package
import snakemake_executor_plugin_slurm as slurm_plugin

from harness import config
from running import make_project, snakemake
from stagewise.workflow.snakemake import log_filter

OWN_RULES = """
rule greet:
    output: touch("greeted-{who}")
    message: "Greeting {wildcards.who}"
    shell: "echo hello there"

rule stumble:
    retries: 1
    shell: "exit 7"

onstart:
    logger.warning("Touching output files is risky.")
    logger.info("A note of my own.")
"""


@pytest.fixture(autouse=True)
def with_own_rules(project):
    make_project(config())
    with Path("Snakefile").open("a") as file:
        file.write(OWN_RULES)


def test_a_plain_run_shows_jobs_progress_and_warnings_and_the_log_has_the_rest():
    output = snakemake("train_a", "greeted-you").output
    assert re.search(r"train_a \(\d of 3\)", output)
    assert re.search(r"greet \[who=you\].*Greeting you", output)
    for shown in ("step 12/12", "hello there", "is risky", "A note of my own"):
        assert shown in output
    (log_file,) = Path(".snakemake/log").iterdir()
    assert log_file.name in output
    for routine in ("Platform:", "Job stats", "Select jobs", "rule train_a:", "results/_store", "Finished jobid"):
        assert routine not in output
        assert routine in log_file.read_text()
    assert len([line for line in output.splitlines() if not line.startswith("[a]")]) <= 12, output


def test_a_failed_stage_shows_its_rule_its_cause_and_its_log():
    Path("trouble").write_text("on_train_batch_start 2 bug")
    output = snakemake("train_a", ok=False).output
    log_file = re.search(r"Error.* train_a .* (\S+\.log)$", output, re.MULTILINE)[1]
    assert "the toy has a bug" in output
    assert "the toy has a bug" in Path(log_file).read_text()
    assert "jobid:" not in output
    assert "exit status 1" in output
    assert "pipefail" not in output


def test_a_stopped_stage_is_not_shown_as_failed():
    Path("trouble").write_text("on_train_batch_start 2 SIGTERM")
    output = snakemake("train_a", ok=False).output
    assert "Stopped train_a" in output
    assert not re.search("train_a failed|CalledProcessError", output), output


def test_a_users_rule_keeps_its_whole_error():
    output = snakemake("stumble", ok=False).output
    assert re.search(r"(?s)Error in rule stumble:.*exit 7.*Retrying stumble.*Error in rule stumble:", output)
    assert "exit status 7" in output


@pytest.mark.parametrize("option", ["--dry-run", "--verbose", "--touch"])
def test_other_modes_are_not_shortened(option):
    output = snakemake("greeted-you", option).output
    assert "Job stats" in output
    assert "Job 0: Greeting you" in output


def test_quiet_and_printshellcmds_still_apply():
    assert "echo hello there" in snakemake("greeted-you", "--printshellcmds").output
    assert "Greeting" not in snakemake("greeted-me", "--quiet").output


def test_a_slurm_job_shows_its_id_and_a_long_job_its_end(caplog):
    terminal = log_filter.TerminalFilter(SimpleNamespace(dag=["one job"]))

    def is_printed(text, **fields):
        return terminal.filter(logging.makeLogRecord({"msg": text, "levelno": logging.INFO, **fields}))

    events = log_filter.LogEvent
    assert not is_printed("", event=events.JOB_INFO, jobid=3, rule_name="train_a", rule_msg=None, wildcards={})
    assert not is_printed("Job 3 has been submitted with SLURM jobid 4711 (log: 4711.log).")
    assert re.search("train_a.* 4711", caplog.messages[-1])
    terminal.start_times[3] -= 3600
    assert not is_printed("", event=events.JOB_FINISHED, job_id=3)
    assert re.search("train_a.* 1h 00m", caplog.messages[-1])


def test_snakemake_still_has_the_messages_that_are_filtered():
    folders = [Path(package.__file__).parent for package in (snakemake_package, slurm_plugin)]
    source = "".join(file.read_text() for folder in folders for file in folder.rglob("*.py"))
    texts = [*log_filter._ROUTINE_MESSAGES, "Job {job.jobid} has been submitted with SLURM jobid "]
    assert [text for text in texts if f'"{text}' not in source] == []
