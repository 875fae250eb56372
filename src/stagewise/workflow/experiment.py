"""The plan as the Snakefile sees it: each rule's inputs and command, and the hooks around the run."""

import atexit
import gc
import os
import shlex
import sys
import uuid
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from stagewise import secret_values
from stagewise.checkpoints.retention import protect_result
from stagewise.config.load import DEFAULT_FILE, load_config
from stagewise.errors import FORCING_FLAGS, StagewiseError
from stagewise.forking.starting import start_server
from stagewise.jobs.choice_graph import ChoiceNode, choice_nodes
from stagewise.jobs.graph import Job, jobs_of
from stagewise.jobs.output_links import link_results
from stagewise.plan.job_scopes import main_scope
from stagewise.plan.stages import Plan, Stage
from stagewise.plan.tasks import Task
from stagewise.recipes.writing import RecipeWriter
from stagewise.runtime import local_gpus
from stagewise.store import atomic, invalidation
from stagewise.store.folders import Store
from stagewise.store.job_groups import JobGroup
from stagewise.store.links import REPORT_FILES, report_folder
from stagewise.store.plans import load_plan, mark_in_use, new_plan_file, remember_run, save_plan, store_of
from stagewise.store.recording import reservation_span
from stagewise.terminal import start_logging
from stagewise.workflow.closing_lines import failure_lines, result_lines
from stagewise.workflow.decisions import reserve_for_job
from stagewise.workflow.files import (
    CPU_ENVIRONMENT,
    CUDA_ENVIRONMENT,
    JOB_SCRIPT,
    PACKAGE,
    PLANNED_RULES,
    SCRATCH,
    config_options,
)
from stagewise.workflow.outdated import RunOutlook
from stagewise.workflow.planning import align_results, outlook_for
from stagewise.workflow.remote_notices import announce_kept, announce_other_settings
from stagewise.workflow.remote_run import RemoteRun, Wanted, all_jobs, jobs_for
from stagewise.workflow.replanning import Replanner
from stagewise.workflow.result_files import ResultFiles, jobs_of_steps, rule_groups
from stagewise.workflow.signal_forwarding import forward_stop_signals
from stagewise.workflow.snakemake.early_starts import EarlyStart
from stagewise.workflow.snakemake.log_filter import shorten_terminal_output
from stagewise.workflow.snakemake.phases import Phases
from stagewise.workflow.snakemake.run import (
    Param,
    SnakemakeRun,
    as_param,
    ignoring_mtimes,
    speed_up_dag_building,
    without_traceback,
)
from stagewise.workflow.snakemake.slurm_plugins import keep_slurm_conf_in_steps
from stagewise.workflow.user_rules import register_files


def load_experiment(workflow: Any) -> "Experiment":
    """Plan the run that Snakemake's `workflow` was started for."""
    start_logging("stagewise")
    # Nearly all objects live until the run ends. With its default threshold, gc takes a sixth of a large dry run.
    gc.set_threshold(1_000_000)
    atexit.register(gc.freeze)
    speed_up_dag_building()
    snakemake = SnakemakeRun(workflow)
    with without_traceback():
        if submitted := snakemake.submitted_plan:
            keep_slurm_conf_in_steps()
            experiment = Experiment(snakemake, store_of(submitted), load_plan(submitted), submitted)
        else:
            store = Store()
            config = load_config(snakemake.config_files, snakemake.config_overrides)
            outlook = outlook_for(store, config)
            experiment = Experiment(snakemake, store, outlook.plan, new_plan_file(store), outlook)
            if outlook.plan.chooses:
                experiment.replanner = Replanner(config, outlook)
            if config.remote:
                experiment.remote_run = RemoteRun(store, config, outlook.current_inputs.sources)
            if experiment.replanner or experiment.remote_run:
                experiment.phases = Phases(
                    workflow, experiment.begin_first_phase, experiment.begin_next_phase, experiment.after_failure
                )
    shorten_terminal_output(workflow)
    snakemake.before_building_dag(experiment.prepare_rules)
    return experiment


class Experiment:
    """The object that the rule files use. Methods that take `wildcards` are Snakemake's input functions."""

    def __init__(
        self, snakemake: SnakemakeRun, store: Store, plan: Plan, plan_file: Path, outlook: RunOutlook | None = None
    ) -> None:
        """A cluster job has no `outlook`: it runs the plan that was submitted."""
        self.config_files, self.config_overrides = snakemake.config_files, snakemake.config_overrides
        self.snakemake = snakemake
        self.store = store
        self.replanner: Replanner | None = None  # only if results decide the graph
        self.remote_run: RemoteRun | None = None
        self.phases: Phases | None = None  # with either of those
        self._wanted: Wanted = all_jobs  # from the remote
        self._plan_in_use: BinaryIO | None = None  # stays open until the next phase starts
        self._take(plan, plan_file, outlook)

    def _take(self, plan: Plan, plan_file: Path, outlook: RunOutlook | None) -> None:
        self.outlook = outlook
        self.plan = plan
        self.plan_file = plan_file
        self.jobs = jobs_of(self.store, plan)
        self._jobs_by_rule = {job.rule: job for job in self.jobs}
        self.choice_nodes = choice_nodes(self.store, plan)
        self.files = ResultFiles(self.store, plan, self.jobs, self.choice_nodes, SCRATCH)
        self.report_folder = report_folder(self.store, plan)
        self.check_marker = str(SCRATCH / f"checked-{uuid.uuid4().hex[:8]}")  # new for each run, as code may change
        self.check_log = str(plan_file.with_suffix(".log"))
        self._settled: set[str] | None = None
        self.snakemake.pass_plan_to_jobs(plan_file)
        register_files(self.files)

    def begin_first_phase(self, runs_jobs: bool) -> None:
        """Replace the rules with those for what the remote does not have."""
        if self.remote_run is None:
            return
        with without_traceback():
            if runs_jobs:
                self.remote_run.remote.connect(writes=True, tolerates_outage=True)
                self.remote_run.sender.start()
                self._wanted = partial(jobs_for, targets) if (targets := self.snakemake.targets) else all_jobs
                outlook = self.remote_run.outlook(self._wanted)
            else:
                outlook = self.remote_run.preview()
            announce_kept(outlook)
            announce_other_settings(self.remote_run.catalog, outlook)
        self._replace_rules(outlook)

    def begin_next_phase(self) -> bool:
        """Replace the rules with those that the results now decide. Return False if they decide nothing new."""
        remote_run, outlook = self.remote_run, None
        with without_traceback():
            if remote_run:
                remote_run.sender.end_leases()
            if remote_run and remote_run.held_back:
                remote_run.wait()
                outlook = remote_run.next_outlook(self._wanted)
            elif self.replanner:
                current = remote_run.next_outlook(self._wanted) if remote_run else self.replanner.current()
                outlook = self.replanner.after(self.jobs, current)
            if outlook is None and remote_run:
                remote_run.sender.finish()
        if outlook is not None:
            self._replace_rules(outlook)
        return outlook is not None

    def after_failure(self) -> None:
        """Send the last checkpoints. They matter most when the run was stopped because its machine is about to go."""
        if self.remote_run and self.remote_run.sender.results:
            try:
                self.remote_run.sender.finish()
            except StagewiseError as error:  # raising it would hide why the run has failed
                print(secret_values.hide(str(error)), file=sys.stderr, flush=True)

    def _replace_rules(self, outlook: RunOutlook) -> None:
        assert self.phases is not None
        Path(self.check_marker).unlink(missing_ok=True)
        old = [self.snakemake.their_name(rule) for rule in ("check", "report", *self._jobs_by_rule, *self.choice_nodes)]
        self._take(outlook.plan, new_plan_file(self.store), outlook)
        self.phases.replace_rules(old, PLANNED_RULES)

    def prepare_rules(self) -> None:
        """Turn the names and paths on the command line into rules, keep planning quick, and add the hooks."""
        self.snakemake.add_hooks(self.on_start, self.on_end)
        if self.snakemake.has_targets:
            groups = rule_groups(self.jobs)
            self.snakemake.rewrite_targets(lambda name: self.files.rules_named(name, groups))
            self.snakemake.rewrite_targets(self.files.rules_for)
            steps = jobs_of_steps(self.jobs)
            self.snakemake.rewrite_targets(
                lambda rule: [rule, *(job.rule for job in steps.get(rule, ()))], only_forced=True
            )
        if self.phases and self.snakemake.executes:
            self.phases.defer_success_hook()
            self.phases.omit(self.snakemake.their_name(place.rule) for place in self.plan.places)
        runs_here = self.snakemake.executes and self.snakemake.runs_jobs_here
        if (
            runs_here
            and any(job.spec.gpus_for(job.owner, job.argument) for job in self.jobs)
            and (gpus := local_gpus.visible())
        ):
            self.snakemake.set_default_resource(local_gpus.RESOURCE, len(gpus))
        self.snakemake.drop_rule_globals([*self._jobs_by_rule, *self.choice_nodes])

    def environment(self, owner: Stage | Task) -> str:
        """The conda environment for the jobs of a stage or a task."""
        stays_on_cpu = isinstance(owner, Stage) and owner.settings.trainer.accelerator == "cpu"
        return CUDA_ENVIRONMENT if owner.settings.resources.gpus and not stays_on_cpu else CPU_ENVIRONMENT

    def command(self, kind: str, job: Job | None = None, *, rule: str = "") -> Param:
        """The shell command of a job, or of the choice with this `rule`."""
        words = [sys.executable]
        if self.snakemake.uses_conda:  # conda provides the dependencies, but Stagewise itself comes from this run
            words = ["env", f"PYTHONPATH={(SCRATCH / 'library').absolute()}", "python"]
        words += ["-P", "-u", JOB_SCRIPT, f"--kind={kind}", str(self.plan_file)]
        if job or rule:
            words.append(job.owner.key if job else rule)
        if job and job.argument:
            words.append(job.argument)
        if not self.snakemake.is_main_process and "SLURM_JOB_ID" in os.environ:
            words += ["--slurm-job", os.environ["SLURM_JOB_ID"]]
        return as_param(shlex.join(words))

    def choice_command(self, node: ChoiceNode) -> Param:
        return "false" if node.is_place else self.command("choose", rule=node.rule)

    def copy_to_log(self, job: Job) -> Param:
        """Return the shell redirection that copies a job's output to the terminal and to the rule's log."""
        return "" if job.spec.writes_own_log else self.through_log(job.log)

    def through_log(self, log: str | Path) -> Param:
        """Return the shell redirection that copies output to the terminal and to `log`, with secrets hidden."""
        hiding = [shlex.join([sys.executable, "-P", "-m", secret_values.__name__])] * secret_values.are_in_use()
        return as_param(" | ".join(["2>&1", *hiding, f"tee {shlex.quote(str(log))} >&2"]))

    def targets(self, wildcards: Any) -> list[str]:
        """The inputs of the rule `all`."""
        settled = self._prepare_results_once()
        files = [self.report_folder / name for name in REPORT_FILES]
        if all(file.exists() for file in files):
            # If the report exists, Snakemake does not notice that its inputs are missing.
            files += [job.output for job in self.jobs if job.is_target and not job.output.exists()]
            files += [node.output for node in self.choice_nodes.values() if not node.output.exists()]
        if any(job.output.exists() for job in self._main_jobs() if job.owner.fingerprint not in settled):
            # Snakemake cannot see that a stage's record is unfinished. Requesting the check reruns what waits for it.
            files.append(Path(self.check_marker))
        return [str(file) for file in files]

    def report_inputs(self, wildcards: Any) -> list[str]:
        settled = self._prepare_results_once()
        targets = [job for job in self.jobs if job.is_target]
        files = [str(job.output) for job in targets]
        files += [str(node.output) for node in self.choice_nodes.values()]
        is_complete = all(job.owner.fingerprint in settled and job.output.exists() for job in targets)
        return ignoring_mtimes(files) if is_complete and not self.snakemake.forcing_flags else files

    def inputs(self, job: Job) -> Callable[[Any], list[str]]:
        """Return a job's input function. File times never make a finished, up-to-date stage run again."""

        def inputs(wildcards: Any) -> list[str]:
            is_settled = job.owner.fingerprint in self._prepare_results_once()
            files = [str(file) for file in job.needs]
            if is_settled and not self.snakemake.forcing_flags:
                files = ignoring_mtimes(files)
            will_run = job.spec.makes_result and (not is_settled or self.snakemake.forces_rule(job.rule))
            if will_run and self.snakemake.is_main_process:
                files += [*map(str, job.waits_for), *self._whole_stage_to_wait_for(job), self.check_marker]
                files += ignoring_mtimes([str(self.choice_nodes[rule].output) for rule in job.choices])
            return files

        return inputs

    def choice_inputs(self, node: ChoiceNode) -> Callable[[Any], list[str]]:
        """Return a choice's input function. Its output is named after the scores, so file times do not matter."""

        def inputs(wildcards: Any) -> list[str]:
            self._prepare_results_once()
            return ignoring_mtimes([str(file) for file in node.needs])

        return inputs

    def _whole_stage_to_wait_for(self, job: Job) -> list[str]:
        """A step of a stage waits for that stage, until it is saved. An earlier run may already have saved it."""
        stage = job.owner
        if not isinstance(stage, Stage) or stage.whole_stage is None or stage.stops_at is None:
            return []
        whole = self.store.folder(stage.whole_stage)
        stays_as_it_is = not self.snakemake.forcing_flags and self._prepare_results_once().issuperset(stage.built_on)
        return [] if stays_as_it_is and _has_saved(self.store, stage) else [str(whole.checkpoint)]

    def link_inputs(self, wildcards: Any) -> list[str]:
        """The inputs of the rule that links a file for a user's own rule."""
        self._prepare_results_once()
        with without_traceback():
            return self.files.inputs_of_link(wildcards.file)

    def _main_jobs(self) -> list[Job]:
        """Return the jobs that train a stage or run a task."""
        return [job for job in self.jobs if job.spec.makes_result]

    def _prepare_results_once(self) -> set[str]:
        """Align the stored results with the plan, and return the fingerprints of those that need not run.

        The first input function calls this. Input functions are the only code that runs even when there is nothing
        to do, and that knows whether this is a dry run.
        """
        if self._settled is None:
            with without_traceback():
                if self.snakemake.is_main_process:
                    self._prepare_results()
                self._settled = invalidation.settled_results(self.store, self.plan)
        return self._settled

    def _prepare_results(self) -> None:
        assert self.outlook is not None
        files, overrides = self.config_files, self.config_overrides
        forced = {job.general_name for job in self.jobs if self.snakemake.forces_rule(job.rule)}
        starts_jobs = self.snakemake.executes and not self.snakemake.only_touches
        self.outlook.announce(config_options(files, overrides), executes=starts_jobs, forced=forced)
        if not self.snakemake.executes or (self.outlook.outdated and not starts_jobs):
            return
        if starts_jobs:
            align_results(self.store, self.plan, self.outlook.current_inputs)
            remember_run(self.store, files or [DEFAULT_FILE], overrides, self.plan)
            RecipeWriter(self.store, self.plan, self.outlook.current_inputs.sources).write_all()
            if self.remote_run:
                self.remote_run.watch(self.plan)
        link_results(self.store, self.plan)

    def on_start(self) -> None:
        """Before the first job: save the plan, and protect the results that Snakemake is about to remove."""
        if self.snakemake.only_touches:
            return
        os.environ[FORCING_FLAGS] = " and ".join(self.snakemake.forcing_flags)
        if self.snakemake.runs_jobs_here and not self.snakemake.uses_conda:
            start_server()
        scheduled, forced = self.snakemake.scheduled_rules(), self.snakemake.forced_rules()
        training = [job for job in self.jobs if job.kind == "train"]
        with without_traceback():
            assert self.outlook is not None
            sources = self.outlook.current_inputs.sources
            earlier = self._plan_in_use
            self._plan_in_use = mark_in_use(save_plan(self.store, self.plan, sources, self.plan_file))
            if earlier:
                earlier.close()
            if self.snakemake.uses_conda:
                atomic.symlink(SCRATCH / "library" / PACKAGE.name, PACKAGE)
            for job in training:
                if job.rule in scheduled:
                    protect_result(job.folder)
            self._set_forced_aside(forced)
        forward_stop_signals()
        is_sweep = any(stage.values for stage in self.plan.stages)
        if is_sweep or not self.plan.is_line:  # one variant's or branch's failure does not stop the rest
            self.snakemake.keep_going()
        if self.phases and self.replanner:
            may_diverge = [job for job in training if isinstance(job.owner, Stage) and job.owner.may_diverge]
            self.phases.tolerate(
                {self.snakemake.their_name(job.rule): partial(self.replanner.has_diverged, job) for job in may_diverge}
            )
        if self.phases and self.remote_run:
            self.phases.hold_back(
                partial(_admits, self.remote_run, {self.snakemake.their_name(job.rule): job for job in self.jobs})
            )
        self.snakemake.start_early(
            {
                job.rule: EarlyStart(whole, partial(_has_saved, self.store, job.owner))
                for whole, steps in jobs_of_steps(self.jobs).items()
                for job in steps
            }
        )
        converting = {job.rule: job.folder for job in self.jobs if job.kind == "convert"}
        folders = {job.rule: job.folder for job in training}
        with_range = (job for job in training if job.owner.settings.resources.has_range)
        groups = {job.rule: JobGroup.of(self.store, job.owner.fingerprint) for job in with_range}
        self.snakemake.supervise_slurm_jobs(self.store, folders, converting, self.plan_file, groups, self._reserve)

    def _reserve(self, rule: str) -> None:
        assert self.outlook is not None
        job = self._jobs_by_rule.get(rule)
        if (
            job is None
            or not (job.spec.makes_result or job.spec.has_versions)
            or getattr(job.owner, "whole_stage", None)
        ):
            return
        scope = (
            job.spec.scope(job.owner, job.argument)
            if job.spec.scope and isinstance(job.owner, Stage)
            else main_scope(job.owner)
        )
        reserve_for_job(job, reservation_span(self.store, self.outlook.current_inputs.sources, scope))

    def _set_forced_aside(self, forced: set[str]) -> None:
        steps = jobs_of_steps(self.jobs)
        with_steps = forced | {job.rule for rule in forced for job in steps.get(rule, ())}
        for job in self._main_jobs():
            if job.rule in with_steps:
                reason = "is forced to run again" if job.kind == "task" else "is forced to train again"
                invalidation.set_aside(self.store, job.owner, reason, forced=True)

    def on_end(self, succeeded: bool) -> None:
        """After the last job: write a partial report if needed, and print the results or why the run stopped."""
        if self.snakemake.only_touches:
            return
        with without_traceback():
            Path(self.check_marker).unlink(missing_ok=True)
            invalidation.set_replaced_aside(self.store, self.plan)
            plan = self.replanner.current().plan if self.replanner else self.plan
            if not all((self.report_folder / name).exists() for name in REPORT_FILES):
                from stagewise.report.page import write_report

                write_report(self.store, plan, self.report_folder / "so-far")
            assert self.outlook is not None
            RecipeWriter(self.store, plan, self.outlook.current_inputs.sources).write_all()
            if succeeded:
                print("\n".join(result_lines(self.store, plan)), flush=True)
            else:
                print("\n".join(failure_lines(self.store, plan)), file=sys.stderr, flush=True)


def _admits(remote_run: RemoteRun, jobs: Mapping[str, Job], rule: str) -> bool:
    return rule not in jobs or remote_run.admits(jobs[rule])


def _has_saved(store: Store, step: Stage | Task) -> bool:
    """Whether the stage of a step such as `base@4000` has passed it, and no rollback can take it back before it."""
    assert isinstance(step, Stage)
    whole, recovery = store.folder(str(step.whole_stage)), step.settings.recovery
    record = whole.record()
    needed = (step.stops_at or 0) + (recovery.back_steps if recovery else 0)
    return (
        bool(record.attempts) and record.step is not None and record.step >= needed and not whole.is_built_on_replaced()
    )
