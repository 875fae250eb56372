"""A plan's jobs: each one's rule, output and inputs. Variants share a job where they share its output."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from stagewise.config.names import STAGE_SOURCE, safe_name
from stagewise.config.sweeps import variant_name
from stagewise.jobs.kinds import KINDS, JobKind
from stagewise.plan.resources import ResourceRequest
from stagewise.plan.stages import Plan, Stage
from stagewise.store.folders import StageFolder, Store
from stagewise.terminal import ERROR


@dataclass
class Job:
    """A node of the graph, and so one rule of the workflow."""

    kind: str
    stage: Stage
    folder: StageFolder
    argument: str
    output: Path
    needs: list[Path]
    is_target: bool  # whether a plain run asks for its output
    values: dict[str, str]  # what the variants that share it have in common
    waits_for: list[Path] = field(default_factory=list)  # inputs that count only if the job really trains
    rule: str = ""

    @property
    def spec(self) -> JobKind:
        return KINDS[self.kind]

    @property
    def general_name(self) -> str:
        """Its rule's name without a sweep. In a sweep, this stands for all variants' rules."""
        if self.spec.argument_names_rule:
            return f"{self.kind}_{self.argument}_{self.stage.name}"
        return f"{self.kind}_{self.stage.name}"

    @property
    def log(self) -> Path:
        """The log of its latest attempt. Jobs with different outputs have different logs."""
        if self.spec.prepares_training:  # several stages may share it
            return self.output.with_name(f"{self.kind}.log")
        if self.output.parent == self.folder.path:
            return self.folder.log(self.kind)
        return self.folder.log(f"{self.kind}-{self.output.parent.name[:8]}")

    def resource_request(self) -> ResourceRequest:
        if self.spec.resources is None:
            return ResourceRequest(threads=1, resources={})
        return self.spec.resources(self.stage.settings.resources)

    def error(self) -> str | None:
        """Why its last attempt failed, if it did."""
        if self.output.exists():
            return None
        try:
            lines = self.log.read_text(errors="replace").splitlines()
        except OSError:
            return None
        errors = [line.partition(f"] {ERROR}")[2] for line in lines if f"] {ERROR}" in line]
        return errors[-1] if errors else None


def jobs_of(store: Store, plan: Plan) -> list[Job]:
    """All jobs of the plan, each after those that it depends on."""
    jobs: dict[Path, Job] = {}
    gates_through: dict[str, list[Path]] = {}  # by source name, the gates of a stage and of those before it
    for stages in plan.variants().values():
        gates: list[Path] = []
        for stage in stages:
            if stage.parent is None:  # the sources of a first stage are an ensemble's members
                gates = list(dict.fromkeys(gate for member in stage.sources for gate in gates_through[member]))
            stage_jobs = list(_jobs_of_stage(store.folder(stage.fingerprint), stage, gates))
            for job in stage_jobs:
                if job.output in jobs:
                    _merge_into(jobs[job.output], job)
                else:
                    jobs[job.output] = job
            gates = gates + [job.output for job in stage_jobs if job.spec.holds_back_later_stages]
            gates_through[STAGE_SOURCE + stage.key] = gates
    _name_rules(jobs.values())
    return list(jobs.values())


def _jobs_of_stage(folder: StageFolder, stage: Stage, gates: list[Path]) -> Iterator[Job]:
    preparations: list[Path] = []
    for kind, spec in KINDS.items():
        for argument in spec.arguments(stage):
            job = Job(
                kind=kind,
                stage=stage,
                folder=folder,
                argument=argument,
                output=spec.output(folder, stage, argument),
                needs=spec.inputs(folder, stage),
                is_target=spec.is_target(stage),
                values=stage.values,
            )
            if spec.prepares_training:
                preparations.append(job.output)
            if kind == "train":
                job.waits_for = [*preparations, *gates]
            yield job


def _merge_into(shared: Job, other: Job) -> None:
    """Let one job also stand for that of another variant, which has the same output."""
    shared.values = {key: value for key, value in shared.values.items() if other.values.get(key) == value}
    shared.is_target |= other.is_target
    shared.waits_for = [file for file in shared.waits_for if file in other.waits_for]


def _name_rules(jobs: Iterable[Job]) -> None:
    """Give each job a rule name of its own, with a number where two would have the same."""
    uses: dict[str, int] = {}
    for job in jobs:
        variant = safe_name(variant_name(job.values))
        name = f"{job.general_name}_{variant}" if variant else job.general_name
        while name in uses:
            uses[name] += 1
            name = f"{name}_{uses[name]}"
        job.rule = name
        uses[name] = 1
