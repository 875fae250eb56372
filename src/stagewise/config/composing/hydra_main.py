"""The subprocess that runs Hydra. It reads one JSON request per line of stdin, and writes one answer for each."""

import enum
import importlib
import inspect
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

import hydra
import omegaconf
import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, UnsupportedInterpolationType
from omegaconf.resolvers import oc

from stagewise import secret_values
from stagewise.config.composing.hydra_protocol import Answer, Request, Value
from stagewise.config.composing.inputs import InputRecorder
from stagewise.config.composing.run_values import OUTPUT_FOLDER, marked
from stagewise.config.tree import TARGET, dotted
from stagewise.config.yaml_reader import MAX_DEPTH
from stagewise.nested import tree_leaves


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)  # so that prints in the user's modules cannot corrupt the answers
    sys.path.insert(0, str(Path.cwd()))
    recorder = InputRecorder()
    recorder.start()
    for line in sys.stdin:
        print(_answer(Request.model_validate_json(line), recorder).model_dump_json(), file=answers, flush=True)


def _answer(request: Request, recorder: InputRecorder) -> Answer:
    for module in request.imports:
        try:
            importlib.import_module(module)
        except (Exception, SystemExit) as error:
            return Answer(failure=f"{module}, in imports, cannot be imported: {type(error).__name__}: {error}")
    recorder.is_composing = True
    try:
        answer = _compose(request)
    except Exception as error:
        return Answer(failure=_failure_text(error))
    finally:
        recorder.is_composing = False
    return answer.model_copy(update={"inputs": recorder.inputs([hydra.__file__, omegaconf.__file__])})


def _failure_text(error: BaseException) -> str:
    """Return the error's message with that of its cause, where Hydra often puts the reason."""
    text = str(error).partition("Config search path:")[0].strip() or type(error).__name__
    cause = str(error.__cause__ or "").strip()
    return text if cause.partition("\n")[0] in text else f"{text}\n{cause}"


def _compose(request: Request) -> Answer:
    overrides = list(request.overrides)
    with hydra.initialize_config_dir(str(Path(request.folder).absolute()), job_name=request.name, version_base=None):
        config = hydra.compose(request.name, overrides, return_hydra_config=True)
        locations = _locations(request)
    _describe_run(config)
    written: Any = OmegaConf.to_container(config)
    del written["hydra"]
    parsed = OverridesParser.create().parse_overrides(overrides)
    keys = [(override.package or override.key_or_group).replace("/", ".") for override in parsed]
    return Answer(
        config=Value(kind="mapping", children=[(key, _child(config, key, 0)) for key in written]),
        locations=locations,
        overridden_keys=[key if key.partition(".")[0] in written else None for key in keys],
        interpolations=[text for text in tree_leaves(written) if isinstance(text, str) and "${" in text],
    )


def _describe_run(config: DictConfig) -> None:
    """Set the runtime values and resolvers that Hydra would set when it starts a job."""
    with omegaconf.read_write(config.hydra), omegaconf.open_dict(config.hydra):
        config.hydra.runtime.cwd = "."  # jobs run in the project's folder, wherever that is moved
        config.hydra.runtime.output_dir = OUTPUT_FOLDER
        config.hydra.run.dir = OUTPUT_FOLDER
        config.hydra.sweep.dir = OUTPUT_FOLDER
        config.hydra.mode = RunMode.RUN
        config.hydra.job.id = "0"
        config.hydra.job.num = 0
        config.hydra.job.override_dirname = marked(config.hydra.job.override_dirname)
    now = time.localtime()
    OmegaConf.register_new_resolver("now", lambda pattern: marked(time.strftime(pattern, now)), replace=True)
    OmegaConf.register_new_resolver("secret", _secret, replace=True)
    OmegaConf.register_new_resolver("oc.env", _from_environment, replace=True)
    HydraConfig.instance().set_config(config)


def _secret(variable: str, *default: Any) -> Any:
    """Resolve to a reference, which only a job expands. An unset variable gives its default, which may be null."""
    return default[0] if default and variable not in os.environ else secret_values.reference(variable)


def _from_environment(variable: str, *default: Any) -> Any:
    if secret_values.is_secret_name(variable) and not (default and variable not in os.environ):
        return secret_values.reference(variable)
    return oc.env(variable, *default)


def _child(container: Any, key: Any, depth: int) -> Value:
    """Resolve one entry. A failure is returned as a value, and raised only if something refers to it."""
    if depth > MAX_DEPTH:
        return Value(kind="error", content=f"is nested deeper than the limit of {MAX_DEPTH} levels.")
    try:
        return _value(container[key], depth + 1)
    except MissingMandatoryValue:
        return Value(kind="error", content="is ???. Give it a value in compose.overrides.")
    except Exception as error:
        text = f"cannot be resolved: {str(error).splitlines()[0].rstrip('.')}."
        if isinstance(error, UnsupportedInterpolationType):
            text += " Name the module that registers it in compose.imports."
        return Value(kind="error", content=text)


def _value(value: Any, depth: int) -> Value:
    if isinstance(value, enum.Enum):
        value = {TARGET: _import_name(type(value)), "_args_": [value.value]}
    elif isinstance(value, PurePath):
        value = {TARGET: "pathlib.Path", "_args_": [str(value)]}
    elif inspect.isclass(value) or inspect.isroutine(value):
        value = {TARGET: "pydoc.locate", "_args_": [_import_name(value)]}
    if isinstance(value, DictConfig | dict):
        keys = [(key.name if isinstance(key, enum.Enum) else key, key) for key in value]
        return Value(kind="mapping", children=[(name, _child(value, key, depth)) for name, key in keys])
    if isinstance(value, ListConfig | list | tuple):
        return Value(kind="list", children=[(index, _child(value, index, depth)) for index in range(len(value))])
    if isinstance(value, float):  # includes np.float64
        return Value(kind="scalar", content=float(value))
    if value is None or isinstance(value, bool | int | str):
        return Value(kind="scalar", content=value)
    return Value(kind="error", content=f"is a {type(value).__name__}, which no config can hold. Use {TARGET}.")


def _import_name(value: Any) -> str:
    return f"{value.__module__}.{value.__qualname__}"


def _locations(request: Request) -> dict[str, str]:
    """Map each dotted key to the file and line that set it last, in Hydra's merge order."""
    loader = GlobalHydra.instance().config_loader()
    locations = {}
    for default in loader.compute_defaults_list(request.name, list(request.overrides), RunMode.RUN).defaults:
        file = Path(request.folder, f"{str(default.config_path).removesuffix('.yaml')}.yaml")
        if file.is_file():
            package = tuple(default.package.split(".")) if default.package else ()
            for path, line in _lines(yaml.compose(file.read_bytes()), package):
                locations[dotted(path)] = f"{file}:{line}"
    return locations


def _lines(node: yaml.Node | None, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], int]]:
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            yield (*path, str(key.value)), key.start_mark.line + 1
            yield from _lines(value, (*path, str(key.value)))


if __name__ == "__main__":
    main()
