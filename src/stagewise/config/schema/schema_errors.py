"""Validates a tree against the schema, and reports each error with its file and line."""

from collections.abc import Iterable
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from stagewise.config.schema.settings import Settings
from stagewise.config.search import Range, Search
from stagewise.config.tree import TARGET, Node, dotted
from stagewise.errors import ConfigError, did_you_mean

Model = TypeVar("Model", bound=BaseModel)


def _section_in(annotation: Any) -> type[BaseModel] | None:
    """Return the section class in a field's type, such as Init in list[Init]."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    for argument in get_args(annotation):
        if section := _section_in(argument):
            return section
    return None


SECTIONS = {name: found for name, field in Settings.model_fields.items() if (found := _section_in(field.annotation))}
# Lightning's and PyTorch's names for Stagewise's settings.
_KNOWN_AS = {
    "num_workers": "loader.workers",
    "collate_fn": "loader.collate",
    "accumulate_grad_batches": "loader.micro_batch_size",
    "log_every_n_steps": "trainer.log_every_steps",
    "max_steps": "a stage's until_step",
    "max_epochs": "a stage's epochs",
    "devices": "resources.gpus",
    "num_nodes": "resources.nodes",
    "val_check_interval": "validation.every_steps",
    "limit_val_batches": "validation.limit_batches",
    "lr": "optimizer.lr",
}
# In an entry of these sections, the object is nested under its own key.
_OBJECT_KEYS = {"losses": "loss", "optimizers": "optimizer"}
_MAX_MESSAGES = 10


def validate(model: type[Model], node: Node) -> Model:
    try:
        return model.model_validate(node.plain())
    except ValidationError as error:
        messages = dict.fromkeys(_message(problem, node) for problem in error.errors())
        raise ConfigError("\n".join(list(messages)[:_MAX_MESSAGES])) from None


def refuse_unknown_keys(node: Node, known: Iterable[str]) -> None:
    names = list(known)
    for key, child in node.children():
        if key not in names:
            raise ConfigError(_unknown_key(child, key, names))


def keys_of(model: type[BaseModel]) -> list[str]:
    """A section's keys, as a config spells them."""
    return [field.alias or name for name, field in model.model_fields.items()]


def _unknown_key(node: Node, key: Any, known: list[str]) -> str:
    elsewhere = [f"{name}.{key}" for name, section in SECTIONS.items() if key in section.model_fields]
    section_name, *_ = node.key.split(".")[-3:]  # losses.main._target_
    if key == TARGET and section_name in _OBJECT_KEYS:
        remedy = f" The object goes one level down, as in {_OBJECT_KEYS[section_name]}: {{{TARGET}: ...}}."
    elif key in ("sweep", "search", "ensemble", "debug", "tasks"):
        remedy = " It belongs at the top level."
    elif node.key.startswith("tasks."):
        remedy = did_you_mean(key, known) or f" The keys here are: {', '.join(known)}. Arguments go under run."
    elif key == "defaults":
        remedy = " Leave Hydra's files as they are, and name them in a config of your own: compose: {folder: configs}."
    elif node.key.rpartition(".")[0].endswith("compose") or known in (keys_of(Range), keys_of(Search)):
        remedy = did_you_mean(key, known) or f" The keys here are: {', '.join(known)}."
    elif key in _KNOWN_AS:
        remedy = f" Did you mean {_KNOWN_AS[key]}?"
    elif key in ("parent", "repeat", "promote"):
        remedy = " It belongs directly in a stage."
    elif key in Settings.model_fields:
        remedy = " It belongs directly in a stage" + (" or at the top level." if "." in node.key else ".")
    elif elsewhere:
        remedy = f" Did you mean {' or '.join(elsewhere)}?"
    else:
        remedy = did_you_mean(key, known) or f" The keys here are: {', '.join(known)}."
    return f"{node} is not a known key.{remedy}"


def _message(problem: Any, root: Node) -> str:
    """Reword one of pydantic's errors in the config's terms."""
    path = list(problem["loc"])
    node = root.nearest(*path)
    if problem["type"] in ("extra_forbidden", "invalid_key"):
        return _unknown_key(node, path[-1], keys_of(SECTIONS.get(path[0], Settings)))
    if problem["type"] == "missing":
        return f"{node} lacks {dotted(path[-1:])}. Add it."
    if problem["type"] == "value_error":
        return f"{node} {problem['ctx']['error']}"
    expected = problem["msg"].removeprefix("Input ").replace("valid integer", "whole number")
    expected = expected.replace("dictionary", "mapping").replace("valid ", "")
    expected = expected.split(" or instance of ")[0].split(", unable to")[0].split(", got a")[0]
    return f"{node} is {str(problem['input'])[:80]!r}, but {expected}."
