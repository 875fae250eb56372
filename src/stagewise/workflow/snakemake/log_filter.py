"""Shortens what Snakemake prints while it runs jobs. Its log file and logger plugins still get every record."""

import logging
import re
import shlex
import time
from typing import Any

from snakemake.logging import LogEvent, format_wildcards, get_event

from stagewise.terminal import SECONDS_BETWEEN_LINES, duration_text
from stagewise.training.control.interruptions import DIVERGED, INTERRUPTED
from stagewise.workflow.files import JOB_SCRIPT

log = logging.getLogger(__name__)

# Only what is listed here is dropped, so a message that Snakemake adds or rewords is shown.
_ROUTINE_EVENTS = (
    LogEvent.WORKFLOW_STARTED,
    LogEvent.RESOURCES_INFO,
    LogEvent.RUN_INFO,
    LogEvent.JOB_STARTED,
    LogEvent.PROGRESS,
)
_ROUTINE_MESSAGES = (
    "Building DAG of jobs",
    "Using shell:",
    "Conda environments: ignored",
    "Activating conda environment:",
    "Select jobs to execute",
    "Touching output file",
    "Removing temporary output",
    "Elapsed time:",
    "SLURM run ID:",
    "Cleaning up SLURM log files",
)
_SAID_IN_EACH_PHASE = ("Complete log(s)", "Nothing to be done")  # of a search
_SUBMITTED = re.compile(r"Job (\d+) has been submitted with SLURM jobid (\S+)")
_EXITED = re.compile(r"^Command .* (returned non-zero exit status \d+|died with .*)\.$", re.MULTILINE | re.DOTALL)
_RESTARTED = re.compile(r"Trying to restart job (\d+)\.")


def shorten_terminal_output(workflow: Any) -> None:
    """Filter Snakemake's terminal handler if this command runs jobs without --verbose."""
    execute = workflow.execute

    def execute_with_filter(*, executor_plugin: Any, **options: Any) -> Any:
        mode = executor_plugin.common_settings
        if workflow.is_main_process and not (mode.dryrun_exec or mode.touch_exec or workflow.output_settings.verbose):
            for handler in workflow.logger_manager.logger.handlers:
                if handler.name == "DefaultStreamHandler":  # absent if a logger plugin writes to the terminal
                    handler.addFilter(TerminalFilter(workflow))  # after the filter that applies --quiet
        return execute(executor_plugin=executor_plugin, **options)

    workflow.execute = execute_with_filter


class TerminalFilter:
    """Drops routine records, and prints one line in place of each record about a job."""

    def __init__(self, workflow: Any) -> None:
        self.workflow = workflow
        self.dag = None  # each phase of a search has its own, with its own job ids
        self.said: set[str] = set()
        self.names: dict[int, str] = {}  # by Snakemake's job id
        self.start_times: dict[int, float] = {}
        self.exits: dict[str, str] = {}  # by the text of a command's error, how the command ended

    def filter(self, record: Any) -> bool:
        """Return whether Snakemake should print the record. Other handlers share it, so it must not be changed."""
        event = get_event(record)
        text = record.getMessage()
        if event == LogEvent.JOB_ERROR and self._shortens_failure(record):
            self._show_failure(record)
        elif (match := _EXITED.search(text)) and shlex.quote(JOB_SCRIPT) in text:  # the record of its job follows
            self.exits[text] = match[1]
        elif record.levelno != logging.INFO:
            return True
        elif text.startswith(_SAID_IN_EACH_PHASE):
            is_new = text not in self.said
            self.said.add(text)
            return is_new and (self.dag in (None, self.workflow.dag))
        elif event == LogEvent.JOB_INFO:
            self._show_start(record)
        elif event == LogEvent.JOB_FINISHED:
            self._show_end(record.job_id)
        elif (match := _SUBMITTED.match(text)) and (name := self.names.get(int(match[1]))):
            log.info("%s is Slurm job %s.", name, match[2])
        elif (match := _RESTARTED.match(text)) and (name := self.names.get(int(match[1]))):
            log.info("Retrying %s.", name)
        else:
            return event not in _ROUTINE_EVENTS and not text.startswith(_ROUTINE_MESSAGES)
        return False

    def _show_start(self, record: Any) -> None:
        if self.dag is not self.workflow.dag:
            self.dag = self.workflow.dag
            self.names.clear()
        if record.jobid in self.names:  # a retry, or a Slurm run's conversion on this machine
            return
        name = record.rule_name + (f" [{format_wildcards(record.wildcards)}]" if record.wildcards else "")
        self.names[record.jobid], self.start_times[record.jobid] = name, time.monotonic()
        ending = f": {record.rule_msg}" if record.rule_msg else "."
        log.info("Starting %s (%d of %d)%s", name, len(self.names), len(self.workflow.dag), ending)

    def _show_end(self, job_id: int) -> None:
        seconds = time.monotonic() - self.start_times.get(job_id, time.monotonic())
        if seconds >= SECONDS_BETWEEN_LINES:  # one line is enough for a quick job
            log.info("Finished %s after %s.", self.names[job_id], duration_text(seconds))

    def _shortens_failure(self, record: Any) -> bool:
        """Stagewise's jobs print their own cause. A user's rule keeps Snakemake's full error."""
        is_ours = shlex.quote(JOB_SCRIPT) in (record.shellcmd or "")
        return is_ours and not self.workflow.output_settings.show_failed_logs

    def _show_failure(self, record: Any) -> None:
        cause = f" {record.rule_msg.strip()}" if record.rule_msg else ""  # the executor's, such as a Slurm job's state
        ended = next((self.exits.pop(text) for text in list(self.exits) if record.shellcmd.strip() in text), "")
        if ended.endswith(f" status {INTERRUPTED}"):
            log.info("Stopped %s.", record.rule_name)
        elif ended.endswith(f" status {DIVERGED}") and "--kind=train" in record.shellcmd:
            log.info("%s has diverged, so its variant comes last.", record.rule_name)
        else:
            how = f": its command {ended}" if ended else ""
            log.error("Rule %s failed%s.%s Log: %s", record.rule_name, how, cause, ", ".join(record.log))
