"""Keeps the remote up to date in the background, renews the leases, and says how far the remote is behind."""

import logging
import math
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from stagewise.errors import StagewiseError, some_of
from stagewise.plan.stages import Stage
from stagewise.plan.tasks import Task
from stagewise.provenance.made_from import MadeFrom
from stagewise.recipes.writing import RecipeWriter
from stagewise.remote.buckets import RemoteError
from stagewise.remote.catalog import Catalog
from stagewise.remote.connection import LongOutage, patience_seconds
from stagewise.remote.contents import OUTPUT_RECORDS, local_progress
from stagewise.remote.leases import Lease, Leases, lease_seconds
from stagewise.remote.manifests import family_of
from stagewise.remote.sending import has_anything_to_send, same_work, send
from stagewise.store import atomic, locks
from stagewise.store.folders import PLACEHOLDER_MARK, StageFolder

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_IDLE_PER_LOOK = 20  # so that looking at thousands of folders does not load a shared file system
_SECONDS_BETWEEN_REPORTS = 300
_SECONDS_BETWEEN_PINGS = 15
_FOLDERS_AT_ONCE = 8
_OUTPUT_DECISIONS = [pattern.replace(".record", ".kept") for pattern in OUTPUT_RECORDS]
_WATCHED = ("stage.json", "kept.json", PLACEHOLDER_MARK, "checkpoints", "checks", *OUTPUT_RECORDS, *_OUTPUT_DECISIONS)


def lag_lines(catalog: Catalog, results: Sequence[Stage | Task]) -> Iterator[str]:
    """Yield a phrase for each result that the remote lacked when it was last listed. This needs no network."""
    for result in {result.fingerprint: result for result in reversed(results)}.values():
        if not has_anything_to_send(catalog, result):
            continue
        here = local_progress(catalog.store, result)
        same = same_work(catalog, result, catalog.cached(family_of(result)).values())
        there = max((one.progress for one in same), default=None)
        if there is None or there < here:
            remote = "not there" if there is None else f"at step {there.step} there"
            yield f'"{result.key}" is {"finished" if here.is_done else f"at step {here.step}"} here and {remote}'


def job_lock(folder: StageFolder) -> Path:
    """Held while a job sends its own stage's checkpoints. The submitting machine then leaves them to it."""
    return folder.store.lock(f"job-sends-{folder.fingerprint}")


class Sender:
    """One thread sends, and another renews the leases, so that a long upload cannot let one run out."""

    def __init__(self, catalog: Catalog, *, is_of_job: bool = False) -> None:
        self.catalog = catalog
        self.remote = catalog.remote
        self.store = catalog.store
        self.leases = Leases(self.remote)
        self.is_of_job = is_of_job
        self.results: dict[str, list[Stage | Task]] = {}  # by folder; variants may share one
        self.recipes: dict[str, RecipeWriter] = {}  # by folder
        self.sent: dict[str, tuple[object, ...]] = {}  # by folder, its signature when the remote last had all of it
        self.named: set[tuple[str, str]] = set()
        self.problems: dict[str, str] = {}  # by folder, why it cannot be sent
        self.changed: set[str] = set()  # the folders of which the remote lacked something
        self.leased: dict[str, MadeFrom] = {}
        self.ended: set[str] = set()  # leases to release once their folder is sent
        self._has_started = False
        self._lost: set[str] = set()
        self._lease_lock = threading.RLock()
        self._round_lock = threading.Lock()
        self._reported_at = -math.inf

    def watch(self, recipes: RecipeWriter, results: Sequence[Stage | Task] | None = None) -> None:
        """Add these results of the writer's plan, or all."""
        added: dict[str, list[Stage | Task]] = {}
        for result in recipes.plan.results if results is None else results:
            added.setdefault(result.fingerprint, []).append(result)
        self.recipes = self.recipes | dict.fromkeys(added, recipes)
        self.results = self.results | added

    def start(self) -> None:
        for work in () if self._has_started else (self._keep_sending, self._keep_leases):
            threading.Thread(target=work, daemon=True).start()
        self._has_started = True

    def keep_lease(self, folder: str, made_from: MadeFrom) -> None:
        """Renew the lease from now on, or take it once it is free."""
        self.leased[folder] = made_from
        self.ended.discard(folder)

    def claim(self, folder: str, made_from: MadeFrom) -> Lease | None:
        """Take the lease and keep renewing it, or return another store's. In an outage, it is taken later."""
        with self._lease_lock:
            self.keep_lease(folder, made_from)
            if self.remote.failure:
                raise RemoteError(self.remote.failure)
            if holder := self.leases.claim(folder, made_from):
                del self.leased[folder]
            return holder

    def release(self, folder: str) -> None:
        with self._lease_lock:
            if self.leased.pop(folder, None) is not None and not self.remote.failure:
                with suppress(RemoteError):  # it then runs out
                    self.leases.release(folder)

    def end_leases(self) -> None:
        """Release each lease as soon as its folder is sent, as its job has ended."""
        self.ended |= set(self.leased)

    def _keep_leases(self) -> None:
        renewed_at = pinged_at = reminded_at = time.monotonic()
        while not self.remote.closed.wait(_POLL_SECONDS):
            interval = lease_seconds() / 4
            try:
                if self.remote.failure and time.monotonic() - pinged_at > min(interval, _SECONDS_BETWEEN_PINGS):
                    pinged_at = time.monotonic()
                    self.remote.ping()
                    if self._reported_at > -math.inf:
                        log.info("The remote answers again.")
                    self._reported_at = -math.inf
                if not self.remote.failure and time.monotonic() - renewed_at > interval:
                    for folder in list(self.leased):
                        self._renew(folder)
                    renewed_at = time.monotonic()
            except RemoteError as error:
                self.remote.failure = str(error)
            with suppress(StagewiseError, OSError):
                self._report_outage()
            if self.problems and time.monotonic() - reminded_at > _SECONDS_BETWEEN_REPORTS:
                reminded_at = time.monotonic()
                log.warning("%s", " ".join(list(self.problems.values())))

    def _renew(self, name: str) -> None:
        with self._lease_lock:
            if name not in self.leased:
                return
            made_from = self.leased[name]
            with suppress(StagewiseError, OSError):  # once it has a checkpoint, its data is known too
                made_from = folder.made_from if (folder := self.store.folder(name)).has_work() else made_from
            holder = self.leases.claim(name, made_from)
        if holder and name not in self._lost:
            key = self.results[name][0].key
            log.warning(
                'The lease of "%s" has passed to %s. Both go on, and no result is overwritten.', key, holder.who
            )
            self._lost.add(name)

    def _report_outage(self) -> None:
        if (
            self.remote.failure
            and time.monotonic() - self._reported_at > _SECONDS_BETWEEN_REPORTS
            and (lag := self.lag())
        ):
            self._reported_at = time.monotonic()
            log.warning("The remote is behind, as it does not answer (%s): %s.", self.remote.failure, lag)

    def lag(self) -> str:
        return some_of(lag_lines(self.catalog, [results[0] for results in self.results.values()]), 4)

    def _keep_sending(self) -> None:
        pause = 0.0
        while not self.remote.closed.wait(pause):
            began = time.thread_time()
            with suppress(OSError):  # a folder has gone while it was listed, or NFS has failed for a moment
                self._round()
            pause = max(_POLL_SECONDS, _IDLE_PER_LOOK * (time.thread_time() - began))

    def _round(self) -> bool:
        """Send each folder that has changed. Return whether none had."""
        with self._round_lock:
            pending = [name for name in self.results if self._is_pending(name)]
            if pending and not self.remote.failure:
                with ThreadPoolExecutor(_FOLDERS_AT_ONCE) as pool:
                    list(pool.map(self._send, pending))
            for name in set(self.leased).difference(pending):
                with suppress(StagewiseError, OSError):
                    folder = self.store.folder(name)
                    has_ended = name in self.ended or local_progress(self.store, self.results[name][0]).is_done
                    if has_ended and not locks.is_held(folder.lock) and not self._is_pending(name):
                        self.release(name)
            return not pending

    def _is_left_to_job(self, name: str) -> bool:
        folder = self.store.folder(name)
        return not self.is_of_job and locks.is_held(job_lock(folder)) and not folder.checkpoint.exists()

    def _signature(self, name: str) -> tuple[object, ...]:
        """A value that changes whenever the folder may have something new to send."""
        folder, found = self.store.folder(name).path, []
        atomic.refresh_listing(folder)
        for path in (path for pattern in _WATCHED for path in folder.glob(pattern)):
            with suppress(OSError):
                status = path.stat()
                found.append((path, status.st_mtime_ns, status.st_size, status.st_ino))
        return (*found, len(self.results[name]), bool(found) and self._is_left_to_job(name))

    def _is_pending(self, name: str) -> bool:
        signature = self._signature(name)
        if self.sent.get(name) == signature:
            return False
        with suppress(StagewiseError, OSError):
            if not has_anything_to_send(self.catalog, self.results[name][0]):
                self.sent[name] = signature
                return False
        return True

    def _send(self, name: str) -> None:
        results, recipes = self.results[name], self.recipes[name]
        signature = self._signature(name)
        try:
            if self._is_left_to_job(name):
                self.sent[name] = signature
                return
            with locks.hold_if_free(self.store.lock(f"sending-{name}")):
                recipes.write(results[0])
                if send(self.catalog, recipes.plan, results[0]):
                    self.changed.add(name)
                for result in (one for one in results if (one.key, name) not in self.named):
                    self.catalog.add_name(f"{recipes.plan.name}/{result.key}", family_of(result), name)
                    self.named.add((result.key, name))
            self.problems.pop(name, None)
        except locks.Taken:
            return
        except (RemoteError, LongOutage) as error:
            self.remote.failure = self.remote.failure or str(error)
            return
        except Exception as error:
            if self._signature(name) != signature or self.remote.closed.is_set():  # a job has replaced a file
                return
            problem = f"{results[0].title} cannot be sent: {str(error).rstrip('.')}."
            if self.problems.get(name) != problem:
                log.warning("%s", problem)
            self.problems[name] = problem
        self.sent[name] = signature

    def finish(self) -> None:
        """Wait until the remote has everything, and release the leases. Raise if it cannot have it."""
        if self.remote.closed.is_set():
            return
        began = time.monotonic()
        self.start()
        self.end_leases()
        try:
            if lag := self.lag():
                log.info("Sending to %s: %s.", self.remote.address, lag)
            done = threading.Event()
            threading.Thread(target=self._drain, args=(done,), daemon=True).start()
            while not done.wait(0.05):
                waited = time.monotonic() - max(began, self.remote.transferred_at)
                if self.remote.failure and waited > patience_seconds():
                    lag = self.lag() or "it lacks a conversion or an evaluation"
                    raise StagewiseError(
                        f"{self.remote.gave_up(waited)} It is behind: {lag}. Nothing is lost here. "
                        "When it answers again, run: stagewise push"
                    )
        finally:
            self.remote.closed.set()
        if self.problems:
            raise StagewiseError("\n".join([*self.problems.values(), f"So {self.remote.address} is incomplete."]))

    def _drain(self, done: threading.Event) -> None:
        try:
            while not (self._round() or self.remote.closed.is_set()):
                if any(map(self._is_pending, self.results)):
                    self.remote.closed.wait(_POLL_SECONDS)
        except Exception as error:
            self.problems[""] = f"The results here cannot be read: {error}. When they can, run: stagewise push"
        done.set()
