"""Stands in for the source of what a notebook or a calling script has defined, which no file holds as it runs.

The text is Python that is never run. It has a definition for each object: a digest, and the globals that it uses.
"""

import dis
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from types import CodeType, ModuleType
from typing import Any

from stagewise.file_digests import text_digest

_SET_BY_PYTHON = ("__doc__", "__module__", "__dict__", "__weakref__", "__firstlineno__", "_abc_impl", "__slotnames__")
_MAX_DEPTH = 8

_collecting: set[str] = set()  # the globals that were once empty, and so are taken for what training fills


def notebook_definitions(targets: Iterable[str]) -> dict[str, str]:
    """By name, a line for each object of `__main__` that the targets lead to."""
    waiting = [target.split(".")[1] for target in targets if target.startswith("__main__.")]
    variables, lines, assigned = vars(sys.modules["__main__"]), {}, set[str]()
    while waiting:
        name = waiting.pop()
        if name in lines or name not in variables:
            continue
        value, found = variables[name], _Uses()
        if isinstance(value, ModuleType):
            lines[name] = f"import {value.__name__} as {name}"
        elif _is_imported(value):
            lines[name] = f"from {value.__module__} import {value.__qualname__} as {name}"
        else:
            if isinstance(value, list | dict | set) and not value:
                _collecting.add(name)
            digest = "" if name in _collecting else text_digest(repr(_described(value, found, 0)))
            imports = "".join(f"import {module}; " for module in sorted(found.modules))
            lines[name] = f"def {name}(): {imports}return {digest!r}, {', '.join(sorted(found.names))}"
            waiting += [one.partition(".")[0] for one in found.names]
            assigned |= found.assigned
    lines.update({name: f"def {name}(): return" for name in assigned & lines.keys()})  # state, as a counter is
    return lines


class _Uses:
    """What an object's code refers to."""

    def __init__(self) -> None:
        self.names: set[str] = set()  # globals, with their attributes
        self.modules: set[str] = set()
        self.assigned: set[str] = set()


def _is_imported(value: Any) -> bool:
    is_named = (inspect.isclass(value) or inspect.isroutine(value)) and value.__qualname__.isidentifier()
    return is_named and getattr(value, "__module__", None) not in ("__main__", None)


def _described(value: Any, found: _Uses, depth: int) -> object:
    """A plain value that is the same in any session in which the object is."""

    def inner(item: Any) -> object:
        return _described(item, found, depth + 1)

    if value is None or isinstance(value, bool | int | float | complex | str | bytes | PurePath):
        return repr(value)
    if depth > _MAX_DEPTH:
        return type(value).__qualname__
    if _is_imported(value):
        found.modules.add(value.__module__)
        found.names.add(f"{value.__module__}.{value.__qualname__}")
        return value.__qualname__
    if isinstance(value, CodeType):
        return [value.co_varnames, value.co_argcount, [(name, inner(one)) for name, one in _instructions(value, found)]]
    if inspect.isfunction(value):
        cells = [cell.cell_contents for cell in value.__closure__ or () if not inspect.isclass(cell.cell_contents)]
        return [inner(value.__code__), inner(value.__defaults__), inner(value.__kwdefaults__), inner(cells)]
    if inspect.isclass(value):
        members = {name: item for name, item in vars(value).items() if name not in _SET_BY_PYTHON}
        return [inner(value.__bases__), inner(members)]
    if isinstance(value, property | staticmethod | classmethod | functools.partial | functools.cached_property):
        return [inner(getattr(value, name, None)) for name in ("fget", "fset", "__func__", "func", "args", "keywords")]
    if isinstance(value, dict):
        return [(inner(key), inner(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | set | frozenset):
        return sorted(map(repr, map(inner, value))) if isinstance(value, set | frozenset) else list(map(inner, value))
    if hasattr(value, "__array__"):
        return _digest_of_array(value)
    return [inner(type(value)), inner(getattr(value, "__dict__", None))]


def _digest_of_array(value: Any) -> str:
    import numpy as np

    array = np.asarray(value.detach().cpu().double() if hasattr(value, "detach") else value)
    return text_digest(repr(array.tolist()) if array.dtype.hasobject else repr(array.shape).encode() + array.tobytes())


def _instructions(code: CodeType, found: _Uses) -> Iterator[tuple[str, object]]:
    """Without line numbers and the docstring."""
    reference = ""
    for instruction in dis.get_instructions(code):
        name, argument = instruction.opname, instruction.argval
        if reference and name in ("LOAD_ATTR", "LOAD_METHOD"):
            reference += f".{argument}"
        else:
            found.names.update([reference] if reference else ())
            reference = argument if name in ("LOAD_GLOBAL", "LOAD_NAME") else ""
        if name == "STORE_GLOBAL":
            found.assigned.add(argument)
        if name == "IMPORT_NAME" and argument:
            found.modules.add(argument)
            found.names.add(argument)
        if name != "NOP":
            yield name, code.co_consts[instruction.arg or 0] if name == "KW_NAMES" else argument
