"""The plan: a config's stages and tasks, each with its fingerprint and what it depends on."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from pydantic import BaseModel, ConfigDict

from stagewise.config.hub_repositories import repositories_in
from stagewise.config.schema.sections import Export, Recovery
from stagewise.config.schema.settings import Checkpoint, Settings
from stagewise.config.schema.value_types import Split
from stagewise.config.stage_configs import EVALUATION
from stagewise.plan.choices import Choice, Place, Ranking
from stagewise.plan.fingerprints import digest, evaluation_parts
from stagewise.plan.results import WHOLE_LENGTH, Result, UsedResult
from stagewise.plan.tasks import Task
from stagewise.provenance.made_from import DivisionSettings

# The files of a PEFT adapter folder
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
ADAPTER_CONFIG = "adapter_config.json"


class LocatedSource(BaseModel):
    """Weights from outside the run."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    identity: str  # a digest of the contents, or the address that they are fetched from
    path: str | None = None  # if they are local
    adapter_config: str | None = None  # a digest of that file, if they are a local adapter
    is_result: bool = False  # whether it is in a result of this run, which may not exist yet; `identity` is the path


class NeededStep(BaseModel):
    """A step of a stage whose state something else needs."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    fingerprint: str
    declared: str = ""  # this and the next are as for a stage
    unramped: str = ""
    named_at: str  # the file, line and key


@dataclass(frozen=True)
class EvaluationRequest:
    """An entry of `evaluations`, at the stage's end or at one of its steps."""

    name: str
    step: int | None = None

    @property
    def label(self) -> str:
        return self.name if self.step is None else f"{self.name}-{self.step}"

    @property
    def file_name(self) -> str:
        return f"{EVALUATION}{self.label}.json"


class Stage(Result):
    """One stage in the plan."""

    KIND = "Stage"

    settings: Settings
    fingerprinted_settings: Settings | None = None  # only where it differs from `settings`
    lineage: str  # shared by stages that differ only in their length, skips and ramps
    uncapped_lineage: str | None = None  # also shared by those that differ in the `max_steps` of Extend
    unramped: str = ""  # what `declared` would be without its ramps
    former_digests: dict[str, str] = {}  # current digest -> format 1's digest, which included secrets' values
    earlier: list[str] = []  # the fingerprints of its ancestors, with its parent last
    parent_name: str | None = None
    parent_step: int | None = None  # if it starts from that step of its parent, and not from its result
    sources: dict[str, str] = {}  # the fingerprints behind `stage:<name>`, for `init` and `average`
    uses: dict[str, list[UsedResult]] = {}  # by purpose: training, fit, validation, test, export, each evaluation
    files: dict[str, LocatedSource] = {}  # the other sources of `init` and `continue`
    blocks: str | None = None  # the identity of its fitted blocks
    blocks_from: str | None = None  # the fingerprint of the stage that it takes them from
    fit_shared_with: list[int] = []  # the seeds of the other members of its ensemble, which take the same blocks
    length_readers: list[str] = []  # the dotted keys that refer to its length
    has_hydra_folder: bool = False  # whether its settings may name `${hydra:runtime.output_dir}`
    start: int | None = None
    last: bool = False  # whether it has no child
    reaches_end: bool = True  # False while its variant may still be dropped, and after that
    may_diverge: bool = False  # whether a choice ranks it last if it does, so that the run does not fail
    diverged: str | None = None  # if so, its error
    run: str = ""  # the config's name
    curriculum: str = ""  # the id of its branch, an unforked chain of stages that loggers show as one run
    branch: str = ""  # the name of the branch's last stage; empty if the variant has only one branch
    needed_steps: dict[int, NeededStep] = {}
    milestones: list[int] = []  # the steps that any variant needs of it, which it saves and keeps
    evaluated_steps: dict[str, list[int]] = {}  # by evaluation, the `at` steps within this stage
    versions: dict[str, str] = {}  # `<folder>/<file>` of an evaluation or export -> its folder's suffix
    changes_size: bool = False  # set only by `on_nodes`
    # Set only by `at_step`:
    stops_at: int | None = None
    whole_stage: str | None = None  # the fingerprint of the stage that this is a step of

    def at_step(self, step: int) -> Stage:
        """The same stage, stopped at a step. It keeps its length, which a schedule may read."""
        needed = self.needed_steps[step]
        unbounded = self.settings.stopping.model_copy(update={"max_minutes": None})
        training_only: dict[str, object] = {
            "require": {},
            "export": Export(),
            "evaluations": {},
            "loggers": [],
            "stopping": unbounded,
        }
        changes: dict[str, object] = {
            "name": f"{self.name}@{step}",
            "fingerprint": needed.fingerprint,
            "declared": needed.declared,
            "unramped": needed.unramped,
            "conditions": {**self.conditions, WHOLE_LENGTH: self.fingerprint},
            "places": {**self.places, "stops_at": needed.named_at},
            "blocks_from": self.fingerprint if self.blocks else None,
            "last": False,
            "needed_steps": {},
            "milestones": [],
            "evaluated_steps": {},
            "stops_at": step,
            "whole_stage": self.fingerprint,
        }
        return self.with_settings(**training_only).model_copy(update=changes)

    def on_nodes(self, count: int) -> Stage:
        """The same stage, with one count in place of its range of nodes."""
        resources = self.settings.resources
        changed = self.with_settings(resources=resources.model_copy(update={"nodes": count}))
        return changed.model_copy(update={"changes_size": self.changes_size or len(self.settings.node_counts) > 1})

    def with_settings(self, **sections: object) -> Stage:
        """The same stage, with these sections replaced. Its fingerprint stays."""
        fingerprinted = self.fingerprinted_settings and self.fingerprinted_settings.model_copy(update=sections)
        settings = self.settings.model_copy(update=sections)
        return self.model_copy(update={"settings": settings, "fingerprinted_settings": fingerprinted})

    @property
    def fingerprinted(self) -> Settings:
        """The settings that are fingerprinted, with fixed placeholders for values that do not affect results."""
        return self.fingerprinted_settings or self.settings

    @property
    def parent(self) -> str | None:
        """The fingerprint of the stage that it continues."""
        return self.earlier[-1] if self.earlier else None

    @property
    def starts_from(self) -> list[str]:
        """The fingerprints of all stages whose weights it takes."""
        parents = [self.parent] if self.parent else []
        return list(dict.fromkeys([*parents, *self.sources.values()]))

    @property
    def built_on(self) -> list[str]:
        used = [used.fingerprint for used in self.uses.get("training", ())]
        return list(dict.fromkeys([*self.starts_from, *used]))

    @property
    def division(self) -> DivisionSettings:
        return division_of(self.settings)

    @property
    def checkpointing(self) -> Checkpoint:
        """The `checkpoint` section, with the steps that others need as milestones."""
        section = self.settings.checkpoint
        return section.model_copy(update={"milestones": [*section.milestones, *self.milestones]})

    @property
    def recovery(self) -> Recovery | None:
        """The `recovery` section; None for a step of a stage, which replays the whole stage's rollbacks."""
        return self.settings.recovery if self.stops_at is None else None

    @property
    def evaluation_requests(self) -> dict[str, EvaluationRequest]:
        """The stage's entries of `evaluations`, one per `at` step, by label."""
        requests = []
        for name, evaluation in self.settings.evaluations.items():
            if evaluation.at:
                requests += [EvaluationRequest(name, step) for step in self.evaluated_steps.get(name, ())]
            else:
                requests.append(EvaluationRequest(name))
        return {request.label: request for request in requests}

    @property
    def repositories(self) -> list[str]:
        """The addresses of the Hub repositories that its settings give to `from_pretrained`."""
        settings = self.settings
        specs: list[object] = [settings.model, settings.data, settings.loader.collate, settings.loss, settings.metrics]
        specs += [
            settings.objective,
            settings.batch_transforms,
            settings.callbacks,
            [term.loss for term in settings.losses.values()],
        ]
        specs += [[evaluation.data, evaluation.metrics] for evaluation in settings.evaluations.values()]
        return sorted({repository.address for repository in repositories_in(specs)})

    @property
    def fits_blocks(self) -> bool:
        return bool(self.blocks) and not self.blocks_from

    def reads_length(self, key: str) -> bool:
        """Whether the setting at this dotted key refers to `${steps}`, `${epochs}` or `${tokens}`."""
        return reads_length(self.length_readers, key)

    def evaluation(self, split: Split) -> str:
        """The fingerprint of its evaluation on a split."""
        own = digest(evaluation_parts(self.fingerprinted, split))
        return self.former_digests.get(own, own)

    def further_evaluation(self, name: str) -> str:
        """The fingerprint of an entry of `evaluations`."""
        split, settings = self.settings.evaluations[name].split, self.fingerprinted.for_evaluation(name)
        return digest([evaluation_parts(settings, split), settings.is_held_out(split)])

    def version_of(self, file_name: str, fingerprint: str | None = None) -> str:
        """Return a file's version suffix: empty for the first, and `-2` or so for one from different code or data."""
        return self.versions.get(f"{fingerprint or self.fingerprint}/{file_name}", "")

    def evaluated_fingerprint(self, request: EvaluationRequest) -> str:
        """Return the fingerprint of the weights that the evaluation measures."""
        return self.fingerprint if request.step is None else self.needed_steps[request.step].fingerprint


def division_of(settings: Settings) -> DivisionSettings:
    return DivisionSettings(settings.loader.micro_batch_size, settings.resources.world_size)


def reads_length(readers: list[str], key: str) -> bool:
    """Whether a dotted key in `readers` equals `key`, is nested in it or contains it."""
    return any(f"{reader}.".startswith(f"{key}.") or key.startswith(f"{reader}.") for reader in readers)


def scheduler_key(optimizer_name: str) -> str:
    """The dotted key of an optimizer's scheduler. The only optimizer has an empty name."""
    return f"optimizers.{optimizer_name}.scheduler" if optimizer_name else "scheduler"


class Plan(BaseModel):
    """All stages and tasks of a run."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    name: str
    stages: list[Stage]  # variant by variant, then the ensembles

    tasks: list[Task] = []
    remote: str | None = None
    push_samples: bool = False
    # Only with `promote` or `search`:
    rankings: list[Ranking] = []
    choices: list[Choice] = []
    places: list[Place] = []  # in dependency order
    examples: Plan | None = None  # while there are places: a few whole variants, to check before anything trains

    @property
    def chooses(self) -> bool:
        """Whether results decide the graph."""
        return bool(self.choices or self.places)

    @property
    def first_stage(self) -> Stage:
        """A stage whose environment and source serve the jobs of the whole run."""
        return self.examples.stages[0] if self.examples else self.stages[0]

    def choice(self, rule: str) -> Choice | None:
        return next((choice for choice in self.choices if choice.rule == rule), None)

    @functools.cached_property
    def results(self) -> list[Stage | Task]:
        """The tasks, stages and needed steps of stages, in dependency order."""
        found: list[Stage | Task] = []
        unordered: list[Stage | Task] = [*self.tasks, *self.stages]
        for result in sorted(unordered, key=lambda result: result.position):
            found.append(result)
            if isinstance(result, Stage):
                found += [result.at_step(step) for step in result.needed_steps]
        return found

    @property
    def trained(self) -> list[Stage]:
        """The stages, and the steps that are needed of them."""
        return [result for result in self.results if isinstance(result, Stage)]

    @property
    def is_line(self) -> bool:
        """Whether each variant is one line of stages, without tasks."""
        return not self.tasks and not any(stage.branch for stage in self.stages)

    @functools.cached_property
    def _by_key(self) -> dict[str, Stage | Task]:
        return {result.key: result for result in self.results}

    def result(self, key: str) -> Stage | Task:
        return self._by_key[key]

    def stage(self, key: str) -> Stage:
        result = self.result(key)
        assert isinstance(result, Stage)
        return result

    def variants(self) -> dict[str, list[Stage]]:
        """The stages of each variant, by its name."""
        found: dict[str, list[Stage]] = {}
        for stage in self.stages:
            found.setdefault(stage.variant, []).append(stage)
        return found
