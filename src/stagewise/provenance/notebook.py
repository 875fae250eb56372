"""Generates substitute source for definitions in a notebook or calling script, which have no file to track.

The source is Python that is never run. It defines each object by a digest and the globals that the object uses. Objects
imported from the user's modules are described the same way, as they may be older than their files.
"""

import dis
import functools
import inspect
import logging
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath
from types import CodeType, ModuleType
from typing import Any

from stagewise.file_digests import text_digest
from stagewise.provenance.watching import is_installed

_SET_BY_PYTHON = ("__doc__", "__module__", "__dict__", "__weakref__", "__firstlineno__", "_abc_impl", "__slotnames__")
_WRAPPED = ("fget", "fset", "__func__", "__self__", "func", "args", "keywords")
_MAX_DEPTH = 60

Globals = Mapping[str, Any]

_accumulators: set[str] = set()  # globals that were once empty, so training presumably fills them


def notebook_definitions(targets: Iterable[str]) -> dict[str, str]:
    """Return a line of source for each object of `__main__` that the targets reach, by name."""
    main = vars(sys.modules["__main__"])
    waiting = [_look_up(main, target.removeprefix("__main__.")) for target in targets if target.startswith("__main__.")]
    lines, assigned = {}, set[str]()
    while waiting:
        found = waiting.pop()
        if found is None or found[0] in lines:
            continue
        name, value = found
        if isinstance(value, list | dict | set) and not value:
            _accumulators.add(name)
        description = _Description()
        digest = "" if name in _accumulators else description.of(value)
        used = [one for one in description.used if one]
        imports = "".join(f"import {module}; " for module in sorted(description.imports))
        names = sorted({*(one[0] for one in used), *description.imports})
        lines[name] = f"def {name}(): {imports}return {digest!r}, {', '.join(names)}"
        waiting += used
        assigned |= description.assigned
    return lines | {name: f"def {name}(): return" for name in assigned & lines.keys()}  # mutable, like a counter


def _is_users(module: str | None) -> bool:
    variables = getattr(sys.modules.get(module or ""), "__dict__", {})
    file = variables.get("__file__") or next(iter(variables.get("__path__") or ()), None)  # a folder may be a package
    return module == "__main__" or (isinstance(file, str) and not is_installed(file))


def _label(variables: Globals, name: str) -> str:
    module = str(variables.get("__name__"))
    return name if module == "__main__" else f"{module.replace('.', '_')}_{name}"


def _look_up(variables: Globals, reference: str) -> tuple[str, Any] | None:
    """Return a label and the value for the global that a dotted reference names, or None for a builtin."""
    name, _, rest = reference.partition(".")
    if name not in variables:
        return None
    value = variables[name]
    if isinstance(value, ModuleType) and rest and _is_users(value.__name__):
        return _look_up(vars(value), rest)
    return _label(variables, name), value


class _Description:
    """Computes digests of objects that are stable across processes, and collects what their code refers to."""

    def __init__(self) -> None:
        self.used: list[tuple[str, Any] | None] = []
        self.imports: set[str] = set()  # within functions
        self.assigned: set[str] = set()
        self._known: dict[int, tuple[Any, str]] = {}  # by id, an object and its digest
        self._depth = 0

    def of(self, value: Any) -> str:
        if value is None or isinstance(value, bool | int | float | complex | str | bytes | PurePath):
            return repr(value) if self._depth else text_digest(repr(value))
        if id(value) not in self._known:
            self._known[id(value)] = value, type(value).__qualname__  # a placeholder, in case of a cycle
            if self._depth < _MAX_DEPTH:
                self._depth += 1
                self._known[id(value)] = value, text_digest(repr(self._parts(value)))
                self._depth -= 1
        return self._known[id(value)][1]

    def _parts(self, value: Any) -> object:
        is_named = inspect.isclass(value) or inspect.isfunction(value) or inspect.isbuiltin(value)
        if isinstance(value, ModuleType) and _is_users(value.__name__):
            return self.of({name: item for name, item in vars(value).items() if not name.startswith("__")})
        if isinstance(value, ModuleType | logging.Logger):
            return getattr(value, "__name__", "")
        if is_named and not _is_users(value.__module__):
            return value.__module__, value.__qualname__
        if inspect.isfunction(value):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            arguments = self.of([value.__defaults__, value.__kwdefaults__, cells])
            return self._code(value.__code__, value.__globals__), arguments
        if inspect.isclass(value):
            members = {name: item for name, item in vars(value).items() if name not in _SET_BY_PYTHON}
            return self.of([value.__bases__, members])
        if isinstance(value, property | staticmethod | classmethod | functools.partial) or inspect.ismethod(value):
            return self.of([getattr(value, name, None) for name in _WRAPPED])
        if isinstance(value, dict):
            return [(self.of(key), self.of(item)) for key, item in value.items()]
        if isinstance(value, set | frozenset):
            return sorted(map(self.of, value))
        if isinstance(value, list | tuple):
            return list(map(self.of, value))
        if hasattr(value, "__array__"):
            return _digest_of_array(value)
        has_plain_text = not hasattr(value, "__dict__") and " at 0x" not in repr(value)  # such as a range or a dtype
        return repr(value) if has_plain_text else self.of([type(value), getattr(value, "__dict__", None)])

    def _code(self, code: CodeType, variables: Globals) -> object:
        """Describe a code object, ignoring line numbers and the docstring."""
        return code.co_varnames, code.co_argcount, list(self._instructions(code, variables))

    def _instructions(self, code: CodeType, variables: Globals) -> Iterator[tuple[str, object]]:
        reference = ""
        for instruction in dis.get_instructions(code):
            name, argument = instruction.opname, instruction.argval
            if reference and name in ("LOAD_ATTR", "LOAD_METHOD"):
                reference += f".{argument}"
            else:
                self.used += [_look_up(variables, reference)] if reference else []
                reference = argument if name in ("LOAD_GLOBAL", "LOAD_NAME") else ""
            if name == "STORE_GLOBAL":
                self.assigned.add(_label(variables, argument))
            if name == "IMPORT_NAME" and argument:
                self.imports.add(argument)
            if name == "KW_NAMES":
                argument = code.co_consts[instruction.arg or 0]
            if name != "NOP":
                yield name, self._code(argument, variables) if isinstance(argument, CodeType) else self.of(argument)


def _digest_of_array(value: Any) -> str:
    import numpy as np

    array = np.asarray(value.detach().cpu().double() if hasattr(value, "detach") else value)
    return text_digest(repr(array.tolist()) if array.dtype.hasobject else repr(array.shape).encode() + array.tobytes())
