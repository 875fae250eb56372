"""Resolves `${a.b}` within one stage's merged settings, or within a task's."""

import itertools
import os
import re
from dataclasses import dataclass
from typing import Any, Protocol

from stagewise import secret_values
from stagewise.config.result_references import ResultNames
from stagewise.config.tree import BASE, Node, dotted, merge
from stagewise.config.yaml_reader import MAX_DEPTH, MAX_TEXT, MAX_VALUES
from stagewise.errors import did_you_mean

_REFERENCE = re.compile(r"(?P<escaped>\\)?\$\{(?P<name>[^{}]*)(?P<closed>\})?")
_ENVIRONMENT = "oc.env:"
_SECRET = "secret:"
_RESULT = "result:"
_RESULTS = "results:"
_COMPOSED = "composed"
_MAX_CHAIN = 4 * MAX_DEPTH

KeyPath = tuple[Any, ...]


@dataclass(frozen=True)
class Unresolved:
    """A value in a composed config that Hydra could not resolve."""

    predicate: str


class Composed(Protocol):
    """The source of `${composed...}` references."""

    def tree(self, asking: Node, key: str) -> Node: ...


class Resolver:
    """Resolves references against one root. Unlike OmegaConf, it reports line numbers and limits expansion."""

    def __init__(self, root: Node, results: ResultNames | None = None, composed: Composed | None = None) -> None:
        """`${result:...}` is an error without `results`, and `${composed...}` is not special without `composed`."""
        self.composed = composed
        self.root = root
        self.results = results
        self.has_found_results = False
        self.open: list[KeyPath] = []  # the nodes that are being resolved, outermost first
        self.values = 0
        self.characters = 0
        self.length_readers: set[str] = set()  # the dotted keys whose values come from the length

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
            value = self.value(node, path)
            return node.with_value(secret_values.withhold_urls(value) if isinstance(value, str) else value)
        finally:
            self.open.pop()

    def value(self, node: Node, path: KeyPath) -> Any:
        if isinstance(node.value, Unresolved):
            raise node.error(node.value.predicate)
        node = self.merged_into_base(node, path)
        if isinstance(node.value, dict | list):
            children = {key: self.resolve(child, (*path, key)) for key, child in node.children()}
            return children if isinstance(node.value, dict) else list(children.values())
        if not isinstance(node.value, str) or "${" not in node.value:
            return node.value
        whole = _REFERENCE.fullmatch(node.value)
        if whole and not whole["escaped"]:
            return self.look_up(whole, node, path)
        return _REFERENCE.sub(lambda match: str(self.single_value(match, node, path)), node.value)

    def merged_into_base(self, node: Node, path: KeyPath) -> Node:
        """Merge a mapping into the composed part under its `<<`. Overridden values need not be resolvable."""
        base = node.child(BASE)
        if base is None:
            return node
        if isinstance(base.value, str) and (match := _REFERENCE.fullmatch(base.value)):
            base, _ = self.find(match, base, path)
        if isinstance(base.value, Unresolved):
            raise base.error(base.value.predicate)
        overrides = node.with_value({key: child for key, child in node.children() if key != BASE})
        return merge(self.merged_into_base(base, path), overrides, path)

    def single_value(self, match: re.Match[str], node: Node, path: KeyPath) -> Any:
        """Return the value of a reference that is embedded in a longer string."""
        if match["escaped"]:
            return match[0][1:]
        found = self.look_up(match, node, path)
        if isinstance(found, dict | list):
            raise node.error(f"puts {match[0]}, a list or a mapping, into text. Name one value in it.")
        return found

    def pieces(self, node: Node, path: KeyPath) -> list[str]:
        """Split a string at its references. Literal text and resolved values alternate, starting with text."""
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
        return [secret_values.withhold_urls(piece) for piece in pieces]

    def look_up(self, match: re.Match[str], node: Node, path: KeyPath) -> Any:
        """Return the value of one reference in `node`."""
        name = match["name"].strip()
        if not match["closed"] or not name:
            raise node.error("has an empty, nested or unclosed ${. For those characters as text, write \\${.")
        if name.startswith(_ENVIRONMENT):
            return _from_environment(name.removeprefix(_ENVIRONMENT), node)
        if name.startswith(_SECRET):
            return _secret(name.removeprefix(_SECRET))
        if name.startswith((_RESULT, _RESULTS)):
            if self.results is None:
                raise node.error(f"cannot hold {match[0]}, which is a folder.")
            self.has_found_results = True
            find = self.results.find if name.startswith(_RESULT) else self.results.find_in_all_variants
            return find(name.partition(":")[2].strip(), node).marker
        found, found_path = self.find(match, node, path)
        if found_path in (("steps",), ("epochs",), ("tokens",)):
            self.note_length_reader()
        return self.resolve(found, found_path).value

    def find(self, match: re.Match[str], node: Node, path: KeyPath) -> tuple[Node, KeyPath]:
        """Return the unresolved node that a key reference names, and its path."""
        name = match["name"].strip()
        parts = re.findall(r"[^.\[\]]+", name)
        levels_up = len(name) - len(name.lstrip("."))  # ${.lr} is relative, and ${lr} starts at the root
        if levels_up:
            parts = [*map(str, path[:-levels_up]), *parts]
        found = self.root
        found_path: KeyPath = ()
        scope = "at the top level" if self.root.child("stages") else "for this stage"
        if parts[:1] == [_COMPOSED] and self.composed:
            found_path, parts, scope = (_COMPOSED,), parts[1:], "in the composed config"
            found = self.composed.tree(node, dotted(parts))
        for part in parts:
            if isinstance(found.value, str | Unresolved):
                found = self.resolve(found, found_path)
            found = self.merged_into_base(found, found_path)
            keys = {str(key): key for key, _ in found.children()}
            if part not in keys:
                remedy = did_you_mean(part, keys) or " Set it, or write \\${ for text."
                raise node.error(f'refers to {match[0]}, but "{part}" is not set {scope}.{remedy}')
            found = found.nearest(keys[part])
            found_path = (*found_path, keys[part])
        return found, found_path

    def note_length_reader(self) -> None:
        """Record the innermost key of the section being resolved, also if it reads the length through `vars`."""
        section = self.open[0][0]
        within_section = list(itertools.takewhile(lambda path: path[0] == section, self.open))
        self.length_readers.add(dotted(within_section[-1]))


def _secret(reference: str) -> str:
    """Return a reference to the secret, which only a job expands."""
    variable, has_default, default = reference.partition(",")
    return secret_values.reference(variable.strip(), default.strip() if has_default else None)


def _from_environment(reference: str, node: Node) -> str:
    """`reference` is NAME or NAME,default."""
    variable, has_default, default = reference.partition(",")
    if secret_values.is_secret_name(variable):
        return _secret(reference)
    if variable not in os.environ and not has_default:
        raise node.error(f"needs the environment variable {variable}, which is not set.")
    return os.environ.get(variable, default.strip())
