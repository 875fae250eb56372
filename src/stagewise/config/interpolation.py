"""Resolves `${a.b}` within one stage's merged settings."""

import itertools
import os
import re
from typing import Any

from stagewise.config.tree import Node, dotted
from stagewise.config.yaml_reader import MAX_DEPTH, MAX_TEXT, MAX_VALUES
from stagewise.errors import did_you_mean

_REFERENCE = re.compile(r"(?P<escaped>\\)?\$\{(?P<name>[^{}]*)(?P<closed>\})?")
_ENVIRONMENT = "oc.env:"
_MAX_CHAIN = 4 * MAX_DEPTH

Path = tuple[Any, ...]


class Resolver:
    """Own code and not OmegaConf's, because errors need their line and expansion needs a limit."""

    def __init__(self, root: Node) -> None:
        self.root = root
        self.open: list[Path] = []
        self.values = 0
        self.characters = 0
        self.length_readers: set[str] = set()  # the dotted keys whose values come from `steps` or `epochs`

    def resolve(self, node: Node, path: Path = ()) -> Node:
        if path in self.open:
            raise node.error("refers to itself through ${...}. Give it a value.")
        self.values += 1
        self.characters += len(node.value) if isinstance(node.value, str) else 0
        if self.values > MAX_VALUES or self.characters > MAX_TEXT or len(self.open) > _MAX_CHAIN:
            raise node.error(
                f"takes the stage past the limit of {MAX_VALUES:,} values, {MAX_TEXT:,} characters or "
                f"{_MAX_CHAIN} levels, with ${{...}} expanded."
            )
        self.open.append(path)
        try:
            return node.holding(self.value(node, path))
        finally:
            self.open.pop()

    def value(self, node: Node, path: Path) -> Any:
        if isinstance(node.value, dict | list):
            children = {key: self.resolve(child, (*path, key)) for key, child in node.children()}
            return children if isinstance(node.value, dict) else list(children.values())
        if not isinstance(node.value, str) or "${" not in node.value:
            return node.value
        whole = _REFERENCE.fullmatch(node.value)
        if whole and not whole["escaped"]:
            return self.look_up(whole, node, path)

        def as_text(match: re.Match[str]) -> str:
            if match["escaped"]:
                return match[0][1:]
            found = self.look_up(match, node, path)
            if isinstance(found, dict | list):
                raise node.error(f"puts {match[0]}, a list or a mapping, into text. Name one value in it.")
            return str(found)

        return _REFERENCE.sub(as_text, node.value)

    def look_up(self, match: re.Match[str], node: Node, path: Path) -> Any:
        name = match["name"].strip()
        if not match["closed"] or not name:
            raise node.error("has an empty, nested or unclosed ${. For those characters as text, write \\${.")
        if name.startswith(_ENVIRONMENT):
            variable, has_default, default = name.removeprefix(_ENVIRONMENT).partition(",")
            if variable not in os.environ and not has_default:
                raise node.error(f"needs the environment variable {variable}, which is not set.")
            return os.environ.get(variable, default.strip())
        ups = len(name) - len(name.lstrip("."))
        found_path = path[: max(len(path) - ups, 0)] if ups else ()
        found = self.root.nearest(*found_path)
        for part in re.findall(r"[^.\[\]]+", name):
            if isinstance(found.value, str):
                found = self.resolve(found, found_path)
            keys = {str(key): key for key, _ in found.children()}
            if part not in keys:
                raise node.error(
                    f'refers to {match[0]}, but "{part}" is not set for this stage.'
                    + (did_you_mean(part, keys) or " Set it, or write \\${ for text.")
                )
            found, found_path = found.nearest(keys[part]), (*found_path, keys[part])
        if found_path in (("steps",), ("epochs",)):
            within_section = itertools.takewhile(lambda own: own[0] == self.open[0][0], self.open)
            self.length_readers.add(dotted(list(within_section)[-1]))
        return self.resolve(found, found_path).value
