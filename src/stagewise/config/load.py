"""Reads a config, and returns the validated settings of its stages and tasks."""

import itertools
import logging
import os
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from stagewise.config.choosing import Choosing, Sampling, check_judged_stages, checked_promotions, deciding_stage
from stagewise.config.composing.compositions import Composer, Compositions, compose_sections
from stagewise.config.debug_mode import with_debug_settings
from stagewise.config.interpolation import Resolver
from stagewise.config.names import checked_name, safe_run_name
from stagewise.config.remote_address import checked_address
from stagewise.config.schema.schema_errors import refuse_unknown_keys
from stagewise.config.search import AT_ONCE, Draw, Search, random_draws
from stagewise.config.stage_configs import OF_FIRST_STAGE, OF_LAST_STAGE, SHARED, StageConfig
from stagewise.config.stage_entries import MAX_STAGES
from stagewise.config.sweeps import Combination, Sweep
from stagewise.config.task_configs import TaskConfig
from stagewise.config.tree import Node, merge
from stagewise.config.untracked import refuse_unset_keys, with_untracked_values
from stagewise.config.variants import Variant, read_variant
from stagewise.config.yaml_reader import read_file, read_text

DEFAULT_FILE = Path("config/config.yaml")
_DEBUG_TRIALS = 2
ASK_AFTER_MINUTES = 10

_OF_WHOLE_RUN = (
    "stages",
    "tasks",
    "sweep",
    "search",
    "ensemble",
    "debug",
    "ask_after_minutes",
    "remote",
    "push_samples",
)
TOP_LEVEL = ["name", "compose", *SHARED, *OF_FIRST_STAGE, *OF_LAST_STAGE, *_OF_WHOLE_RUN]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Config:
    """A parsed and validated config."""

    name: str
    variants: list[Variant]  # one without a sweep, and none if a sampler draws them
    ensemble: Node | None  # holds the swept keys to ensemble over
    debug: bool
    ask_after_minutes: float = ASK_AFTER_MINUTES
    choosing: Choosing | None = None
    remote: str | None = None  # None in debug mode, whose results are not worth sharing
    push_samples: bool = False

    @property
    def stages(self) -> list[StageConfig]:
        return [stage for variant in self.without_choices().variants for stage in variant.stages]

    def without_choices(self) -> "Config":
        """The config in which every variant has every stage. An example stands for the trials of a sampler."""
        return (
            replace(self, variants=self.variants or self.choosing.examples[:1], choosing=None)
            if self.choosing
            else self
        )


def load_config(files: Sequence[Path] = (), overrides: Sequence[str] = ()) -> Config:
    """Read `files`, each merged into the one before, and apply `key=value` overrides."""
    trees = [read_file(file, _shown(file)) for file in files or [DEFAULT_FILE]]
    for tree in trees:
        if not isinstance(tree.value, dict):
            raise tree.error("is empty or not a mapping. It needs at least model and stages.")
    for override in overrides:
        key, _, text = override.partition("=")
        trees.append(trees[0].with_value({key: read_text(text, "--config", key)}))
    root = trees[0]
    for tree in trees[1:]:
        root = merge(root, tree)
    with closing(Composer()) as composer:
        compositions = Compositions(composer)
        config = _config(root, compositions)
    for warning in compositions.unused_overrides():
        log.warning("%s", warning)
    return config


def _shown(file: Path) -> str:
    """The file's name for messages: relative if it is in the working directory."""
    relative = os.path.relpath(file)
    return str(file) if relative.startswith("..") else relative


def _config(root: Node, compositions: Compositions) -> Config:
    refuse_unknown_keys(root, TOP_LEVEL)
    _check_stage_list(root)
    name_node = root.child("name")
    if name_node is None or name_node.value is None:
        name_node = root.with_value("default")
    resolver = Resolver(root, composed=compositions.of(compose_sections(root), root))
    name = checked_name(resolver.resolve(name_node, ("name",)), safe_run_name)

    remote = checked_address(resolver.resolve(node, ("remote",))) if (node := root.child("remote")) else None

    sweep, reader = Sweep(root), _VariantReader(name_node, compositions, _flag(root, "debug"))
    sweep.refuse_too_many(len(reader.read(itertools.islice(sweep.corners(), 1))[0].stages))
    # In a search, these try each listed value and each end of a range, whichever are drawn.
    checked = reader.read(sweep.grid(few=reader.debug or bool(sweep.search)))
    refuse_unset_keys([stage.tree_as_named for variant in checked for stage in variant.stages])
    promotions = checked_promotions(checked, sweep)
    sweep.refuse_ineffective_keys([(variant.values, _swept_settings(variant)) for variant in checked])
    ramped = {stage.name: set(stage.settings.ramps) for stage in checked[0].stages}
    for stage in (stage for variant in checked for stage in variant.stages if stage.name in ramped):
        ramped[stage.name] &= stage.settings.ramps.keys()
    sweep.refuse_ramped_keys(ramped)
    _check_run_tasks(checked, sweep)
    search = sweep.search and _in_mode(sweep.search, debug=reader.debug)
    variants = checked
    if search:
        draws = [] if search.sampler else itertools.islice(random_draws(sweep.space, search.seed), search.trials)
        variants = reader.trials(sweep, dict(enumerate(draws)))
    return Config(
        name=f"{name}-debug" if reader.debug else name,
        variants=list(map(reader.in_mode, variants)),
        ensemble=sweep.ensemble,
        debug=reader.debug,
        ask_after_minutes=_ask_after_minutes(root, resolver),
        choosing=_choosing(sweep, search, promotions, checked, reader),
        remote=None if reader.debug else remote,
        push_samples=_flag(root, "push_samples"),
    )


def _flag(root: Node, key: str) -> bool:
    node = root.child(key) or root.with_value(False)
    if not isinstance(node.value, bool | None):
        raise node.error("should be true or false.")
    return bool(node.value)


@dataclass(frozen=True)
class _VariantReader:
    run_name: Node
    compositions: Compositions
    debug: bool

    def read(self, combinations: Iterable[Combination]) -> list[Variant]:
        variants = []
        for combination in combinations:
            refuse_unknown_keys(combination.root, TOP_LEVEL)  # which a sweep may have added
            variants.append(read_variant(combination, self.run_name, self.compositions))
        return variants

    def trials(self, sweep: Sweep, draws: dict[int, Draw]) -> list[Variant]:
        return self.read(one for number, draw in draws.items() for one in sweep.trial(number, draw))

    def in_mode(self, variant: Variant) -> Variant:
        """Shorten the variant's stages in debug mode."""
        return replace(variant, results=list(map(_shortened, variant.results))) if self.debug else variant


def _in_mode(search: Search, *, debug: bool) -> Search:
    changes = {"trials": min(search.trials, _DEBUG_TRIALS), "at_once": 1} if debug else {}
    return search.model_copy(update={"at_once": search.at_once or AT_ONCE, **changes})


def _choosing(
    sweep: Sweep, search: Search | None, promotions: dict[str, int], checked: list[Variant], reader: _VariantReader
) -> Choosing | None:
    if not (promotions or search):
        return None
    check_judged_stages(checked, sweep)
    if not (promotions or deciding_stage(checked[0])):
        return None
    if reader.debug:
        groups = search.trials if search else len({str(variant.combination.group) for variant in checked})
        promotions = {name: min(count, groups) for name, count in promotions.items()}
    read: dict[str, list[Variant]] = {}  # a run plans its trials again after each choice

    def read_trials(draws: dict[int, Draw]) -> list[Variant]:
        if str(draws) not in read:
            with closing(reader.compositions.composer):
                read[str(draws)] = list(map(reader.in_mode, reader.trials(sweep, draws)))
        return read[str(draws)]

    sampling = None
    if search and search.sampler:
        sampling = Sampling(search, sweep.space, sweep.root.nearest("search", "sampler"), read_trials)
    return Choosing(promotions, sampling, list(map(reader.in_mode, reader.read(sweep.corners()))))


def _check_run_tasks(variants: list[Variant], sweep: Sweep) -> None:
    first = {task.name: task for task in variants[0].run_tasks}
    for variant in variants:
        for task in variant.run_tasks:
            if not sweep.axes:
                raise task.tree.error(
                    "uses ${results:...}, which collects the variants of a sweep. Write ${result:...}."
                )
            if task.name not in first or task.settings != first[task.name].settings:
                raise task.tree.error(
                    "runs once, as it uses ${results:...}, but its settings differ between variants. "
                    "Read the swept values from variants.json."
                )


def _ask_after_minutes(root: Node, resolver: Resolver) -> float:
    node = root.child("ask_after_minutes")
    if node is None or (minutes := resolver.resolve(node, ("ask_after_minutes",)).value) is None:
        return ASK_AFTER_MINUTES
    if isinstance(minutes, bool) or not isinstance(minutes, int | float) or not minutes >= 0:
        raise node.error("should be a number of minutes, from 0 to .inf.")
    return minutes


def _swept_settings(variant: Variant) -> list[object]:
    """Return every setting that a swept key can change."""
    tasks = [result.settings for result in variant.results if isinstance(result, TaskConfig)]
    return [*tasks, *((with_untracked_values(stage.settings, {}), stage.parent) for stage in variant.stages)]


def _shortened(result: StageConfig | TaskConfig) -> StageConfig | TaskConfig:
    if isinstance(result, TaskConfig):
        return result
    return replace(result, settings=with_debug_settings(result.settings), start=None, end=None)


def _check_stage_list(root: Node) -> None:
    entries = root.child("stages")
    if entries is None or not isinstance(entries.value, list) or not entries.value:
        raise (entries or root).error("needs a list of stages, such as stages: [{name: first, steps: 1000}].")
    if len(entries.value) > MAX_STAGES:
        raise entries.error(f"has more than the limit of {MAX_STAGES} stages.")
    for entry in entries.value:
        if not isinstance(entry.value, dict):
            raise entry.error("is not a mapping. A stage looks like {name: first, steps: 1000}.")
