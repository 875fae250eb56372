"""The object that rules/doctor.smk uses."""

import os
import shlex
import sys
from pathlib import Path
from typing import Any

from stagewise.config.schema.ranges import Bounds
from stagewise.doctor.findings import Trial
from stagewise.plan.resources import for_training
from stagewise.store.job_groups import JobGroup
from stagewise.store.plans import load_plan
from stagewise.terminal import start_logging
from stagewise.workflow.snakemake.run import SnakemakeRun, as_param
from stagewise.workflow.snakemake.slurm_plugins import keep_slurm_conf_in_steps

_MINUTES = 10


class TrialRule:
    """Requests the same resources as the stage's training, but for at most 10 minutes."""

    def __init__(self, workflow: Any, plan_file: str) -> None:
        start_logging("stagewise")
        self.snakemake = SnakemakeRun(workflow)
        self.trial = Trial(Path(plan_file))
        (stage,) = load_plan(self.trial.plan_file).stages
        resources = stage.settings.resources
        self.groups = {"try_site": JobGroup.of(self.trial.store, stage.fingerprint)} if resources.has_range else {}
        runtime: int | Bounds = min(resources.max_runtime or _MINUTES, _MINUTES)
        if isinstance(resources.runtime, Bounds):
            runtime = Bounds(min=min(resources.runtime.min, _MINUTES), max=min(resources.runtime.max, _MINUTES))
        self.request = for_training(resources.model_copy(update={"runtime": runtime}))
        self.command = as_param(shlex.join([sys.executable, "-P", "-u", "-m", "stagewise.doctor.job", plan_file]))
        self.slurm_job = ""
        if not self.snakemake.is_main_process:
            self.slurm_job = os.environ.get("SLURM_JOB_ID", "")
            keep_slurm_conf_in_steps()

    def on_start(self) -> None:
        self.snakemake.supervise_slurm_jobs(self.trial.store, {}, {}, self.trial.plan_file, self.groups)
