"""The plan for a config, in the light of the results and checkpoints on this machine."""

from collections.abc import Sequence
from pathlib import Path

from stagewise.config.load import load_config
from stagewise.plan.planner import make_plan
from stagewise.plan.stages import Plan
from stagewise.store.folders import StageFolder


def read_plan(files: Sequence[Path] = (), overrides: Sequence[str] = ()) -> Plan:
    config = load_config(files, overrides)
    return make_plan(config, lambda fingerprint: StageFolder(fingerprint).relied_on(), _locate)


def _locate(source: str) -> str | tuple[Path, list[Path]]:
    from stagewise.weights.sources.locating import open_local, remote

    if where := remote(source):
        return str(where)
    checkpoint = open_local(source)
    return checkpoint.path, checkpoint.files
