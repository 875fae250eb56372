"""The plan as the Snakefile sees it: each rule's inputs and command, and the hooks around the run."""

import os
import shlex
import sys
import uuid
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from stagewise.checkpoints.retention import protect_result
from stagewise.errors import FORCING_FLAGS
from stagewise.jobs.graph import Job, jobs_of
from stagewise.jobs.output_links import link_results
from stagewise.plan.stages import Plan, Stage
from stagewise.store import atomic, invalidation
from stagewise.store.folders import Store
from stagewise.store.links import REPORT_FILES, report_folder
from stagewise.store.plans import load_plan, mark_in_use, plan_file, save_plan, store_of
from stagewise.terminal import start_logging
from stagewise.weights.side_files import restore_side_files
from stagewise.workflow.closing_lines import failure_lines, result_lines
from stagewise.workflow.corrections import warn_of_corrected_faults
from stagewise.workflow.files import JOB_SCRIPT, PACKAGE, ROOT
from stagewise.workflow.planning import read_plan
from stagewise.workflow.signal_forwarding import forward_stop_signals
from stagewise.workflow.snakemake.run import SnakemakeRun, ignoring_times, without_traceback

_SCRATCH = Path(".snakemake/stagewise")


def load_experiment(workflow: Any) -> "Experiment":
    """Plan the run that Snakemake's `workflow` was started for."""
    start_logging("stagewise")
    snakemake = SnakemakeRun(workflow)
    with without_traceback():
        if submitted := snakemake.submitted_plan:
            experiment = Experiment(snakemake, store_of(submitted), load_plan(submitted), submitted)
        else:
            store = Store()
            plan = read_plan(store, snakemake.config_files, snakemake.config_overrides)
            experiment = Experiment(snakemake, store, plan, plan_file(store, plan))
    snakemake.pass_plan_to_jobs(experiment.plan_file)
    if experiment.is_sweep:
        snakemake.before_building_dag(experiment.prepare_sweep_rules)
    return experiment


class Experiment:
    """What the rules are written with. Methods that take `wildcards` are Snakemake's input functions."""

    def __init__(self, snakemake: SnakemakeRun, store: Store, plan: Plan, plan_file: Path) -> None:
        self.snakemake = snakemake
        self.store = store
        self.plan = plan
        self.plan_file = plan_file
        self.jobs = jobs_of(store, plan)
        self.is_sweep = any(stage.values for stage in plan.stages)
        self.report_folder = report_folder(store, plan)
        self.check_marker = str(_SCRATCH / f"checked-{uuid.uuid4().hex[:8]}")  # new for each run, as code may change
        self.check_log = str(plan_file.with_suffix(".log"))
        self._settled: set[str] | None = None
        self._plan_in_use: BinaryIO | None = None  # stays open until the process ends

    def prepare_sweep_rules(self) -> None:
        """Let `train_small` on the command line stand for that rule of every variant, and keep planning quick."""
        groups = defaultdict(list)
        for job in self.jobs:
            groups[job.general_name].append(job.rule)
        self.snakemake.expand_rule_names(groups)
        self.snakemake.drop_rule_globals([job.rule for job in self.jobs])

    def environment(self, stage: Stage) -> str:
        """The conda environment for the stage's jobs."""
        on_gpu = stage.settings.resources.gpus and stage.settings.trainer.accelerator != "cpu"
        return str(ROOT / "envs" / ("cuda.yaml" if on_gpu else "cpu.yaml"))

    def command(self, kind: str, job: Job | None = None) -> Callable[[Any], str]:
        """The shell command of a job. As a function, so that Snakemake reads no braces in a path as wildcards."""
        words = [sys.executable]
        if self.snakemake.uses_conda:  # the environment brings the dependencies, and this run the library
            words = ["env", f"PYTHONPATH={(_SCRATCH / 'library').absolute()}", "python"]
        words += ["-P", "-u", JOB_SCRIPT, f"--kind={kind}", str(self.plan_file)]
        if job:
            words.append(job.stage.key)
        if job and job.argument:
            words.append(job.argument)
        if not self.snakemake.is_main_process and "SLURM_JOB_ID" in os.environ:
            words += ["--slurm-job", os.environ["SLURM_JOB_ID"]]
        return lambda wildcards: shlex.join(words)

    def copy_to_log(self, job: Job) -> Callable[[Any], str]:
        """What follows the command, for its output to reach both the terminal and the rule's log."""
        if job.spec.writes_own_log:
            return lambda wildcards: ""
        return lambda wildcards: f"2>&1 | tee {shlex.quote(str(job.log))} >&2"

    def targets(self, wildcards: Any) -> list[str]:
        """The inputs of the rule `all`."""
        settled = self._prepare_results_once()
        files = [self.report_folder / name for name in REPORT_FILES]
        if all(file.exists() for file in files):
            # With the report there, Snakemake would not miss what it was made from.
            files += [job.output for job in self.jobs if job.is_target and not job.output.exists()]
        if any(job.output.exists() for job in self._training_jobs() if job.stage.fingerprint not in settled):
            # Nor does it know of a stage's record. All that is to train waits for the check, and so runs after it.
            files.append(Path(self.check_marker))
        return [str(file) for file in files]

    def report_inputs(self, wildcards: Any) -> list[str]:
        settled = self._prepare_results_once()
        targets = [job for job in self.jobs if job.is_target]
        files = [str(job.output) for job in targets]
        is_complete = all(job.stage.fingerprint in settled and job.output.exists() for job in targets)
        return ignoring_times(files) if is_complete and not self.snakemake.forcing_flags else files

    def inputs(self, job: Job) -> Callable[[Any], list[str]]:
        """A job's input function. A settled stage stays so whatever its files' times say."""

        def inputs(wildcards: Any) -> list[str]:
            is_settled = job.stage.fingerprint in self._prepare_results_once()
            files = [str(file) for file in job.needs]
            if is_settled and not self.snakemake.forcing_flags:
                files = ignoring_times(files)
            will_train = job.kind == "train" and (not is_settled or self.snakemake.forces_rule(job.rule))
            if will_train and self.snakemake.is_main_process:
                files += [*map(str, job.waits_for), self.check_marker]
            return files

        return inputs

    def _training_jobs(self) -> list[Job]:
        return [job for job in self.jobs if job.kind == "train"]

    def _prepare_results_once(self) -> set[str]:
        """Bring the stored results in line with the plan. Returns the fingerprints of the settled stages.

        Input functions are the one place that every run passes, also one with nothing to do, and where it is
        known whether it is a dry run. So the first of them does this.
        """
        if self._settled is None:
            with without_traceback():
                if self.snakemake.is_main_process:
                    self._prepare_results()
                self._settled = invalidation.settled_stages(self.store, self.plan)
        return self._settled

    def _prepare_results(self) -> None:
        invalidation.warn_of_changed_code(self.store, self.plan)
        warn_of_corrected_faults(self.store, self.plan)
        if not self.snakemake.executes:
            return
        if not self.snakemake.only_touches:
            invalidation.set_outdated_aside(self.store, self.plan)
            restore_side_files(self.store, self.plan)
            invalidation.remove_stale_files(self.store, self.plan)
        link_results(self.store, self.plan)

    def on_start(self) -> None:
        """Before the first job: save the plan, and guard the results that Snakemake is about to remove."""
        if self.snakemake.only_touches:  # no job runs
            return
        os.environ[FORCING_FLAGS] = " and ".join(self.snakemake.forcing_flags)
        scheduled, forced = self.snakemake.scheduled_rules(), self.snakemake.forced_rules()
        training = self._training_jobs()
        with without_traceback():
            self._plan_in_use = mark_in_use(save_plan(self.store, self.plan))
            if self.snakemake.uses_conda:
                atomic.symlink(_SCRATCH / "library" / PACKAGE.name, PACKAGE)
            for job in training:
                if job.rule in scheduled:
                    protect_result(job.folder)
            for job in training:
                if job.rule in forced:
                    invalidation.set_aside(self.store, job.stage, "is forced to train again", forced=True)
        forward_stop_signals()
        if self.is_sweep:  # one variant's failure does not stop the rest
            self.snakemake.keep_going()
        self.snakemake.supervise_slurm_jobs(self.store, {job.rule: job.folder for job in training}, self.plan_file)

    def on_end(self, succeeded: bool) -> None:
        """After the last job: report what there is, and print the results or why the run stopped."""
        if self.snakemake.only_touches:
            return
        with without_traceback():
            Path(self.check_marker).unlink(missing_ok=True)
            invalidation.set_outdated_aside(self.store, self.plan)
            if not all((self.report_folder / name).exists() for name in REPORT_FILES):
                from stagewise.report.page import write_report

                write_report(self.store, self.plan, self.report_folder / "so-far")
            if succeeded:
                print("\n".join(result_lines(self.store, self.plan)), flush=True)
            else:
                print("\n".join(failure_lines(self.store, self.plan)), file=sys.stderr, flush=True)
