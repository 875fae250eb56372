"""Builds the `${composed}` tree from the `compose` sections of a stage and its ancestors."""

import hashlib
import importlib.util
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from stagewise import secret_values
from stagewise.config.composing.hydra_protocol import Answer, Request, Value
from stagewise.config.composing.inputs import are_unchanged
from stagewise.config.interpolation import Resolver, Unresolved
from stagewise.config.schema.schema_errors import keys_of, refuse_unknown_keys, validate
from stagewise.config.schema.sections import Compose
from stagewise.config.tree import Node, dotted
from stagewise.runtime import hash_seeds

_CACHE = Path(".snakemake/stagewise/composed")
_VERSION = 2  # of the cache's format
_VARIABLE = re.compile(r"(?<!\\)\$\{vars\.[^{}]*\}")  # any other ${...} in an override is Hydra's


class Composer:
    """Runs Hydra in subprocesses and caches its answers. Call `close` to end the subprocesses."""

    def __init__(self) -> None:
        self.answers: dict[Request, Answer] = {}
        self.processes: dict[tuple[str, ...], subprocess.Popen[str]] = {}  # keyed by `compose.imports`

    def answer(self, request: Request) -> Answer:
        if request not in self.answers:
            self.answers[request] = _cached(request) or self._compose(request)
        return self.answers[request]

    def _compose(self, request: Request) -> Answer:
        if importlib.util.find_spec("hydra") is None:
            return Answer(failure="Hydra is not installed. In your clone, run: pip install '.[hydra]'")
        if request.imports not in self.processes:
            self.processes[request.imports] = _start_hydra()
        process = self.processes[request.imports]
        assert process.stdin is not None
        assert process.stdout is not None
        with suppress(BrokenPipeError):
            print(request.model_dump_json(), file=process.stdin, flush=True)
        line = process.stdout.readline()
        if not line:
            return Answer(failure=f"The process that runs Hydra has ended with status {process.wait()}.")
        answer = Answer.model_validate_json(line)
        if answer.inputs and secret_values.public_urls(line) == line:
            with suppress(OSError):  # the project may be read-only
                _CACHE.mkdir(parents=True, exist_ok=True)
                _cache_file(request).write_text(line, encoding="utf-8")
        return answer

    def close(self) -> None:
        for process in self.processes.values():
            process.kill()
            with suppress(BrokenPipeError):
                process.communicate()
        self.processes.clear()


def _start_hydra() -> "subprocess.Popen[str]":
    return subprocess.Popen(
        [sys.executable, "-P", "-X", "utf8", "-m", "stagewise.config.composing.hydra_main"],
        env={**os.environ, hash_seeds.VARIABLE: "0"},  # a resolver may iterate over a set
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        encoding="utf-8",
    )


def _cache_file(request: Request) -> Path:
    asked = f"{_VERSION} {Path.cwd()} {sys.executable} {request.model_dump_json()}"
    return _CACHE / f"{hashlib.sha256(asked.encode()).hexdigest()[:16]}.json"


def _cached(request: Request) -> Answer | None:
    try:
        answer = Answer.model_validate_json(_cache_file(request).read_bytes())
    except (OSError, ValueError):  # it is missing, or half written
        return None
    return answer if answer.inputs and are_unchanged(answer.inputs) else None


def compose_sections(*levels: Node) -> list[Node]:
    """Validate and return the `compose` section of each level that has one."""
    sections = [section for level in levels if (section := level.child("compose")) and section.value is not None]
    for section in sections:
        if isinstance(section.value, dict):
            refuse_unknown_keys(section, keys_of(Compose))
        validate(Compose, section)
    return sections


class Compositions:
    """All Hydra compositions of one config."""

    def __init__(self, composer: Composer) -> None:
        self.composer = composer
        self.all: list[Composition] = []

    def of(self, sections: Sequence[Node], scope: Node) -> "Composition":
        """Add a composition. `scope` holds the `vars` that its overrides may refer to."""
        self.all.append(Composition(self.composer, sections, scope))
        return self.all[-1]

    def unused_overrides(self) -> list[str]:
        """Return a warning for each override that affects no stage or task."""
        is_effective: dict[str, bool] = {}
        for composition in self.all:
            for node, has_effect in composition.effects():
                warning = (
                    f'{node} is "{node.value}", which has no effect: nothing refers to that part of ${{composed}}. '
                    "Refer to it, or use Stagewise's own key."
                )
                is_effective[warning] = is_effective.get(warning, False) or has_effect
        return [warning for warning, has_effect in is_effective.items() if not has_effect]


class Composition:
    """The Hydra config of one stage or task, composed when it is first referred to."""

    def __init__(self, composer: Composer, sections: Sequence[Node], scope: Node) -> None:
        self.composer = composer
        self.sections = sections
        self.resolver = Resolver(scope)
        self.overrides = self._listed("overrides")
        self.referred: set[str] = set()  # dotted keys
        self._answer: Answer | None = None
        self._tree: Node | None = None

    def tree(self, asking: Node, key: str) -> Node:
        """Return the whole composed config, and record that the node `asking` refers to `key` in it."""
        self.referred.add(key)
        if self._tree is None:
            request = self._request(asking)
            self._answer = answer = self.composer.answer(request)
            if answer.config is None:
                raise self.sections[-1].error(f"fails for {Path(request.folder, request.name)}: {answer.failure}")
            locations = dict(answer.locations)
            for node, overridden in zip(self.overrides, answer.overridden_keys, strict=True):
                is_group = any(other.startswith(f"{overridden}.") for other in answer.locations)
                if overridden and not is_group:
                    locations[overridden] = node.location
            self._tree = _node(answer.config, (), self.sections[-1].location, locations)
        return self._tree

    def effects(self) -> list[tuple[Node, bool]]:
        """Return each override, and whether it may affect a key that was referred to."""
        if self._answer is None:
            return [(node, False) for node in self.overrides]
        texts = self._answer.interpolations
        return [
            (node, key is None or self._is_referred(key) or any(_mentions(text, key) for text in texts))
            for node, key in zip(self.overrides, self._answer.overridden_keys, strict=True)
        ]

    def _is_referred(self, key: str) -> bool:
        return any(not other or _overlap(key, other) for other in self.referred)

    def _request(self, asking: Node) -> Request:
        folder, name = self._listed("folder"), self._listed("name")
        if not folder:
            raise asking.error("refers to ${composed}, which needs the config tree: add compose: {folder: configs}.")
        path = str(self._resolved(folder[-1]))
        if not Path(path).is_dir():
            raise folder[-1].error(f'is "{path}", which is not a folder. Paths are relative to the working directory.')
        return Request(
            folder=path,
            name=str(self._resolved(name[-1])).removesuffix(".yaml") if name else "config",
            overrides=tuple(self._with_variables(node) for node in self.overrides),
            imports=tuple(dict.fromkeys(node.value for node in self._listed("imports"))),
        )

    def _listed(self, key: str) -> list[Node]:
        """Return the entries under `key` in all sections, in order."""
        nodes = [node for section in self.sections if (node := section.child(key)) and node.value is not None]
        return [entry for node in nodes for entry in (node.value if isinstance(node.value, list) else [node])]

    def _resolved(self, node: Node) -> Any:
        return self.resolver.resolve(node, ("compose",)).plain()

    def _with_variables(self, override: Node) -> str:
        return _VARIABLE.sub(lambda match: _as_override(self._resolved(override.with_value(match[0]))), override.value)


def _as_override(value: Any) -> str:
    """Format a value in Hydra's override grammar."""
    if isinstance(value, list):
        return f"[{','.join(map(_as_override, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_as_override(item)}" for key, item in value.items()) + "}"
    return "null" if value is None else str(value)


def _overlap(key: str, other: str) -> bool:
    """Whether the dotted keys are equal, or one is nested in the other."""
    return f"{key}.".startswith(f"{other}.") or f"{other}.".startswith(f"{key}.")


def _mentions(text: str, key: str) -> bool:
    """Whether an interpolation in the text may read the key."""
    names = re.findall(r"\$\{(?:oc\.[\w.]+:)?\s*([\w.]+)", text)
    return any(name.lstrip(".") in key.split(".") if name.startswith(".") else _overlap(key, name) for name in names)


def _node(value: Value, path: tuple[Any, ...], location: str, locations: dict[str, str]) -> Node:
    key = dotted(path)
    location = locations.get(key, location)
    children = {name: _node(child, (*path, name), location, locations) for name, child in value.children}
    if value.kind == "mapping":
        return Node(children, location, key)
    if value.kind == "list":
        return Node(list(children.values()), location, key)
    if value.kind == "error":
        return Node(Unresolved(value.content), location, key)
    return Node(value.content.replace("${", "\\${") if isinstance(value.content, str) else value.content, location, key)
