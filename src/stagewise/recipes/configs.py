"""Writes a config that holds one result and all that it uses, from their resolved settings.

The project's own config would not do: it may read the environment or a Hydra tree, and hold a whole sweep.
"""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from stagewise.config.config_writing import escaped
from stagewise.config.names import STAGE_SOURCE, safe_name
from stagewise.config.schema.settings import Length
from stagewise.config.stage_configs import SHARED
from stagewise.config.tree import merge
from stagewise.config.yaml_reader import read_text
from stagewise.nested import children, tree_map
from stagewise.plan.stages import Plan, Stage
from stagewise.plan.tasks import Task
from stagewise.store.folders import Store

OUTPUTS = "outputs"
"""The folder that stands for Hydra's output folder."""

_LEFT_OUT = ("vars", "loggers", "require", "debug")
_GO_TOGETHER = ("adapter", "trainable", "frozen")  # setting one of them may clear another
# A config needs a stage, though a task may use none.
_NO_STAGE = {"name": "no_stage", "steps": 0, "model": "torch.nn.Identity", "data": "builtins.list"}
_ONE_REFERENCE = re.compile(r"\$\{[^{}]*\}")


class ResultGraph:
    """Finds what a result of the plan uses."""

    def __init__(self, plan: Plan) -> None:
        self.by_folder = {one.fingerprint: one for one in reversed(plan.results)}
        self.in_variant = {(one.fingerprint, one.variant): one for one in reversed(plan.results)}

    def used_by(self, result: Stage | Task, *, only_for_training: bool = False) -> list[Stage | Task]:
        """Return the result and those that it uses, in dependency order."""
        found, waiting = {result.fingerprint: result}, [result]
        while waiting:
            one = waiting.pop()
            names = list(one.built_on)
            if isinstance(one, Stage) and not only_for_training:
                names += [used.fingerprint for listed in one.uses.values() for used in listed]
                names += filter(None, [one.whole_stage])
            for name in set(names) - found.keys():
                found[name] = self.in_variant.get((name, one.variant)) or self.by_folder[name]
                waiting.append(found[name])
        return sorted(found.values(), key=lambda one: (one.position, getattr(one, "stops_at", None) is not None))


def names_for(results: Iterable[Stage | Task]) -> dict[str, str]:
    """By folder, each result's name in the new config. Results of several variants get those in their names."""
    results = list(results)
    counts = Counter(result.name for result in results)
    names: dict[str, str] = {}
    for number, result in enumerate(results):
        if isinstance(result, Stage) and result.whole_stage:
            names[result.fingerprint] = f"{names[result.whole_stage]}@{result.stops_at}"
        elif counts[result.name] == 1:
            names[result.fingerprint] = result.name
        else:
            unique = safe_name(f"{result.name} {result.variant}")
            is_usable = len(unique.encode()) < 70 and unique not in names.values()
            names[result.fingerprint] = unique if is_usable else f"{result.name[:20]}_{number}"
    return names


def threads_used(store: Store, result: Stage | Task) -> int:
    """Return 0 if none are recorded. A run with few cores gives a job fewer threads than it asks for."""
    spans = store.folder(result.fingerprint).made_from.spans
    return int(spans[-1].hardware.get("threads", 0)) if spans else 0


class ConfigWriter:
    """`results` come from `ResultGraph.used_by`."""

    def __init__(self, store: Store, results: list[Stage | Task]) -> None:
        self.store = store
        self.results = results
        self.names = names_for(results)
        self.project = str(Path.cwd())
        self._in_store = re.compile(
            rf"(?:{re.escape(self.project)}/)?{re.escape(str(store.path))}/(?P<folder>[0-9a-f]{{16}}(?:-\d+)?)"
            r"(?:/(?P<inner>files|out|hydra|evaluations/[\w-]+|task\.json)(?![\w.-]))?"
        )
        self.other_results: list[str] = []  # the paths that the config names in the folders of other runs
        self._shared: dict[str, dict[str, Any]] = {}  # by folder, a stage's shared sections as they are meant
        self._written: dict[str, dict[str, Any]] = {}  # and as they are written, with the inherited ones
        self._variables: dict[str, Any] = {}

    def config(self, run: str) -> dict[str, Any]:
        whole = [one for one in self.results if isinstance(one, Stage) and not one.whole_stage]
        stages = [self._stage(stage, is_first=stage is whole[0]) for stage in whole] or [_NO_STAGE]
        tasks = {self.names[one.fingerprint]: self._task(one) for one in self.results if isinstance(one, Task)}
        is_debug = any(stage.settings.debug for stage in whole)
        config = {"name": run.removesuffix("-debug") if is_debug else run, "debug": is_debug, "vars": self._variables}
        return {key: value for key, value in {**config, "tasks": tasks, "stages": stages}.items() if value}

    def _portable(self, value: Any, own: Stage | Task) -> Any:
        """Return the value as a config would have it, with references in place of the store's paths."""

        def reference(match: re.Match[str]) -> str:
            if match["inner"] == "hydra":
                return OUTPUTS
            if match["folder"] == own.fingerprint and match["inner"] == "out":
                return "${out}" if isinstance(own, Task) and own.command else OUTPUTS
            if match["folder"] not in self.names:  # such as `continue` from a folder of the store
                return match[0]
            inner = "/metrics.json" if match["inner"] == "task.json" else ""
            return f"${{result:{self.names[match['folder']]}}}{inner}"

        def portable(text: str) -> str:
            text = self._in_store.sub(reference, escaped(text))
            text = "." if text == self.project else text.replace(f"{self.project}/", "")
            self.other_results += [text.removeprefix("./")] if self._in_store.match(text.removeprefix("./")) else []
            return text

        return tree_map(lambda leaf: portable(leaf) if isinstance(leaf, str) else leaf, value)

    def _task(self, task: Task) -> dict[str, Any]:
        entry = self._portable(task.settings.model_dump(exclude_defaults=True, exclude={"require"}), task)
        if task.command:
            pieces = self._portable(task.command, task)
            for number in range(1, len(pieces), 2):  # each value stays one word of the command
                if not _ONE_REFERENCE.fullmatch(pieces[number]):
                    name = f"{self.names[task.fingerprint]}_{number // 2 + 1}"
                    self._variables[name], pieces[number] = pieces[number], f"${{vars.{name}}}"
            entry["shell"] = "".join(pieces)
        return dict(entry)

    def _stage(self, stage: Stage, *, is_first: bool) -> dict[str, Any]:
        settings = self._settings(stage)
        entry: dict[str, Any] = {"name": self.names[stage.fingerprint]}
        if not is_first:
            entry["parent"] = self.names[stage.parent] if stage.parent else "none"
        entry |= {key: value for key, value in settings.items() if key not in SHARED}
        return entry | self._overrides(stage, {key: value for key, value in settings.items() if key in SHARED})

    def _settings(self, stage: Stage) -> dict[str, Any]:
        dumped = stage.settings.model_dump(by_alias=True, exclude_defaults=True)
        plain: dict[str, Any] = self._portable({key: one for key, one in dumped.items() if key not in _LEFT_OUT}, stage)
        renamed = {source: self.names[folder] for source, folder in stage.sources.items()}
        for init in plain.get("init", ()):
            init["from"] = STAGE_SOURCE + renamed[init["from"]] if init["from"] in renamed else init["from"]
        if "average" in plain:
            plain["average"] = {renamed[STAGE_SOURCE + name]: weight for name, weight in plain["average"].items()}
            plain["handoff"] = stage.settings.handoff
        plain.get("export", {}).pop("publish", None)
        for name, evaluation in list(plain.get("evaluations", {}).items()):
            if evaluation.get("at"):
                evaluation["at"] = stage.evaluated_steps.get(name)
                if not evaluation["at"]:
                    del plain["evaluations"][name]
        if threads := threads_used(self.store, stage):
            plain["resources"] = {**plain.get("resources", {}), "threads": threads}
        for reader in stage.length_readers:
            _refer_to_length(plain, reader.split("."), stage)
        return plain

    def _overrides(self, stage: Stage, shared: dict[str, Any]) -> dict[str, Any]:
        """Return the sections that turn the parent's settings into the stage's."""
        parent = next((one for one in self.results if one.fingerprint == stage.parent), None)
        inherited = (getattr(parent, "whole_stage", None) or parent.fingerprint) if parent else ""
        before, written = self._shared.get(inherited, {}), dict(self._written.get(inherited, {}))
        changed = [key for key in {**shared, **before} if repr(shared.get(key)) != repr(before.get(key))]
        if set(changed) & set(_GO_TOGETHER):
            changed += [key for key in _GO_TOGETHER if key in shared]
        overrides: dict[str, Any] = {}
        variables: dict[str, Any] = {}
        for key in dict.fromkeys([*changed, *(shared.keys() & {"ramps"})]):
            overrides[key] = value = shared.get(key)
            if isinstance(old := written.get(key), str) and old.startswith("${vars."):
                variables[old[len("${vars.") : -1]] = None  # it may refer to a length that this stage lacks
            if repr(_merged(key, old, value)) != repr(value):  # a reference replaces, where a mapping would merge
                variables[name := f"{self.names[stage.fingerprint]}_{key}"] = value
                overrides[key] = f"${{vars.{name}}}"
            written[key] = overrides[key]
        self._shared[stage.fingerprint], self._written[stage.fingerprint] = shared, written
        return {**overrides, "vars": variables} if variables else overrides


def _merged(key: str, base: Any, override: Any) -> Any:
    def node(value: Any) -> Any:
        if isinstance(value, dict):
            return root.with_value({name: node(item) for name, item in value.items()})
        return root.with_value(value)

    root = read_text("{}", "")
    return _plain(merge(node(base), node(override), (key,)))


def _plain(node: Any) -> Any:
    return {key: _plain(child) for key, child in node.value.items()} if isinstance(node.value, dict) else node.value


def _refer_to_length(settings: dict[str, Any], path: list[str], stage: Stage) -> None:
    """Write the stage's length as a reference again. That is what restarts an inherited schedule."""
    kind = next(key for key in ("epochs", "tokens", "steps", "until_step") if getattr(stage.settings, key) is not None)
    length = getattr(stage.settings, kind)
    if kind == "until_step":
        kind, length = "steps", length - (stage.start or 0)
    if path[0] in Length.model_fields or path[0] not in settings:
        return
    container: Any = settings
    key: Any = path[0]
    for part in path[1:]:
        inner = container[key]
        keys = {str(name): name for name, _ in children(inner)} if isinstance(inner, dict | list) else {}
        if part not in keys:
            break
        container, key = inner, keys[part]
    container[key] = tree_map(
        lambda leaf: f"${{{kind}}}" if type(leaf) is int and leaf == length else leaf, container[key]
    )
