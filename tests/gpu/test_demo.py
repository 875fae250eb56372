import json
import re
import subprocess
from pathlib import Path

import pytest

from harness import load
from running import BIN, CHECKOUT, snakemake

pytestmark = pytest.mark.gpu


def test_the_demo_beats_a_bigram_model_on_a_gpu():
    for name in ("config", "examples"):
        Path(name).symlink_to(CHECKOUT / name)
    snakemake("-s", CHECKOUT / "Snakefile", "--config", "resources={gpus: 1}")
    assert load("results/demo/long")["stagewise"]["conditions"]["device"] == "cuda"
    assert not json.loads(Path("results/demo/long/stage.json").read_text())["made_from"]["nondeterministic"]
    bigram = re.search(r"\d\.\d+", subprocess.check_output([BIN / "python", "-m", "examples.demo.bigram"], text=True))
    assert json.loads(Path("results/demo/long/test.json").read_text())["metrics"]["loss"] < float(bigram[0])
