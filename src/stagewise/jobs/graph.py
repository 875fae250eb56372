"""A plan's jobs: each one's rule, output and inputs. Variants share a job where they share its output."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from stagewise.config.names import safe_name
from stagewise.config.stage_configs import EVALUATION
from stagewise.config.sweeps import variant_name
from stagewise.jobs.kinds import JobKind, kinds_of
from stagewise.plan.resources import ResourceRequest
from stagewise.plan.stages import Plan, Stage
from stagewise.plan.tasks import Task
from stagewise.runtime import local_gpus
from stagewise.store.folders import StageFolder, Store
from stagewise.store.task_folders import rule_output_of
from stagewise.terminal import ERROR


@dataclass(eq=False)
class Job:
    """A node of the graph, and so one rule of the workflow."""

    kind: str
    spec: JobKind[Any]
    owner: Stage | Task
    folder: StageFolder
    argument: str
    output: Path
    needs: list[Path]
    is_target: bool  # whether a plain run asks for its output
    values: dict[str, str]  # the sweep values common to all variants that share it
    keys: list[str]  # of all stages or tasks that share it
    # The job waits for these inputs only if its result is not already finished.
    gates: list[Path] = field(default_factory=list)
    preparations: list[Path] = field(default_factory=list)
    choices: list[str] = field(default_factory=list)  # the rules of the choices that it follows from
    rule: str = ""

    @property
    def is_local(self) -> bool:
        """Whether it runs on the submitting machine."""
        return self.spec.is_local or (isinstance(self.owner, Task) and self.owner.is_local)

    @property
    def waits_for(self) -> list[Path]:
        return [*self.preparations, *self.gates]

    @property
    def general_name(self) -> str:
        """The rule's name without its variant. As a target in a sweep, it selects this rule in all variants."""
        return self.general_name_for(self.owner.name)

    def general_name_for(self, owner_name: str) -> str:
        name = owner_name.replace("@", "_at_")
        if self.spec.argument_names_rule:
            return f"{self.kind}_{safe_name(self.argument)}_{name}"
        return f"{self.kind}_{name}"

    @functools.cached_property
    def log(self) -> Path:
        """The log of the latest attempt. Jobs with different outputs have different logs."""
        if self.spec.prepares_training:  # several stages may share it
            return self.output.with_name(f"{self.kind}.log")
        if self.output.parent == self.folder.path:
            return self.folder.log(self.kind)
        label = f"{self.kind}-{self.argument}" if self.spec.link_pattern else self.kind
        return self.folder.log(f"{label}-{self.output.parent.name[:8]}{self.output.parent.name[16:]}")

    def resource_request(self) -> ResourceRequest:
        request = self.spec.request(self.owner, self.argument)
        if request.gpus and (gpus := self.spec.gpus_for(self.owner, self.argument)):
            return replace(request, resources={**request.resources, local_gpus.RESOURCE: gpus})
        return request

    def error(self) -> str | None:
        """Return the error of the job's last attempt, or None."""
        if self.output.exists():
            return None
        try:
            lines = self.log.read_text(errors="replace").splitlines()
        except OSError:
            return None
        errors = [line.partition(f"] {ERROR}")[2] for line in lines if f"] {ERROR}" in line]
        return errors[-1] if errors else None


def jobs_of(store: Store, plan: Plan) -> list[Job]:
    """All jobs of the plan, grouped by the stage or task that they belong to."""
    jobs: dict[Path, Job] = {}
    jobs_by_key: dict[str, list[Job]] = {}
    gates_through: dict[str, list[Path]] = {}  # by key, the gates of a result and of all that it depends on
    for owner in plan.results:
        gates = list(dict.fromkeys(gate for key in owner.after for gate in gates_through[key]))
        owned = jobs_by_key[owner.key] = list(_jobs_of_result(store.folder(owner.fingerprint), owner, gates))
        if isinstance(owner, Task):
            _add_files_of_stages(next(job for job in owned if job.spec.makes_result), owner, jobs_by_key)
        for job in owned:
            if job.output in jobs:
                _merge_into(jobs[job.output], job)
            else:
                jobs[job.output] = job
        gates_through[owner.key] = gates + [job.output for job in owned if job.spec.holds_back_later_stages]
        if isinstance(owner, Stage) and owner.stops_at is not None:  # what starts from it waits for the stage's gate
            gates_through[owner.key] = gates_through[owner.key.rpartition("@")[0]]
    _name_rules(jobs.values(), taken=[place.rule for place in plan.places])
    return list(jobs.values())


def _jobs_of_result(folder: StageFolder, owner: Stage | Task, gates: list[Path]) -> Iterator[Job]:
    preparations: list[Path] = []
    if isinstance(owner, Stage):  # it may validate during training
        preparations += [rule_output_of(folder.store, used) for used in owner.uses.get("validation", ())]
    for kind, spec in kinds_of(owner).items():
        for argument in spec.arguments(owner):
            job = Job(
                kind=kind,
                spec=spec,
                owner=owner,
                folder=folder,
                argument=argument,
                output=spec.output(folder, owner, argument),
                needs=spec.inputs(folder, owner, argument),
                is_target=spec.is_target(owner) and not _is_withheld(spec, owner, argument),
                values=owner.values,
                keys=[owner.key],
            )
            if spec.prepares_training:
                preparations.append(job.output)
            if spec.makes_result:
                job.preparations = preparations
                job.gates = gates
                job.choices = owner.chosen_by
            yield job


def _is_withheld(spec: JobKind[Any], owner: Stage | Task, argument: str) -> bool:
    """Whether a search leaves the job out, as its variant has diverged or has not reached the end."""
    if not isinstance(owner, Stage):
        return False
    return bool(owner.diverged) or (not owner.reaches_end and spec.only_for_finalists(owner, argument))


def _add_files_of_stages(task_job: Job, task: Task, jobs_by_key: dict[str, list[Job]]) -> None:
    """Make a task that uses a stage's folder wait for the file that it names, and for the stage's default outputs."""
    needs = set(task_job.needs)
    for used in task.uses:
        if used.is_task:
            continue
        for job in jobs_by_key[used.key]:
            if job.output in needs or job.spec.makes_result or job.spec.holds_back_later_stages:
                continue
            if job.output.name == used.file:
                needs.add(job.output)
                task_job.needs.append(job.output)
            elif job.is_target and not _evaluates_on_other_results(job):
                task_job.preparations.append(job.output)


def _evaluates_on_other_results(job: Job) -> bool:
    """Whether the job is an evaluation that uses other results, and so may itself depend on the task."""
    if job.kind != "evaluate" or not isinstance(job.owner, Stage):
        return False
    return EVALUATION + job.owner.evaluation_requests[job.argument].name in job.owner.uses


def _merge_into(shared: Job, other: Job) -> None:
    """Merge another variant's job, which has the same output, into `shared`."""
    shared.values = {key: value for key, value in shared.values.items() if other.values.get(key) == value}
    shared.keys += other.keys
    shared.is_target |= other.is_target
    shared.gates = [file for file in shared.gates if file in other.gates]
    shared.choices = [rule for rule in shared.choices if rule in other.choices]


def _name_rules(jobs: Iterable[Job], taken: Iterable[str]) -> None:
    """Give each job a unique rule name, adding a number to duplicates."""
    uses = dict.fromkeys(taken, 1)
    for job in jobs:
        variant = safe_name(variant_name(job.values))
        name = f"{job.general_name}_{variant}" if variant else job.general_name
        while name in uses:
            uses[name] += 1
            name = f"{name}_{uses[name]}"
        job.rule = name
        uses[name] = 1
