"""Finds the definitions that a job can reach, and says how two versions of them differ.

When in doubt, a definition is treated as reached. A root is one of:

    models.Net      a target, or any other dotted name
    models:*        a whole module, such as one imported by a computed name
    models:import   what importing a module runs
    prepare:main    a module or a script that runs as a program
    :test           the hooks of one of Lightning's loops
"""

import builtins
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from stagewise.file_digests import text_digest
from stagewise.provenance.definitions import HOOKS, Definition, ModuleOutline, outline_of

_STATEMENTS = "a top-level statement"
_LOOKS_UP_GLOBALS = ("globals", "eval", "exec")
_LOOKS_UP_MODULES = re.compile(
    r"__import__|sys\.modules.*|importlib\.import_module|pydoc\.locate|pkgutil\.resolve_name|hydra\.utils\..*"
)
_ONLY_WRAPS = re.compile(  # decorators that register nothing
    r"(abc|click|contextlib|dataclasses|enum|fire|functools|hydra|lightning|numba|pytest|pytorch_lightning|triton|typer"
    r"|typing|typing_extensions)\..*|torch\.(no_grad|enable_grad|inference_mode|compile|autocast|(jit|amp|compiler)\..*)"
)
_ONLY_REPORTS = ("logging", "warnings", "print")
_PLOTTING = ("matplotlib", "seaborn")


@dataclass(frozen=True)
class Module:
    """A source file of the user's, under the name by which it is imported."""

    name: str
    path: str
    source: bytes

    @property
    def outline(self) -> ModuleOutline:
        return outline_of(self.source, is_python=not self.path.endswith(".sh"))

    def absolute(self, name: str) -> str:
        """The full name behind a relative import."""
        level = len(name) - len(name.lstrip("."))
        if not level:
            return name
        package = self.name.split(".") + ([""] if self.path.endswith("__init__.py") else [])
        return ".".join(filter(None, [*package[:-level], name[level:]]))


Find = Callable[[str], Module | None]
"""Maps an import name to the user's module, or to None for a library."""


def _prefixes(dotted: str) -> Iterator[str]:
    parts = [dotted] if "/" in dotted else dotted.split(".")
    return (".".join(parts[:length]) for length in range(1, len(parts) + 1))


def imported_modules(find: Find, names: Iterable[str]) -> dict[str, Module]:
    """The modules behind these dotted names, and all that any of their code may import."""
    found: dict[str, Module] = {}
    waiting = list(names)
    while waiting:
        for name in _prefixes(waiting.pop().partition(":")[0]):
            if name not in found and (module := find(name)):
                found[name] = module
                for owner in (module.outline, *module.outline.definitions):
                    waiting += [module.absolute(one) for listed in owner.imports.values() for one in listed]  # type: ignore[attr-defined]
    return found


class Reach:
    """The definitions reachable from `roots`. `known` lists the modules that a computed name could refer to."""

    def __init__(self, find: Find, roots: Iterable[str], known: Iterable[str] = ()) -> None:
        self.find = find
        self.roots = list(roots)
        self.known = list(known)
        self.modules: dict[str, Module] = {}
        self.reached: dict[tuple[str, int], tuple[Module, Definition]] = {}
        self.links: set[tuple[str, str, str]] = set()  # (definition, name used in it, what that resolves to)
        self.mentions: set[str] = set()
        self.drawing_libraries: set[str] = set()
        self.loops: set[str] = set()
        self._waiting: list[tuple[Module, Definition]] = []
        self._whole: dict[str, Module] = {}
        self._taken: set[str] = set()
        for root in self.roots:
            self._enter(root)
        self._follow()
        # The rest is reachable only by a computed name, so adding a definition there is not a change.
        self.named = set(self.reached)
        self._follow(with_whole_modules=True)

    def _enter(self, root: str) -> None:
        name, _, how = root.partition(":")
        if not name:
            self.loops.add(how)
        elif not how:
            self.links.add(("", name, self._absolute(name)))
        elif module := self._import(name):
            if how == "*":
                self._whole[name] = module
            if how == "main":  # what a program prints is its result
                self._add(module, [one for one in module.outline.definitions if one.kind in ("main", "statement")])

    def _add(self, module: Module, definitions: Iterable[Definition]) -> None:
        for definition in definitions:
            if (key := (module.name, id(definition))) not in self.reached:
                self.reached[key] = module, definition
                self._waiting.append((module, definition))

    def _follow(self, *, with_whole_modules: bool = False) -> None:
        while True:
            while self._waiting:
                self._visit(*self._waiting.pop())
            for module in list(self.modules.values()):
                is_whole = with_whole_modules and module.name in self._whole
                definitions = module.outline.definitions
                self._add(module, [one for one in definitions if self._is_used_unnamed(module, one, is_whole)])
            if not self._waiting:
                return

    def _is_used_unnamed(self, module: Module, definition: Definition, is_whole: bool) -> bool:
        if definition.kind == "method":
            owner, _, method = definition.names[0].partition(".")
            is_hook = any(HOOKS[loop].fullmatch(method) for loop in self.loops)
            is_called = is_hook or method in self.mentions or "getattr" in self.mentions
            return is_called and any((module.name, id(one)) in self.reached for one in module.outline.by_name[owner])
        if definition.kind == "statement":  # it may set the style of the job's plots
            return not self.drawing_libraries.isdisjoint(_packages_in(module, definition))
        if definition.has_bases and not self.mentions.isdisjoint(("__subclasses__", "__init_subclass__")):
            return True
        return is_whole and definition.kind == "definition"

    def _import(self, dotted: str) -> Module | None:
        """Reach everything that importing `dotted` runs. Return the innermost user module in that name."""
        last = None
        waiting = [dotted]
        for name in waiting:  # grows during the loop
            for module in filter(None, map(self.find, _prefixes(name))):
                last = module if name is dotted else last
                if module.name not in self.modules:
                    self.modules[module.name] = module
                    waiting += [module.absolute(one) for listed in module.outline.imports.values() for one in listed]
                    self._add(module, [one for one in module.outline.definitions if self._has_effect(module, one)])
        return last

    def _has_effect(self, module: Module, definition: Definition) -> bool:
        if definition.kind == "statement":
            packages = _packages_in(module, definition)
            return not packages or not packages.issubset((*_ONLY_REPORTS, *_PLOTTING))
        return any(not self._only_wraps(module, name) for name in definition.decorators)

    def _only_wraps(self, module: Module, decorator: str) -> bool:
        whole = _spelled_out(module, decorator)
        owner_name, _, name = whole.rpartition(".")
        owner = self.find(owner_name) if owner_name else module
        if owner is None or name not in owner.outline.by_name:
            return bool(_ONLY_WRAPS.fullmatch(whole)) or hasattr(builtins, whole)
        # A user's decorator that refers only to the standard library has nowhere to register anything.
        references = [reference for one in owner.outline.by_name[name] for reference in one.references]
        packages = {_spelled_out(owner, reference).partition(".")[0] for reference in references}
        of_python = {one for one in packages if one in sys.stdlib_module_names or hasattr(builtins, one)}
        return packages == of_python and packages.isdisjoint((*_LOOKS_UP_GLOBALS, "sys", *owner.outline.by_name))

    def _visit(self, module: Module, definition: Definition) -> None:
        if not _packages_in(module, definition).isdisjoint(_PLOTTING):
            self.drawing_libraries.update(_PLOTTING)
        for mention in definition.mentions:
            word, _, subject = mention.partition(" ")
            if not subject or subject not in module.outline.imports:  # `getattr` on a module finds no method
                self.mentions.add(word)
        for listed in definition.imports.values():
            for name in listed:
                self._import(module.absolute(name))
        for reference in definition.references:
            first, dot, rest = reference.partition(".")
            meanings = [self._absolute(module.absolute(one) + dot + rest) for one in definition.imports.get(first, ())]
            meanings += self._in_module(module, reference, set())
            self.links.add((_label(definition), reference, " ".join(meanings)))
            if first in _LOOKS_UP_GLOBALS and not meanings:
                self._take_whole(module.name)
            if any(map(_LOOKS_UP_MODULES.fullmatch, meanings or [reference])):
                self._take_whole("")
        for text in definition.texts:
            dotted = text.replace(":", ".")
            owner = None if "/" in dotted else self.find(dotted.rpartition(".")[0])
            if owner and dotted.rpartition(".")[2] in owner.outline.by_name:
                self._absolute(dotted)

    def _absolute(self, dotted: str, seen: set[tuple[str, str]] | None = None) -> str:
        """Reach what a full name refers to. Return an identity for it that does not depend on where it is defined."""
        module = self._import(dotted)
        rest = dotted[len(module.name) + 1 :] if module else ""
        if module and rest and (meanings := self._in_module(module, rest, seen or set())):
            return " ".join(meanings)
        if not rest.startswith("__") or not module:  # the module itself is used, or has dynamic attributes
            self._take_whole(module.name if module else dotted)
        return dotted

    def _in_module(self, module: Module, reference: str, seen: set[tuple[str, str]]) -> list[str]:
        if (module.name, reference) in seen:
            return []
        seen = seen | {(module.name, reference)}
        first, dot, rest = reference.partition(".")
        definitions = module.outline.by_name.get(first, [])
        self._add(module, definitions)
        meanings = [definition.digest for definition in definitions]
        for name in module.outline.imports.get(first, ()):
            meanings.append(self._absolute(module.absolute(name) + dot + rest, seen))
        for name in map(module.absolute, module.outline.imports.get("*", ())):
            other = self.find(name)
            meanings += self._in_module(other, reference, seen) if other else [f"{name}.{reference}"]
        return meanings

    def _take_whole(self, package: str) -> None:
        """Mark a module and its submodules as wholly reached; all known modules if `package` is empty."""
        if package in self._taken:
            return
        self._taken.add(package)
        for name in (package, *self.known):
            if name and (not package or f"{name}.".startswith(f"{package}.")) and (module := self.find(name)):
                self._import(name)
                self._whole[name] = module
                for bound in module.outline.imports.keys() - {"", "*"}:  # imported names are its attributes too
                    for imported in map(module.absolute, module.outline.imports[bound]):
                        if owner := self.find(imported) or self.find(imported.rpartition(".")[0] or "."):
                            self._whole.setdefault(owner.name, owner)
                for imported in map(module.absolute, module.outline.imports.get("*", ())):
                    self._take_whole(imported)

    def digests(self, keys: Iterable[tuple[str, int]] | None = None) -> dict[tuple[str, str], Module]:
        """Map each definition's (name, digest) to its module. A module's statements are joined in order as one."""
        found: dict[tuple[str, str], Module] = {}
        chosen = set(self.reached if keys is None else keys)
        for module in self.modules.values():
            joined: dict[str, str] = {}
            for definition in module.outline.definitions:
                if (module.name, id(definition)) in chosen:
                    joined[_label(definition)] = joined.get(_label(definition), "") + definition.digest
            found.update(dict.fromkeys(joined.items(), module))
        return found

    def digest(self) -> str:
        return text_digest(repr([sorted(self.digests()), sorted(self.links)]))


def _label(definition: Definition) -> str:
    if definition.kind in ("statement", "main") or not definition.names:
        return _STATEMENTS
    return ", ".join(definition.names)


def _packages_in(module: Module, definition: Definition) -> set[str]:
    return {_spelled_out(module, name).partition(".")[0] for name in definition.references}


def _spelled_out(module: Module, reference: str) -> str:
    """Return the reference with its import alias expanded."""
    first, dot, rest = reference.partition(".")
    return module.absolute(module.outline.imports.get(first, [first])[-1]) + dot + rest


def code_changes(before: Reach, now: Reach) -> list[str]:
    """Describe each definition that differs. Moving one to a different file is not a change."""
    old, new = before.digests(), now.digests()
    still_there = {name for name, _ in new}
    changes = {
        (name, module.path): "changed" if name in still_there else "is no longer used"
        for (name, digest), module in old.items()
        if (name, digest) not in new
    }
    named = now.digests(now.named)
    for (name, digest), module in new.items():
        is_run = (name, digest) in named or (name == _STATEMENTS and module.name in before.modules)
        if (name, digest) not in old and is_run:
            changes.setdefault((name, module.path), "is new")
    if changes:
        in_order = sorted(changes.items(), key=lambda change: change[1] != "changed")
        return [f"{name} in {path} {what}" for (name, path), what in in_order]
    relinked = sorted({(name, reference) for name, reference, _ in before.links - now.links})
    return [f"{reference} in {name or 'the config'} is imported from elsewhere" for name, reference in relinked]
