"""A config to its plan."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from stagewise.config.load import Config, StageConfig, Variant
from stagewise.config.names import STAGE_SOURCE, safe_name
from stagewise.config.tree import Node, dotted
from stagewise.errors import StagewiseError
from stagewise.plan.ensemble_stages import ensembles
from stagewise.plan.fingerprints import blocks_identity, digest, optimizer_specs, training_parts, validation_identity
from stagewise.plan.stages import CERTAIN_ASPECTS, LocatedSource, Plan, Stage, reads_length, scheduler_key
from stagewise.plan.tracked_files import FileHasher

_UNPLACED = ("vars", "trainer", "checkpoint", "track", "test")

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


class _Planner:
    def __init__(self, relied_on: ReliedOn, locate: Locate, ensembled_seeds: list[int]) -> None:
        self.relied_on, self.locate, self.tracker = relied_on, locate, FileHasher()
        self.contents = functools.cache(self.tracker.contents)
        self.arrangement = functools.cache(self.tracker.arrangement)
        self.ensembled_seeds = ensembled_seeds
        self.claims: dict[str, dict[str, str]] = {}  # by fingerprint, the certain aspects of this plan's stages

    def stages(self, run: str, variant: Variant) -> list[Stage]:
        stages: list[Stage] = []
        for config in variant.stages:
            stages.append(self._stage(config, stages))
        curriculum = digest([run, variant.values, stages[-1].fingerprint])
        shared = {"values": variant.values, "run": run, "curriculum": curriculum}
        return [stage.model_copy(update={**shared, "last": stage is stages[-1]}) for stage in stages]

    def _stage(self, config: StageConfig, earlier: list[Stage]) -> Stage:
        settings = config.settings
        by_name = {stage.name: stage.fingerprint for stage in earlier}
        sources, files = {}, {}
        for index, init in enumerate(settings.init):
            if init.source.startswith(STAGE_SOURCE):
                sources[init.source] = by_name[safe_name(init.source.removeprefix(STAGE_SOURCE))]
            else:
                files[init.source] = self._located(init.source, config.tree.nearest("init", index, "from"))
        parts = training_parts(settings)
        if earlier:
            parts["parent"] = earlier[-1].fingerprint
        elif settings.continues:
            files[settings.continues] = self._located(settings.continues, config.tree.nearest("continue"))
            parts["continue"] = files[settings.continues].identity
        else:
            parts.pop("handoff", None)
        if settings.init:
            identities = {**sources, **{source: located.identity for source, located in files.items()}}
            parts["init"] = [
                {**init.model_dump(exclude_defaults=True), "source": identities[init.source]} for init in settings.init
            ]
        if settings.track:
            parts["track"] = self._tracked(config)

        written = settings.model_dump(include={"until_step", "steps", "epochs"}, exclude_none=True)
        known = config.start is not None and config.end is not None
        length = {"steps": (config.end or 0) - (config.start or 0)} if known else written
        lineage = digest(parts)
        aspects = {"validation": validation_identity(settings), "length": digest(written)}
        if settings.track:
            aspects["track"] = self._arrangement(config)
        if earlier and settings.handoff == "full":
            aspects["schedule"] = digest(_restarted(config, earlier[-1]))
        return Stage(
            name=config.name,
            settings=settings,
            fingerprint=self._unclaimed(digest([lineage, length]), aspects),
            lineage=lineage,
            earlier=list(by_name.values()),
            sources=sources,
            files=files,
            length_readers=config.length_readers,
            start=config.start,
            aspects=aspects,
            places={
                dotted(path): str(node) for path, node in config.tree.walk() if not path or path[0] not in _UNPLACED
            },
            **_blocks(config, earlier, parts, self.ensembled_seeds),
        )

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
        return LocatedSource(identity=self.tracker.files(found[1]), path=str(found[0]))

    def _tracked(self, config: StageConfig) -> list[str]:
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


def _blocks(
    config: StageConfig, earlier: list[Stage], parts: dict[str, Any], ensembled_seeds: list[int]
) -> dict[str, Any]:
    """Weights go with the blocks that they were trained on, so other data alone does not fit them again."""
    settings = config.settings
    if not settings.blocks:
        return {}
    if earlier and earlier[-1].settings.blocks == settings.blocks:
        return {"blocks": earlier[-1].blocks, "blocks_from": earlier[-1].fingerprint}
    identity = blocks_identity(settings, parts.get("track", []))
    if "continue" in parts:
        identity = digest([identity, parts["continue"]])
    seed, *other_seeds = ensembled_seeds or [settings.seed]
    if seed:  # left out at its default, as in fingerprints
        identity = digest([identity, {"seed": seed}])
    return {"blocks": identity, "fit_shared_with": other_seeds}
