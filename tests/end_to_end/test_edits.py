"""Edits under the real Snakemake, `stagewise run` and a notebook."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from pytest import approx  # noqa: PT013

from editing import CODE, COSTLY, LINE, by_hand, edit, metric, steps_trained, weight, write_line_project
from harness import command, config, write
from running import BIN, ENVIRONMENT, make_project, snakemake, started
from stagewise import StagewiseError
from stagewise.provenance import sources

pytestmark = pytest.mark.slow


def make(settings):
    make_project(settings)
    write_line_project()


def test_a_costly_edit_starts_no_job_until_it_is_decided():
    make(LINE)
    snakemake()
    write(COSTLY)
    edit("line.py", "GAIN = 1.0", "GAIN = 2.0")
    assert "outdated: GAIN in line.py changed" in snakemake("-n").output
    asked = snakemake("--config", "seed=0", ok=False)
    assert (asked.process.returncode, asked.jobs) == (1, set())
    assert "stagewise keep --config seed=0" in asked.output
    command("redo")
    snakemake()
    assert weight() == approx(by_hand((6, 2)))
    edit("line.py", "GAIN = 2.0", "GAIN = 1.0")
    assert "Nothing to be done" in snakemake().output
    assert weight() == approx(by_hand((6, 1)))
    edit("line.py", "GAIN = 1.0", "GAIN = 3.0")
    snakemake("--forcerun", "train_a")
    assert weight() == approx(by_hand((6, 3)))


def test_a_run_keeps_its_code_and_records_it():
    stages = [{"name": "a", "steps": 3}, {"name": "b", "steps": 3}]
    make(config(LINE, stages=stages, tasks={"t": {"shell": "python show.py ${result:b} > ${out}/shown"}}))
    write("import line\nprint(line.GAIN, __file__, line.__file__)\n", "show.py")
    for words in (["init", "-q"], ["add", "line.py"], ["-c", "user.name=a", "-c", "user.email=a@b", "commit", "-qm."]):
        subprocess.run(["git", *words], check=True)
    edit("line.py", "GAIN = 1.0", "GAIN = 2.0")
    Path("trouble").write_text("on_train_batch_start 1 wait")
    with started() as run:
        run.wait_for(Path("waiting").exists)
        edit("line.py", "GAIN = 2.0", "GAIN = 3.0")
        write("raise SystemExit('half written')\n", "show.py")
        Path("waiting").unlink()
        run.wait()
    assert weight("b") == approx(by_hand((6, 2)))
    assert metric(stage="b") == approx(1.5 * abs(2 * weight("b") - 2))
    assert Path("results/toy/t/shown").read_text().split() == [
        "2.0",
        *(str(Path.cwd() / f) for f in ("show.py", "line.py")),
    ]
    (span,) = json.loads(Path("results/toy/b/stage.json").read_text())["made_from"]["spans"]
    assert sorted(span["code"]["modules"]) == ["line", "toys"]
    assert span["commit"].endswith("-dirty")
    assert b"GAIN = 2.0" in zipfile.ZipFile(f"results/_store/code/{span['code']['archive']}.zip").read("line.py")
    assert "outdated" in command("status")


def test_a_traceback_shows_the_lines_that_ran():
    make(config(LINE, stages=[{"name": "a", "steps": 1}, {"name": "b", "steps": 1, "model": "line.Broken"}]))
    write(
        CODE + "class Broken(Line):\n    def forward(self, inputs):\n        return 1 / 0  # the line that ran\n",
        "line.py",
    )
    Path("trouble").write_text("on_train_batch_start 0 wait")
    with started() as run:
        run.wait_for(Path("waiting").exists)
        Path("line.py").unlink()
        Path("waiting").unlink()
        output = run.wait(ok=False).output
    assert f'File "{Path.cwd()}/line.py"' in output
    assert "# the line that ran" in output


def test_stagewise_run_follows_an_edit_and_asks_when_it_is_costly():
    def run(**options):
        return subprocess.run(
            [BIN / "stagewise", "run", "a"], env=ENVIRONMENT, capture_output=True, text=True, **options
        )

    make(LINE)
    run(check=True)
    edit("line.py", "GAIN = 1.0", "GAIN = 2.0")
    run(check=True)
    assert weight() == approx(by_hand((6, 2)))
    write(COSTLY)
    edit("line.py", "GAIN = 2.0", "GAIN = 3.0")
    assert "stagewise redo" in run().stderr


NOTEBOOK = '''
import json, subprocess, sys
from pathlib import Path
import stagewise, torch
from safetensors.torch import load_file

CELL = """
def scaled(inputs):
    {comment}
    return GAIN * inputs

class Line(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def forward(self, inputs):
        calls.append(1)
        return self.weight * scaled(inputs){more}
"""
calls, seen = [], []

def run(gain, comment="", more="", **overrides):
    exec(CELL.format(comment=comment, more=more), globals())
    globals()["GAIN"] = gain
    Path("trained").write_text("")
    try:
        folder = stagewise.run("b", overrides=overrides)
        weight = load_file(folder / "model.safetensors")["weight"].item()
        seen.append([weight, len(Path("trained").read_text().split())])
    except stagewise.StagewiseError as error:
        seen.append(str(error))

run(1.0)
run(1.0, comment="# no edit")
run(2.0)
run(1.0, more=" * 3")
run(1.0)
run(4.0, ask_after_minutes=0)
subprocess.run(["stagewise", "keep"], check=True)
run(4.0, ask_after_minutes=0)
Path("seen.json").write_text(json.dumps(seen))
'''


def test_a_class_that_a_notebook_defines_counts_like_any_other():
    make(config(LINE, model="__main__.Line", stages=[{"name": "a", "steps": 3}, {"name": "b", "steps": 3}]))
    subprocess.run([sys.executable, "-c", NOTEBOOK], env=ENVIRONMENT, check=True)
    *trained, asked, kept = json.loads(Path("seen.json").read_text())
    expected = [(1, 6), (1, 0), (2, 6), (3, 6), (1, 0)]
    assert trained == [[approx(by_hand((6, gain))), steps] for gain, steps in expected]
    assert "GAIN in <notebook> changed" in asked
    assert kept == trained[-1]
    assert steps_trained() == []


def test_a_project_past_the_limit_of_a_snapshot_is_refused(monkeypatch):
    monkeypatch.setattr(sources, "MAX_FILES", 3)
    for number in range(5):
        write("", f"vendor/{number}.py")
    with pytest.raises(StagewiseError, match="limit of 3 files.* at vendor/"):
        sources.Sources().read_project()


IMPORTING_NOTEBOOK = """
import importlib, json
from pathlib import Path
import line, stagewise
from safetensors.torch import load_file

def run():
    exec("class Mine(line.Line): pass", globals())
    return load_file(stagewise.run("a") / "model.safetensors")["weight"].item()

weights = [run()]
Path("line.py").write_text(Path("line.py").read_text().replace("GAIN = 1.0", "GAIN = 2.00"))
weights.append(run())
importlib.reload(line)
Path("seen.json").write_text(json.dumps([*weights, run()]))
"""


def test_a_notebooks_class_stands_for_the_module_as_it_was_imported():
    make(config(LINE, model="__main__.Mine"))
    subprocess.run([sys.executable, "-c", IMPORTING_NOTEBOOK], env=ENVIRONMENT, check=True)
    assert json.loads(Path("seen.json").read_text()) == approx([by_hand((6, gain)) for gain in (1, 1, 2)])
