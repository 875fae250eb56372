"""After anything, one plain run gives a fresh run's results and trains only what is missing; or it asks.

docs/reference/results.md lists the states of a stage's folder. `STATE_SEEDS=40` tries more sequences.
"""

import csv
import json
import os
import random
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from harness import STORE, bits, command, config, elsewhere, evaluate, plan, result, train, write
from running import make_project, snakemake, started

pytestmark = pytest.mark.slow

ENDS = {"a": 4, "b": 8}
PARTS = (
    *("", "*", "checkpoint.ckpt", "checkpoints", "check*", "stage.json", "metrics.csv", "config.yaml"),
    *("model.safetensors", "evaluations", "test.json"),
)


def settings(rates):
    return config(
        data={"_target_": "shifted.points", "splits": {"validation": None}},
        callbacks=["toys.Saboteur", "toys.Ledger"],
        checkpoint={"every_steps": 1},
        stages=[{"name": name, "steps": 4, "optimizer": {"lr": rate}} for name, rate in rates.items()],
    )


CODE = """
from pathlib import Path

import toys


def points(split):
    return toys.Points(split, shift={shift} + float(Path("shift.txt").read_text())) if {form} else None
"""
OTHER_CONFIG = {"a": 0.5, "b": 0.5}


def write_inputs(version):
    Path("shifted.py").write_text(CODE.format(**version))
    Path("shift.txt").write_text(f"{version['data']}{' ' * version['spaces']}")
    sys.modules.pop("shifted", None)


def saved_step(folder):
    files = folder.glob("**/*.ckpt")
    return max((torch.load(file, weights_only=True)["global_step"] for file in files), default=0)


def all_saved_steps():
    return {folder.name: saved_step(folder) for folder in Path("results/_store").glob("?" * 16 + "*")}


def remove(path):
    shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()


class Project:
    """`form` and `spaces` are edits that change no number, so that a result which is kept over them is still right."""

    def __init__(self, chance):
        self.chance = chance
        self.history = [{"a": 0.01, "b": 0.01, "shift": 0, "data": 0, "form": 1, "spaces": 0}]
        self.minutes = 10
        make_project(self.settings)
        write_inputs(self.history[-1])
        train(settings(OTHER_CONFIG))
        write(settings(OTHER_CONFIG), "config/other.yaml")
        self.of_other_config = [STORE.folder(stage.fingerprint) for stage in plan(settings(OTHER_CONFIG)).stages]
        train(self.settings)
        snakemake()

    @property
    def settings(self):
        return config(settings({name: self.history[-1][name] for name in "ab"}), ask_after_minutes=self.minutes)

    def folders(self):
        return {stage.name: STORE.folder(stage.fingerprint).path for stage in plan(self.settings).stages}

    def missing_steps(self):
        saved = {name: max(saved_step(folder), ENDS[name] - 4) for name, folder in self.folders().items()}
        return [step for name, end in ENDS.items() for step in range(saved[name] + 1, end + 1)]

    def change(self, **changes):
        self.history.append({**self.history[-1], **changes})
        self.write()

    def write(self):
        write(self.settings)
        write_inputs(self.history[-1])

    def edit(self):
        self.change(**{self.chance.choice("ab"): self.chance.choice([0.02, 0.03, 0.04])})

    def edit_code(self):
        self.change(shift=self.chance.choice([1, 2]))

    def edit_data(self):
        self.change(data=self.chance.choice([0.5, 1.5]))

    def undo(self):
        self.history = self.history[:-1] or self.history
        self.write()

    def become_costly(self):
        self.minutes = 0
        self.write()

    def redo(self):
        command("redo")

    def keep(self):
        """After an edit that changes no number. What was outdated before is first trained anew."""
        self.run()
        self.change(**{self.chance.choice(["form", "spaces"]): len(self.history) + 1})
        command("keep")
        assert self.missing_steps() == []

    def run_and_kill(self, step, *arguments):
        Path("trouble").write_text(f"on_train_batch_start {step - 1} SIGKILL-all")
        with started(*arguments) as run:
            run.process.wait()
        Path("trouble").unlink()

    def kill(self):
        self.run_and_kill(self.chance.choice(self.missing_steps() or [99]))

    def force(self):
        name = self.chance.choice("ab")
        self.run_and_kill(ENDS[name] - self.chance.choice([0, 1, 3, -99]), "--forcerun", f"train_{name}")

    def touch(self):
        snakemake("--touch", *self.chance.choice([[], ["--forceall"]]))

    def clean(self):
        command("clean", "--delete")
        assert all(folder.final_checkpoint() for folder in self.of_other_config)

    def delete(self):
        folder, part = self.folders()[self.chance.choice("ab")], self.chance.choice(PARTS)
        print("deleting", folder, part)
        for path in list(folder.glob(part) if part else filter(Path.exists, [folder])):
            remove(path)

    def run(self):
        if self.minutes == 0 and "outdated" in command("status"):
            asked = snakemake(ok=False)
            assert ("stagewise redo" in asked.output, asked.jobs) == (True, set())
            self.redo()
        missing = self.missing_steps()
        Path("trained").write_text("")
        snakemake()
        assert list(map(int, Path("trained").read_text().split())) == missing
        with elsewhere(f"fresh-{self.chance.random()}"):
            write_inputs(self.history[-1])
            test = evaluate(self.settings, "test")
            fresh = {name: result(f"results/toy/{name}") for name in ENDS}
        for name in ENDS:
            assert result(f"results/toy/{name}") == fresh[name]
            exported = bits(load_file(f"results/toy/{name}/model.safetensors"))
            assert {f"model.{key}": value for key, value in exported.items()} == fresh[name]["state_dict"]
            assert Path(f"results/toy/{name}/config.yaml").exists()
        assert json.loads(Path("results/toy/b/test.json").read_text()) == test
        summary = list(csv.DictReader(Path("results/toy/summary.csv").read_text().splitlines()))
        assert [row["state"] for row in summary] == ["done", "done"]
        assert float(summary[1]["test/loss"]) == test["metrics"]["loss"]


@pytest.fixture(autouse=True)
def own_module(monkeypatch):
    monkeypatch.syspath_prepend("")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    sys.modules.pop("shifted", None)


@pytest.mark.parametrize("seed", range(int(os.environ.get("STATE_SEEDS", 2))))
def test_after_any_sequence_one_plain_run_gives_fresh_results_and_trains_only_what_is_missing(seed):
    chance = random.Random(seed)
    project = Project(chance)
    actions = ["edit", "edit", "undo", "kill", "force", "touch", "clean", "delete", "delete", "run"]
    actions += ["edit_code", "edit_data", "undo", "become_costly", "keep", "redo", "clean"]
    chance.shuffle(actions)
    for action in [*actions, "run"]:
        print(action)
        before = all_saved_steps()
        getattr(project, action)()
        if action not in ("force", "clean", "delete"):
            after = all_saved_steps()
            assert all(after[name] >= step for name, step in before.items())
    assert "Nothing to be done" in snakemake().output


def test_a_result_that_was_cleaned_away_or_emptied_is_trained_again():
    project = Project(random.Random(0))
    project.change(a=0.02)
    train(project.settings)
    project.clean()
    project.undo()
    project.run()
    for path in list(Path("results/toy/a").iterdir()):
        remove(path)
    project.run()


def test_a_lost_record_and_lost_side_files_come_back_without_training():
    project = Project(random.Random(0))
    for name in ("a/metrics.csv", "a/config.yaml", "b/stage.json", "b/checkpoints"):
        remove(Path("results/toy", name))
    project.run()
