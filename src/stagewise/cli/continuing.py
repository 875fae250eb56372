"""`stagewise continue`: writes a config that continues from a checkpoint."""

import logging
import math
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from stagewise import secret_values
from stagewise.config.config_writing import escaped
from stagewise.config.load import load_config
from stagewise.config.schema.schema_errors import keys_of, validate
from stagewise.config.schema.settings import Settings, Shared
from stagewise.config.sweeps import set_at_key
from stagewise.config.tree import TARGET, Node
from stagewise.config.yaml_reader import read_scalar, read_text
from stagewise.errors import StagewiseError
from stagewise.nested import tree_map
from stagewise.store import atomic
from stagewise.store.folders import Store
from stagewise.weights.formats.weight_entries import raw_entry
from stagewise.weights.sources.fetching import open_source
from stagewise.weights.sources.locating import remote
from stagewise.workflow.files import workflow_options
from stagewise.workflow.planning import read_plan

log = logging.getLogger(__name__)


class _ConfigDumper(yaml.SafeDumper):
    """Quotes the strings that Stagewise's reader would parse as numbers, which are more than for PyYAML."""

    def represent_text(self, text: str) -> yaml.Node:
        style = None if isinstance(read_scalar(text), str) else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", escaped(secret_values.public_urls(text)), style)


_ConfigDumper.add_representer(str, _ConfigDumper.represent_text)


def _text(config: dict[str, Any]) -> str:
    try:
        return yaml.dump(config, Dumper=_ConfigDumper, sort_keys=False, allow_unicode=True, width=120)
    except yaml.YAMLError:
        raise StagewiseError("The checkpoint's config holds objects. Supply one with --configfile.") from None


def set_up(source: str, lengths: dict[str, int | None], overrides: Sequence[str], base: Path | None, out: Path) -> str:
    """Write the config, based on `base` or else on the checkpoint's own. Return the message for the user."""
    length = {key: value for key, value in lengths.items() if value}
    if len(length) != 1:
        raise StagewiseError("Say how much further to train, with either --steps or --epochs.")
    if out.exists():
        raise StagewiseError(f"{out} exists. Remove it, or name another file with --output.")
    checkpoint = open_source(source)
    saved = raw_entry(checkpoint)
    # Resolve links, as a stage's link may soon point to a different file.
    path = source if remote(source) else _relative(checkpoint.path.resolve())
    config = {
        "name": "continued",
        "continue": path,
        **_shared_settings(source, saved, base),
        "stages": [{"name": "continued", **length}],
    }
    config = _with_overrides(config, overrides, out)
    if saved and not base and not any("micro_batch_size" in override for override in overrides):
        _keep_batches(config, saved)
    _write_checked(config, out)
    if secret_values.public_urls(source) != source:
        log.warning("The URL's password and signature are not written. In %s, add them as ${secret:NAME}.", out)
    return _instructions(config, out, checkpoint.step)


def _shared_settings(source: str, saved: dict[str, Any], base: Path | None) -> dict[str, Any]:
    """Return the settings to continue with, without those at their defaults."""
    if base:
        last = load_config([base]).stages[-1]
        settings = last.settings
        if last.refers_to_results or last.has_run_values:  # only a plan knows their folders
            settings = [stage for stage in read_plan(Store(), [base]).stages if stage.name == last.name][-1].settings
        left_out = ["vars", "evaluations"]
    elif saved:
        settings = validate(Settings, read_text(_text(saved["config"]), source))
        left_out = ["vars", "evaluations", "track", "resources"]  # the last two belong to the checkpoint's machine
    else:
        raise StagewiseError(
            f"{source} holds no Stagewise config. Describe its model, data and optimizer in --configfile."
        )
    chosen = settings.model_dump(by_alias=True, exclude_defaults=True)
    return {key: chosen[key] for key in keys_of(Shared) if key in chosen and key not in left_out}


def _with_overrides(config: dict[str, Any], overrides: Sequence[str], out: Path) -> dict[str, Any]:
    tree = read_text(_text(config), str(out))
    for override in overrides:
        key, has_value, text = override.partition("=")
        if not has_value:
            raise StagewiseError(f"--set {override} is not of the form KEY=VALUE.")
        value = read_text(text, "--set", key)
        tree = tree.with_value({**tree.value, key: value}) if key == "name" else set_at_key(tree, key, value)
    return dict(tree_map(_unescaped, tree.plain()))


def _write_checked(config: dict[str, Any], out: Path) -> None:
    """Write the config only if it is valid."""
    with atomic.replacing(out) as temporary:
        temporary.write_text(_text(config), encoding="utf-8")
        try:
            load_config([temporary])
        except StagewiseError as error:
            raise StagewiseError(str(error).replace(temporary.name, out.name)) from None


def _instructions(config: dict[str, Any], out: Path, step: int | None) -> str:
    """List what the config imports before the command to run, as it may come from an untrusted checkpoint."""
    nodes = read_text(_text(config), "").walk()
    targets = sorted({str(node.value) for path, node in nodes if path and _is_target(path, node)})
    command = shlex.join(["snakemake", *workflow_options(), "--cores", "all", "--configfile", str(out)])
    at = f" from step {step}" if step is not None else ""
    listed = "".join(f"  {target}\n" for target in targets)
    return (
        f"Wrote {out}, which continues{at}. Running it imports and calls:\n\n{listed}\n"
        f"If you trust these:\n\n  {command}"
    )


def _is_target(path: tuple[Any, ...], node: Node) -> bool:
    is_short = path[0] in ("model", "data", "loss", "optimizer", "scheduler") and len(path) == 1
    return isinstance(node.value, str) and (path[-1] == TARGET or is_short)


def _unescaped(value: Any) -> Any:
    return value.replace("\\${", "${") if isinstance(value, str) else value


def _relative(path: Path) -> str:
    return f"./{path.relative_to(Path.cwd())}" if path.is_relative_to(Path.cwd()) else str(path)


def _keep_batches(config: dict[str, Any], saved: dict[str, Any]) -> None:
    """Set `micro_batch_size` so that, on fewer processes, a forward pass is no larger than it was."""
    loader, resources = config.setdefault("loader", {}), config.get("resources") or {}
    counts = [resources.get("processes") or resources.get("gpus") or 1, resources.get("nodes") or 1]
    batch_size = loader.get("batch_size") or saved["batch_size"]
    if all(isinstance(number, int) for number in (*counts, batch_size)):
        per_process = batch_size // math.prod(counts)
        before = saved["conditions"]["micro_batch_size"]
        loader["micro_batch_size"] = max(size for size in range(1, before + 1) if per_process % size == 0)
        if loader["micro_batch_size"] == per_process:
            del loader["micro_batch_size"]
