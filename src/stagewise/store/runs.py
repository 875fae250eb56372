"""The latest run of each config, by which `stagewise clean` knows what the project still uses."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from stagewise import secret_values
from stagewise.plan.fingerprints import digest
from stagewise.plan.stages import Plan
from stagewise.provenance.watching import project_path
from stagewise.store import atomic
from stagewise.store.folders import Store


class LatestRun(BaseModel):
    """The contents of a file in runs/."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    files: list[str]
    overrides: list[str]
    folders: list[str]  # of its results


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
