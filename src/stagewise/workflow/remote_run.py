"""A run's use of its remote: what it takes before each phase, which jobs may start, and the wait at its end."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from stagewise.config.load import Config
from stagewise.errors import StagewiseError, some_of
from stagewise.jobs.graph import Job
from stagewise.jobs.kinds import pins_of
from stagewise.plan.job_scopes import main_scope
from stagewise.plan.stages import Plan, Stage
from stagewise.plan.tasks import Task
from stagewise.provenance.made_from import MadeFrom
from stagewise.provenance.sources import Sources
from stagewise.recipes.writing import RecipeWriter
from stagewise.remote.buckets import RemoteError
from stagewise.remote.catalog import Catalog
from stagewise.remote.connection import Remote, patience_seconds
from stagewise.remote.leases import Lease, lease_seconds
from stagewise.remote.manifests import Manifest, family_of, has_same_pins
from stagewise.remote.placeholders import best_first, place
from stagewise.remote.secret_scans import HoldsSecret
from stagewise.remote.sender import Sender
from stagewise.remote.taking import Taker
from stagewise.store import locks
from stagewise.store.folders import Store
from stagewise.store.recording import reservation_span
from stagewise.store.task_folders import is_finished
from stagewise.store.validity import CurrentInputs
from stagewise.workflow.outdated import RunOutlook
from stagewise.workflow.planning import outlook_for

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Wanted = Callable[[RunOutlook], Sequence[Job]]
"""Chooses the jobs whose outputs are to be downloaded."""

_LOOKUPS_AT_ONCE = 16
_LONGEST_POLL_SECONDS = 10
_FAMILIES_BY_NAME = 20  # the most recently used


def all_jobs(outlook: RunOutlook) -> list[Job]:
    """The jobs of a plain run."""
    return replace(outlook, as_kept=outlook.plan).jobs


def stored_jobs(outlook: RunOutlook) -> list[Job]:
    """The jobs of a plain run, with those of outdated results in place of the ones that would replace them."""
    return outlook.jobs


def jobs_for(names: Iterable[str], outlook: RunOutlook) -> list[Job]:
    """Return the jobs that these stages, tasks or rules need. For any other name, such as a path, return all."""
    current = replace(outlook, as_kept=outlook.plan)
    try:
        return current.with_ancestors(current.named(list(names)), with_waits=True)
    except StagewiseError:
        return all_jobs(outlook)


class RemoteRun:
    """`sources` is the code as the run has read it at its start."""

    def __init__(self, store: Store, config: Config, sources: Sources) -> None:
        assert config.remote is not None
        self.store = store
        self.config = config
        self.sources = sources
        self.remote = Remote(store, config.remote)
        self.catalog = Catalog(self.remote)
        self.sender = Sender(self.catalog)
        self.held_back: dict[str, Job] = {}  # by folder
        self.has_taken = False
        self.has_given_up = False  # whether an outage has cut the last `outlook` short
        self._needed: set[str] = set()  # the rules that were held back in any phase
        self._given_way: set[tuple[str, float]] = set()  # the manifests for which a job was held back
        self._taker: Taker | None = None

    def outlook(self, wanted: Wanted, *, by_hand: bool = False) -> RunOutlook:
        """Plan with all that the remote has, and download what is wanted.

        Each new record or validation may change the plan, and with it what to look for. So this repeats. `by_hand`
        also takes the checkpoints of a stage that is being trained, and the outdated outputs of an outdated stage.
        """
        listed: set[str] = set()
        taken: set[object] = set()
        self.has_given_up = bool(self.remote.failure)
        while True:
            outlook = outlook_for(self.store, self.config, sources=self.sources)
            self._taker = Taker(self.catalog, outlook.current_inputs, [outlook.plan, outlook.as_kept])
            if self.has_given_up:
                self._given_way.clear()
                return outlook
            try:
                if not (self._mirror(outlook, listed) or self._take(outlook, wanted, taken, by_hand)):
                    return outlook
            except RemoteError as error:
                self.remote.failure, self.has_given_up = self.remote.failure or str(error), True

    def next_outlook(self, wanted: Wanted) -> RunOutlook:
        """For a later phase. Another machine's outdated results do not stop a run that is under way with a question."""
        outlook = self.outlook(wanted)
        placeholders = {path for path in outlook.edits if self.store.folder(path.name).placeholder_mark.exists()}
        return replace(
            outlook, edits={path: edits for path, edits in outlook.edits.items() if path not in placeholders}
        )

    def watch(self, plan: Plan) -> None:
        """Send the plan's results from now on."""
        self.sender.watch(RecipeWriter(self.store, plan, Sources(self.sources.texts)))

    def _mirror(self, outlook: RunOutlook, listed: set[str]) -> bool:
        """Write the placeholders for the plan's results. Return whether any is new."""
        results = {family_of(result): result for result in (*outlook.plan.results, *outlook.as_kept.results)}
        results = {family: result for family, result in results.items() if family not in listed}
        # A key that became untracked later has its old value in the fingerprint, which only its stage's name leads to.
        untracked = [
            stage
            for stage in outlook.plan.stages
            if stage.settings.untracked
            and stage.key not in listed
            and not self.store.folder(stage.fingerprint).has_work()
        ]
        for stage, entries in zip(untracked, _each(self._entries_for, untracked), strict=True):
            results |= {family: stage for family in entries if family not in listed and family not in results}
        listed.update(results, (stage.key for stage in untracked))
        found = _each(self._list, results)
        uses = Counter(
            used for manifests in found for one in manifests for used in one.record.made_from.results.items()
        )
        has_changed = False
        for result, manifests in zip(results.values(), found, strict=True):
            pins = pins_of(self.store, result) if manifests else {}
            usable = [one for one in manifests if one.record.made_from.spans and has_same_pins(one.pins, pins)]
            has_changed |= place(self.store, best_first(usable, self.config.name, uses))
        return has_changed

    def _entries_for(self, stage: Stage) -> list[str]:
        families = dict.fromkeys(entry.family for entry in self.catalog.names(f"{self.config.name}/{stage.key}"))
        return list(families)[:_FAMILIES_BY_NAME]

    def _list(self, family: str) -> list[Manifest]:
        manifests = list(self.catalog.manifests(family).values())
        self.catalog.take_archives(name for one in manifests for name in one.archives)
        return manifests

    def _take(self, outlook: RunOutlook, wanted: Wanted, taken: set[object], by_hand: bool) -> bool:
        assert self._taker is not None
        jobs = list(wanted(outlook))
        if self._needed and (needed := [job.rule for job in all_jobs(outlook) if job.rule in self._needed]):
            jobs += jobs_for(needed, outlook)
        keys = {key for job in jobs for key in job.keys}
        planned = {job.folder.fingerprint: job.owner for job in jobs if job.spec.makes_result}
        outdated = {job.folder.fingerprint: job.owner for job in outlook.outdated if job.owner.key in keys}
        before = len(taken)
        for name, result in {**outdated, **planned}.items():
            offers = [] if name in taken else self._taker.further(result, is_planned=name in planned)
            if offers and not offers[0].is_done and not by_hand and self.sender.leases.holder(offers[0].folder):
                continue  # its writer will have a newer checkpoint by the time that this run needs one
            if offers and self._taker.take_result(result, offers):
                taken.add(name)
        for result in planned.values() if len(taken) == before else ():
            if isinstance(result, Stage) and self._taker.take_steps_to_reuse(result):
                self.has_taken = True
        for job in jobs:
            is_outdated = by_hand and job.folder.path in outlook.edits
            if job.output not in taken and self._taker.take_output(job, even_outdated=is_outdated):
                taken.add(job.output)
        self.has_taken |= len(taken) > before
        return len(taken) > before

    def preview(self) -> RunOutlook:
        """For a dry run. It downloads only records, and so still lists the jobs of what the remote has."""
        try:
            self.remote.connect(writes=False)
        except StagewiseError as error:
            log.warning("%s", error)
            self.remote.failure = str(error)
        outlook = self.outlook(lambda outlook: [])
        assert self._taker is not None
        results = {result.fingerprint: result for result in outlook.plan.results}.values()
        offers = {result.key: found[0] for result in results if (found := self._taker.further(result))}
        if offers:
            keys = [key if one.is_done else f"{key} at step {one.progress.step}" for key, one in offers.items()]
            log.info("A run would take these from the remote, and not compute them: %s.", some_of(keys, 20))
        return outlook

    def admits(self, job: Job) -> bool:
        """Whether the job may start now. If so, this run holds its lease, unless the remote does not answer."""
        result, folder = job.owner, job.folder
        if not job.spec.makes_result or (isinstance(result, Task) and not result.settings.push):
            return True
        try:
            # The next plan sets a stale result aside. The remote may have one for the files that a task has just made.
            is_admitted = not folder.is_built_on_replaced() and (
                is_finished(self.store, result) or self._may_write(job)
            )
        except RemoteError as error:
            self.remote.failure = self.remote.failure or str(error)
            is_admitted = not folder.placeholder_mark.exists()
            if not is_admitted:
                log.info("%s is further on the remote, so it waits for that to answer.", result.title)
        if not is_admitted:
            self.sender.release(folder.fingerprint)
            self.held_back[folder.fingerprint] = job
            self._needed.add(job.rule)
        return is_admitted

    def _may_write(self, job: Job) -> bool:
        assert self._taker is not None
        result, folder = job.owner, job.folder
        span = reservation_span(self.store, self.sources, main_scope(result))
        own = folder.made_from if folder.has_work() else MadeFrom(conditions=result.certain_conditions, spans=[span])
        if not self.remote.failure:
            with suppress(HoldsSecret):  # the sender reports that
                self.catalog.send_archives(filter(None, [span.code.archive]))
        holder = self.sender.claim(folder.fingerprint, own)
        if locks.is_held(folder.lock):  # an earlier run's job is training it here
            return True
        if holder and not self._trains_differently(holder, result):
            log.info("%s is being computed by %s. This run waits for that.", result.title, _printable(holder.who))
            return False
        if holder and not (folder.has_work() or folder.made_from.spans):
            folder.note(conditions=holder.made_from.conditions, spans=holder.made_from.spans[-1:])
            return False  # the next plan gives this run's result another folder
        self._list(family_of(result))
        taker = Taker(self.catalog, CurrentInputs(self.store, self.sources), self._taker.plans)  # a task may write data
        offers = {(one.folder, one.sent_at) for one in taker.further(result)} - self._given_way
        self._given_way |= offers
        return not offers

    def _trains_differently(self, holder: Lease, result: Stage | Task) -> bool:
        assert self._taker is not None
        spans = holder.made_from.spans[-1:]
        self.catalog.take_archives(span.code.archive for span in spans if span.code.archive)
        if not spans or result.conflicts_with(holder.made_from.conditions):
            return bool(spans)
        folder = self.store.folder(result.fingerprint)
        if folder.has_work() and folder.made_from.spans[-1:] == spans:  # and this run has kept it
            return False
        return bool(self._taker.current_inputs.edits(spans[0], result.comparison))

    def wait(self) -> None:
        """Wait until one of the jobs that were held back may start, or can be taken."""
        failing_since = None
        while not any(job.folder.is_built_on_replaced() for job in self.held_back.values()):
            try:
                if self.remote.failure:
                    self.remote.ping()
                holders = ((self.sender.leases.holder(name), job) for name, job in self.held_back.items())
                if any(holder is None or self._trains_differently(holder, job.owner) for holder, job in holders):
                    break
                failing_since = None
            except RemoteError as error:
                self.remote.failure, failing_since = str(error), failing_since or time.monotonic()
                if time.monotonic() - failing_since > patience_seconds():
                    raise self.remote.gave_up(time.monotonic() - failing_since) from None
            time.sleep(min(_LONGEST_POLL_SECONDS, lease_seconds() / 8))
        self.held_back = {}


def _each(function: Callable[[Item], list[Any]], items: Iterable[Item]) -> list[list[Any]]:
    with ThreadPoolExecutor(_LOOKUPS_AT_ONCE) as pool:
        return list(pool.map(function, items))


def _printable(text: str) -> str:
    return "".join(filter(str.isprintable, text[:200]))
