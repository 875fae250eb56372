"""Whatever has happened to the results, one plain run gives those of a fresh one, and trains only what is missing.

docs/reference/results.md lists the states of a stage's folder. `STATE_SEEDS=40` tries more sequences.
"""

import csv
import json
import os
import random
import shutil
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
        data={"_target_": "toys.Points", "splits": {"validation": None}},
        callbacks=["toys.Saboteur", "toys.Ledger"],
        checkpoint={"every_steps": 1},
        stages=[{"name": name, "steps": 4, "optimizer": {"lr": rate}} for name, rate in rates.items()],
    )


def saved_step(folder):
    files = folder.glob("**/*.ckpt")
    return max((torch.load(file, weights_only=True)["global_step"] for file in files), default=0)


def all_saved_steps():
    return {folder.name: saved_step(folder) for folder in Path("results/_store").glob("?" * 16)}


def remove(path):
    shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()


class Project:
    def __init__(self, chance):
        self.chance = chance
        self.history = [{"a": 0.01, "b": 0.01}]
        make_project(self.settings)
        train(self.settings)
        snakemake()

    @property
    def settings(self):
        return settings(self.history[-1])

    def folders(self):
        return {stage.name: STORE.folder(stage.fingerprint).path for stage in plan(self.settings).stages}

    def missing_steps(self):
        saved = {name: max(saved_step(folder), ENDS[name] - 4) for name, folder in self.folders().items()}
        return [step for name, end in ENDS.items() for step in range(saved[name] + 1, end + 1)]

    def edit(self):
        self.history.append({**self.history[-1], self.chance.choice("ab"): self.chance.choice([0.02, 0.03, 0.04])})
        write(self.settings)

    def undo(self):
        self.history = self.history[:-1] or self.history
        write(self.settings)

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

    def delete(self):
        folder, part = self.folders()[self.chance.choice("ab")], self.chance.choice(PARTS)
        print("deleting", folder, part)
        for path in list(folder.glob(part) if part else filter(Path.exists, [folder])):
            remove(path)

    def run(self):
        missing = self.missing_steps()
        Path("trained").write_text("")
        snakemake()
        assert list(map(int, Path("trained").read_text().split())) == missing
        with elsewhere("fresh"):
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


@pytest.mark.parametrize("seed", range(int(os.environ.get("STATE_SEEDS", 2))))
def test_after_any_sequence_one_plain_run_gives_fresh_results_and_trains_only_what_is_missing(seed):
    chance = random.Random(seed)
    project = Project(chance)
    actions = ["edit", "edit", "undo", "kill", "force", "touch", "clean", "delete", "delete", "run"]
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
    project.history.append({"a": 0.02, "b": 0.01})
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
