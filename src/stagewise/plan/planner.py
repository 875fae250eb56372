"""Makes the plan for a config: gives each stage its parent, its sources and its fingerprint."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from stagewise.config.load import Config, StageConfig, Variant
from stagewise.config.names import STAGE_SOURCE, safe_name
from stagewise.config.schema.settings import Settings
from stagewise.config.tree import Node, dotted
from stagewise.errors import StagewiseError
from stagewise.plan.ensemble_stages import ensembles
from stagewise.plan.fingerprints import blocks_identity, digest, optimizer_specs, training_parts, validation_identity
from stagewise.plan.stages import CERTAIN_ASPECTS, LocatedSource, Plan, Stage, reads_length, scheduler_key
from stagewise.plan.tracked_files import FileHasher

_CHECKED_WHEN_READ = ("vars", "trainer", "checkpoint", "track", "test")  # no job's error needs their location

ReliedOn = Callable[[str], Mapping[str, str]]
"""For a fingerprint, the aspects on which its stored result turned out to depend."""
Locate = Callable[[str], str | tuple[Path, list[Path]]]
"""For a source, the address it is fetched from; or the checkpoint it stands for, and that checkpoint's files."""


def make_plan(config: Config, relied_on: ReliedOn, locate: Locate) -> Plan:
    planner = _Planner(functools.cache(relied_on), functools.cache(locate), _ensembled_seeds(config))
    stages = [stage for variant in config.variants for stage in planner.stages(config.name, variant)]
    return Plan(name=config.name, stages=[*stages, *ensembles(stages, config.ensemble)])


def _ensembled_seeds(config: Config) -> list[int]:
    """The seeds that an ensemble joins. Its members share one fit, as it gives them all the same inputs."""
    if config.ensemble is None or "seed" not in config.ensemble.value:
        return []
    return list(dict.fromkeys(stage.settings.seed for stage in config.stages))


@dataclass(frozen=True)
class _BlocksOrigin:
    """Where a stage's fitted blocks come from."""

    identity: str | None = None
    parent: str | None = None  # the fingerprint of the stage that hands them on; None if they are fitted
    other_seeds: list[int] = field(default_factory=list)  # of the ensemble's members that share the fit


class _Planner:
    """Plans the variants of one config, and reads each file only once for all of them."""

    def __init__(self, relied_on: ReliedOn, locate: Locate, ensembled_seeds: list[int]) -> None:
        self.relied_on = relied_on
        self.locate = locate
        self.hasher = FileHasher()
        self.contents = functools.cache(self.hasher.contents)
        self.arrangement = functools.cache(self.hasher.arrangement)
        self.ensembled_seeds = ensembled_seeds
        self.claims: dict[str, dict[str, str]] = {}  # by fingerprint, the certain aspects of this plan's stages

    def stages(self, run: str, variant: Variant) -> list[Stage]:
        stages: list[Stage] = []
        for config in variant.stages:
            parent = stages[-1] if stages else None
            stages.append(self._stage(config, parent, stages))
        curriculum = digest([run, variant.values, stages[-1].fingerprint])
        shared = {"values": variant.values, "run": run, "curriculum": curriculum}
        return [stage.model_copy(update={**shared, "last": stage is stages[-1]}) for stage in stages]

    def _stage(self, config: StageConfig, parent: Stage | None, earlier: list[Stage]) -> Stage:
        settings = config.settings
        sources = _stage_sources(settings, earlier)
        files = self._outside_sources(config)
        tracked = self._tracked(config)
        lineage = _lineage(settings, parent, sources, files, tracked)

        written_length = settings.model_dump(include={"until_step", "steps", "epochs"}, exclude_none=True)
        length = written_length
        if config.start is not None and config.end is not None:
            length = {"steps": config.end - config.start}
        aspects = {"validation": validation_identity(settings), "length": digest(written_length)}
        if settings.track:
            aspects["track"] = self._arrangement(config)
        if parent and settings.handoff == "full":
            aspects["schedule"] = digest(_restarted(config, parent))

        continued = files[settings.continues].identity if settings.continues else None
        blocks = _blocks_origin(settings, parent, tracked, continued, self.ensembled_seeds)
        return Stage(
            name=config.name,
            settings=settings,
            fingerprint=self._unclaimed(digest([lineage, length]), aspects),
            lineage=lineage,
            earlier=[*parent.earlier, parent.fingerprint] if parent else [],
            sources=sources,
            files=files,
            blocks=blocks.identity,
            blocks_from=blocks.parent,
            fit_shared_with=blocks.other_seeds,
            length_readers=config.length_readers,
            start=config.start,
            aspects=aspects,
            places={
                dotted(path): str(node)
                for path, node in config.tree.walk()
                if not path or path[0] not in _CHECKED_WHEN_READ
            },
        )

    def _outside_sources(self, config: StageConfig) -> dict[str, LocatedSource]:
        """The weights in `init` and `continue` that no stage of this run makes."""
        settings = config.settings
        files = {}
        for index, init in enumerate(settings.init):
            if not init.source.startswith(STAGE_SOURCE):
                files[init.source] = self._located(init.source, config.tree.nearest("init", index, "from"))
        if settings.continues:
            files[settings.continues] = self._located(settings.continues, config.tree.nearest("continue"))
        return files

    def _unclaimed(self, fingerprint: str, aspects: dict[str, str]) -> str:
        """Step aside from a result that depended on an aspect which this stage sets differently.

        Whether a user's module steers by its validation metrics cannot be told without running it.
        """
        while True:
            claimed = {**self.claims.get(fingerprint, {}), **self.relied_on(fingerprint)}
            differing = {name: aspects[name] for name, value in claimed.items() if aspects.get(name, value) != value}
            if not differing:
                self.claims[fingerprint] = {name: aspects[name] for name in CERTAIN_ASPECTS if name in aspects}
                return fingerprint
            fingerprint = digest([fingerprint, differing])

    def _located(self, source: str, node: Node) -> LocatedSource:
        try:
            found = self.locate(source)
        except StagewiseError as error:
            raise node.error(f"is wrong: {error}") from None
        if isinstance(found, str):
            return LocatedSource(identity=found)
        checkpoint, files = found
        return LocatedSource(identity=self.hasher.files(files), path=str(checkpoint))

    def _tracked(self, config: StageConfig) -> list[str]:
        """The digests of all that `track` lists."""
        contents: set[str] = set()
        for index, pattern in enumerate(config.settings.track):
            node = config.tree.nearest("track", index)
            try:
                found = self.contents(pattern)
            except OSError as error:
                raise node.error(f"cannot be read: {error.filename}: {error.strerror}.") from None
            if not found:
                raise node.error(f'is "{pattern}", which matches no file. Paths start at the working directory.')
            contents.update(found)
        return sorted(contents)

    def _arrangement(self, config: StageConfig) -> str:
        try:
            return self.arrangement(tuple(config.settings.track))
        except OSError as error:
            raise config.tree.nearest("track").error(f"cannot be read: {error.filename}: {error.strerror}.") from None


def _stage_sources(settings: Settings, earlier: list[Stage]) -> dict[str, str]:
    """The fingerprint behind each `stage:<name>` in `init`."""
    by_name = {stage.name: stage.fingerprint for stage in earlier}
    sources = [init.source for init in settings.init if init.source.startswith(STAGE_SOURCE)]
    return {source: by_name[safe_name(source.removeprefix(STAGE_SOURCE))] for source in sources}


def _lineage(
    settings: Settings,
    parent: Stage | None,
    sources: dict[str, str],
    files: dict[str, LocatedSource],
    tracked: list[str],
) -> str:
    """A digest of all that decides a stage's weights, but for its length."""
    parts = training_parts(settings)
    if parent:
        parts["parent"] = parent.fingerprint
    elif settings.continues:
        parts["continue"] = files[settings.continues].identity
    else:
        parts.pop("handoff", None)
    if settings.init:
        identities = {**sources, **{source: located.identity for source, located in files.items()}}
        parts["init"] = [
            {**init.model_dump(exclude_defaults=True), "source": identities[init.source]} for init in settings.init
        ]
    if settings.track:
        parts["track"] = tracked
    return digest(parts)


def _restarted(config: StageConfig, parent: Stage) -> list[str]:
    """The settings that start afresh only because they refer to the stage's length; a number would carry on."""
    settings, before = config.settings, optimizer_specs(parent.settings)
    keys = [
        scheduler_key(name)
        for name, scope in optimizer_specs(settings).items()
        if scope["scheduler"] == before.get(name, {}).get("scheduler")
    ]
    if not optimizer_specs(settings):  # the model makes its own schedulers
        keys.append("model")
    if any(spec in parent.settings.callbacks for spec in settings.callbacks):
        keys.append("callbacks")
    return [key for key in keys if reads_length(config.length_readers, key)]


def _blocks_origin(
    settings: Settings, parent: Stage | None, tracked: list[str], continued: str | None, ensembled_seeds: list[int]
) -> _BlocksOrigin:
    """Weights go with the blocks that they were trained on, so other data alone does not fit them again."""
    if not settings.blocks:
        return _BlocksOrigin()
    if parent and parent.settings.blocks == settings.blocks:
        return _BlocksOrigin(parent.blocks, parent=parent.fingerprint)
    identity = blocks_identity(settings, tracked)
    if continued:
        identity = digest([identity, continued])
    seed, *other_seeds = ensembled_seeds or [settings.seed]
    if seed:  # left out at its default, as in fingerprints
        identity = digest([identity, {"seed": seed}])
    return _BlocksOrigin(identity, other_seeds=other_seeds)
