import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import STORE, command, elsewhere, result, run_all
from running import CHECKOUT, ENVIRONMENT, started
from stagewise.workflow.planning import read_plan

pytestmark = pytest.mark.slow


def copy_example():
    left_out = shutil.ignore_patterns("results", "outputs", ".snakemake")
    shutil.copytree(CHECKOUT / "examples/hydra", ".", ignore=left_out, dirs_exist_ok=True)


def test_the_project_runs_by_its_own_script():
    copy_example()
    words = [sys.executable, "train.py", "trainer.max_epochs=3"]
    output = subprocess.run(words, capture_output=True, text=True, check=True, env=ENVIRONMENT).stdout
    assert float(re.search(r"test/accuracy\D+([\d.]+)", output)[1]) > 0.9


def test_the_project_is_verified_and_runs_in_stages_through_a_kill(project, monkeypatch):
    copy_example()
    text = Path("config/config.yaml").read_text()
    assert len(text.splitlines()) <= 25
    assert command("verify").count(": the same") == 9
    second = STORE.folder(read_plan(STORE).stages[1].fingerprint)
    with started("-s", CHECKOUT / "Snakefile", "train_tight") as run:
        run.wait_for(lambda: any(second.checkpoints.glob("*.ckpt")))
    assert second.record().state == "running"
    assert "Warning" not in run.output

    monkeypatch.syspath_prepend(project)
    with_workers = text.replace("imports: [train]", "imports: [train], overrides: [data.num_workers=1]")
    assert "train_loose" not in run_all(with_workers)
    assert second.record().attempts == 2
    assert json.loads(Path("results/spirals/cool/test.json").read_text())["metrics"]["test/accuracy"] > 0.95
    killed = result("results/spirals/cool")
    with elsewhere("uninterrupted"):
        copy_example()
        run_all(text + "recovery: {spike: 6}\n")  # which finds no spike, though the losses come close to zero
        assert result("results/spirals/cool") == killed
