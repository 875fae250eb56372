"""Finds the results that code and data edits have outdated, and whether to ask before computing them again."""

import functools
import logging
import math
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from stagewise.errors import StagewiseError, did_you_mean, some_of
from stagewise.jobs.graph import Job, jobs_of
from stagewise.plan.stages import Plan
from stagewise.store.folders import Store
from stagewise.store.validity import CurrentInputs, StoredVersion
from stagewise.terminal import duration_text

log = logging.getLogger(__name__)


@dataclass
class RunOutlook:
    """A config's plan, with and without its outdated results. The two are the same if nothing is outdated."""

    store: Store
    current_inputs: CurrentInputs
    plan: Plan  # for the current code and data
    as_kept: Plan  # as if the outdated results were kept
    edits: Mapping[Path, list[str]]  # by folder or output of `as_kept`
    ask_after_minutes: float

    @functools.cached_property
    def jobs(self) -> list[Job]:
        """The jobs of `as_kept` that a default run needs."""
        jobs = jobs_of(self.store, self.as_kept)
        needed = {file for job in jobs for file in job.needs}
        return [job for job in jobs if job.is_target or job.output in needed]

    @functools.cached_property
    def affected(self) -> list[Job]:
        """The jobs whose work would be done again: the outdated ones, and all that is built on them."""
        if not self.edits:
            return []
        staying = {job.output for job in jobs_of(self.store, self.plan)}
        gone = [job for job in self.jobs if job.output not in staying and (job.spec.makes_result or job.spec.scope)]
        if self.plan.places:  # a result that only waits for a choice is reused if that falls as before
            gone = [job for job in gone if any(map(self.edits_of, self.with_ancestors([job])))]
        return [job for job in gone if version_of(job).has_work]

    @functools.cached_property
    def outdated(self) -> list[Job]:
        """The affected jobs whose own code or data was edited."""
        return [job for job in self.affected if self.edits_of(job)]

    def edits_of(self, job: Job) -> list[str]:
        return self.edits.get(job.folder.path if job.spec.makes_result else job.output, [])

    def causes(self) -> dict[Path, list[str]]:
        """Return why each affected job would run again, keyed by its output."""
        return {job.output: self.edits_of(job) or ["what it was built on is outdated"] for job in self.affected}

    def seconds(self, jobs: Iterable[Job]) -> float:
        return sum(version_of(job).seconds() for job in jobs)

    def is_costly(self, jobs: Collection[Job]) -> bool:
        return bool(jobs) and self.seconds(jobs) >= 60 * self.ask_after_minutes and self.ask_after_minutes < math.inf

    @functools.cached_property
    def _by_output(self) -> dict[Path, Job]:
        return {job.output: job for job in self.jobs}

    def with_ancestors(self, jobs: Iterable[Job], *, with_waits: bool = False) -> list[Job]:
        """Return these jobs and all jobs that they depend on. `with_waits` adds their gates and preparations."""
        by_output = self._by_output
        found = {job.output: job for job in jobs}
        waiting = list(found.values())
        while waiting:
            job = waiting.pop()
            whole_stage = getattr(job.owner, "whole_stage", None)
            files = [*job.needs, *([self.store.folder(whole_stage).checkpoint] if whole_stage else ())]
            for file in (*files, *(job.waits_for if with_waits else ())):
                if file in by_output and file not in found:
                    found[file] = by_output[file]
                    waiting.append(found[file])
        return list(found.values())

    def follows_from_its_stage(self, job: Job) -> bool:
        """Whether the edits that outdate an evaluation or an export are all among those that outdate its stage."""
        stages = [one for one in self.with_ancestors([job]) if one.spec.makes_result and one is not job]
        return not job.spec.makes_result and set(self.edits_of(job)) <= {
            edit for one in stages for edit in self.edits_of(one)
        }

    def lines(self, jobs: Iterable[Job] | None = None) -> Iterator[str]:
        """Yield a sentence for each outdated result. Variants with the same cause share one."""
        groups: dict[tuple[str, str], list[Job]] = defaultdict(list)
        for job in [job for job in self.outdated if not self.follows_from_its_stage(job)] if jobs is None else jobs:
            groups[job.general_name, some_of(self.edits_of(job))].append(job)
        for (_, edits), alike in groups.items():
            yield f"{title_of(alike[0], len(alike))} is outdated: {edits}."

    def announce(self, options: Sequence[str], *, executes: bool, forced: Collection[str] = ()) -> None:
        """Log what is outdated. Raise if the run would repeat costly work that the user has not forced.

        `options` are the command-line options that select the config. `forced` holds the forced rules' general names.
        """
        undecided = [
            job for job in self.outdated if not any(one.general_name in forced for one in self.with_ancestors([job]))
        ]
        if not (undecided and self.is_costly(self.affected)):
            for line in self.lines():
                log.info("%s It %s computed again.", line, "is" if executes else "would be")
        elif executes:
            raise StagewiseError("\n".join([*self.lines(), "No job was started.", *self.question(options)]))
        else:
            for line in (*self.lines(), *self.question(options)):
                log.info("%s", line)

    def question(self, options: Sequence[str]) -> list[str]:
        seconds, suffix = self.seconds(self.affected), f" {shlex.join(options)}" if options else ""
        took = f"took {duration_text(seconds)}" if math.isfinite(seconds) else "took an unknown time"
        return [
            f"That work and everything built on it {took}, so you need to choose:",
            f"  stagewise redo{suffix}   computes it again; the old results are reused if you undo the edit",
            f"  stagewise keep{suffix}   reuses finished results, and resumes unfinished stages with the edit",
        ]

    def named(self, names: Sequence[str]) -> list[Job]:
        """Return the jobs of the named stages, tasks or rules."""
        by_name: dict[str, list[Job]] = defaultdict(list)
        for job in self.jobs:
            of_owner = (job.owner.name, *job.keys) if job.spec.makes_result else ()
            for name in {job.rule, job.general_name, *of_owner}:
                by_name[name].append(job)
        for name in names:
            if name not in by_name:
                owners = dict.fromkeys(job.owner.name for job in self.jobs)
                hint = did_you_mean(name, by_name) or f" There are: {some_of(owners)}."
                raise StagewiseError(f'"{name}" is not a stage, task or rule of this config.{hint}')
        return [job for name in names for job in by_name[name]]


def version_of(job: Job) -> StoredVersion:
    return StoredVersion.in_folder(job.folder) if job.spec.makes_result else StoredVersion.of_output(job.output)


def title_of(job: Job, variants: int = 1) -> str:
    if variants > 1:
        return (
            f'{job.owner.KIND} "{job.owner.name}", in {variants} variants,'
            if job.spec.makes_result
            else job.general_name
        )
    return job.owner.title if job.spec.makes_result else job.rule
