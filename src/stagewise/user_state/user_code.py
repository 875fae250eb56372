"""Distinguishes the user's code from libraries, and finds the globals and classes that it refers to."""

import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch.utils.data import Dataset

from stagewise.provenance.watching import is_installed


@functools.cache
def _is_users_file(file: str) -> bool:
    return not is_installed(file)


def is_users(definition: Any) -> bool:
    """Whether a class, a function or a Python module comes from a file of the user's own."""
    if isinstance(definition, FunctionType):
        file = definition.__globals__.get("__file__")
    else:
        module = definition if isinstance(definition, ModuleType) else sys.modules.get(definition.__module__)
        file = getattr(module, "__dict__", {}).get("__file__")
    return isinstance(file, str) and _is_users_file(file)


def package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


@functools.cache
def names_in_code(code: CodeType) -> frozenset[str]:
    nested = (names_in_code(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    texts = (constant for constant in code.co_consts if isinstance(constant, str) and constant.isidentifier())
    return frozenset(code.co_names).union(texts, *nested)


def names_in(function: FunctionType) -> frozenset[str]:
    """Return the globals and attributes that a function refers to, including strings it may pass to `getattr`."""
    return names_in_code(function.__code__)


def methods_of(kind: type) -> Iterator[FunctionType]:
    """The user's functions in a class and its bases, without their decorators."""
    for base in filter(is_users, kind.__mro__):
        for member in vars(base).values():
            if isinstance(member, property):
                candidates: list[Any] = [member.fget, member.fset]
            else:
                candidates = [member.__func__ if isinstance(member, classmethod | staticmethod) else member]
            for candidate in candidates:
                if isinstance(candidate, FunctionType) and isinstance(inner := inspect.unwrap(candidate), FunctionType):
                    yield inner


@dataclass
class Globals:
    """Some of a Python module's variables."""

    namespace: dict[str, Any]
    names: set[str] = field(default_factory=set)


class NamedCode:
    """The user's functions, classes and globals that some definitions refer to, directly or indirectly.

    Globals that only a dataset refers to, such as its cache, are left out unless `in_data` is set.
    """

    def __init__(self, *, in_data: bool) -> None:
        self.in_data = in_data
        self.functions: dict[FunctionType, None] = {}
        self.classes: dict[type, None] = {}
        self.globals: dict[str, Globals] = {}  # by the module's name

    def add(self, definition: type | FunctionType) -> None:
        waiting: list[Any] = [definition]
        while waiting:
            found = waiting.pop()
            if isinstance(found, type) and found not in self.classes and is_users(found):
                if self.in_data or not issubclass(found, Dataset):
                    self.classes[found] = None
                    waiting += [*found.__bases__, *methods_of(found)]
            elif isinstance(found, FunctionType) and found not in self.functions:
                self.functions[found] = None
                waiting.append(vars(found).get("__wrapped__"))
                if is_users(found):
                    waiting += self._look_up(sorted(names_in(found)), found.__globals__, set())

    def _look_up(self, names: Iterable[str], namespace: dict[str, Any], visited: set[int]) -> Iterator[Any]:
        """Record the names that are variables, and yield the classes and functions that the other names refer to."""
        visited.add(id(namespace))
        module = str(namespace.get("__name__"))
        variables = self.globals.setdefault(module, Globals(namespace)).names
        for name in names:
            value = namespace.get(name)
            if isinstance(value, type | FunctionType):
                yield value
            elif not isinstance(value, ModuleType):
                variables.add(name)  # even if undefined so far, as `global` may create it
            elif is_users(value) and id(vars(value)) not in visited:
                yield from self._look_up(names, vars(value), visited)
