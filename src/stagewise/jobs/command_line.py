"""Runs one job, from the command line that its rule gives to scripts/job.py."""

import argparse
import pkgutil
import sys
from pathlib import Path
from typing import Any

from stagewise import hash_seeds, threads
from stagewise.config.hub_repositories import using_pins
from stagewise.imports import importing_libraries
from stagewise.job_context import JobContext, TaskContext
from stagewise.jobs.kinds import KINDS, WHOLE_RUN, kinds_of
from stagewise.jobs.output_links import link_outputs
from stagewise.jobs.task_processes import continue_under_supervisor
from stagewise.plan.tasks import Task
from stagewise.store.outputs import record_file, save_output_record
from stagewise.store.plans import load_plan, store_of
from stagewise.terminal import reporting_failure, start_logging
from stagewise.weights.sources.stage_inputs import hash_seed_of


def main() -> None:
    options = _parse_arguments()
    start_logging(options.stage or options.kind)
    sys.path.insert(0, str(Path.cwd()))  # the user's modules
    with reporting_failure():
        store, plan = store_of(options.plan), load_plan(options.plan)
        if options.kind in WHOLE_RUN:
            _import_function(WHOLE_RUN[options.kind])(store, plan)
            return
        owner = plan.result(options.stage)
        spec = kinds_of(owner)[options.kind]
        if spec.runs_user_code:  # this may start the script again, so it comes before the slow imports
            hash_seeds.restart_with(hash_seed_of(store, owner))
        if isinstance(owner, Task) and spec.makes_result:
            continue_under_supervisor()
        function = _import_function(spec.function)
        output = spec.output(store.folder(owner.fingerprint), owner, options.argument)
        if isinstance(owner, Task):
            function(TaskContext(store, owner, output, options.argument))
            return
        job = JobContext(
            store=store,
            stage=owner,
            output=output,
            argument=options.argument,
            plan_file=options.plan,
            threads=options.threads,
            slurm_job=options.slurm_job,
        )
        run_job(options.kind, job)


def _import_function(name: str) -> Any:
    with importing_libraries():
        function = pkgutil.resolve_name(name)
    threads.resize_pools()
    return function


def run_job(kind: str, job: JobContext) -> None:
    """Call the kind's function in this process, and link what it has written."""
    spec = KINDS[kind]
    record_file(job.output).unlink(missing_ok=True)
    with using_pins(job.store.pinned_folder):
        pkgutil.resolve_name(spec.function)(job)
    if spec.has_record:
        save_output_record(job.output, spec.side_files(job.folder))
    if spec.linked_arguments or spec.link_pattern:
        link_outputs(job.folder, job.stage)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    script = Path(sys.argv[0]).stem  # earlier releases name the kind by the script that they call
    parser.add_argument("--kind", default="onnx" if script == "export_onnx" else script)
    parser.add_argument("plan", type=Path)
    parser.add_argument("stage", nargs="?", default="")
    parser.add_argument("argument", nargs="?", default="")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--slurm-job")
    return parser.parse_args()
