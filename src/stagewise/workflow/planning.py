"""The plan for a config, in the light of the results and checkpoints on this machine."""

from collections.abc import Sequence
from pathlib import Path

from stagewise.config.load import load_config
from stagewise.plan.planner import make_plan
from stagewise.plan.stages import Plan
from stagewise.store.folders import Store


def read_plan(store: Store, files: Sequence[Path] = (), overrides: Sequence[str] = ()) -> Plan:
    config = load_config(files, overrides)
    return make_plan(config, lambda fingerprint: store.folder(fingerprint).relied_on(), _locate, store.path)


def _locate(source: str) -> str | tuple[Path, list[Path]]:
    """The address of a remote source; of a local one, its checkpoint and that checkpoint's files."""
    from stagewise.weights.sources.locating import open_local, remote

    if where := remote(source):
        return str(where)
    checkpoint = open_local(source)
    return checkpoint.path, checkpoint.files
