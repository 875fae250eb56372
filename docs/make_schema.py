"""Writes config/schema.json, for editors, from the settings' types and the reference's tables."""

import json
import re
import types
import typing
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel

from stagewise.config.load import TOP_LEVEL
from stagewise.config.schema.sections import Compose
from stagewise.config.schema.settings import Settings, TaskSettings
from stagewise.config.search import Range, Search
from stagewise.config.stage_configs import STAGE_LEVEL

ROOT = Path(__file__).parents[1]
# Any value may be null, or a reference. What is required may come from an earlier stage.
ALWAYS = [{"type": "null"}, {"type": "string", "pattern": r"\$\{"}]
OBJECT = {"type": ["object", "string"], "properties": {"_target_": {"description": "The class or function to call."}}}
MAPPING_OF_OBJECTS = {"type": "object", "additionalProperties": {"anyOf": [OBJECT, *ALWAYS]}}
SHORT_FORMS = {
    "callbacks": MAPPING_OF_OBJECTS,
    "loggers": MAPPING_OF_OBJECTS,
    "resources.runtime": {"type": "string"},
    "resources.runtime.min": {"type": "string"},
    "resources.runtime.max": {"type": "string"},
    "version": {"type": "number"},
    "average": {"type": "array"},
    "tasks.resources.runtime": {"type": "string"},
    "tasks.version": {"type": "number"},
}


def descriptions() -> dict[str, str]:
    found = {}
    for line in (ROOT / "docs/reference/configuration.md").read_text().splitlines():
        cells = [re.sub(r"\[(.*?)\]\(.*?\)", r"\1", cell.strip()) for cell in line.split("|")[1:-1]]
        for key in re.findall(r"`([\w.]+)`", cells[0]) if len(cells) > 1 else ():
            default = f"Default: {cells[1]}." if len(cells) == 3 and cells[1] else ""
            found.setdefault(key, " ".join(filter(None, [cells[-1] and f"{cells[-1]}.", default])).replace("`", ""))
    return found


def forms(annotation: Any, path: str, texts: dict[str, str]) -> list[dict[str, Any]]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return forms(arguments[0], path, texts)
    if origin in (typing.Union, types.UnionType):
        return [form for option in arguments if option is not type(None) for form in forms(option, path, texts)]
    if origin is Literal:
        return [{"enum": [*arguments, *([16, 32, 64, "bf16"] if path.endswith("precision") else [])]}]
    if origin is list:  # one entry may stand alone
        single = forms(arguments[0], path, texts)
        return [{"type": "array", "items": {"anyOf": [*single, *ALWAYS]}}, *single]
    if origin is dict:
        values = {"anyOf": [*forms(arguments[1], path, texts), *ALWAYS]}
        return [OBJECT if arguments[1] is Any else {"type": "object", "additionalProperties": values}]
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        is_open = annotation.model_config.get("extra") == "allow"
        section = {"type": "object", "properties": keys(annotation, f"{path}.", texts), "additionalProperties": is_open}
        return [section, *([{"type": "string"}] if path in ("init", "score") else [])]
    return [{"type": {bool: "boolean", str: "string", int: "number", float: "number"}.get(annotation, "object")}]


def keys(model: type[BaseModel], prefix: str, texts: dict[str, str]) -> dict[str, Any]:
    found = {}
    for name, field in model.model_fields.items():
        path = prefix + (field.alias or name)
        options = [*forms(field.annotation, path, texts), *([SHORT_FORMS[path]] if path in SHORT_FORMS else [])]
        # YAML 1.1 reads 120_000 as a number, and 1.2 reads 1e-4 as one; editors differ.
        options += [{"type": "string", "pattern": r"^[-+]?[\d_.]+(e[-+]?\d+)?$"}] * ({"type": "number"} in options)
        found[field.alias or name] = {"description": texts.get(path, ""), "anyOf": [*options, *ALWAYS]}
    return found


def schema_text() -> str:
    texts = descriptions()
    shared = keys(Settings, "", texts)
    shared["compose"] = {"description": texts["compose"], "anyOf": [*forms(Compose, "compose", texts), *ALWAYS]}

    def level(names: list[str], **own: dict[str, Any]) -> dict[str, Any]:
        properties = {name: {"$ref": f"#/definitions/{name}"} for name in names}
        properties.update({name: {"description": texts[name], **form} for name, form in own.items()})
        return {"type": "object", "properties": properties, "additionalProperties": False}

    tasks = {"anyOf": [*forms(dict[str, TaskSettings], "tasks", texts), *ALWAYS]}
    count = {"anyOf": [{"type": "integer"}, *ALWAYS]}
    stage = {**level(STAGE_LEVEL, name={}, parent={}, tasks=tasks, repeat=count, promote=count), "required": ["name"]}
    axis = {"anyOf": [{"type": ["array", "null"]}, *forms(Range, "sweep", texts)]}
    sweep = {"type": ["object", "null"], "additionalProperties": axis}
    top = level(
        TOP_LEVEL,
        name={},
        stages={"type": "array", "items": stage},
        tasks=tasks,
        sweep=sweep,
        search={"anyOf": [*forms(Search, "search", texts), *ALWAYS]},
        ensemble={},
        ask_after_minutes={"type": ["number", "string", "null"]},
        push_samples={"type": ["boolean", "null"]},
        remote={"type": ["string", "null"]},
    )
    header = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "Stagewise config"}
    return json.dumps({**header, **top, "definitions": shared}, ensure_ascii=False) + "\n"


if __name__ == "__main__":
    (ROOT / "config/schema.json").write_text(schema_text())
