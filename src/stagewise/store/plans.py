"""Plans as they were submitted, so that a job is not affected by later edits of the config."""

import fcntl
import hashlib
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import yaml

from stagewise.plan.stages import Plan
from stagewise.store import atomic
from stagewise.store.folders import STORE

_Dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def _text(plan: Plan) -> str:
    return yaml.dump(plan.model_dump(by_alias=True), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def plan_file(plan: Plan) -> Path:
    """Named without the YAML text, which for a large sweep takes seconds to make."""
    return STORE / "plans" / f"{hashlib.sha256(plan.model_dump_json().encode()).hexdigest()[:16]}.yaml"


def save_plan(plan: Plan) -> Path:
    path = plan_file(plan)
    if not path.exists():
        atomic.write_text(path, _text(plan))
    return path


def mark_in_use(path: Path) -> BinaryIO:
    """For as long as the result stays open, `stagewise clean` keeps all that the plan names."""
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


def load_plan(path: Path) -> Plan:
    return Plan.model_validate(yaml.load(path.read_bytes(), Loader=_Loader))
