"""Runs a workflow in phases. After each one, Stagewise's rules are replaced by those that the results now decide.

Snakemake's own `checkpoint` rules cannot add rules, so the jobs after a choice would have neither their names nor
their resources. None of the attributes used here are Snakemake's public API.
"""

import signal
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from snakemake.exceptions import WorkflowError

_NAMING_OPTIONS = ("targets", "until", "omit_from")


class Phases:
    """Wraps the `execute` of a workflow. Create it while the Snakefile is being read."""

    def __init__(
        self, workflow: Any, begin: Callable[[bool], None], advance: Callable[[], bool], failed: Callable[[], None]
    ) -> None:
        """`begin` is called first, with whether jobs will run. `advance` is called after each phase.

        Both may replace the rules. `advance` returns True if there is another phase.
        `failed` is called if the run fails.
        """
        self._failed = failed
        self._begin = begin
        self._workflow = workflow
        self._modifier = workflow.modifier  # that of the user's `module`, if there is one
        self._advance = advance
        self._execute_phase = workflow.execute
        self._on_success: Callable[[Any], None] | None = None
        self._has_run_jobs = False
        workflow.execute = self._execute

    def _execute(self, **options: Any) -> Any:
        handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}

        def restore_handlers() -> None:
            with suppress(ValueError):  # Snakemake's API may run the workflow in a thread
                for number, handler in handlers.items():
                    signal.signal(number, handler)

        try:
            return self._execute_phases(options, restore_handlers)
        except BaseException:
            restore_handlers()
            self._failed()
            raise

    def _execute_phases(self, options: dict[str, Any], restore_handlers: Callable[[], None]) -> Any:
        workflow, settings = self._workflow, self._workflow.dag_settings
        named = {option: getattr(settings, option) for option in _NAMING_OPTIONS}
        executor = options["executor_plugin"].common_settings
        self._begin(not (executor.dryrun_exec or executor.touch_exec))
        while True:
            result = self._execute_phase(**options)
            if workflow.dryrun or workflow.touch:
                return result
            restore_handlers()
            if workflow.scheduler._user_kill:
                raise WorkflowError("The run was stopped.")
            if not self._advance():
                break
            for option, names in named.items():
                setattr(settings, option, names)
            settings.forceall = settings.forcetargets = False
            settings.forcerun = frozenset()
        if self._on_success and self._has_run_jobs:
            self._on_success(workflow.logger_manager.get_logfile())
        return result

    def defer_success_hook(self) -> None:
        """Call the workflow's `onsuccess` only after the last phase."""
        if self._on_success is None:
            self._on_success = self._workflow._onsuccess
            self._workflow._onsuccess = self._note_success

    def _note_success(self, log: Any) -> None:
        self._has_run_jobs = True

    def replace_rules(self, old: Iterable[str], files: Collection[Path]) -> None:
        """Remove the rules with these names, and read the files again."""
        workflow = self._workflow
        for name in old:
            workflow._rules.pop(name, None)
        for included in [key for key in workflow._included if Path(key).resolve() in files]:
            del workflow._included[included]
        workflow.modifier_stack.append(self._modifier)
        try:
            for file in files:
                workflow.include(str(file))
        finally:
            workflow.modifier_stack.pop()

    def omit(self, rules: Iterable[str]) -> None:
        """Leave out these rules and all that depends on them, but run what they need."""
        settings = self._workflow.dag_settings
        settings.omit_from = frozenset({*settings.omit_from, *rules})

    def tolerate(self, failures: Mapping[str, Callable[[], bool]]) -> None:
        """If such a rule fails and its function then returns True, neither retry it nor fail the run."""
        scheduler = self._workflow.scheduler
        handle_error = scheduler._handle_error

        def handle(job: Any, *args: Any, **kwargs: Any) -> None:
            had_errors = scheduler._errors
            if is_tolerated := job.name in failures and failures[job.name]():
                job.rule.restart_times = 0
            handle_error(job, *args, **kwargs)
            if is_tolerated:
                scheduler._errors = had_errors

        scheduler._handle_error = handle

    def hold_back(self, may_start: Callable[[str], bool]) -> None:
        """Ask about each rule just before its job starts. If it may not, the phase ends without it and its children."""
        scheduler = self._workflow.scheduler
        run = scheduler.run

        def run_admitted(jobs: list[Any], executor: Any = None) -> None:
            for job in jobs:
                if job.is_group() or may_start(job.name):
                    continue
                jobs = [other for other in jobs if other is not job]
                with scheduler._lock:
                    scheduler.running.remove(job)
                    scheduler._free_resources(job)
                scheduler.keepgoing = True  # otherwise, jobs that are left at the end are an error
                scheduler._open_jobs.release()
            if jobs:
                run(jobs, executor)

        scheduler.run = run_admitted
