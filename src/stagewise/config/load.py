"""Reads a config, and gives the checked settings of each of its stages."""

import os
from collections.abc import Callable, Sequence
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
# At the top level, these keys belong to one stage.
_OF_FIRST_STAGE = ("init", "zero", "continue")
_OF_LAST_STAGE = ("export",)
TOP_LEVEL = ["name", *_SHARED, *_OF_FIRST_STAGE, *_OF_LAST_STAGE, "stages", "sweep", "ensemble", "debug"]
STAGE_LEVEL = ["name", *(key for key in keys_of(Settings) if key != "debug")]


@dataclass(frozen=True)
class StageConfig:
    """One stage, with the settings that it inherits and its references resolved."""

    name: str
    settings: Settings
    tree: Node
    start: int | None  # unknown after a stage that counts epochs, or that may end elsewhere
    end: int | None
    length_readers: list[str]  # the dotted keys that refer to the stage's length


@dataclass(frozen=True)
class Variant:
    """The stages for one combination of a sweep's values."""

    values: dict[str, str]  # of the sweep's keys, both in short
    stages: list[StageConfig]


@dataclass(frozen=True)
class Config:
    """All that a config asks for."""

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
        trees.append(trees[0].with_value({key: read_text(text, "--config", key)}))
    root = trees[0]
    for tree in trees[1:]:
        root = merge(root, tree)
    return _config(root)


def _shown(file: Path) -> str:
    """The file's name for messages: relative if it lies in the working directory."""
    relative = os.path.relpath(file)
    return str(file) if relative.startswith("..") else relative


def _config(root: Node) -> Config:
    refuse_unknown_keys(root, TOP_LEVEL)
    _check_stage_list(root)
    name_node = root.child("name")
    if name_node is None or name_node.value is None:
        name_node = root.with_value("default")
    name = _checked_name(Resolver(root).resolve(name_node, ("name",)), safe_run_name)
    debug = root.child("debug") or root.with_value(False)
    if not isinstance(debug.value, bool | None):
        raise debug.error("should be true or false.")

    sweep = Sweep(root)
    variants = [Variant(values, _stages(tree, name_node)) for values, tree in sweep.variants(few=bool(debug.value))]
    sweep.refuse_idle_keys([(variant.values, [stage.settings for stage in variant.stages]) for variant in variants])
    if debug.value:
        name = f"{name}-debug"
        variants = [Variant(variant.values, _shortened(variant.stages)) for variant in variants]
    return Config(name, variants, sweep.ensemble)


def _check_stage_list(root: Node) -> None:
    entries = root.child("stages")
    if entries is None or not isinstance(entries.value, list) or not entries.value:
        raise (entries or root).error("needs a list of stages, such as stages: [{name: first, steps: 1000}].")
    if len(entries.value) > MAX_STAGES:
        raise entries.error(f"has more than the limit of {MAX_STAGES} stages.")
    for entry in entries.value:
        if not isinstance(entry.value, dict):
            raise entry.error("is no mapping. A stage looks like {name: first, steps: 1000}.")


def _stages(root: Node, run_name: Node) -> list[StageConfig]:
    """Each stage inherits the shared settings of the stage before, and overrides some."""
    refuse_unknown_keys(root, TOP_LEVEL)  # which a sweep may have added
    shared = _override(root.with_value({"name": run_name}), root)
    entries = root.value["stages"].value
    stages: list[StageConfig] = []
    for entry in entries:
        refuse_unknown_keys(entry, STAGE_LEVEL)
        shared = _override(shared, entry)
        unshared = {key: node for key, node in entry.children() if key not in _SHARED and key != "name"}
        if entry is entries[0]:
            unshared |= _from_top_level(root, entry, _OF_FIRST_STAGE, "first")
        if entry is entries[-1]:
            unshared |= _from_top_level(root, entry, _OF_LAST_STAGE, "last")
        stages.append(_stage(entry, entry.with_value({**shared.value, **unshared}), stages))
    return stages


def _from_top_level(root: Node, entry: Node, keys: Sequence[str], which_stage: str) -> dict[str, Node]:
    """Those of `keys` that the top level sets for the stage."""
    found: dict[str, Node] = {key: root.value[key] for key in keys if key in root.value}
    for key, node in found.items():
        if repeated := entry.child(key):
            raise repeated.error(f"repeats the {key} at {node.location}, which belongs to the {which_stage} stage.")
    return found


def _shortened(stages: list[StageConfig]) -> list[StageConfig]:
    return [replace(stage, settings=with_debug_settings(stage.settings), start=None, end=None) for stage in stages]


def _override(shared: Node, entry: Node) -> Node:
    """Merge the shared settings that `entry` has into `shared`."""
    overrides = {key: node for key, node in entry.children() if key in _SHARED}
    scopes = [key for key in ("trainable", "frozen") if key in overrides]
    if len(scopes) == 2 and all(overrides[key].value is not None for key in scopes):
        raise overrides["frozen"].error("stands beside trainable. Give one: each implies the other.")
    # Either key replaces both, so that nothing stays frozen from an earlier stage by accident.
    replaced = ("trainable", "frozen") if scopes else ()
    kept = {key: node for key, node in shared.children() if key not in replaced}
    return merge(shared.with_value(kept), entry.with_value(overrides))


def _checked_name(node: Node, make_safe: Callable[[str], str]) -> str:
    name = make_safe(node.value) if isinstance(node.value, str) else ""
    if not name:
        raise node.error("needs at least one letter or digit.")
    if len(name.encode()) > MAX_NAME:
        raise node.error(f"is longer than the limit of {MAX_NAME} bytes.")
    return name


def _stage(entry: Node, tree: Node, earlier: list[StageConfig]) -> StageConfig:
    """`entry` is the stage as it was written, and `tree` holds all of its settings."""
    name = _stage_name(entry, earlier)
    start = _start(tree, earlier[-1] if earlier else None)
    end = _end(tree, start, earlier)
    scope = dict(tree.value)
    if start is not None and end is not None:  # both forms of the length can be referred to, whichever was written
        scope["steps"] = tree.with_value(end - start)
        scope["until_step"] = tree.with_value(end)
    resolver = Resolver(tree.with_value(scope))
    tree = tree.with_value({key: resolver.resolve(node, (key,)) for key, node in tree.children() if key != "name"})
    tree = _with_callback_list(tree)
    settings = validate(Settings, tree)
    check_consistency(settings, tree, [stage.name for stage in earlier])
    return StageConfig(name, settings, tree, start, end, sorted(resolver.length_readers))


def _stage_name(entry: Node, earlier: list[StageConfig]) -> str:
    node = entry.child("name")
    if node is None:
        raise entry.error("has no name. Add one, such as name: first.")
    name = _checked_name(node, safe_name)
    for other in earlier:
        if other.name.casefold() == name.casefold():
            raise node.error(
                f'is "{node.value}", which gives the same folder and rule names ("{name}") as the stage '
                f"at {other.tree.location}. Rename one of them."
            )
    return name


def _start(tree: Node, parent: StageConfig | None) -> int | None:
    """The step at which the stage starts, if the config alone can tell."""
    if parent:
        return None if parent.settings.may_end_elsewhere else parent.end
    return None if tree.child("continue") else 0


def _with_callback_list(tree: Node) -> Node:
    """Named callbacks run in the order of their names, as key order must not decide a result."""
    named = tree.child("callbacks")
    if named is None or not isinstance(named.value, dict):
        return tree
    if named.child(TARGET):
        listed = [named]
    else:
        listed = [named.value[name] for name in sorted(named.value, key=str) if named.value[name].value is not None]
    return tree.with_value({**tree.value, "callbacks": named.with_value(listed)})


def _end(tree: Node, start: int | None, earlier: list[StageConfig]) -> int | None:
    """The step at which the stage ends, if the config alone can tell."""
    resolver = Resolver(tree)
    written = {key: resolver.resolve(node, (key,)) for key, node in tree.children() if key in _LENGTH}
    length = validate(Length, tree.with_value(written))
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
        parent_end = f"{reached} or later" if start is None else reached
        raise written["until_step"].error(
            f'is {length.until_step}, but stage "{earlier[-1].name}" already ends at {parent_end}.\n'
            "until_step counts from the start of the run; "
            f"for {length.until_step} more steps, write steps: {length.until_step}."
        )
    return length.until_step
