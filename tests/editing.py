"""A small project of a user's, whose code and data the tests edit. Its right values come from a hand-written loop."""

import importlib
import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

from harness import STORE, command, config, run_all, write
from stagewise.config.load import load_config
from stagewise.workflow.planning import align_results, outlook_for

CODE = '''
"""A line through some points."""

from pathlib import Path

import torch

GAIN = 1.0


def scaled(inputs):
    return GAIN * inputs


class Line(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def forward(self, inputs):
        return self.weight * scaled(inputs)

    def plot(self):
        return "a picture"


def points(split, folder="points"):
    rows = torch.tensor([list(map(float, line.split())) for line in Path(folder, split).read_text().splitlines()])
    return torch.utils.data.TensorDataset(rows[:, :1], rows[:, 1:])


def error(outputs, targets):
    return (outputs - targets).abs().mean()


def plot_curves():
    return "curves"
'''
POINTS = "1 2\n2 4\n"
LINE = config(
    model="line.Line",
    data={"_target_": "line.points"},
    loader={"batch_size": 2},
    loss="torch.nn.MSELoss",
    metrics={"error": "line.error"},
    optimizer={"_target_": "torch.optim.SGD", "lr": 0.01},
    callbacks=["toys.Saboteur", "toys.Ledger"],
    stages=[{"name": "a", "steps": 6}],
)
COSTLY = config(LINE, ask_after_minutes=0)


def write_line_project():
    Path("line.py").write_text(CODE)
    for split in ("training", "validation", "test"):
        write(POINTS, f"points/{split}")


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def forget_project_modules():
    """So that the next job imports them anew, as one in a process of its own does."""
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and Path(file).is_relative_to(Path.cwd()):
            del sys.modules[name]
    importlib.invalidate_caches()


def plain_run(settings):
    """What `snakemake` does, in this process. Returns the rules that ran."""
    write(settings)
    forget_project_modules()
    Path("trained").write_text("")
    outlook = outlook_for(STORE, load_config())
    outlook.announce([], executes=True)
    align_results(STORE, outlook.plan, outlook.current_inputs)
    return run_all(settings)


def steps_trained():
    return list(map(int, Path("trained").read_text().split()))


def by_hand(*stretches, slope=2):
    """The weight after so many steps with each gain."""
    weight, inputs = torch.zeros(1, requires_grad=True), torch.tensor([1.0, 2.0])
    optimizer = torch.optim.SGD([weight], lr=0.01)
    for steps, gain in stretches:
        for _ in range(steps):
            optimizer.zero_grad()
            (weight * gain * inputs - slope * inputs).square().mean().backward()
            optimizer.step()
    return weight.item()


def weight(stage="a"):
    return load_file(f"results/toy/{stage}/model.safetensors")["weight"].item()


def metric(name="error", stage="a"):
    return json.loads(Path(f"results/toy/{stage}/test.json").read_text())["metrics"][name]


def status(index=0, kind="stages"):
    return json.loads(command("status", "--json"))[kind][index]
