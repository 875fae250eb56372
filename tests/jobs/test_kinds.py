import hashlib
import pkgutil
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import config
from running import BIN, CHECKOUT, ENVIRONMENT, make_project, snakemake
from stagewise.jobs.kinds import KINDS, WHOLE_RUN


@pytest.mark.slow  # it needs the extras
@pytest.mark.parametrize("function", [*(kind.function for kind in KINDS.values()), *WHOLE_RUN.values()])
def test_each_kind_names_a_function(function):
    assert callable(pkgutil.resolve_name(function))


@pytest.mark.slow
def test_the_new_kind_of_rule_in_contributing_takes_one_entry_and_one_function(monkeypatch):
    fork = Path("fork").absolute()
    for folder in ("src", "rules", "scripts", "envs"):
        shutil.copytree(CHECKOUT / folder, fork / folder)
    shutil.copy(CHECKOUT / "Snakefile", fork)
    function, entry = re.findall(r"```python\n(.*?)```", (CHECKOUT / "CONTRIBUTING.md").read_text(), re.DOTALL)
    (fork / "src/stagewise/jobs/checksum.py").write_text(function)
    kinds = fork / "src/stagewise/jobs/kinds.py"
    source = kinds.read_text()
    end_of_table = source.index("\n}\n", source.index("\nKINDS:"))
    kinds.write_text(f"{source[:end_of_table]}\n{entry}{source[end_of_table:]}")
    monkeypatch.setitem(ENVIRONMENT, "PYTHONPATH", str(fork / "src"))

    make_project(config(data={"_target_": "toys.Points", "splits": {"validation": None, "test": None}}))
    assert snakemake().jobs == {"train_a", "convert_a", "checksum_a"}
    model = Path("results/toy/a/model.safetensors").read_bytes()
    assert Path("results/toy/a/model.sha256").read_text().strip() == hashlib.sha256(model).hexdigest()
    assert "checksum" in subprocess.check_output([BIN / "stagewise", "dag"], env=ENVIRONMENT, text=True)
    assert "Nothing to be done" in snakemake().output
