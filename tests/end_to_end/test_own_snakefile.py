"""The workflow within a user's Snakefile, whatever hooks that has."""

import json
from pathlib import Path

import pytest

from harness import config
from running import make_project, snakemake

pytestmark = pytest.mark.slow

HOOKS = """
onstart:
    Path("started").touch()

onsuccess:
    Path("succeeded").touch()
"""
AS_A_MODULE = """
from stagewise.workflow import SNAKEFILE

module stages:
    snakefile: str(SNAKEFILE)

use rule * from stages as my_*
"""


@pytest.mark.parametrize(
    ("form", "arguments"), [("include", ["train_a"]), ("module", ["my_train_a", "--no-hooks"])], ids=str
)
def test_it_trains_beside_the_users_hooks_and_without_any(form, arguments):
    make_project(config(stages=[{"name": "a", "steps": 2}]))
    Path("Snakefile").write_text((AS_A_MODULE if form == "module" else Path("Snakefile").read_text()) + HOOKS)
    snakemake(*arguments)
    assert json.loads(Path("results/toy/a/stage.json").read_text())["state"] == "done"
    assert Path("started").exists() == Path("succeeded").exists() == ("--no-hooks" not in arguments)
    assert list(Path(".snakemake/stagewise").glob("checked-*")) == []
