"""`stagewise keep` and `stagewise redo`: what the user decides about outdated results, for the next run."""

from collections.abc import Sequence

from stagewise.errors import StagewiseError, some_of
from stagewise.jobs.graph import Job
from stagewise.provenance.made_from import Inputs, MadeFrom, Span
from stagewise.store import locks
from stagewise.store.outputs import made_from_of, save_output_record
from stagewise.store.versions import free_version
from stagewise.workflow.outdated import RunOutlook, title_of, version_of


def keep(outlook: RunOutlook, names: Sequence[str]) -> list[str]:
    """Mark the named results and their ancestors as up to date, or all if none is named. Return the lines to print.

    An evaluation is kept with its stage. If it has its own edit, such as a changed metric, it stays outdated unless it
    is named or costly, because the user rarely wants the old metric's value.
    """
    named = outlook.named(names)
    chosen = {job.output for job in outlook.with_ancestors(named)} if names else {job.output for job in outlook.jobs}
    owners = {job.folder.fingerprint for job in outlook.jobs if job.output in chosen and job.spec.makes_result}
    derived = [job for job in outlook.outdated if not job.spec.makes_result]
    with_own_edits = [job for job in derived if not outlook.follows_from_its_stage(job)]
    kept = [job for job in outlook.outdated if job.output in chosen and (names or job.spec.makes_result)]
    kept += [job for job in derived if job not in with_own_edits and _stage_of(job) in owners and job not in kept]
    if not names and outlook.is_costly(with_own_edits):
        kept += with_own_edits
    for job in kept:
        outlook.current_inputs.keep(version_of(job), job.owner.comparison)
    shown = [job for job in kept if not outlook.follows_from_its_stage(job)]
    lines = [f"{title_of(job)} is kept despite: {some_of(outlook.edits_of(job))}." for job in shown]
    left = [job for job in outlook.outdated if job not in kept and not outlook.follows_from_its_stage(job)]
    lines += _allow_inexact_resumes(named if names else outlook.jobs)
    return [*lines, *outlook.lines(left)] or ["Nothing is outdated."]


def _allow_inexact_resumes(jobs: Sequence[Job]) -> list[str]:
    lines = []
    for job in jobs:
        made_from = job.folder.made_from if job.spec.makes_result else MadeFrom()
        if made_from.failed_resume and not locks.is_held(job.folder.lock):
            with locks.hold(job.folder.lock, lambda holder: None):
                job.folder.note(inexact=[*made_from.inexact, made_from.failed_resume], failed_resume=None)
            lines.append(f"{title_of(job)} will resume from its checkpoint in the next run, marked as inexact.")
    return lines


def _stage_of(job: Job) -> str:
    return getattr(job.owner, "whole_stage", None) or job.folder.fingerprint


def stop_keeping(outlook: RunOutlook, names: Sequence[str]) -> None:
    """Undo an earlier `keep` of the named results, for `redo`."""
    for job in outlook.named(names):
        outlook.current_inputs.stop_keeping(version_of(job), job.owner.comparison)


def redo(outlook: RunOutlook, names: Sequence[str]) -> list[str]:
    """Reserve new folders for the named results, or for all outdated ones. Return the lines to print."""
    chosen = list(outlook.outdated)
    if names:
        chosen = []
        for job in outlook.named(names):
            above = [one for one in outlook.with_ancestors([job]) if one in outlook.outdated]
            chosen += [job] if job in above else above
        if not chosen and not all(version_of(job).has_work for job in outlook.named(names)):
            return [f"{some_of(names)} will be computed by the next run."]
        if not chosen:
            raise StagewiseError(f"{some_of(names)} is not outdated. To compute it again anyway, use --forcerun.")
    chosen = [job for job in outlook.outdated if job in chosen]
    for job in chosen:
        _reserve(
            job,
            outlook.current_inputs.current(version_of(job).last_span, job.owner.comparison),
        )
    shown = [job for job in chosen if names or not outlook.follows_from_its_stage(job)]
    return [f"{title_of(job)} will be computed again by the next run." for job in shown] or ["Nothing is outdated."]


def _reserve(job: Job, inputs: Inputs) -> None:
    spans = [Span(**dict(inputs))]
    if job.spec.makes_result:
        folder = job.folder.store.folder(free_version(job.folder.path.with_name(job.owner.declared)).name)
        with locks.hold(folder.lock, lambda holder: None):
            folder.note(conditions=job.owner.certain_conditions, spans=spans)
    else:
        save_output_record(free_version(job.output.parent) / job.output.name, MadeFrom(spans=spans))


def reserve_for_job(job: Job, span: Span) -> None:
    """Record a job's code before it is queued, so that a later run with different code does not reuse its folder."""
    if not job.spec.makes_result:
        if not made_from_of(job.output).spans:
            save_output_record(job.output, MadeFrom(spans=[span]))
    elif not (job.folder.made_from.spans or job.folder.has_work() or locks.is_held(job.folder.lock)):
        job.folder.note(spans=[span])
