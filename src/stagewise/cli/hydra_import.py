"""`stagewise init --from-hydra`: a first config that refers to a project's own Hydra tree."""

import os
import shlex
from collections.abc import Iterator
from contextlib import chdir, closing
from pathlib import Path
from typing import Any

import yaml

from stagewise.cli.hydra_search import HydraTree, find_tree, has_main_script
from stagewise.cli.hydra_trainer import TrainerTranslation
from stagewise.cli.projects import workflow_files, write_files
from stagewise.config.composing.composer import Composer
from stagewise.config.composing.messages import Request, Value
from stagewise.config.load import DEFAULT_FILE, load_config
from stagewise.config.names import safe_name
from stagewise.config.tree import TARGET, dotted
from stagewise.errors import StagewiseError, some_of

_USUAL_KEYS = {
    "model": ("model", "module", "lit_module", "lightning_module", "system", "task"),
    "data": ("data", "datamodule", "data_module", "dataset"),
}
_UNTRACKED = (
    "num_workers",
    "pin_memory",
    "persistent_workers",
    "prefetch_factor",
    "data_dir",
    "data_root",
    "cache_dir",
)
_REPLACED_CALLBACKS = ("ModelCheckpoint", "ProgressBar", "ModelSummary")
_BESIDE_THE_TREE = Path("stagewise.yaml")


def import_project(given: Path, directory: Path | None) -> str:
    """Write the config and the workflow's files into the project. Returns what to tell the user."""
    if not given.is_dir():
        raise StagewiseError(f"{given} is no folder. Name the Hydra project, or its folder of configs.")
    project = directory or (given if has_main_script(given) else Path())
    project.mkdir(parents=True, exist_ok=True)
    relative = Path(os.path.relpath(given, project))
    with chdir(project):
        tree = find_tree(relative)
        imports, composed = _compose(tree)
        config, notes = _config(tree, imports, composed)
        is_taken = tree.folder.resolve() == DEFAULT_FILE.parent.resolve()
        file = _BESIDE_THE_TREE if is_taken else DEFAULT_FILE
        files = {name: text for name, text in workflow_files().items() if not (is_taken and name.startswith("config/"))}
        write_files(Path(), {**files, str(file): yaml.safe_dump(config, sort_keys=False, allow_unicode=True)})
        try:
            load_config([file])
        except StagewiseError as error:
            notes += ["", f"This is left to mend:\n{error}"]
    commands = [] if project == Path() else [f"cd {shlex.quote(str(project))}"]
    option = f" --configfile {file}" if is_taken else ""
    commands += [f"stagewise verify{option}", f"snakemake --cores 2{option}"]
    listed = "\n".join(f"  {command}" for command in commands)
    return "\n".join([f"Wrote {project / file}.", "", *notes, "", "To try it, and to train it:", "", listed])


def _compose(tree: HydraTree) -> tuple[list[str], dict[str, Any]]:
    """The fewest imports with which the most resolves, and the config that they give."""
    with closing(Composer()) as composer:
        answers = [
            (imports, composer.answer(Request(folder=str(tree.folder), name=tree.name, imports=tuple(imports))))
            for imports in tree.import_choices
        ]
    composed = [(imports, answer.config) for imports, answer in answers if answer.config]
    if not composed:
        raise StagewiseError(f"Hydra cannot compose {tree.folder / tree.name}: {answers[0][1].failure}")
    imports, config = min(composed, key=lambda choice: _count_errors(choice[1]))
    return imports, _plain(config)


def _count_errors(value: Value) -> int:
    return (value.kind == "error") + sum(_count_errors(child) for _, child in value.children)


def _plain(value: Value) -> Any:
    """What does not resolve is None."""
    if value.kind == "mapping":
        return {key: _plain(child) for key, child in value.children}
    if value.kind == "list":
        return [_plain(child) for _, child in value.children]
    return value.content if value.kind == "scalar" else None


def _is_object(value: Any) -> bool:
    return isinstance(value, dict) and TARGET in value


def _config(tree: HydraTree, imports: list[str], composed: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The config, and lines that say how it came about."""
    config: dict[str, Any] = {
        "name": safe_name(Path.cwd().name) or "default",
        "compose": {"folder": str(tree.folder), "name": tree.name, **({"imports": imports} if imports else {})},
    }
    keys = {
        section: next((key for key in usual if _is_object(composed.get(key))), None)
        for section, usual in _USUAL_KEYS.items()
    }
    if keys["model"] is None:
        raise StagewiseError(
            f"{tree.folder / tree.name} has no model with a {TARGET}, but: {some_of(composed)}. Write the config by "
            f"hand, with compose and such as model: {{{TARGET}: models.Net, cfg: ${{composed.algorithm}}}}."
        )
    if type(composed.get("seed")) is int:
        keys = {"seed": "seed", **keys}
    if _is_object(composed.get("optimizer")) and _is_object(composed.get("loss")) and "trainer" not in composed:
        keys.update(loss="loss", optimizer="optimizer")
    keys["loggers"] = next((key for key in ("logger", "loggers") if composed.get(key)), None)
    config.update({section: f"${{composed.{key}}}" for section, key in keys.items() if key})
    notes = _add_callbacks(config, composed.get("callbacks"))

    data = composed[keys["data"]] if keys["data"] else {}
    if untracked := list(_untracked_keys(data, ("data",))):
        config["untracked"] = untracked
        notes.append(f"untracked: another value for {', '.join(untracked)} trains nothing again")
    trainer = composed["trainer"] if isinstance(composed.get("trainer"), dict) else {}
    translation = TrainerTranslation(trainer, data["batch_size"] if type(data.get("batch_size")) is int else None)
    for key, value in translation.settings.items():
        section, name = key.split(".")
        config.setdefault(section, {})[name] = value
    config["stages"] = [{"name": "first", **translation.length}]
    if unused := [str(key) for key in composed if key not in (*keys.values(), "trainer", "callbacks")]:
        notes.append(f"Nothing refers to: {', '.join(unused)}")
    return config, [*translation.lines(), *notes]


def _add_callbacks(config: dict[str, Any], callbacks: Any) -> list[str]:
    """Refer to those whose work Stagewise does not do itself. Returns a line for each of the others."""
    named = dict(enumerate(callbacks)) if isinstance(callbacks, list) else callbacks or {}
    targets = {name: str(spec[TARGET]) for name, spec in named.items() if _is_object(spec)}
    replaced = [
        name for name, target in targets.items() if "lightning" in target and target.endswith(_REPLACED_CALLBACKS)
    ]
    if kept := [f"${{composed.callbacks.{name}}}" for name in targets if name not in replaced]:
        config["callbacks"] = kept  # a list, which keeps Hydra's order
    return [f"callbacks.{name}: left out; see `checkpoint`, `select` and `stagewise status`" for name in replaced]


def _untracked_keys(section: dict[str, Any], path: tuple[str, ...]) -> Iterator[str]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _untracked_keys(value, (*path, key))
        elif key in _UNTRACKED:
            yield dotted((*path, key))
