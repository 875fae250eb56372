"""Resolves `${a.b}` within one stage's merged settings, or within a task's."""

import itertools
import os
import re
from typing import Any

from stagewise.config.result_references import ResultNames
from stagewise.config.tree import Node, dotted
from stagewise.config.yaml_reader import MAX_DEPTH, MAX_TEXT, MAX_VALUES
from stagewise.errors import did_you_mean

_REFERENCE = re.compile(r"(?P<escaped>\\)?\$\{(?P<name>[^{}]*)(?P<closed>\})?")
_ENVIRONMENT = "oc.env:"
_RESULT = "result:"
_MAX_CHAIN = 4 * MAX_DEPTH

KeyPath = tuple[Any, ...]


class Resolver:
    """Resolves references against one root. OmegaConf's resolver gives errors no line, and expansion no limit."""

    def __init__(self, root: Node, results: ResultNames | None = None) -> None:
        """Without `results`, `${result:...}` is refused."""
        self.root = root
        self.results = results
        self.has_found_results = False
        self.open: list[KeyPath] = []  # the nodes that are being resolved, outermost first
        self.values = 0
        self.characters = 0
        self.length_readers: set[str] = set()  # the dotted keys whose values come from `steps` or `epochs`

    def resolve(self, node: Node, path: KeyPath = ()) -> Node:
        """The node at `path`, with every reference in it replaced."""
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
            return node.with_value(self.value(node, path))
        finally:
            self.open.pop()

    def value(self, node: Node, path: KeyPath) -> Any:
        if isinstance(node.value, dict | list):
            children = {key: self.resolve(child, (*path, key)) for key, child in node.children()}
            return children if isinstance(node.value, dict) else list(children.values())
        if not isinstance(node.value, str) or "${" not in node.value:
            return node.value
        whole = _REFERENCE.fullmatch(node.value)
        if whole and not whole["escaped"]:
            return self.look_up(whole, node, path)
        return _REFERENCE.sub(lambda match: str(self.single_value(match, node, path)), node.value)

    def single_value(self, match: re.Match[str], node: Node, path: KeyPath) -> Any:
        """What a reference within longer text stands for."""
        if match["escaped"]:
            return match[0][1:]
        found = self.look_up(match, node, path)
        if isinstance(found, dict | list):
            raise node.error(f"puts {match[0]}, a list or a mapping, into text. Name one value in it.")
        return found

    def pieces(self, node: Node, path: KeyPath) -> list[str]:
        """A text cut at its references: what was written, then what a reference gives, and so on in turn."""
        pieces = [""]
        position = 0
        for match in _REFERENCE.finditer(node.value):
            pieces[-1] += node.value[position : match.start()]
            position = match.end()
            value = self.single_value(match, node, path)
            if match["escaped"]:
                pieces[-1] += value
            else:
                pieces += [str(value).lower() if isinstance(value, bool) else str(value), ""]
        pieces[-1] += node.value[position:]
        return pieces

    def look_up(self, match: re.Match[str], node: Node, path: KeyPath) -> Any:
        """The value of one reference, which stands in `node`."""
        name = match["name"].strip()
        if not match["closed"] or not name:
            raise node.error("has an empty, nested or unclosed ${. For those characters as text, write \\${.")
        if name.startswith(_ENVIRONMENT):
            return _from_environment(name.removeprefix(_ENVIRONMENT), node)
        if name.startswith(_RESULT):
            if self.results is None:
                raise node.error(f"cannot hold {match[0]}, which is a folder.")
            self.has_found_results = True
            return self.results.find(name.removeprefix(_RESULT).strip(), node).marker
        levels_up = len(name) - len(name.lstrip("."))  # ${.lr} is relative, and ${lr} starts at the root
        found_path = path[:-levels_up] if levels_up else ()
        found = self.root.nearest(*found_path)
        for part in re.findall(r"[^.\[\]]+", name):
            if isinstance(found.value, str):
                found = self.resolve(found, found_path)
            keys = {str(key): key for key, _ in found.children()}
            if part not in keys:
                remedy = did_you_mean(part, keys) or " Set it, or write \\${ for text."
                scope = "at the top level" if path[:1] == ("tasks",) else "for this stage"
                raise node.error(f'refers to {match[0]}, but "{part}" is not set {scope}.{remedy}')
            found = found.nearest(keys[part])
            found_path = (*found_path, keys[part])
        if found_path in (("steps",), ("epochs",)):
            self.note_length_reader()
        return self.resolve(found, found_path).value

    def note_length_reader(self) -> None:
        """Record the innermost key of the section being resolved, also if it reads the length through `vars`."""
        section = self.open[0][0]
        within_section = list(itertools.takewhile(lambda path: path[0] == section, self.open))
        self.length_readers.add(dotted(within_section[-1]))


def _from_environment(reference: str, node: Node) -> str:
    """`reference` is NAME or NAME,default."""
    variable, has_default, default = reference.partition(",")
    if variable not in os.environ and not has_default:
        raise node.error(f"needs the environment variable {variable}, which is not set.")
    return os.environ.get(variable, default.strip())
