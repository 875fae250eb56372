"""Tells from the objects' code whether a training step, or the load of a sample, reads an attribute."""

import dis
import inspect
import itertools
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

from stagewise.user_state.user_code import is_users, names_in_code

# These functions copy or show an attribute. None of them reads it during a step.
_NOT_IN_A_STEP = (
    *("__init__", "__post_init__", "__repr__", "__eq__", "extra_repr", "setup", "prepare_data", "configure_optimizers"),
    *("train_dataloader", "val_dataloader", "test_dataloader", "state_dict", "load_state_dict", "shard"),
)


def is_read_in_steps(holder: Any, name: str, objects: Iterable[Any]) -> bool:
    """Whether the methods of these objects, or the functions of their modules, may read `name` of `holder`."""
    # In the methods of an object that has such an attribute of its own, `self.name` does not mean the holder's.
    kinds = {(type(one), one is not holder and name in getattr(one, "__dict__", ())) for one in objects}
    is_copied = any(has_own for _, has_own in kinds)
    for kind, has_own in kinds:
        # Once layers have copied it, other code of a library only checks it.
        only_users = is_copied and not has_own and kind is not type(holder)
        for method, code in _methods(kind, only_users=only_users):
            if _reads(method, code, name, code.co_varnames[0] if has_own and code.co_argcount else None):
                return True
    modules = {sys.modules.get(base.__module__) for kind, _ in kinds for base in kind.__mro__}
    functions = (function for module in modules if module for function in _functions(module))
    return any(_reads(function, code, name, None) for function, code in functions)


def _functions(namespace: Any) -> Iterator[tuple[str, CodeType]]:
    for name, member in list(vars(namespace).items()):
        function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
        if isinstance(function, FunctionType):
            yield name, getattr(inspect.unwrap(function), "__code__", function.__code__)


def _methods(kind: type, *, only_users: bool = False) -> Iterator[tuple[str, CodeType]]:
    """Yield a class's methods. An overridden one counts only if a subclass's method of that name may call it."""
    hidden: set[str] = set()
    for base in filter(is_users, kind.__mro__) if only_users else kind.__mro__:
        for name, code in _functions(base):
            if name not in hidden:
                yield name, code
                if {name, "super"}.isdisjoint(names_in_code(code)):
                    hidden.add(name)


def _reads(function: str, code: CodeType, name: str, other: str | None) -> bool:
    """`other` is a variable whose attribute of that name is a different one."""
    if name not in names_in_code(code):
        return False
    is_stream = function == "__iter__" and bool(code.co_flags & inspect.CO_GENERATOR)
    runs_in_step = function not in (*_NOT_IN_A_STEP, "__iter__")
    instructions = list(dis.get_instructions(code))
    # A stream runs its loops for each sample, and the rest once in a pass.
    loops = [(one.argval, one.offset) for one in instructions if is_stream and "JUMP_BACKWARD" in one.opname]
    for before, instruction in itertools.pairwise(instructions):
        is_run = runs_in_step or any(start <= instruction.offset <= end for start, end in loops)
        value = instruction.argval
        if isinstance(value, CodeType):  # a function that is made here may be called later
            is_lazy = not value.co_name.endswith("comp>") and (function == "__iter__" or value.co_name != "<genexpr>")
            if (is_run or is_lazy) and _reads("", value, name, other):
                return True
        elif is_run and value == name and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST"):
            variable = before.argval[-1] if isinstance(before.argval, tuple) and before.argval else before.argval
            is_of_other = other and variable == other and before.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))
            if instruction.opname == "LOAD_CONST" or not is_of_other:
                return True
    return False


def decides_length(holder: Any, name: str) -> bool:
    """Whether the holder's `__len__` names the attribute."""
    return any(method == "__len__" and name in names_in_code(code) for method, code in _methods(type(holder)))
