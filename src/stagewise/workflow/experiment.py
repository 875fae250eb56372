"""The plan as one run of Snakemake sees it: each rule's files and command, and the hooks around the run."""

import logging
import os
import shlex
import sys
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from snakemake.io import ancient
from snakemake.settings.types import DeploymentMethod

from stagewise.errors import FORCING_FLAGS, StagewiseError
from stagewise.jobs.graph import Job, jobs_of
from stagewise.plan.stages import Plan, Stage
from stagewise.store import atomic, invalidation
from stagewise.store.folders import STORE, StageFolder
from stagewise.store.links import REPORT_FILES, link_results, report_folder
from stagewise.store.plans import load_plan, mark_in_use, plan_file, save_plan
from stagewise.terminal import start_logging
from stagewise.workflow import closing_lines, corrections
from stagewise.workflow.files import PACKAGE, ROOT
from stagewise.workflow.planning import read_plan
from stagewise.workflow.signal_forwarding import forward_stop_signals

log = logging.getLogger(__name__)

Inputs = Callable[[Any], list[str]]
_SUBMITTED = "stagewise_plan"
_SCRATCH = Path(".snakemake/stagewise")


@contextmanager
def _without_traceback() -> Iterator[None]:
    try:
        yield
    except StagewiseError as error:
        print(error, file=sys.stderr, flush=True)
        # Snakemake would print its own stack for an exception, or for SystemExit inside its event loop.
        os._exit(1)


def _read_plan(config_settings: Any) -> Plan:
    if _SUBMITTED in config_settings.config:
        return load_plan(Path(config_settings.config[_SUBMITTED]))
    return read_plan(config_settings.configfiles, config_settings.config_args or ())


class Experiment:
    def __init__(self, workflow: Any) -> None:
        self.workflow = workflow
        start_logging("stagewise")
        with _without_traceback():
            self.plan = _read_plan(workflow.config_settings)
        self.stages = self.plan.stages
        self.all_jobs = jobs_of(self.plan)
        self.report_folder = report_folder(self.plan)
        self.is_sweep = any(stage.values for stage in self.stages)
        if self.is_sweep:
            workflow._prepare_dag = self._for_sweep(workflow._prepare_dag)
        self.plan_file = Path(workflow.config_settings.config.get(_SUBMITTED) or plan_file(self.plan))
        self.checked = str(_SCRATCH / f"checked-{uuid.uuid4().hex[:8]}")  # new for each run, as code may change
        self.check_log = str(STORE / "plans" / f"{self.plan_file.stem}.log")
        # A cluster job reads the Snakefile again. It gets this plan, and never sees the config.
        workflow.config_settings.configfiles = []
        workflow.config_settings.config_args = [f"{_SUBMITTED}={self.plan_file}"]

    def jobs(self, kind: str) -> list[Job]:
        return [job for job in self.all_jobs if job.kind == kind]

    def _for_sweep(self, prepare_dag: Callable[..., Any]) -> Callable[..., Any]:
        def prepare(*args: Any, **kwargs: Any) -> Any:
            self._expand_rule_names()
            self._drop_rule_globals()
            return prepare_dag(*args, **kwargs)

        return prepare

    def _expand_rule_names(self) -> None:
        """In a sweep, `train_small` on the command line stands for that rule of every variant."""
        settings, rules = self.workflow.dag_settings, defaultdict(list)
        for job in self.all_jobs:
            rules[job.general_name].append(job.rule)
        for option in ("targets", "until", "omit_from", "forcerun"):
            names = getattr(settings, option)
            setattr(settings, option, frozenset(rule for name in names for rule in rules.get(name, [name])))

    def _drop_rule_globals(self) -> None:
        """Snakemake leaves a global for each rule, and copies all globals for each job: quadratic time."""
        for job in self.all_jobs:
            self.workflow.globals.pop(f"__{job.rule}", None)

    def environment(self, stage: Stage) -> str:
        on_gpu = stage.settings.resources.gpus and stage.settings.trainer.accelerator != "cpu"
        return str(ROOT / "envs" / ("cuda.yaml" if on_gpu else "cpu.yaml"))

    def command(self, script: str, job: Job | None = None) -> Callable[[Any], str]:
        """A function, so that Snakemake reads no braces in a path as wildcards."""
        python = [sys.executable]
        if self._uses_conda:  # the environment brings the dependencies, and this run the library
            python = ["env", f"PYTHONPATH={(_SCRATCH / 'library').absolute()}", "python"]
        words = [
            *python,
            "-P",
            "-u",
            str(ROOT / "scripts" / script),
            str(self.plan_file),
            *(filter(None, [job.stage.key, job.argument]) if job else []),
        ]
        if not self.workflow.is_main_process and "SLURM_JOB_ID" in os.environ:
            words += ["--slurm-job", os.environ["SLURM_JOB_ID"]]
        return lambda wildcards: shlex.join(words)

    @property
    def _uses_conda(self) -> bool:
        return DeploymentMethod.CONDA in self.workflow.deployment_settings.deployment_method

    def targets(self, wildcards: Any) -> list[str]:
        files = [self.report_folder / name for name in REPORT_FILES]
        unsettled = [job for job in self.jobs("train") if job.stage.fingerprint not in self._settled]
        if all(file.exists() for file in files):
            # With the report there, Snakemake would not miss what it was made from.
            files += [job.output for job in self.all_jobs if job.wanted and not job.output.exists()]
        if any(job.output.exists() for job in unsettled):
            # Nor does it know of a stage's record. All that is to train waits for the check, and so runs after it.
            files.append(Path(self.checked))
        return [str(file) for file in files]

    def report_inputs(self, wildcards: Any) -> list[str]:
        wanted = [job for job in self.all_jobs if job.wanted]
        unchanging = all(job.stage.fingerprint in self._settled and job.output.exists() for job in wanted)
        files = [str(job.output) for job in wanted]
        return [ancient(file) for file in files] if unchanging and not self._is_forcing else files

    def inputs(self, job: Job) -> Inputs:
        def inputs(wildcards: Any) -> list[str]:
            files = self._inputs(job.stage, job.needs)
            will_train = job.kind == "train" and (
                job.stage.fingerprint not in self._settled or self._is_forced(job.rule)
            )
            if will_train and self.workflow.is_main_process:
                files += [*map(str, job.waits_for), self.checked]
            return files

        return inputs

    def _inputs(self, stage: Stage, files: list[Path]) -> list[str]:
        """What is settled stays so whatever the files' times say; for the rest, Snakemake's rules hold."""
        if stage.fingerprint in self._settled and not self._is_forcing:
            return [ancient(str(file)) for file in files]
        return [str(file) for file in files]

    @property
    def _is_forcing(self) -> bool:
        return bool(self._forcing_flags)

    @property
    def _forcing_flags(self) -> list[str]:
        settings = self.workflow.dag_settings
        flags = {"--forceall": settings.forceall, "--forcerun": settings.forcerun, "--force": settings.forcetargets}
        return [flag for flag, is_given in flags.items() if is_given]

    def _is_forced(self, rule: str) -> bool:
        settings = self.workflow.dag_settings
        return bool(settings.forceall or rule in settings.forcerun)

    @cached_property
    def _settled(self) -> set[str]:
        """The finished stages whose ancestors are finished too.

        Input functions are the one place that every run passes, also one with nothing to do, and where it is
        known whether it is a dry run. So the first of them prepares the results.
        """
        with _without_traceback():
            if self.workflow.is_main_process:
                self._prepare()
            outdated = {stage.fingerprint for stage in invalidation.outdated_stages(self.plan)}
            settled: set[str] = set()
            for stage in self.stages:
                finished = StageFolder(stage.fingerprint).final_checkpoint() and stage.fingerprint not in outdated
                if finished and settled.issuperset(stage.built_on):
                    settled.add(stage.fingerprint)
            return settled

    def _prepare(self) -> None:
        invalidation.warn_of_changed_code(self.plan)
        corrections.warn_of_corrected_faults(self.plan)
        if self.workflow.executor_plugin is not None and not self.workflow.dryrun:
            if not self.workflow.touch:
                invalidation.retire_outdated(self.plan)
                invalidation.restore_side_files(self.plan)
                invalidation.forget_stale_files(self.plan)
            link_results(self.plan)

    def on_start(self) -> None:
        if self.workflow.touch:  # no job runs
            return
        os.environ[FORCING_FLAGS] = " and ".join(self._forcing_flags)
        dag, settings = self.workflow.dag, self.workflow.dag_settings
        named = {
            os.path.normpath(file)
            for file in (*settings.forcerun, *(settings.targets if settings.forcetargets else ()))
        }
        jobs = {job.rule.name: job for job in dag.needrun_jobs()}
        training = {job.rule: job.stage for job in self.jobs("train")}
        scheduled = {rule: stage for rule, stage in training.items() if rule in jobs}
        with _without_traceback():
            self.in_use = mark_in_use(save_plan(self.plan))
            if self._uses_conda:
                atomic.symlink(_SCRATCH / "library" / PACKAGE.name, PACKAGE)
            invalidation.protect_results(scheduled.values())
            for name, stage in scheduled.items():
                # Snakemake also calls a job forced that a killed run left incomplete; that one resumes.
                job = jobs[name]
                if dag.reason(job).forced and (
                    job.rule in dag.forcerules or not named.isdisjoint(map(str, job.output))
                ):
                    invalidation.set_aside(stage, "is forced to train again", forced=True)
        forward_stop_signals()
        self.workflow.scheduler.keepgoing |= self.is_sweep  # one variant's failure does not stop the rest
        if self.workflow.executor_plugin.name == "slurm":
            from stagewise.workflow.snakemake.slurm_executor import SlurmSupervisor

            folders = {rule: StageFolder(stage.fingerprint) for rule, stage in training.items()}
            SlurmSupervisor(self.workflow.scheduler, folders, self.plan_file)

    def on_end(self, succeeded: bool) -> None:
        if self.workflow.touch:
            return
        with _without_traceback():
            Path(self.checked).unlink(missing_ok=True)
            invalidation.retire_outdated(self.plan)
            if not all((self.report_folder / name).exists() for name in REPORT_FILES):
                from stagewise.report.page import write_report

                write_report(self.plan, self.report_folder / "so-far")
            lines = list(closing_lines.result_lines(self.plan) if succeeded else closing_lines.failure_lines(self.plan))
        print("\n".join(lines), file=sys.stdout if succeeded else sys.stderr, flush=True)
