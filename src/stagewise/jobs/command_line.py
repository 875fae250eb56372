"""Runs one job, from the command line that its rule gives to scripts/job.py."""

import argparse
import pkgutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stagewise.config.hub_repositories import using_pins
from stagewise.jobs.kinds import KINDS, WHOLE_RUN, kinds_of
from stagewise.jobs.output_links import link_outputs
from stagewise.jobs.task_processes import continue_under_supervisor
from stagewise.plan.tasks import Task
from stagewise.provenance.made_from import MadeFrom
from stagewise.provenance.scopes import Scope
from stagewise.runtime import hash_seeds, local_gpus, threads
from stagewise.runtime.imports import importing_libraries
from stagewise.store.job_context import JobContext, TaskContext
from stagewise.store.outputs import record_file, save_output_record
from stagewise.store.plans import load_plan, store_of
from stagewise.store.recording import journaled, recording, reservation_span, span_so_far, watched
from stagewise.terminal import reporting_failure, start_logging
from stagewise.weights.sources.stage_inputs import hash_seed_of


def main() -> None:
    options = _parse_arguments()
    start_logging(options.stage or options.kind)
    sys.path.insert(0, str(Path.cwd()))  # the user's modules
    with reporting_failure():
        store, plan = store_of(options.plan), load_plan(options.plan)
        if options.kind in WHOLE_RUN:
            function = _import_function(WHOLE_RUN[options.kind])
            watch = journaled if options.kind == "check" else watched  # an import may build a cache
            with watch(store, plan.first_stage, options.plan):
                function(store, plan, *filter(None, [options.stage]))
            return
        owner = plan.result(options.stage)
        spec = kinds_of(owner)[options.kind]
        if spec.runs_user_code:  # this may start the script again, so it comes before the slow imports
            hash_seeds.restart_with(hash_seed_of(store, owner))
        if isinstance(owner, Task) and spec.makes_result:
            continue_under_supervisor()
        if not options.slurm_job:
            local_gpus.claim(spec.gpus_for(owner, options.argument))
        is_divided = spec.is_divided(owner, options.argument)
        function = _import_function("stagewise.jobs.divided:run_divided" if is_divided else spec.function)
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
        (function if is_divided else run_job)(options.kind, job)


def _import_function(name: str) -> Any:
    with importing_libraries():
        function = pkgutil.resolve_name(name)
    threads.resize_pools()
    return function


def run_job(kind: str, job: JobContext) -> None:
    """Call the kind's function in this process, and link what it has written."""
    spec = KINDS[kind]
    function = pkgutil.resolve_name(spec.function)
    with using_pins(job.store.pinned_folder):
        if spec.scope:
            _run_and_record(function, job, spec.scope(job.stage, job.argument), spec.side_files(job.folder))
        else:
            function(job)
    if spec.linked_arguments or spec.link_pattern:
        link_outputs(job.folder, job.stage)


def _run_and_record(
    function: Callable[[JobContext], None], job: JobContext, scope: Scope, side_files: list[Path]
) -> None:
    began = time.monotonic()
    was_reserved = record_file(job.output).exists()
    with recording(job.store, job.stage, job.output, scope) as recorder:
        # Saved first, so that the output has a record of its code even if the job is killed right after writing it.
        save_output_record(job.output, MadeFrom(spans=[reservation_span(job.store, recorder.sources, scope)]))
        try:
            function(job)
        except Exception:
            if not (was_reserved or job.output.exists()):  # so that the next try, with fixed code, gets this folder
                record_file(job.output).unlink(missing_ok=True)
            raise
        span = span_so_far(recorder, job.stage, is_last=True)
    texts = [Path(text).parts for text in scope.arguments]
    uses = (used.fingerprint for listed in job.stage.uses.values() for used in listed)
    results = job.store.digests(name for name in uses if any(name in parts for parts in texts))
    made_from = MadeFrom(results=results, spans=[span], seconds=time.monotonic() - began)
    save_output_record(job.output, made_from, [job.output, *side_files])


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("--kind", required=True)
    parser.add_argument("plan", type=Path)
    parser.add_argument("stage", nargs="?", default="")
    parser.add_argument("argument", nargs="?", default="")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--slurm-job")
    return parser.parse_args()
