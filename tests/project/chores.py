"""A user's code for tasks, and for stages that use their results."""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional

import toys


def note(word):
    with Path("ran").open("a") as file:
        print(word, file=file)


def write_points(out, shift=0.0, debug=False):
    """Its result also depends on the file `offset`, which no fingerprint knows of."""
    note("write_points")
    (out / "started").write_text("")
    if Path("kill").exists():
        Path("kill").unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    Path("pid").write_text(str(os.getpid()))
    while Path("hold").exists():
        time.sleep(0.05)
    offset = float(Path("offset").read_text()) if Path("offset").exists() else 0
    (out / "shift.json").write_text(json.dumps(shift + offset))
    return {"shift": shift, "samples": {"training": 40}, "debug": debug, "text": "no number"}


class StoredPoints(toys.Points):
    def __init__(self, folder, split):
        super().__init__(split, shift=json.loads(Path(folder, "shift.json").read_text()))


def read_loss(out, file):
    return json.loads(Path(file).read_text())["metrics"]["loss"]


def read_folder(out, folder):
    return read_loss(out, Path(folder, "validation.json"))


def write_weights(out):
    torch.save({key: value + 1 for key, value in toys.Net().state_dict().items()}, out / "net.pt")


def draw(out):
    return {"python": random.random(), "torch": torch.rand(())}


def wander(out):
    os.chdir(out)
    Path("here").write_text("")
    sys.exit(0)


def fail_halfway(out):
    (out / "half").write_text("")
    if not Path("mended").exists():
        raise ValueError("the chore has a bug")
    (out / "whole").write_text("")


def no_folder(size):
    pass


class Distilled(nn.Module):
    def __init__(self, teacher):
        super().__init__()
        self.student = toys.Net(width=4, dropout=0, norm=False)
        self.teacher = teacher

    def forward(self, batch):
        return functional.mse_loss(self.student(batch[0]), self.teacher(batch[0]))


class OwnDistilled(pl.LightningModule):
    def __init__(self, teacher):
        super().__init__()
        self.save_hyperparameters()
        self.student = toys.Net(width=4, dropout=0, norm=False)
        self.teacher = teacher

    def training_step(self, batch, batch_idx):
        return functional.mse_loss(self.student(batch[0]), self.teacher.head(self.teacher.body(batch[0])))

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def teacher_from_file(path):
    """A teacher as one makes it by hand."""
    from safetensors.torch import load_file

    with torch.random.fork_rng([]):
        net = toys.Net()
    net.load_state_dict(load_file(path))
    net.eval().requires_grad_(False)
    return lambda inputs: net(inputs)


class Indexed(toys.Net):
    def __init__(self, order):
        super().__init__()
        self.register_buffer("order", torch.tensor(order))


class Meeting(pl.Callback):
    """Lets a stage start only once another one is training too."""

    def on_train_start(self, *_):
        with Path("meeting").open("a") as file:
            print(os.getpid(), file=file)
        deadline = time.monotonic() + 200
        while len(Path("meeting").read_text().splitlines()) < 2:
            assert time.monotonic() < deadline
            time.sleep(0.1)


class GuardedPoints(toys.Points):
    def __init__(self, split, token, is_chatty=False):
        assert token.startswith("hf_")
        if is_chatty:
            print("signing in with", token)
        super().__init__(split)
