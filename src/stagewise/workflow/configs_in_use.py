"""Finds all configs of the project, and the stored results that they would use. `stagewise clean` keeps those."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from stagewise.config.load import DEFAULT_FILE, load_config
from stagewise.config.names import safe_name
from stagewise.config.yaml_reader import read_file
from stagewise.errors import StagewiseError
from stagewise.plan.stages import Plan
from stagewise.provenance.sources import project_files
from stagewise.store.folders import Store
from stagewise.store.plans import latest_runs
from stagewise.workflow.planning import outlook_for

log = logging.getLogger(__name__)

_LARGEST_CONFIG = 1 << 20


def wanted_by_configs(store: Store) -> tuple[list[Plan], set[str]]:
    """Return the plans of the project's configs, and the names of other folders to keep."""
    runs = [run for run in latest_runs(store) if all(Path(file).exists() for file in run.files)]
    known = {(tuple(run.files), tuple(run.overrides)) for run in runs} | {(tuple(run.files), ()) for run in runs}
    known |= {((str(DEFAULT_FILE),), ())} if DEFAULT_FILE.exists() else set()
    found = {((file,), ()) for file in project_files((".yaml", ".yml")) if _names_in(Path(file))}
    plans: list[Plan] = []
    folders = {folder for run in runs for folder in run.folders}
    for files, overrides in sorted(known | found):
        paths = [Path(file) for file in files]
        try:
            outlook = outlook_for(store, load_config(paths, overrides))
            plans += [outlook.plan, outlook.as_kept]
        except StagewiseError as error:
            folders.update(_kept_by_name(store, paths, error))
    return plans, folders


def _names_in(file: Path) -> set[str]:
    """Return the names of a config's stages and tasks, or an empty set if the file is not a readable config."""
    with suppress(StagewiseError, OSError):
        if file.stat().st_size < _LARGEST_CONFIG and b"stages" in file.read_bytes():
            config = read_file(file, str(file)).plain()
            stages, tasks = (config.get(key) if isinstance(config, dict) else None for key in ("stages", "tasks"))
            names = (
                [stage.get("name") for stage in stages if isinstance(stage, dict)] if isinstance(stages, list) else []
            )
            names += list(tasks) if names and isinstance(tasks, dict) else []
            return {safe_name(str(name)) for name in names if name is not None}
    return set()


def _kept_by_name(store: Store, files: Sequence[Path], error: StagewiseError) -> Iterator[str]:
    """Yield the folders to keep for a config that cannot be planned, for example because a variable is not set."""
    names = {name for file in files for name in _names_in(file)}
    if not names:
        raise StagewiseError(f"Nothing was removed, because the results that this config uses are unknown: {error}")
    stored = {folder.fingerprint: folder.stored_settings() for folder in store.all_folders()}
    owners = {
        name: str(settings.get("stage") or settings.get("task") or "").partition("@")[0]
        for name, settings in stored.items()
    }
    starts = tuple(f"{name}_" for name in names)  # of rounds, and of a stage's own tasks
    if kept := [name for name, owner in owners.items() if owner in names or owner.startswith(starts) or not owner]:
        log.info("%s cannot be planned, so all results with its stage and task names are kept: %s", files[-1], error)
    yield from kept
