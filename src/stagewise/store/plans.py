"""Plans as they were submitted, which later edits do not affect, and the latest run of each config."""

import fcntl
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import yaml
from pydantic import BaseModel, ConfigDict

from stagewise import secret_values
from stagewise.errors import StagewiseError
from stagewise.plan.fingerprints import digest
from stagewise.plan.job_scopes import targets_in, task_scope
from stagewise.plan.stages import Plan
from stagewise.provenance.packages import commit
from stagewise.provenance.reachability import imported_modules
from stagewise.provenance.sources import Sources
from stagewise.provenance.watching import project_path
from stagewise.store import atomic
from stagewise.store.folders import Store
from stagewise.store.records import FORMAT
from stagewise.store.source_archives import save_archive

_Dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def _text(plan: Plan) -> str:
    stored = {"format": FORMAT, **plan.model_dump(by_alias=True)}
    return yaml.dump(stored, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def new_plan_file(store: Store) -> Path:
    """Return a unique path for a run's plan, as the same config may be run with different code."""
    return store.plans / f"{uuid.uuid4().hex[:16]}.yaml"


def store_of(saved_plan: Path) -> Store:
    """Return the store that contains a saved plan, which is the one that its jobs write to."""
    return Store(saved_plan.parents[2])


def save_plan(store: Store, plan: Plan, sources: Sources | None = None, path: Path | None = None) -> Path:
    """Save the plan with a snapshot of the project's source. `sources` holds the files read so far."""
    path = path or new_plan_file(store)
    taken = {
        "snapshot": _take_snapshot(store, plan, sources or Sources()),
        "commit": commit(),
        "has_remote": bool(plan.remote),
        "planned_at": time.time_ns(),
    }
    atomic.write_text(path, _text(_with_fields(plan, taken)))
    return path


def _with_fields(plan: Plan, fields: Mapping[str, object]) -> Plan:
    return Plan(
        **{name: getattr(plan, name) for name in ("name", "remote", "push_samples", "rankings", "choices", "places")},
        stages=[stage.model_copy(update=fields) for stage in plan.stages],
        tasks=[task.model_copy(update=fields) for task in plan.tasks],
        examples=plan.examples and _with_fields(plan.examples, fields),
    )


def _take_snapshot(store: Store, plan: Plan, sources: Sources) -> str | None:
    """Archive the project's source, and any user code outside the project that the plan imports."""
    sources.read_project()
    examples = plan.examples or Plan(name=plan.name, stages=[])
    targets = {target for stage in (*plan.stages, *examples.stages) for target in targets_in(stage.settings.plain())}
    imported_modules(sources.finder({}), targets)
    for task in (*plan.tasks, *examples.tasks):
        reach = task_scope(task).reach(sources)
        imported_modules(reach.find, reach.modules)
    return save_archive(store, sources.texts) if sources.texts else None


def mark_in_use(path: Path) -> BinaryIO:
    """Protect the plan's results from `stagewise clean` for as long as the returned file stays open."""
    file = path.open("rb")
    with suppress(OSError):  # a file system without locks is reported where it matters
        fcntl.flock(file, fcntl.LOCK_SH)
    return file


def is_in_use(path: Path) -> bool:
    with path.open("r+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return True
    return False


def plans_in_use(store: Store) -> list[Path]:
    """The plans of the Snakemake processes that are running."""
    return [path for path in store.plans.glob("*.yaml") if is_in_use(path)]


def load_plan(path: Path) -> Plan:
    stored = yaml.load(path.read_bytes(), Loader=_Loader)
    if stored.pop("format", None) != FORMAT:
        raise StagewiseError(
            f"{path} belongs to a run that a different release of Stagewise started. "
            "When that run has ended, run your command again: its results and checkpoints are kept."
        )
    return Plan.model_validate(stored)


class LatestRun(BaseModel):
    """The contents of a file in runs/."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    files: list[str]
    overrides: list[str]
    folders: list[str]  # the fingerprints of its results


def remember_run(store: Store, files: Sequence[Path], overrides: Sequence[str], plan: Plan) -> None:
    paths, folders = [project_path(str(file)) for file in files], [result.fingerprint for result in plan.results]
    run = LatestRun(files=paths, overrides=list(map(secret_values.hide, overrides)), folders=folders)
    file, text = store.path / "runs" / f"{digest([paths, plan.name])}.json", run.model_dump_json()
    if not file.exists() or file.read_text(encoding="utf-8") != text:
        atomic.write_text(file, text)


def latest_runs(store: Store) -> list[LatestRun]:
    runs = []
    for file in sorted(store.path.glob("runs/*.json")):
        with suppress(OSError, ValueError):
            runs.append(LatestRun.model_validate_json(file.read_bytes()))
    return runs
