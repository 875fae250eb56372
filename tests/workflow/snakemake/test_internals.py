"""Stagewise asks Snakemake things that it does not promise. These tests fail when Snakemake moves one."""

import inspect
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import snakemake_executor_plugin_slurm as slurm_plugin
import snakemake_executor_plugin_slurm_jobstep as jobstep_plugin
from snakemake.io import IOFile
from snakemake.scheduling.job_scheduler import JobScheduler
from snakemake_executor_plugin_slurm import Executor

from running import snakemake
from stagewise.workflow.snakemake import run
from stagewise.workflow.snakemake.slurm_plugins import accept_any_gpu_model

SNAKEFILE = """
import json
from pathlib import Path

from stagewise.workflow.snakemake.run import SnakemakeRun

run = SnakemakeRun(workflow)
seen = {"files": [file.name for file in run.config_files], "overrides": run.config_overrides}
run.before_building_dag(lambda: run.rewrite_targets(lambda name: {"both": ["left", "right"]}.get(name, [name])))

rule left:
    output: touch("left.done")

rule right:
    output: touch("right.done")

rule unwanted:
    output: touch("unwanted.done")

run.describe_rule("left", "Its summary.")

onstart:
    assert "__left" in workflow.globals
    run.drop_rule_globals(["left"])
    assert workflow.scheduler.keepgoing is False
    run.keep_going()
    for name in ("is_main_process", "executes", "only_touches", "uses_conda", "forcing_flags", "submitted_plan"):
        seen[name] = getattr(run, name)
    seen["scheduled"] = sorted(run.scheduled_rules())
    seen["forced"] = sorted(run.forced_rules())
    seen["forces"] = [run.forces_rule("left"), run.forces_rule("right")]
    Path("seen.json").write_text(json.dumps(seen))
"""


def test_the_adapter_answers_as_the_command_line_asked():
    Path("Snakefile").write_text(SNAKEFILE)
    Path("mine.yaml").write_text("a: 1")
    snakemake("both", "--forcerun", "left", "--configfile", "mine.yaml", "--config", "size=2")
    assert json.loads(Path("seen.json").read_text()) == {
        "files": ["mine.yaml"],
        "overrides": ["size=2"],
        "is_main_process": True,
        "executes": True,
        "only_touches": False,
        "uses_conda": False,
        "forcing_flags": ["--forcerun"],
        "submitted_plan": None,
        "scheduled": ["left", "right"],
        "forced": ["left"],
        "forces": [True, False],
    }
    assert "left (Its summary.)" in snakemake("--list-rules").output


@pytest.mark.parametrize(
    ("method", "parameters"),
    [
        ("run_job", ["job"]),
        ("report_job_submission", ["job_info"]),
        ("check_active_jobs", ["active_jobs"]),
        ("report_job_error", ["job_info", "msg"]),
        ("report_job_success", ["job_info"]),
    ],
)
def test_the_slurm_plugin_has_the_methods_that_are_supervised(method, parameters):
    found = list(inspect.signature(getattr(Executor, method)).parameters)
    assert found[1 : 1 + len(parameters)] == parameters


def test_the_plugins_still_need_their_mending(monkeypatch):
    job = SimpleNamespace(resources=Resources(gres="gpu:a100-80gb:2"))
    with pytest.raises(Exception, match="Invalid GRES format"):
        slurm_plugin.set_gres_string(job)
    monkeypatch.setattr(slurm_plugin, "set_gres_string", slurm_plugin.set_gres_string)  # so that it is put back
    accept_any_gpu_model()
    assert slurm_plugin.set_gres_string(job) == " --gres=gpu:a100-80gb:2"
    assert "SLURM_CONF" not in inspect.getsource(jobstep_plugin)
    assert "= subprocess.Popen(" in inspect.getsource(jobstep_plugin)


class Resources(dict):
    __getattr__ = dict.get


def test_the_scheduler_and_the_plugin_have_the_attributes_that_the_supervisor_reads():
    scheduler = inspect.getsource(JobScheduler)
    assert [name for name in ("_executor", "finish_callback", "error_callback") if name not in scheduler] == []
    names = ("self.run_uuid", "self.next_seconds_between_status_checks", "init_seconds_before_status_checks")
    assert [name for name in names if name not in inspect.getsource(Executor)] == []


@pytest.mark.parametrize("pattern", ["a/b.c+", "a/{name}.c+"])
@pytest.mark.parametrize("target", ["a/b.c+", "a/bxc+", "a/b.c+/d"])
def test_the_shortcut_matches_outputs_as_snakemake_does(pattern, target):
    output = IOFile(pattern, rule=SimpleNamespace(wildcard_constraints={}, pathvars=SimpleNamespace(apply=str)))
    found, expected = (match(output, target) for match in (run._match, run._match_pattern))
    assert (found and found.groupdict()) == (expected and expected.groupdict())
