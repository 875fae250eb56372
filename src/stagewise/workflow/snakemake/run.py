"""Reads and changes the settings and state of a Snakemake run.

None of the attributes used here are Snakemake's public API. tests/workflow/snakemake fails when one moves.
"""

import os
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from snakemake import common, rules
from snakemake.io import _IOFile, ancient
from snakemake.settings.types import DeploymentMethod

from stagewise import secret_values
from stagewise.errors import StagewiseError
from stagewise.store.folders import StageFolder, Store
from stagewise.store.job_groups import JobGroup
from stagewise.workflow.snakemake import early_starts

Param = str | Callable[[Any], str]
"""An entry of a rule's `params`."""

_SUBMITTED_PLAN = "stagewise_plan"
_OPTIONS_WITH_RULE_NAMES = ("targets", "until", "omit_from", "forcerun")
_MATCH_WITHOUT_WILDCARDS = re.match("", "")
_signature_of = common.get_function_params
_match_pattern = _IOFile.match
_parameters: dict[CodeType, Any] = {}


@contextmanager
def without_traceback() -> Iterator[None]:
    """Context in which a StagewiseError prints its message and ends the process."""
    try:
        yield
    except StagewiseError as error:
        print(secret_values.hide(str(error)), file=sys.stderr, flush=True)
        # Snakemake would print its own stack for an exception, or for SystemExit inside its event loop.
        os._exit(1)


def ignoring_mtimes(files: Sequence[str]) -> list[str]:
    """Mark inputs so that their modification times trigger no rerun."""
    return [ancient(file) for file in files]


def as_param(text: str) -> Param:
    """Wrap text with braces in a function, so Snakemake does not read them as wildcards. Plain text is faster."""
    if "{" in text or "}" in text:
        return lambda wildcards: text
    return text


class SnakemakeRun:
    """Wraps the `workflow` object of a Snakefile."""

    def __init__(self, workflow: Any) -> None:
        self._workflow = workflow
        self._names: dict[str, str] = {}  # maps our rule names to those that a user's `use rule ... as` gives them
        self._has_hooks = False

    @property
    def config_files(self) -> Sequence[Path]:
        return list(self._workflow.config_settings.configfiles)

    @property
    def config_overrides(self) -> Sequence[str]:
        return list(self._workflow.config_settings.config_args or ())

    @property
    def submitted_plan(self) -> Path | None:
        """In a cluster job, the plan of the run that submitted it."""
        path = self._workflow.config_settings.config.get(_SUBMITTED_PLAN)
        return Path(path) if path else None

    def pass_plan_to_jobs(self, plan_file: Path) -> None:
        """Make cluster jobs, which read the Snakefile again, load this plan instead of the config."""
        self._workflow.config_settings.configfiles = []
        self._workflow.config_settings.config_args = [f"{_SUBMITTED_PLAN}={plan_file}"]

    @property
    def is_main_process(self) -> bool:
        """False in a cluster job."""
        return bool(self._workflow.is_main_process)

    @property
    def executes(self) -> bool:
        """False for a dry run, and for commands such as --dag."""
        return self._workflow.executor_plugin is not None and not self._workflow.dryrun

    @property
    def runs_jobs_here(self) -> bool:
        return bool(self._workflow.executor_plugin.name == "local")

    @property
    def only_touches(self) -> bool:
        return bool(self._workflow.touch)

    @property
    def uses_conda(self) -> bool:
        return DeploymentMethod.CONDA in self._workflow.deployment_settings.deployment_method

    @property
    def has_targets(self) -> bool:
        """Whether the command line names any rule or file."""
        return any(getattr(self._workflow.dag_settings, option) for option in _OPTIONS_WITH_RULE_NAMES)

    @property
    def targets(self) -> list[str]:
        """The rules and files that the command line asks for; empty for the default target."""
        settings = self._workflow.dag_settings
        return [str(name) for name in (*settings.targets, *settings.until)]

    @property
    def forcing_flags(self) -> list[str]:
        """The flags of this command that make jobs run although their outputs exist."""
        settings = self._workflow.dag_settings
        flags = {"--forceall": settings.forceall, "--forcerun": settings.forcerun, "--force": settings.forcetargets}
        return [flag for flag, is_given in flags.items() if is_given]

    def forces_rule(self, rule: str) -> bool:
        settings = self._workflow.dag_settings
        return bool(settings.forceall or self.their_name(rule) in settings.forcerun)

    def their_name(self, rule: str) -> str:
        """The name of one of our rules in the user's workflow."""
        return self._names.get(rule, rule)

    def _our_names(self, rules: Iterable[str]) -> set[str]:
        ours = {theirs: name for name, theirs in self._names.items()}
        return {ours.get(rule, rule) for rule in rules}

    def scheduled_rules(self) -> set[str]:
        """The rules whose jobs are about to run."""
        return self._our_names(job.rule.name for job in self._workflow.dag.needrun_jobs())

    def forced_rules(self) -> set[str]:
        """The scheduled rules that the user has forced, by name or by output.

        Snakemake also marks a job as forced if a killed run left it incomplete. Such jobs are excluded.
        """
        dag, settings = self._workflow.dag, self._workflow.dag_settings
        named = {os.path.normpath(file) for file in settings.forcerun}
        if settings.forcetargets:
            named |= {os.path.normpath(file) for file in settings.targets}
        return self._our_names(
            job.rule.name
            for job in dag.needrun_jobs()
            if dag.reason(job).forced and (job.rule in dag.forcerules or any(str(file) in named for file in job.output))
        )

    def describe_rule(self, rule: str, text: str) -> None:
        """Set a rule's docstring, which Snakemake's syntax takes only as a literal."""
        if name := self._workflow.modifier.avail_rulename(rule):  # a user's `use rule` may rename it, or leave it out
            self._names[rule] = name
            self._workflow.get_rule(name).docstring = text

    def add_hooks(self, on_start: Callable[[], None], on_end: Callable[[bool], None]) -> None:
        """Call these before the Snakefile's own hooks, even with --no-hooks. `on_end` gets True on success.

        The Snakefile must have been read, as a later `onstart:` replaces an earlier one.
        """
        workflow, settings = self._workflow, self._workflow.execution_settings
        if settings is None or not self.is_main_process or self._has_hooks:
            return
        self._has_hooks = True
        runs_users_hooks, settings.no_hooks = not settings.no_hooks, False

        def joined(ours: Callable[[], None], users: Callable[[Any], None]) -> Callable[[Any], None]:
            uncalled = [users] if runs_users_hooks else []  # a run in phases starts several times

            def hook(log: Any) -> None:
                ours()
                if uncalled:
                    uncalled.pop()(log)

            return hook

        workflow._onstart = joined(on_start, workflow._onstart)
        workflow._onsuccess = joined(lambda: on_end(True), workflow._onsuccess)
        workflow._onerror = joined(lambda: on_end(False), workflow._onerror)

    def set_default_resource(self, name: str, amount: int) -> None:
        """Set a global resource, unless --resources already sets it."""
        if name not in self._workflow.global_resources:
            self._workflow.register_resource(name, amount)

    def keep_going(self) -> None:
        """Let independent jobs continue after a failure, as --keep-going does."""
        self._workflow.scheduler.keepgoing = True

    def start_early(self, starts: Mapping[str, early_starts.EarlyStart]) -> None:
        """Let each of these rules start as soon as that is due."""
        renamed = {
            self.their_name(rule): start._replace(waits_for=self.their_name(start.waits_for))
            for rule, start in starts.items()
        }
        early_starts.watch(self._workflow.scheduler, self._workflow.dag, renamed)

    def before_building_dag(self, action: Callable[[], None]) -> None:
        """Call `action` once the whole Snakefile has been read."""
        prepare_dag = self._workflow._prepare_dag

        def prepare(*args: Any, **kwargs: Any) -> Any:
            action()
            return prepare_dag(*args, **kwargs)

        self._workflow._prepare_dag = prepare

    def rewrite_targets(self, rewrite: Callable[[str], Sequence[str]], *, only_forced: bool = False) -> None:
        """Replace each rule or file on the command line with what `rewrite` returns for it."""
        settings = self._workflow.dag_settings
        options = ["forcerun"] if only_forced else _OPTIONS_WITH_RULE_NAMES
        for option in options:
            names = getattr(settings, option)
            setattr(settings, option, frozenset(target for name in names for target in rewrite(str(name))))

    def drop_rule_globals(self, rules: Collection[str]) -> None:
        """Remove the global that each rule leaves. Snakemake copies all globals for each job, in quadratic time."""
        for rule in rules:
            self._workflow.globals.pop(f"__{rule}", None)

    def supervise_slurm_jobs(
        self,
        store: Store,
        training: Mapping[str, StageFolder],
        converting: Mapping[str, StageFolder],
        plan_file: Path,
        groups: Mapping[str, JobGroup],
        reserve: Callable[[str], None] = lambda rule: None,
    ) -> None:
        """Install a SlurmSupervisor if the executor is Slurm.

        `training` and `converting` map rules to stage folders, and `groups` those with a range to their jobs.
        `reserve` is called with a rule before it is submitted.
        """
        if self._workflow.executor_plugin.name == "slurm":
            from stagewise.workflow.snakemake.slurm_executor import SlurmSupervisor

            training, converting = (
                {self.their_name(rule): folder for rule, folder in folders.items()}
                for folders in (training, converting)
            )
            ours = {theirs: name for name, theirs in self._names.items()}
            SlurmSupervisor(
                self._workflow.scheduler,
                store,
                training,
                converting,
                plan_file,
                lambda rule: reserve(ours.get(rule, rule)),
                {self.their_name(rule): group for rule, group in groups.items()},
            ).install()


def _parameters_of(function: Callable[..., Any]) -> Any:
    """Return a function's parameters, cached by code object unless the function has attributes of its own."""
    if not isinstance(function, FunctionType) or vars(function):
        return _signature_of(function)
    if function.__code__ not in _parameters:
        _parameters[function.__code__] = _signature_of(function)
    return _parameters[function.__code__]


def _match(output: Any, target: str) -> Any:
    """Match an output against a target, without compiling a regular expression if it has no wildcards."""
    if "{" in output.file:
        return _match_pattern(output, target)
    return _MATCH_WITHOUT_WILDCARDS if str(output.file) == str(target) else None


def speed_up_dag_building() -> None:
    common.get_function_params = rules.get_function_params = _parameters_of
    _IOFile.match = _match
