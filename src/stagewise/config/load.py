"""A config file to the checked settings of each of its stages."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from stagewise.config.debug_mode import with_debug_settings
from stagewise.config.interpolation import Resolver
from stagewise.config.names import safe_name, safe_run_name
from stagewise.config.schema.consistency import check_consistency
from stagewise.config.schema.messages import keys_of, refuse_unknown_keys, validate
from stagewise.config.schema.settings import Length, Settings, Shared
from stagewise.config.sweeps import Sweep
from stagewise.config.tree import TARGET, Node, merge
from stagewise.config.yaml_reader import read_file, read_text

DEFAULT_FILE = Path("config/config.yaml")
MAX_STAGES = 200
MAX_NAME = 80

_SHARED = keys_of(Shared)
_LENGTH = keys_of(Length)
_FROM_TOP_LEVEL = {"init": 0, "zero": 0, "continue": 0, "export": -1}  # and the stage that each belongs to
TOP_LEVEL = ["name", *_SHARED, *_FROM_TOP_LEVEL, "stages", "sweep", "ensemble", "debug"]
STAGE_LEVEL = ["name", *(key for key in keys_of(Settings) if key != "debug")]


@dataclass(frozen=True)
class StageConfig:
    name: str
    settings: Settings
    tree: Node
    start: int | None  # unknown after a stage that counts epochs, or that may end elsewhere
    end: int | None
    length_readers: list[str]  # the dotted keys that refer to the stage's length


@dataclass(frozen=True)
class Variant:
    values: dict[str, str]  # of the sweep's keys, both in short
    stages: list[StageConfig]


@dataclass(frozen=True)
class Config:
    name: str
    variants: list[Variant]  # one, without a sweep
    ensemble: Node | None  # holds the keys over which variants are joined

    @property
    def stages(self) -> list[StageConfig]:
        return [stage for variant in self.variants for stage in variant.stages]


def load_config(files: Sequence[Path] = (), overrides: Sequence[str] = ()) -> Config:
    """Read `files`, each merged into the one before, and apply `key=value` overrides."""
    trees = [read_file(file, _shown(file)) for file in files or [DEFAULT_FILE]]
    for tree in trees:
        if not isinstance(tree.value, dict):
            raise tree.error("is empty or no mapping. It needs at least model and stages.")
    for override in overrides:
        key, _, text = override.partition("=")
        trees.append(trees[0].holding({key: read_text(text, "--config", key)}))
    root = trees[0]
    for tree in trees[1:]:
        root = merge(root, tree)
    return _config(root)


def _shown(file: Path) -> str:
    relative = os.path.relpath(file)
    return str(file) if relative.startswith("..") else relative


def _config(root: Node) -> Config:
    refuse_unknown_keys(root, TOP_LEVEL)
    entries = root.child("stages")
    if entries is None or not isinstance(entries.value, list) or not entries.value:
        raise (entries or root).error("needs a list of stages, such as stages: [{name: first, steps: 1000}].")
    if len(entries.value) > MAX_STAGES:
        raise entries.error(f"has more than the limit of {MAX_STAGES} stages.")
    for entry in entries.value:
        if not isinstance(entry.value, dict):
            raise entry.error("is no mapping. A stage looks like {name: first, steps: 1000}.")
    named = root.child("name")
    if named is None or named.value is None:
        named = root.holding("default")
    name = _name(Resolver(root).resolve(named, ("name",)), run=True)
    debug = root.child("debug") or root.holding(False)
    if not isinstance(debug.value, bool | None):
        raise debug.error("should be true or false.")

    sweep = Sweep(root)
    variants = [Variant(values, _stages(tree, named)) for values, tree in sweep.variants(few=bool(debug.value))]
    sweep.refuse_idle_keys([(variant.values, [stage.settings for stage in variant.stages]) for variant in variants])
    if debug.value:
        name, variants = f"{name}-debug", [Variant(v.values, _shortened(v.stages)) for v in variants]
    return Config(name, variants, sweep.ensemble)


def _stages(root: Node, named: Node) -> list[StageConfig]:
    refuse_unknown_keys(root, TOP_LEVEL)  # which a sweep may have added
    shared, entries = _override(root.holding({"name": named}), root), root.value["stages"].value
    stages: list[StageConfig] = []
    for entry in entries:
        refuse_unknown_keys(entry, STAGE_LEVEL)
        shared = _override(shared, entry)
        own = {key: node for key, node in entry.children() if key not in _SHARED and key != "name"}
        for key, place in _FROM_TOP_LEVEL.items():
            if entry is entries[place] and (node := root.child(key)):
                if key in own:
                    which = "last" if place else "first"
                    raise own[key].error(f"repeats the {key} at {node.place}, which belongs to the {which} stage.")
                own[key] = node
        stages.append(_stage(entry, entry.holding({**shared.value, **own}), stages))
    return stages


def _shortened(stages: list[StageConfig]) -> list[StageConfig]:
    return [replace(stage, settings=with_debug_settings(stage.settings), start=None, end=None) for stage in stages]


def _override(shared: Node, entry: Node) -> Node:
    overrides = {key: node for key, node in entry.children() if key in _SHARED}
    scopes = [key for key in ("trainable", "frozen") if key in overrides]
    if len(scopes) == 2 and all(overrides[key].value is not None for key in scopes):
        raise overrides["frozen"].error("stands beside trainable. Give one: each implies the other.")
    # Either key replaces both, so that nothing stays frozen from an earlier stage by accident.
    kept = {key: node for key, node in shared.children() if not (scopes and key in ("trainable", "frozen"))}
    return merge(shared.holding(kept), entry.holding(overrides))


def _name(node: Node, *, run: bool = False) -> str:
    name = (safe_run_name if run else safe_name)(node.value) if isinstance(node.value, str) else ""
    if not name:
        raise node.error("needs at least one letter or digit.")
    if len(name.encode()) > MAX_NAME:
        raise node.error(f"is longer than the limit of {MAX_NAME} bytes.")
    return name


def _stage(entry: Node, tree: Node, earlier: list[StageConfig]) -> StageConfig:
    named = entry.child("name")
    if named is None:
        raise entry.error("has no name. Add one, such as name: first.")
    name = _name(named)
    for other in earlier:
        if other.name.casefold() == name.casefold():
            raise named.error(
                f'is "{named.value}", which gives the same folder and rule names ("{name}") as the stage '
                f"at {other.tree.place}. Rename one of them."
            )
    start = 0 if tree.child("continue") is None else None
    if earlier:
        start = None if earlier[-1].settings.may_end_elsewhere else earlier[-1].end
    end = _end(tree, start, earlier)
    # Both forms of the length can be referred to, whichever was written.
    derived = {} if start is None or end is None else {"steps": end - start, "until_step": end}
    scope = tree.holding({**tree.value, **{key: tree.holding(value) for key, value in derived.items()}})
    resolver = Resolver(scope)
    tree = tree.holding({key: resolver.resolve(node, (key,)) for key, node in tree.children() if key != "name"})
    tree = _with_callback_list(tree)
    settings = validate(Settings, tree)
    check_consistency(settings, tree, [stage.name for stage in earlier])
    return StageConfig(name, settings, tree, start, end, sorted(resolver.length_readers))


def _with_callback_list(tree: Node) -> Node:
    """Named callbacks run in the order of their names, as key order must not decide a result."""
    named = tree.child("callbacks")
    if named is None or not isinstance(named.value, dict):
        return tree
    if named.child(TARGET):
        listed = [named]
    else:
        listed = [named.value[name] for name in sorted(named.value, key=str) if named.value[name].value is not None]
    return tree.holding({**tree.value, "callbacks": named.holding(listed)})


def _end(tree: Node, start: int | None, earlier: list[StageConfig]) -> int | None:
    resolver = Resolver(tree)
    written = {key: resolver.resolve(node, (key,)) for key, node in tree.children() if key in _LENGTH}
    length = validate(Length, tree.holding(written))
    given = list(length.model_dump(exclude_none=True))
    if len(given) != 1:
        found = " and ".join(given) or "no length"
        raise tree.error(f"has {found}. Give exactly one of until_step, steps or epochs.")
    if length.until_step is None:
        return None if start is None or length.steps is None else start + length.steps
    reached = 0
    for stage in earlier:
        reached = stage.end or reached + (stage.settings.steps or stage.settings.epochs or 0)
    if length.until_step < reached:
        raise written["until_step"].error(
            f'is {length.until_step}, but stage "{earlier[-1].name}" already ends at {reached}'
            f"{'' if start is not None else ' or later'}.\nuntil_step counts from the start of the run; "
            f"for {length.until_step} more steps, write steps: {length.until_step}."
        )
    return length.until_step
