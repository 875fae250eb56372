"""Builds the objects that `_target_` names, and checks their arguments without building them."""

import functools
import importlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig, OmegaConf

from stagewise import secret_values
from stagewise.config.hub_repositories import with_pinned_folder
from stagewise.config.tree import TARGET
from stagewise.errors import ConfigError, did_you_mean
from stagewise.nested import children, tree_map

_SPECIAL = (TARGET, "_partial_", "_args_", "_recursive_", "_convert_")
_CONVERSIONS = ("none", "partial", "object", "all")
_LANGUAGE_EXTRA = ("datasets", "peft", "transformers")
_BOOLEAN_WORDS = ("yes", "no", "on", "off", "true", "false")
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@dataclass(frozen=True)
class SettingProblem:
    """An invalid setting: its key path, and the text that follows the setting's name in the error message."""

    path: tuple[Any, ...]
    predicate: str


def locate(target: str) -> Callable[..., Any]:
    """Import a class or function by its dotted name."""
    first, *rest = target.split(".")
    try:
        found: Any = importlib.import_module(first)
        for name in rest:
            try:
                found = getattr(found, name)
            except AttributeError:
                found = _submodule(found, name, target)
    except ConfigError:
        raise
    except Exception as error:
        hint = ""
        if isinstance(error, ModuleNotFoundError) and error.name == first == "sklearn":
            hint = " In your clone, run: pip install '.[tables]'"
        elif isinstance(error, ModuleNotFoundError) and error.name == first and first in _LANGUAGE_EXTRA:
            hint = " In your clone, run: pip install '.[language]'"
        elif isinstance(error, ModuleNotFoundError) and error.name == first:
            hint = " Modules are looked for in the working directory and among the installed packages."
        raise ConfigError(f"{target} cannot be imported: {type(error).__name__}: {error}.{hint}") from None
    if not callable(found):
        raise ConfigError(f"{target} is not a class or function.")
    return found  # type: ignore[no-any-return]


def _submodule(parent: Any, name: str, target: str) -> Any:
    full_name = f"{getattr(parent, '__name__', '')}.{name}"
    try:
        if hasattr(parent, "__path__"):
            return importlib.import_module(full_name)
    except ModuleNotFoundError as error:
        if error.name != full_name:
            raise
    owner = full_name.rpartition(".")[0]
    raise ConfigError(f'{target} cannot be imported: {owner} has no "{name}".{did_you_mean(name, dir(parent))}')


def build(spec: Mapping[str, Any], *first: Any, offered: Mapping[str, Any] | None = None) -> Any:
    """Call the target. Each of `offered` is passed too, if the target has that parameter and the spec omits it."""
    spec = with_pinned_folder(spec)
    target = locate(spec[TARGET])
    offered = offered or {}
    recursive = spec.get("_recursive_", True)
    conversion = spec.get("_convert_") or "none"
    arguments = {name: value for name, value in offered.items() if takes(target, name)}
    for name, value in spec.items():
        if name not in _SPECIAL:
            arguments[name] = _argument(value, offered, recursive, conversion)
    positional = [*first, *(_argument(value, offered, recursive, conversion) for value in spec.get("_args_", ()))]
    if spec.get("_partial_"):
        return functools.partial(target, *positional, **arguments)
    return target(*positional, **arguments)


def with_offered_arguments(value: Any, offered: Mapping[str, Any]) -> Any:
    """Return the spec with the arguments that `build` would take from `offered` added."""
    if isinstance(value, list):
        return [with_offered_arguments(item, offered) for item in value]
    if not isinstance(value, dict):
        return value
    taken = {name: item for name, item in offered.items() if TARGET in value and takes(locate(value[TARGET]), name)}
    return {**taken, **{key: with_offered_arguments(item, offered) for key, item in value.items()}}


def build_callable(spec: Mapping[str, Any]) -> Any:
    """Build a loss, metric or collate function. A function with missing arguments becomes a partial."""
    return build({**spec, "_partial_": True} if _awaits_arguments(spec) else spec)


def takes(target: Callable[..., Any], name: str) -> bool:
    """Whether the target names the parameter, or passes `**kwargs` on to a base class that does."""
    layers = [target]
    if isinstance(target, type):
        layers = [base.__init__ for base in target.__mro__]  # type: ignore[misc]
    for layer in layers:
        parameters = _parameters(layer) or {}
        if name in parameters:
            return True
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            return False
    return False


def _argument(value: Any, offered: Mapping[str, Any], recursive: bool, conversion: str) -> Any:
    """Convert an argument for the target: build nested specs, and turn mappings into DictConfigs if possible."""
    if isinstance(value, list):
        return [_argument(item, offered, recursive, conversion) for item in value]
    if not isinstance(value, dict):
        return secret_values.reveal(value) if isinstance(value, str) else value
    if recursive and TARGET in value:
        return build({"_convert_": conversion, **value}, offered=offered)
    config = DictConfig({}, flags={"allow_objects": True})
    objects = {key: _argument(item, offered, recursive, conversion) for key, item in value.items()}
    if conversion != "none" or any(_is_unfit_for_omegaconf(item) for item in objects.values()):
        return objects
    for key, item in objects.items():
        config[key] = tree_map(_escaped, item)
    return config


def _is_unfit_for_omegaconf(value: Any) -> bool:
    """Whether a DictConfig would mangle the value: it unpacks dataclasses and rejects list and dict subclasses."""
    if type(value) is list:
        return any(_is_unfit_for_omegaconf(item) for item in value)
    return not OmegaConf.is_config(value) and (
        hasattr(value, "__dataclass_fields__") or isinstance(value, list | dict | tuple)
    )


def _escaped(value: Any) -> Any:
    """Escape `${` for OmegaConf. References are already resolved, so any that remains is literal text."""
    return value.replace("${", "\\${") if isinstance(value, str) else value


def _parameters(target: Callable[..., Any]) -> Mapping[str, inspect.Parameter] | None:
    try:
        return inspect.signature(target).parameters
    except (TypeError, ValueError):
        return None


def _missing(spec: Mapping[str, Any], supplied: int, offered: tuple[str, ...]) -> list[str]:
    """Return the names of the target's required parameters that have no value."""
    parameters = list((_parameters(locate(spec[TARGET])) or {}).values())
    return [
        parameter.name
        for parameter in parameters[supplied + len(spec.get("_args_", ())) :]
        if parameter.default is parameter.empty
        and parameter.kind not in _VARIADIC
        and parameter.name not in (*spec, *offered)
    ]


def _awaits_arguments(spec: Mapping[str, Any]) -> bool:
    return not isinstance(locate(spec[TARGET]), type) and bool(_missing(spec, 0, ()))


def problems(
    spec: Mapping[str, Any], *, supplied: int = 0, offered: tuple[str, ...] = (), is_callable: bool = False
) -> Iterator[SettingProblem]:
    """Yield the reasons why `build` would fail. `supplied` is the number of leading positional arguments."""
    try:
        target = locate(str(spec[TARGET]))
    except ConfigError as error:
        yield SettingProblem((TARGET,), f"is wrong: {error}")
        return
    if spec.get("_convert_") not in (None, *_CONVERSIONS):
        yield SettingProblem(("_convert_",), f"must be one of {', '.join(_CONVERSIONS)}.")
    parameters = _parameters(target)
    arguments = {name: value for name, value in spec.items() if name not in _SPECIAL}
    if parameters is not None:
        open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        names = [name for name, parameter in parameters.items() if parameter.kind not in _VARIADIC][supplied:]
        for name, value in arguments.items():
            if name not in names and not open_ended:
                remedy = did_you_mean(name, names) or f" It takes: {', '.join(names) or 'nothing'}."
                yield SettingProblem((name,), f"is not an argument of {spec[TARGET]}.{remedy}")
            elif name in names and _is_mistaken_boolean(parameters[name], value):
                yield SettingProblem(
                    (name,), f'is the text "{value}", which Python treats as true. Write true or false.'
                )
        if not (spec.get("_partial_") or (is_callable and _awaits_arguments(spec))):
            for name in _missing(spec, supplied, offered):
                yield SettingProblem((), f'lacks "{name}", which {spec[TARGET]} needs.')
    if spec.get("_recursive_", True):
        for path, inner in _nested({**arguments, "_args_": spec.get("_args_", [])}, ()):
            for problem in problems(inner, offered=offered):
                yield SettingProblem((*path, *problem.path), problem.predicate)


def _is_mistaken_boolean(parameter: inspect.Parameter, value: Any) -> bool:
    expects_boolean = isinstance(parameter.default, bool) or parameter.annotation in (bool, "bool")
    return expects_boolean and isinstance(value, str) and value.lower() in _BOOLEAN_WORDS


def _nested(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    """The specs within a value, each with its path."""
    if isinstance(value, dict) and TARGET in value:
        yield path, value
    elif isinstance(value, dict | list):
        for key, item in children(value):
            yield from _nested(item, (*path, key))
