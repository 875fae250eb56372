"""Reads a config, and returns the validated settings of its stages and tasks."""

import logging
import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from stagewise.config.composing.compositions import Composer, Compositions, compose_sections
from stagewise.config.debug_mode import with_debug_settings
from stagewise.config.interpolation import Resolver
from stagewise.config.names import checked_name, safe_run_name
from stagewise.config.schema.schema_errors import refuse_unknown_keys
from stagewise.config.stage_configs import OF_FIRST_STAGE, OF_LAST_STAGE, SHARED, StageConfig, TaskConfig
from stagewise.config.sweeps import Sweep
from stagewise.config.tree import Node, merge
from stagewise.config.untracked import refuse_unset_keys, with_untracked_values
from stagewise.config.variants import Variant, read_variant
from stagewise.config.yaml_reader import read_file, read_text

DEFAULT_FILE = Path("config/config.yaml")
MAX_STAGES = 200
ASK_AFTER_MINUTES = 10

_OF_WHOLE_RUN = ("stages", "tasks", "sweep", "ensemble", "debug", "ask_after_minutes")
TOP_LEVEL = ["name", "compose", *SHARED, *OF_FIRST_STAGE, *OF_LAST_STAGE, *_OF_WHOLE_RUN]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Config:
    """A parsed and validated config."""

    name: str
    variants: list[Variant]  # one, without a sweep
    ensemble: Node | None  # holds the swept keys to ensemble over
    debug: bool
    ask_after_minutes: float = ASK_AFTER_MINUTES

    @property
    def stages(self) -> list[StageConfig]:
        return [stage for variant in self.variants for stage in variant.stages]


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
    debug = root.child("debug") or root.with_value(False)
    if not isinstance(debug.value, bool | None):
        raise debug.error("should be true or false.")

    sweep = Sweep(root)
    variants = []
    for values, tree in sweep.variants(few=bool(debug.value)):
        refuse_unknown_keys(tree, TOP_LEVEL)  # which a sweep may have added
        variants.append(read_variant(values, tree, name_node, compositions))
    refuse_unset_keys([stage.tree_as_named for variant in variants for stage in variant.stages])
    sweep.refuse_ineffective_keys([(variant.values, _swept_settings(variant)) for variant in variants])
    if debug.value:
        name = f"{name}-debug"
        variants = [
            replace(variant, results=[_shortened(result) for result in variant.results]) for variant in variants
        ]
    return Config(name, variants, sweep.ensemble, bool(debug.value), _ask_after_minutes(root, resolver))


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
