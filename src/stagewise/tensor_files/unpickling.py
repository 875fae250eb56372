"""Reads a pickle without importing or calling anything that it names.

Containers and tensors are rebuilt by the functions here. Every other object becomes an `InertObject`, which only keeps
what it is given. This is Python's own unpickler and not the C one, whose opcodes could not be restricted.
"""

import pickle
import struct
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import IO, Any, ClassVar, NamedTuple

from stagewise.tensor_files.stored_tensors import DTYPES, Blob, StoredTensor

MAX_DEPTH = 60
MAX_VALUES = 5_000_000

_STORAGES = {dtype.storage: name for name, dtype in DTYPES.items()}
_NUMBERS = {"f8": "d", "f4": "f", "f2": "e", "i8": "q", "i4": "i", "i2": "h", "i1": "b", "u1": "B", "b1": "?"}


@dataclass(frozen=True)
class Name:
    """A class or function, by name only."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass(eq=False, repr=False)
class InertObject:
    """A placeholder for an object of any class, which keeps the data that the pickle gives it."""

    kind: str
    arguments: Any = ()
    state: Any = None
    entries: dict[Any, Any] = field(default_factory=dict)
    elements: list[Any] = field(default_factory=list)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def extend(self, values: Any) -> None:
        self.elements.extend(values)

    def append(self, value: Any) -> None:
        self.elements.append(value)

    def __repr__(self) -> str:
        return f"<{self.kind}>"


class ModuleEntries(dict[str, Any]):
    """The parameters, buffers and children of a module that was saved whole."""


@dataclass(frozen=True)
class Storage:
    """The bytes behind one or more tensors."""

    blob: Blob
    dtype: str | None


def storage_dtype(kind: Name) -> str | None:
    return _STORAGES.get(kind.name)


def _tensor(storage: Storage, offset: int, shape: Any, stride: Any, *rest: Any) -> StoredTensor | InertObject:
    """Replace torch's `_rebuild_tensor` functions. `rest` holds a dtype in version 3, and may end with flags."""
    dtype = rest[2].name if len(rest) > 2 and isinstance(rest[2], Name) else storage.dtype
    if dtype not in DTYPES:
        return InertObject("tensor of an unknown type")
    flags = rest[-1] if len(rest) > 2 and isinstance(rest[-1], dict) else {}
    flips = tuple(flip for flip in ("conj", "neg") if flags.get(flip))
    tensor = StoredTensor(dtype, tuple(shape), tuple(stride), offset, storage.blob, flips=flips)
    tensor.check()
    return tensor


def _numpy_number(dtype: InertObject, data: Any) -> Any:
    code = _NUMBERS.get(dtype.arguments[0])
    return struct.unpack(f"<{code}", data)[0] if code else InertObject("numpy scalar")


def _collection(kind: Any) -> Callable[..., Any]:
    return lambda items=(): kind(items)


_REBUILDERS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": _collection(OrderedDict),
    "collections.Counter": _collection(Counter),
    "collections.defaultdict": lambda factory=None: {},
    "torch.Size": _collection(tuple),
    "_codecs.encode": lambda text, encoding: str.encode(text, "latin1"),
    **{f"{module}.set": _collection(set) for module in ("builtins", "__builtin__")},
    **{f"numpy.{core}.multiarray.scalar": _numpy_number for core in ("core", "_core")},
    **{f"torch._utils._rebuild_tensor{version}": _tensor for version in ("", "_v2", "_v3")},
    **{f"torch._utils._rebuild_parameter{kind}": lambda tensor, *_: tensor for kind in ("", "_with_state")},
}


def _call(callee: Any, arguments: Any) -> Any:
    """Return a substitute for the result of the pickle's call, without making the call."""
    name = str(callee) if isinstance(callee, Name) else "object"
    if name == "torch._tensor._rebuild_from_type_v2":  # a subclass of Tensor
        return _call(arguments[0], arguments[2])
    if name in ("copyreg._reconstructor", "copy_reg._reconstructor"):
        made = _call(arguments[0], ())
        if isinstance(made, InertObject) and isinstance(arguments[2], dict):
            made.entries = arguments[2]
        return made
    return _REBUILDERS[name](*arguments) if name in _REBUILDERS else InertObject(name, arguments)


class _TupleSize(NamedTuple):
    value: tuple[Any, ...]  # kept, so that no other object gets its id
    depth: int
    values: int  # at any depth


class _Unpickler(pickle._Unpickler):
    """Every opcode that would import or call something is replaced."""

    stack: list[Any]
    tuple_sizes: dict[int, _TupleSize]  # by id, for the tuples that contain tuples
    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)

    def find_class(self, module: str, name: str) -> Name:
        return Name(module, name)

    def _instantiate(self, callee: Any, arguments: Any) -> None:
        self.stack.append(_call(callee, arguments))

    def load_call(self) -> None:
        arguments = self.stack.pop()
        self._instantiate(self.stack.pop(), arguments)

    def load_call_with_keywords(self) -> None:
        self.stack.pop()
        self.load_call()

    def load_state(self) -> None:
        state = self.stack.pop()
        owner = self.stack[-1]
        if isinstance(owner, InertObject):
            owner.state = state

    dispatch[pickle.REDUCE[0]] = dispatch[pickle.NEWOBJ[0]] = load_call
    dispatch[pickle.NEWOBJ_EX[0]] = load_call_with_keywords
    dispatch[pickle.BUILD[0]] = load_state
    dispatch[pickle.BYTEARRAY8[0]] = dispatch[pickle.BINBYTES8[0]]  # BINBYTES8 allocates only what the file holds


def _bounded(load: Callable[[Any], None]) -> Callable[[Any], None]:
    """Wrap a tuple opcode to limit nesting: hashing a very deep or heavily shared tuple crashes or never ends."""

    def load_tuple(unpickler: Any) -> None:
        load(unpickler)
        made = unpickler.stack[-1]
        known = unpickler.tuple_sizes
        inner = [known.get(id(item), _TupleSize(item, 1, len(item))) for item in made if type(item) is tuple]
        if not inner:
            return
        depth = 1 + max(size.depth for size in inner)
        values = len(made) + sum(size.values for size in inner)
        if depth > MAX_DEPTH or values > MAX_VALUES:
            raise ValueError("it is nested beyond the limit")
        known[id(made)] = _TupleSize(made, depth, values)

    return load_tuple


for _opcode in (pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3):
    _Unpickler.dispatch[_opcode[0]] = _bounded(_Unpickler.dispatch[_opcode[0]])
for _opcode in (pickle.EXT1, pickle.EXT2, pickle.EXT4):  # these share a cache with the real unpickler
    del _Unpickler.dispatch[_opcode[0]]


def unpickle(file: IO[bytes], storage: Callable[[Any], Storage] | None = None) -> Any:
    """Read one pickle. `storage` finds the storage that a persistent id names."""
    unpickler = _Unpickler(file, encoding="latin1")
    unpickler.tuple_sizes = {}
    if storage:
        unpickler.persistent_load = storage  # type: ignore[method-assign, assignment]
    return unpickler.load()


class _Simplified(NamedTuple):
    original: Any  # kept, so that no other object gets its id
    result: Any
    values: int  # how many the result holds


def simplified(root: Any) -> Any:
    """Replace placeholders with plain dicts, lists or values where possible, as for a Namespace or a whole module."""
    count = 0
    enclosing: set[int] = set()  # the ids of the objects around the current one
    done: dict[int, _Simplified] = {}

    def visit(value: Any) -> Any:
        nonlocal count
        count += done[id(value)].values if id(value) in done else 1
        if count > MAX_VALUES or len(enclosing) > 4 * MAX_DEPTH:
            raise ValueError("it is nested beyond the limit")
        if not isinstance(value, dict | list | tuple | InertObject):
            return value
        if id(value) in enclosing:
            return InertObject("reference to itself")
        if id(value) not in done:
            enclosing.add(id(value))
            count_before = count
            result = rebuild(value)
            done[id(value)] = _Simplified(value, result, count - count_before + 1)
            enclosing.remove(id(value))
        return done[id(value)].result

    def rebuild(value: Any) -> Any:
        if isinstance(value, InertObject):
            inner = _plain_equivalent(value)
            return value if inner is value else visit(inner)
        if isinstance(value, dict):
            items = {key: visit(item) for key, item in value.items()}
            return type(value)(items) if isinstance(value, Counter | ModuleEntries) else items
        return type(value)(visit(item) for item in value)

    return visit(root)


def _plain_equivalent(value: InertObject) -> Any:
    state = value.state if isinstance(value.state, dict) else {}
    if value.kind.startswith("omegaconf."):
        return state.get("_content", state.get("_val"))
    if value.kind in ("argparse.Namespace", "types.SimpleNamespace"):
        return state
    if value.kind.startswith("pathlib.") and all(isinstance(part, str) for part in value.arguments):
        return "/".join(value.arguments).replace("//", "/")
    if "_parameters" in state and "_modules" in state:
        transient = state.get("_non_persistent_buffers_set", ())
        members = {**state["_parameters"], **state.get("_buffers", {}), **state["_modules"]}
        return ModuleEntries((name, item) for name, item in members.items() if not (item is None or name in transient))
    return value.entries or value.elements or value
