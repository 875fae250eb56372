"""Plans as they were submitted, so that a job is not affected by later edits of the config."""

import fcntl
import hashlib
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import yaml

from stagewise.plan.stages import Plan
from stagewise.store import atomic
from stagewise.store.folders import Store

_Dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def _text(plan: Plan) -> str:
    return yaml.dump(plan.model_dump(by_alias=True), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def plan_file(store: Store, plan: Plan) -> Path:
    """Where the plan is saved. Its name needs no YAML text, which for a large sweep takes seconds to make."""
    return store.plans / f"{hashlib.sha256(plan.model_dump_json().encode()).hexdigest()[:16]}.yaml"


def store_of(saved_plan: Path) -> Store:
    """The store that a plan's file lies in, and that its jobs so write to."""
    return Store(saved_plan.parents[2])


def save_plan(store: Store, plan: Plan) -> Path:
    path = plan_file(store, plan)
    if not path.exists():
        atomic.write_text(path, _text(plan))
    return path


def mark_in_use(path: Path) -> BinaryIO:
    """Keep `stagewise clean` from all that the plan names, for as long as the returned file stays open."""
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
    return Plan.model_validate(yaml.load(path.read_bytes(), Loader=_Loader))
