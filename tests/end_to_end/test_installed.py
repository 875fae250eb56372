import json
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from running import CHECKOUT, ENVIRONMENT, snakemake
from stagewise.forking.client import ADDRESS

pytestmark = pytest.mark.slow


def run(*command, cwd="."):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, env=ENVIRONMENT)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_of_checkout():
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT).splitlines():
        if (CHECKOUT / name).exists():
            Path("source", name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, Path("source", name))
    return Path("source").absolute()


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_package_writes_a_project_that_runs(origin, monkeypatch):
    monkeypatch.delitem(ENVIRONMENT, ADDRESS)  # the tests' fork server is of another environment
    source = copy_of_checkout()
    # The new environment borrows this one's dependencies, but not its editable Stagewise.
    venv.create("environment", symlinks=True)
    (packages,) = Path("environment").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python = Path("environment/bin/python").absolute()
    if origin == "wheel":
        run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", cwd=source)
        (package,) = source.glob("dist/*.whl")
    else:
        for words in ("init", "add --all", "-c user.name=test -c user.email=test@example.org commit --message test"):
            run("git", *words.split(), cwd=source)
        package = f"git+{source.as_uri()}"
    run(
        python, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed", package
    )
    shutil.rmtree(source)
    run(python.with_name("stagewise"), "init", "my project")
    assert str(packages.absolute()) in run(python, "-c", "import stagewise.workflow as w; print(w.SNAKEFILE)")
    if origin == "git":  # the same files as the wheel's
        assert "test_large" in run(python, "-m", "snakemake", "-n", cwd="my project")
        return
    run(python, "-m", "snakemake", "--cores", "2", cwd="my project")
    assert json.loads(Path("my project/results/shapes/large/test.json").read_text())["metrics"]["accuracy"] > 0.9


def test_the_demo_beats_a_bigram_model_and_then_has_nothing_to_do(monkeypatch):
    monkeypatch.chdir(copy_of_checkout())
    output = snakemake().output
    assert "Results are in results/demo/" in output
    assert "warning" not in output.lower()
    bigram = float(re.search(r"\d\.\d+", run(sys.executable, "-m", "examples.demo.bigram"))[0])
    assert json.loads(Path("results/demo/long/test.json").read_text())["metrics"]["loss"] < bigram
    assert "Nothing to be done" in snakemake().output
