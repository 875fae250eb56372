import tomllib
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
OUTSIDE_JOBS = ("rich", "snakemake", "typer")


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_conda_environment_has_all_that_jobs_import_in_the_same_versions(device):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    listed = yaml.safe_load((ROOT / "envs" / f"{device}.yaml").read_text(encoding="utf-8"))["dependencies"]
    found = {line.replace(" ", "").replace("pytorch-cpu", "torch").replace("pytorch-gpu", "torch") for line in listed}
    assert {name for name in project["dependencies"] if not name.startswith(OUTSIDE_JOBS)} - found == set()
