"""Gives a stage its parent, its sources and its fingerprint."""

import math
from dataclasses import dataclass, field, replace

from stagewise.config.composing.run_values import HYDRA_FOLDER, with_placeholders, with_run_values
from stagewise.config.names import STAGE_SOURCE
from stagewise.config.result_references import Reference, uses_in, with_folders
from stagewise.config.schema.settings import Length, Settings
from stagewise.config.stage_configs import StageConfig
from stagewise.config.untracked import values_at, with_untracked_values
from stagewise.plan.fingerprints import (
    blocks_identity,
    digest,
    optimizer_specs,
    ramps_until,
    training_parts,
    validation_identity,
    without_cap,
)
from stagewise.plan.planning_context import FolderRequest, PlannedResults, PlanningContext, UntrackedValues, places_in
from stagewise.plan.results import WHOLE_LENGTH, UsedResult, key_of
from stagewise.plan.rollbacks import BACK_STEPS, RECOVERY, skipped_steps
from stagewise.plan.stages import LocatedSource, NeededStep, Stage, division_of, reads_length, scheduler_key


@dataclass(frozen=True)
class _BlocksOrigin:
    """Where a stage's fitted blocks come from."""

    identity: str | None = None
    parent: str | None = None  # the fingerprint of the stage that they are inherited from; None if they are fitted
    other_seeds: list[int] = field(default_factory=list)  # of the ensemble's members that weight the fit


class StagePlanner:
    """Plans the stages of one config."""

    def __init__(self, context: PlanningContext, untracked: UntrackedValues, ensembled_seeds: list[int]) -> None:
        self.context = context
        self.untracked = untracked
        self.ensembled_seeds = ensembled_seeds

    def stage(self, config: StageConfig, planned: PlannedResults, position: int) -> Stage:
        """Plan one stage. `planned` must already hold the results that its training, validation and test need."""
        settings = _settings_with_placeholders(config, planned)
        parent = planned.stage(config.parent) if config.parent else None
        sources = {source: planned.stage(reference).fingerprint for source, reference in config.sources.items()}
        files = self._outside_sources(config, settings)
        tracked = self.context.tracked(settings.track, config.tree)

        written_length = settings.model_dump(include=set(Length.model_fields), exclude_none=True)
        length = written_length
        if config.start is not None and config.end is not None:
            length = {"steps": config.end - config.start}
        unramped = {**length, **_skips(settings)}
        length = {**unramped, **ramps_until(settings, None if settings.monitors else config.end)}

        def lineage_of(settings: Settings, other_files: dict[str, LocatedSource] | None = None) -> str:
            return _lineage(settings, parent, sources, files | (other_files or {}), tracked)

        fingerprinted = self.untracked.fingerprinted_settings(
            settings, parent.fingerprinted if parent else None, lineage_of, length
        )
        fingerprinted, former = self.context.stored.former_digests(fingerprinted, settings, lineage_of)
        lineage, validation = lineage_of(fingerprinted), validation_identity(fingerprinted)
        lineage = former.get(lineage, lineage)

        conditions = {"validation": former.get(validation, validation), "length": digest(written_length)}
        conditions.update(self.context.track_condition(settings.track, config.tree))
        if settings.recovery:
            conditions[RECOVERY] = settings.recovery.model_dump_json()
            conditions[BACK_STEPS] = str(settings.recovery.back_steps)
        if parent and settings.handoff == "full":
            conditions["schedule"] = digest(_restarted(fingerprinted, config.length_readers, parent))

        continued = files[settings.continues].identity if settings.continues else None
        blocks = _blocks_origin(
            fingerprinted, _first_member(config, planned) or parent, tracked, continued, self.ensembled_seeds
        )
        key = key_of(planned.values, config.name)
        request = FolderRequest(
            digest([lineage, length]),
            conditions,
            key,
            untracked=settings.untracked,
            division=division_of(settings),
            unramped=digest([lineage, unramped]),
            settings=settings,
        )
        fingerprint = self.context.stored.folder_for(request)
        if config.has_run_values:
            settings = self._settings_with_run_values(config, planned, fingerprint)
        return Stage(
            name=config.name,
            values=planned.values,
            settings=settings,
            fingerprinted_settings=None if fingerprinted is settings else fingerprinted,
            fingerprint=fingerprint,
            declared=request.fingerprint,
            position=position,
            after=planned.keys(config.references),
            lineage=lineage,
            uncapped_lineage=lineage_of(uncapped) if (uncapped := without_cap(fingerprinted)) else None,
            unramped=request.unramped,
            former_digests=former,
            earlier=[*parent.earlier, parent.fingerprint] if parent else [],
            parent_name=config.parent.name if config.parent else None,
            parent_step=config.parent.step if config.parent else None,
            sources=sources,
            uses=_uses(config, planned),
            files=files,
            blocks=blocks.identity,
            blocks_from=blocks.parent,
            fit_shared_with=blocks.other_seeds,
            length_readers=config.length_readers,
            has_hydra_folder=config.has_run_values,
            start=config.start,
            needed_steps=self._needed_steps(config, planned, lineage, request, fingerprint),
            evaluated_steps=planned.variant.evaluated_steps.get(config.name, {}),
            conditions=conditions,
            places=places_in(config.tree),
        )

    def with_evaluations(self, name: str, planned: PlannedResults) -> Stage:
        """Return the stage with the folders of its evaluations and exports, and of results that only they use."""
        stage = self._with_used_results(name, planned)
        versions = self.context.stored.versions_of(stage)
        return stage.model_copy(update={"versions": versions}) if versions else stage

    def _with_used_results(self, name: str, planned: PlannedResults) -> Stage:
        config, stage = planned.stage_configs[name], planned.stage(Reference(name))
        if not config.uses:
            return stage
        settings = _settings_with_placeholders(config, planned)
        fingerprinted = with_untracked_values(settings, values_at(stage.fingerprinted.plain(), settings.untracked))
        if config.has_run_values:
            settings = self._settings_with_run_values(config, planned, stage.fingerprint)
        changes = {
            "settings": settings,
            "fingerprinted_settings": None if fingerprinted is settings else fingerprinted,
            "uses": _uses(config, planned),
        }
        return stage.model_copy(update=changes)

    def _settings_with_run_values(self, config: StageConfig, planned: PlannedResults, fingerprint: str) -> Settings:
        plain = _settings_with_folders(config, planned).model_dump(by_alias=True)
        output_folder = self.context.store_path / fingerprint / HYDRA_FOLDER
        return Settings.model_validate(with_run_values(plain, str(output_folder)))

    def _outside_sources(self, config: StageConfig, settings: Settings) -> dict[str, LocatedSource]:
        """The weights in `init` and `continue` that are named by a path or an address."""
        written = [init.source for init in config.settings.init]
        sources = [(init.source, written[index], ("init", index, "from")) for index, init in enumerate(settings.init)]
        files = {}
        for source, as_written, path in [*sources, (settings.continues, config.settings.continues, ("continue",))]:
            if source is None or source.startswith(STAGE_SOURCE):
                continue
            if any(uses_in(as_written)):
                files[source] = LocatedSource(identity=source, path=source, is_result=True)
            else:
                files[source] = self.context.located(source, config.tree.nearest(*path))
        return files

    def _needed_steps(
        self, config: StageConfig, planned: PlannedResults, lineage: str, request: FolderRequest, whole: str
    ) -> dict[int, NeededStep]:
        """Plan the steps that others need. Each is independent of the stage's length, unless training reads that."""
        named = {
            reference.step: node
            for reference, node in planned.variant.needed_steps.items()
            if reference.name == config.name and reference.step is not None
        }
        needed = {}
        for step in sorted(named):
            length = {"at": step, **_skips(config.settings, step)}
            of_step = replace(
                request,
                fingerprint=digest([lineage, {**length, **ramps_until(config.settings, step)}]),
                unramped=digest([lineage, length]),
                conditions={**request.conditions, WHOLE_LENGTH: whole},
                step_of=(whole, step),
            )
            needed[step] = NeededStep(
                fingerprint=self.context.stored.folder_for(of_step),
                declared=of_step.fingerprint,
                unramped=of_step.unramped,
                named_at=str(named[step]),
            )
        return needed


def _skips(settings: Settings, before: int | None = None) -> dict[str, dict[int, int]]:
    """Return the skips. They are fingerprinted outside the lineage, as stages with different skips start alike."""
    skipped = skipped_steps(settings.skip, before)
    return {"skip": skipped} if skipped else {}


def _settings_with_folders(config: StageConfig, planned: PlannedResults) -> Settings:
    """The settings with a folder for each `${result:...}`. In `vars`, which no job reads, they stay as written."""
    if not config.refers_to_results:
        return config.settings
    plain = config.settings.model_dump(by_alias=True)
    filled = {**with_folders(plain, planned.folder), "vars": with_folders(plain["vars"], lambda reference: None)}
    return Settings.model_validate(filled)


def _settings_with_placeholders(config: StageConfig, planned: PlannedResults) -> Settings:
    """Like `_settings_with_folders`, with a placeholder for each of Hydra's run values."""
    settings = _settings_with_folders(config, planned)
    if not config.has_run_values:
        return settings
    return Settings.model_validate(with_placeholders(settings.model_dump(by_alias=True)))


def _uses(config: StageConfig, planned: PlannedResults) -> dict[str, list[UsedResult]]:
    uses = {purpose: planned.used(listed) for purpose, listed in config.uses.items()}
    if "validation" in uses and training_parts(config.settings).keys() & {"validation", "selection"}:
        uses["training"] = [*uses.get("training", ()), *uses["validation"]]  # training depends on validation
    return uses


def _first_member(config: StageConfig, planned: PlannedResults) -> Stage | None:
    """Return the first stage in `average`, after checking that all were trained on the same blocks."""
    members = {name: planned.stage(config.sources[STAGE_SOURCE + name]) for name in config.settings.average}
    if len({member.blocks for member in members.values()}) > 1:
        raise config.tree.nearest("average").error(
            "joins stages whose blocks were fitted separately, so their inputs mean different things. "
            "Let them branch from one stage, and keep its `blocks`."
        )
    return next(iter(members.values()), None)


def _lineage(
    settings: Settings,
    parent: Stage | None,
    sources: dict[str, str],
    files: dict[str, LocatedSource],
    tracked: list[str],
) -> str:
    """Return a digest of everything that determines a stage's weights, except its length, skips and ramps."""
    parts = training_parts(settings)
    if parent:
        parts["parent"] = parent.fingerprint
    elif settings.continues:
        parts["continue"] = files[settings.continues].identity
    else:
        parts.pop("handoff", None)
    if settings.average:
        total = math.fsum(settings.average.values())
        parts["average"] = sorted(
            [sources[STAGE_SOURCE + name], weight / total] for name, weight in settings.average.items()
        )
    if settings.init:
        identities = {**sources, **{source: located.identity for source, located in files.items()}}
        parts["init"] = [
            {**init.model_dump(exclude_defaults=True), "source": identities[init.source]} for init in settings.init
        ]
        located = [files[init.source] for init in settings.init if init.source in files and not init.names_keys]
        if adapter_configs := [source.adapter_config for source in located if source.adapter_config]:
            parts["adapter_configs"] = adapter_configs
    if settings.track:
        parts["track"] = tracked
    return digest(parts)


def _restarted(settings: Settings, length_readers: list[str], parent: Stage) -> list[str]:
    """Return the settings that restart only because they refer to the stage's length, and not to a number."""
    before = optimizer_specs(parent.fingerprinted)
    keys = [
        scheduler_key(name)
        for name, scope in optimizer_specs(settings).items()
        if scope["scheduler"] == before.get(name, {}).get("scheduler")
    ]
    if not optimizer_specs(settings):  # the model makes its own schedulers
        keys.append("model")
    if any(spec in parent.fingerprinted.callbacks for spec in settings.callbacks):
        keys.append("callbacks")
    return [key for key in keys if reads_length(length_readers, key)]


def _blocks_origin(
    settings: Settings, parent: Stage | None, tracked: list[str], continued: str | None, ensembled_seeds: list[int]
) -> _BlocksOrigin:
    """Find where the blocks come from. Weights need the blocks they were trained on, so new data causes no refit."""
    if not settings.blocks:
        return _BlocksOrigin()
    if parent and parent.fingerprinted.blocks == settings.blocks:
        return _BlocksOrigin(parent.blocks, parent=parent.fingerprint)
    identity = blocks_identity(settings, tracked)
    if continued:
        identity = digest([identity, continued])
    seed, *other_seeds = ensembled_seeds or [settings.seed]
    if seed:  # left out at its default, as in fingerprints
        identity = digest([identity, {"seed": seed}])
    return _BlocksOrigin(identity, other_seeds=other_seeds)
