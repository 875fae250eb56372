"""Spares Snakemake work that it repeats for each rule. A sweep has thousands, where a plain Snakefile has a few."""

import re
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from snakemake import common, rules
from snakemake.io import _IOFile

_MATCH_WITHOUT_WILDCARDS = re.match("", "")
_signature_of = common.get_function_params
_match_pattern = _IOFile.match
_parameters: dict[CodeType, Any] = {}


def _parameters_of(function: Callable[..., Any]) -> Any:
    """Functions that one `def` has made have the same parameters, unless something was set on them."""
    if not isinstance(function, FunctionType) or vars(function):
        return _signature_of(function)
    if function.__code__ not in _parameters:
        _parameters[function.__code__] = _signature_of(function)
    return _parameters[function.__code__]


def _match(output: Any, target: str) -> Any:
    """A path without wildcards needs no regular expression of its own."""
    if "{" in output.file:
        return _match_pattern(output, target)
    return _MATCH_WITHOUT_WILDCARDS if str(output.file) == str(target) else None


def take_shortcuts() -> None:
    common.get_function_params = rules.get_function_params = _parameters_of
    _IOFile.match = _match
