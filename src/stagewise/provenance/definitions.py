"""Reads a module's source into its top-level definitions, each with a digest and the names that it refers to.

Nothing is imported or run. Digests ignore comments, docstrings and formatting.
"""

import ast
import functools
import json
import re
import sys
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Literal

from stagewise.file_digests import cached, text_digest

HOOKS = {
    "validation": re.compile(r"validation_step|val_dataloader|on_validation_\w+"),
    "test": re.compile(r"test_step|test_dataloader|on_test_\w+"),
    "predict": re.compile(r"predict_step|predict_dataloader|on_predict_\w+"),
}
"""The methods that Lightning calls only in one of its loops."""

LOOKS_FOR_FILE = ("exists", "is_file", "isfile")

_VERSION = 4  # of the cache's format
_PLOT_METHOD = re.compile(r"_*(plot|show|visuali[sz]e)(_\w+)?")  # no library calls these implicitly
_PURE_CALL = re.compile(
    r"dict|list|tuple|set|frozenset|range|len|int|float|str|bool|sorted|sum|min|max|zip|enumerate|chr|ord|round|object"
    r"|(\w+\.)*(getLogger|compile|Path|TypeVar|NewType|namedtuple|defaultdict|partial|resolve|split|join|format)"
    r"|(math|os\.path)\.\w+"
)
_DRAWS_RANDOM_NUMBERS = re.compile(r".*(rand|seed).*", re.I)
_DOTTED_NAME = re.compile(r"[A-Za-z_]\w*([.:][A-Za-z_]\w*)+")
_FILE_NAME = re.compile(r"[^\s*{}%]+\.[A-Za-z][A-Za-z0-9]{0,10}")
_SHELL_COMMENT = re.compile(rb"(?m)^[ \t]*(#(?!!).*)?\n")  # a whole line; after `<<`, such a line may be data
_LONGEST_NAME = 300
_NAMED = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_IMPORTS = (ast.Import, ast.ImportFrom)

Kind = Literal["definition", "statement", "main", "method"]


@dataclass
class Definition:
    """One top-level statement, or a method that is tracked separately from its class."""

    # A "statement" may have side effects on import. "main" is the `if __name__ == "__main__"` block.
    kind: Kind
    names: list[str]  # that it binds; a method is `Class.method`
    digest: str
    references: list[str]  # to global names, with their attributes: `nn.Linear`
    imports: dict[str, list[str]]  # its own imports: bound name -> the full names imported under it
    mentions: list[str]  # attributes and strings that may name a method, or that look up code or files
    texts: list[str]  # strings that may name a definition or a file
    decorators: list[str]
    has_bases: bool


@dataclass
class ModuleOutline:
    """What a source file defines and imports."""

    definitions: list[Definition] = field(default_factory=list)
    imports: dict[str, list[str]] = field(default_factory=dict)  # as above; "*" and "" bind no single name

    @functools.cached_property
    def by_name(self) -> dict[str, list[Definition]]:
        found: dict[str, list[Definition]] = {}
        for definition in self.definitions:
            for name in definition.names:
                found.setdefault(name, []).append(definition)
        return found


@functools.lru_cache(maxsize=1 << 15)
def outline_of(source: bytes, *, is_python: bool = True) -> ModuleOutline:
    if not is_python:
        return _as_one_statement(source if b"<<" in source else _SHELL_COMMENT.sub(b"", source))
    key = f"outline {_VERSION} {sys.version} {text_digest(source)}"
    stored = json.loads(cached(key, lambda: json.dumps(asdict(_outline(source)))))
    return ModuleOutline([Definition(**fields) for fields in stored["definitions"]], stored["imports"])


def _as_one_statement(source: bytes) -> ModuleOutline:
    return ModuleOutline([Definition("statement", [], text_digest(source), [], {}, [], [], [], False)])


def _outline(source: bytes) -> ModuleOutline:
    try:
        with warnings.catch_warnings(action="ignore"):
            body = _without_docstrings(ast.parse(source)).body
    except (SyntaxError, ValueError):  # code in the middle of an edit
        return _as_one_statement(source)
    outline = ModuleOutline(imports=_imports_in(node for node in _at_import(body) if isinstance(node, _IMPORTS)))
    statements = [statement for statement in body if not isinstance(statement, (*_IMPORTS, ast.Pass))]
    assigned = Counter(name for one in statements if not isinstance(one, _NAMED) for name in _bound_names(one))
    for statement in statements:
        names = _bound_names(statement)
        if isinstance(statement, ast.ClassDef):
            outline.definitions += _take_out_methods(statement)
        kind: Kind = "definition"
        if isinstance(statement, ast.If) and re.fullmatch(r"__name__ == '__main__'", ast.unparse(statement.test)):
            kind = "statement" if statement.orelse else "main"
        elif not _only_defines(statement) or any(assigned[name] > 1 for name in names):  # order matters
            kind = "statement"
        outline.definitions.append(_definition(kind, names, statement))
    return outline


def _without_docstrings(tree: ast.Module) -> ast.Module:
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [
                statement
                for statement in body
                if not isinstance(statement, ast.Pass)
                and not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant))
            ]
        if isinstance(node, ast.Constant):
            node.kind = None
    return tree


def _take_out_methods(node: ast.ClassDef) -> Iterator[Definition]:
    """Remove the methods that only some jobs call from the class, and yield them as separate definitions."""
    for method in list(node.body):
        if isinstance(method, ast.FunctionDef) and _is_optional(method.name) and not method.decorator_list:
            node.body.remove(method)
            yield _definition("method", [f"{node.name}.{method.name}"], method)


def _is_optional(name: str) -> bool:
    return any(pattern.fullmatch(name) for pattern in (*HOOKS.values(), _PLOT_METHOD))


def _at_import(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yield the nodes and their descendants, without entering functions or classes."""
    for node in nodes:
        yield node
        if not isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            yield from _at_import(ast.iter_child_nodes(node))


def _bound_names(statement: ast.AST) -> list[str]:
    names = []
    nodes = list(_at_import([statement]))
    of_loops = {name for node in nodes if isinstance(node, ast.comprehension) for name in ast.walk(node.target)}
    for node in nodes:
        if isinstance(node, _NAMED):
            names.append(node.name)
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load) and node not in of_loops:
            names.append(node.id)
        elif isinstance(node, _IMPORTS):
            names += [name for name in _imports_in([node]) if name.isidentifier()]
    return list(dict.fromkeys(names))


def _only_defines(statement: ast.stmt) -> bool:
    """Whether the statement only binds names, without side effects. Decorators are checked in reachability.py."""
    if isinstance(statement, _NAMED):
        evaluated = statement.body if isinstance(statement, ast.ClassDef) else [statement.args]
        calls = [node for node in _at_import(evaluated) if isinstance(node, ast.Call)]
        has_metaclass = isinstance(statement, ast.ClassDef) and bool(statement.keywords)
        return not has_metaclass and not any(_DRAWS_RANDOM_NUMBERS.fullmatch(ast.unparse(call.func)) for call in calls)
    for node in _at_import([statement]):
        if isinstance(node, ast.Call) and not _PURE_CALL.fullmatch(_called_name(node.func)):
            return False
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            return False
        if isinstance(node, ast.AugAssign | ast.With | ast.Raise) or getattr(node, "decorator_list", None):
            return False
    return True


def _called_name(node: ast.expr) -> str:
    return _dotted(node) or getattr(node, "attr", "")


def _dotted(node: ast.AST) -> str | None:
    if isinstance(node, ast.Attribute):
        return (owner := _dotted(node.value)) and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def _imports_in(nodes: Iterable[ast.AST]) -> dict[str, list[str]]:
    imports: dict[str, list[str]] = {}
    for node in nodes:
        for alias in node.names if isinstance(node, _IMPORTS) else ():
            if isinstance(node, ast.ImportFrom):
                module = "." * node.level + (node.module or "")
                whole = module if alias.name == "*" else f"{module}{'.' if node.module else ''}{alias.name}"
                imports.setdefault(alias.asname or alias.name, []).append(whole)
            elif alias.asname:
                imports.setdefault(alias.asname, []).append(alias.name)
            else:
                first = alias.name.partition(".")[0]
                imports[first] = list(dict.fromkeys([*imports.get(first, ()), first]))
                imports.setdefault("", []).append(alias.name)
    return imports


def _global_references(node: ast.AST, local: frozenset[str]) -> Iterator[str]:
    if dotted := _dotted(node):
        if dotted.partition(".")[0] not in local:
            yield dotted
        return
    body: list[ast.AST] = []
    inner = local
    if isinstance(node, _FUNCTIONS):
        body = [node.body] if isinstance(node, ast.Lambda) else list(node.body)
        nodes = list(_at_import(body))
        bound = {name for statement in body for name in _bound_names(statement)} - _imports_in(nodes).keys()
        bound |= {argument.arg for argument in ast.walk(node.args) if isinstance(argument, ast.arg)}
        inner = (local | bound) - {name for one in nodes if isinstance(one, ast.Global) for name in one.names}
    for child in ast.iter_child_nodes(node):
        yield from _global_references(child, inner if child in body else local)


def _mentions(node: ast.AST) -> Iterator[str]:
    name = getattr(node, "attr", None) or getattr(node, "name", None) or getattr(node, "value", None)
    if isinstance(name, str) and (
        _is_optional(name) or name in ("__subclasses__", "__init_subclass__", *LOOKS_FOR_FILE)
    ):
        yield name
    if isinstance(node, ast.keyword) and node.arg == "metaclass":
        yield "__init_subclass__"
    if isinstance(node, ast.Call) and _dotted(node.func) == "getattr" and len(node.args) > 1:
        owner, wanted = node.args[:2]
        if not isinstance(wanted, ast.Constant) and _may_become_optional(wanted):
            yield f"getattr {(_dotted(owner) or '').partition('.')[0]}"


def _may_become_optional(name: ast.expr) -> bool:
    """Whether a computed name could be a hook or plot method, which f"layer{number}" cannot."""
    start = name.values[0] if isinstance(name, ast.JoinedStr) and name.values else getattr(name, "left", None)
    if not (isinstance(start, ast.Constant) and isinstance(start.value, str)):
        return True
    return start.value.lstrip("_")[:2] in ("", "va", "te", "pr", "on", "pl", "sh", "vi")


def _definition(kind: Kind, names: list[str], statement: ast.stmt) -> Definition:
    nodes = list(ast.walk(statement))
    texts = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    decorators = [one.func if isinstance(one, ast.Call) else one for one in getattr(statement, "decorator_list", ())]
    return Definition(
        kind=kind,
        names=names,
        digest=text_digest(ast.dump(statement))[:16],
        references=sorted(set(_global_references(statement, frozenset()))),
        imports=_imports_in(nodes),
        mentions=sorted({name for node in nodes for name in _mentions(node)}),
        texts=sorted(text for text in texts if is_dotted_name(text) or is_file_name(text)),
        decorators=[_dotted(decorator) or "?" for decorator in decorators],
        has_bases=isinstance(statement, ast.ClassDef) and bool(statement.bases),
    )


def is_dotted_name(text: str) -> bool:
    """Whether the text looks like `models.Net`."""
    return len(text) < _LONGEST_NAME and bool(_DOTTED_NAME.fullmatch(text))


def is_file_name(text: str) -> bool:
    """Whether the text looks like `data/train.h5`."""
    return len(text) < _LONGEST_NAME and bool(_FILE_NAME.fullmatch(text))
