"""Builds each job's `Scope`: the settings through which it reaches the code and data that affect its result."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from stagewise.config.schema.settings import Settings
from stagewise.config.schema.value_types import EVALUATED, Split
from stagewise.config.tree import TARGET
from stagewise.config.untracked import values_at, with_untracked_values
from stagewise.nested import children, tree_leaves
from stagewise.plan.fingerprints import scored_metrics, training_parts
from stagewise.plan.results import Result
from stagewise.plan.stages import Stage
from stagewise.plan.tasks import Task
from stagewise.provenance.scopes import Scope

_OF_ANY_EVALUATION = ("model", "adapter", "loss", "losses", "objective", "callbacks", "loader", "blocks")


def specs_in(value: Any) -> Iterator[Mapping[str, Any]]:
    """Yield every spec within a plain value, at any depth."""
    if isinstance(value, Mapping | list | tuple):
        if isinstance(value, Mapping) and isinstance(value.get(TARGET), str):
            yield value
        for _, item in children(value):
            yield from specs_in(item)


def targets_in(value: Any) -> tuple[str, ...]:
    return tuple(dict.fromkeys(spec[TARGET] for spec in specs_in(value)))


def objects_of(result: Result) -> list[tuple[str, ...]]:
    """For each object in the settings, return its target and then those among its arguments."""
    settings = result.model_dump(include={"settings"}, by_alias=True)
    return list(dict.fromkeys(map(targets_in, specs_in(settings))))


def _texts_in(values: Iterable[Any]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(text for text in tree_leaves(list(values)) if isinstance(text, str)))


def _scope(parts: Any, loops: Iterable[str] = ()) -> Scope:
    targets = targets_in(parts)
    arguments = tuple(text for text in _texts_in(specs_in(parts)) if text not in targets)
    return Scope(roots=(*targets, *(f":{loop}" for loop in loops)), arguments=arguments)


def _of_stage(stage: Stage, parts: Any, loops: Iterable[str] = ()) -> Scope:
    plain = stage.settings.plain()
    sources = [text for source, located in stage.files.items() for text in (source, located.path)]
    untracked = _texts_in([values_at(plain, stage.settings.untracked), stage.settings.track, sources])
    return replace(_scope(parts, loops), untracked=untracked, other_targets=targets_in(plain))


def _tracked(stage: Stage) -> Settings:
    return with_untracked_values(stage.settings, {})


def training_scope(stage: Stage, *, validates: bool = False, is_steered: bool = False) -> Scope:
    """Validation's metrics and data are included only if training depends on them; its hooks, whenever it runs."""
    settings = _tracked(stage)
    parts: list[Any] = [training_parts(settings)]
    if is_steered or "validation" in parts[0]:
        parts += [settings.split("validation"), settings.metrics]
    elif settings.selects:
        parts += [settings.split("validation"), scored_metrics(settings)]
    return _of_stage(stage, parts, ["validation"] if validates else [])


def fit_scope(stage: Stage) -> Scope:
    settings = _tracked(stage)
    return _of_stage(stage, [settings.plain()["blocks"], settings.split("training")])


def evaluation_scope(stage: Stage, split: Split, *, name: str | None = None, predicts: bool = False) -> Scope:
    """`name` selects an entry of `evaluations`."""
    settings = _tracked(stage).for_evaluation(name) if name else _tracked(stage)
    trained = training_parts(settings)
    parts = [*(trained.get(key) for key in _OF_ANY_EVALUATION), settings.split(split)]
    loops = [*([split] if split in EVALUATED else []), *(["predict"] if predicts else [])]
    return _of_stage(stage, [*parts, None if predicts else settings.metrics], loops)


def conversion_scope(stage: Stage) -> Scope:
    return Scope(arguments=_texts_in([stage.settings.export.tokenizer]), other_targets=targets_in(stage.settings.model))


def task_scope(task: Task) -> Scope:
    untracked = tuple(task.settings.track)
    if task.settings.run:
        return replace(_scope(task.settings.run), untracked=untracked, may_download=False)
    return Scope(command="".join(task.command), arguments=tuple(task.command[1::2]), untracked=untracked)


def main_scope(result: Stage | Task) -> Scope:
    """Return the scope of the job that produces the result, as far as it is known before the job runs."""
    return task_scope(result) if isinstance(result, Task) else training_scope(result)
