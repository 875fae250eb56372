"""Plans as they were submitted, so that a job is not affected by later edits of the config."""

import hashlib
from pathlib import Path

import yaml

from stagewise.plan.stages import Plan
from stagewise.store import atomic
from stagewise.store.folders import STORE

_Dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def _text(plan: Plan) -> str:
    return yaml.dump(plan.model_dump(by_alias=True), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def plan_file(plan: Plan) -> Path:
    return STORE / "plans" / f"{hashlib.sha256(_text(plan).encode()).hexdigest()[:16]}.yaml"


def save_plan(plan: Plan) -> Path:
    path = plan_file(plan)
    atomic.write_text(path, _text(plan))
    return path


def load_plan(path: Path) -> Plan:
    return Plan.model_validate(yaml.load(path.read_bytes(), Loader=_Loader))
