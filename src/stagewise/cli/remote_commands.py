"""`stagewise push`, `stagewise pull` and `stagewise clean --remote`."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from stagewise.config.load import load_config
from stagewise.errors import StagewiseError, some_of
from stagewise.jobs.graph import Job
from stagewise.jobs.output_links import link_results
from stagewise.remote.buckets import RemoteError
from stagewise.remote.catalog import Catalog
from stagewise.remote.connection import Remote
from stagewise.remote.manifests import family_of
from stagewise.remote.remote_cleaning import RemoteCleaner, RemoteLeftover
from stagewise.store.cleaning import Needs
from stagewise.store.folders import Store
from stagewise.store.source_archives import sources_for
from stagewise.store.task_folders import is_finished
from stagewise.workflow.configs_in_use import wanted_by_configs
from stagewise.workflow.outdated import RunOutlook
from stagewise.workflow.planning import outlook_for
from stagewise.workflow.remote_notices import announce_kept, announce_other_settings
from stagewise.workflow.remote_run import RemoteRun, stored_jobs

_NO_REMOTE = "The config has no remote. Add one, such as remote: s3://bucket/project. Debug mode uses none."


def _remote_run(files: Sequence[Path], overrides: Sequence[str], *, writes: bool) -> RemoteRun:
    config = load_config(files, overrides)
    if config.remote is None:
        raise StagewiseError(_NO_REMOTE)
    run = RemoteRun(Store(), config, sources_for(Store(), config.name))
    run.remote.connect(writes=writes)
    return run


def push(files: Sequence[Path], overrides: Sequence[str]) -> str:
    """Send the config's results and checkpoints, the outdated ones too. Return the line to print."""
    run = _remote_run(files, overrides, writes=True)
    outlook = outlook_for(run.store, run.config, sources=run.sources)
    run.watch(outlook.as_kept)
    run.watch(outlook.plan)
    run.sender.finish()
    sent = [results[0].key for name, results in run.sender.results.items() if name in run.sender.changed]
    return f"Sent {some_of(sent)}." if sent else f"{run.remote.address} has all that is here."


def _named_jobs(names: Sequence[str], outlook: RunOutlook) -> list[Job]:
    """The jobs of the named stages and tasks. A search needs all results so far to tell which those are."""
    jobs = stored_jobs(outlook)
    if outlook.plan.places:
        return jobs
    named = outlook.named(names)
    outputs = {job.output for job in named}
    whole = {job.owner.key for job in named if job.spec.makes_result}
    keys = {job.owner.key for job in named}
    return [
        job
        for job in jobs
        if job.owner.key in whole or job.output in outputs or (job.spec.makes_result and job.owner.key in keys)
    ]


def pull(names: Sequence[str], files: Sequence[Path], overrides: Sequence[str]) -> Iterator[str]:
    """Take the named results, or all, and yield the lines to print."""
    run = _remote_run(files, overrides, writes=False)
    wanted = partial(_named_jobs, names) if names else stored_jobs
    outlook = run.outlook(wanted, by_hand=True)
    if run.remote.failure and run.has_given_up:
        raise StagewiseError(f"The remote {run.remote.address} does not answer: {run.remote.failure}. Try again.")
    announce_other_settings(run.catalog, outlook)
    link_results(run.store, outlook.as_kept if outlook.outdated else outlook.plan)
    results = [job.owner for job in wanted(outlook) if job.spec.makes_result]
    folders = {result.key: run.store.folder(result.fingerprint) for result in results}
    absent = [key for key, folder in folders.items() if not folder.has_work() or folder.placeholder_mark.exists()]
    if names and absent and not outlook.plan.places:
        raise StagewiseError(f"The remote has no files of {some_of(absent)} that fit this config.")
    announce_kept(outlook)
    with suppress(RemoteError):  # so that nobody's `clean --remote` removes them; a reader may have no right to write
        for result in (one for one in results if one.key not in absent):
            run.catalog.add_name(f"{run.config.name}/{result.key}", family_of(result), result.fingerprint)
    if not run.has_taken:
        yield "There was nothing to take."
    yield from outlook.lines()
    if unfinished := [result.key for result in results if not is_finished(run.store, result)]:
        yield f"Still to compute: {some_of(unfinished)}."


def remote_leftovers() -> Iterator[tuple[str, RemoteLeftover]]:
    """Yield what can be removed from the remotes of the project's configs, each with its address."""
    store = Store()
    plans, wanted = wanted_by_configs(store)
    if not (addresses := sorted({plan.remote for plan in plans if plan.remote})):
        raise StagewiseError(_NO_REMOTE)
    needed = Needs(store, plans, wanted).names
    for address in addresses:
        remote = Remote(store, address)
        remote.connect(writes=True)
        for leftover in list(RemoteCleaner(Catalog(remote), needed).leftovers()):
            yield address, leftover
