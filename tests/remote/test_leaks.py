"""No training sample and no secret reaches the remote."""

from pathlib import Path

import pytest
import torch

from harness import (
    STORE,
    command,
    config,
    plan,
    run_all,
    run_job,
    stop_at,
    train_here,
)
from remotes import PLAIN, clone, manifests, pulled, with_remote
from stagewise.errors import StagewiseError
from stagewise.store.plans import load_plan, save_plan

SPY = """
import torch

CLASSIFIED = 1234.5678


class Rows(torch.utils.data.Dataset):
    def __init__(self, split, token):
        print("the first row is classified-text")

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.full((4,), CLASSIFIED), index % 3


class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 3)

    def forward(self, inputs):
        return super().forward(inputs.sin()) * float(__import__("os").environ.get("HIDDEN_STATE", 1))
"""


def test_no_sample_and_no_secret_is_sent_and_the_pulled_model_is_still_checked(remote, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "a-very-secret-token")
    data = {"_target_": "spy.Rows", "token": "${secret:MY_TOKEN}"}
    settings = with_remote(config(model="spy.Net", data=data, export={"predictions": ["training"]}), remote)
    sample = torch.tensor([1234.5678] * 2).numpy().tobytes()
    with clone("first"):
        Path("spy.py").write_text(SPY)
        stage = load_plan(save_plan(STORE, plan(settings))).stages[0]
        train_here(stage)
        run_job("convert", stage)
        run_job("predict", stage, "training")
        command("push")
        assert sample in (STORE.folder(stage.fingerprint).path / "probe.pt").read_bytes()
    sent = b"".join(path.read_bytes() for path in remote.rglob("*") if path.is_file())
    assert [text for text in (sample, b"a-very-secret-token", b"predictions-training.csv") if text in sent] == []
    with clone("second"):
        Path("spy.py").write_text(SPY)
        pulled(settings)
        run_job("validate", plan(settings).stages[0])
        monkeypatch.setenv("HIDDEN_STATE", "2")
        with pytest.raises(StagewiseError, match="is not the one that was trained"):
            run_job("test", plan(settings).stages[0])


BUFFERED = """
import random

import numpy as np
import torch

RECORDS = {
    "text": lambda number: f"confidential note {number}",
    "tokens": lambda number: [number, 5, 7, 9],
    "tensors": lambda number: torch.full((4,), float(number)),
    "arrays": lambda number: np.full(4, float(number)),
    "one array": lambda number: np.full(4, float(number)),
    "indices": lambda number: number,
}


class Shuffled(torch.utils.data.IterableDataset):
    def __init__(self, split, kind):
        self.kind, self.read, self.buffer, self.random = kind, 0, [], random.Random(0)

    def __iter__(self):
        while True:
            while len(self.buffer) < 8:
                self.read += 1
                self.buffer.append(RECORDS[self.kind](self.read))
            record = self.buffer.pop(self.random.randrange(8))
            yield torch.full((4,), len(str(record)) / 9), self.read % 3

    def state_dict(self):
        generators = self.random.getstate(), np.random.RandomState(0).get_state(), torch.Generator().get_state()
        buffer = np.array(self.buffer) if self.kind == "one array" else list(self.buffer)
        return {"read": self.read, "buffer": buffer, "random": generators, "file": "my data/part 1.txt"}

    def load_state_dict(self, state):
        self.read, self.buffer = state["read"], list(state["buffer"])
        self.random.setstate(state["random"][0])
"""


@pytest.mark.parametrize("kind", ["text", "tokens", "tensors", "arrays", "one array", "indices"])
def test_a_stream_that_saves_samples_is_sent_only_if_the_config_allows_it(remote, kind):
    data = {"_target_": "buffered.Shuffled", "kind": kind, "splits": {"validation": None, "test": None}}
    with clone("first"):
        Path("buffered.py").write_text(BUFFERED)
        stop_at(with_remote(config(data=data), remote), 2)
        if kind != "indices":
            assert "its stream seems to hold samples" in command("push", ok=False)
            assert not list(remote.glob("files/*/*"))
        assert "Sent a." in command("push", *(["--config", "push_samples=true"] if kind != "indices" else []))


HOLDERS = """
import lightning
import numpy
import torch

RECORDS = {
    "text": lambda number: (f"patient {number} has a condition", 1),
    "tokens": lambda number: {"ids": [2, number, 5, 7]},
    "arrays": lambda number: torch.full((4,), float(number)).numpy(),
    "records": lambda number: {"age": number, "bmi": number / 3, "pressure": 120},
    "chinese": lambda number: f"第{number}位患者的病历记录显示其血压长期偏高需要治疗",
    "folds": lambda number: torch.arange(4 * number, 4 * number + 4).numpy(),
    "token arrays": lambda number: torch.tensor([2, number, 5, 7]),
    "indices": lambda number: list(range(4 * number, 4 * number + 4)),
    "weights": lambda number: number / 7,
    "names": lambda number: f"great shark {number}",
}


class Rows(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return torch.full((4,), len(str(self.rows[index])) / 9), index % 3


class Data(lightning.LightningDataModule):
    def __init__(self, rows, place):
        super().__init__()
        self.place, self.all, self.training = place, rows, Rows(rows[:32])
        if place == "hyperparameters":
            self.save_hyperparameters()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(self.training, batch_size=8)

    def state_dict(self):
        if self.place == "columns":
            return {name: list(self.all) for name in "abc"}
        if self.place == "array":
            return {"table": numpy.array(self.all)}
        if self.place == "matrix":
            return {"whitening": torch.eye(10)}
        return {"rows": self.training.rows} if self.place == "state_dict" else {}


class Resample(lightning.Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.datamodule.place == "dataset":
            trainer.datamodule.training.rows = trainer.datamodule.all[32:]


def data(kind, place):
    return Data([RECORDS[kind](number) for number in range(64)], place)
"""


@pytest.mark.parametrize(
    ("place", "kind", "is_sent"),
    [
        *((place, "text", False) for place in ("hyperparameters", "state_dict", "dataset")),
        *(("state_dict", kind, False) for kind in ("tokens", "token arrays", "records", "chinese")),
        ("columns", "weights", False),
        ("array", "arrays", False),
        ("array", "chinese", False),
        ("array", "weights", True),
        ("matrix", "weights", True),
        ("dataset", "arrays", False),
        *(("dataset", kind, True) for kind in ("indices", "folds", "weights", "names")),
    ],
)
def test_samples_that_a_data_module_or_a_dataset_has_in_the_checkpoint_are_not_sent(remote, place, kind, is_sent):
    data = {"_target_": "holders.data", "kind": kind, "place": place}
    with clone("first"):
        Path("holders.py").write_text(HOLDERS)
        stop_at(with_remote(config(data=data, callbacks=["toys.Saboteur", "holders.Resample"]), remote), 2)
        assert ("its data module or dataset" in command("push", ok=is_sent)) != is_sent
    assert bool(list(remote.glob("files/*/*"))) == is_sent


@pytest.mark.parametrize(("step", "is_sent"), [("impute.KNNImputer", False), ("preprocessing.StandardScaler", True)])
def test_blocks_that_keep_training_rows_are_not_sent(remote, step, is_sent):
    Path("rows.csv").write_text("a,b,c,d,y\n" + "".join(f"{row}.8234,1,{row % 5},2,{row % 3}\n" for row in range(40)))
    data = {"_target_": "stagewise.Table", "path": "rows.csv", "target": "y"}
    run_all(
        with_remote(
            config(
                data=data,
                blocks={"numbers": {"steps": [f"sklearn.{step}"]}, "target": {"steps": ["stagewise.Labels"]}},
                model="toys.Net",
            ),
            remote,
        )
    )
    assert is_sent != ("has kept training rows, as _fit_X" in command("push", ok=is_sent))
    assert not [path for path in remote.rglob("*") if path.is_file() and b"17.823" in path.read_bytes()]


def test_a_task_that_writes_a_secret_is_not_sent(remote, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "a-very-secret-token")
    run_all(with_remote(config(PLAIN, tasks={"t": {"shell": "echo ${secret:MY_TOKEN} > ${out}/log"}}), remote))
    output = command("push", ok=False)
    assert "log holds the value of a secret" in output
    assert "a-very-secret-token" not in output
    assert not [path for path in remote.rglob("*") if path.is_file() and b"very-secret" in path.read_bytes()]
    assert len(manifests(remote)) == 1


def test_a_password_that_the_config_holds_as_plain_text_is_not_sent(remote, monkeypatch):
    monkeypatch.setenv("DB_PASS", "a-database-password")
    run_all(with_remote(config(PLAIN, version="${oc.env:DB_PASS}"), remote))
    assert "holds the value of a secret (DB_PASS)" in command("push", ok=False)
    assert not list(remote.glob("[fm]*/*/*"))
