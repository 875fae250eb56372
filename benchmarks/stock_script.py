"""Three stages as one Lightning script: each is trained, saved and validated, and the last is tested."""

import os
import signal
import time
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

STEPS = 200
RATES = (1e-2, 3e-3, 1e-3)
KILL_AT = "KILL_AT_STEP"  # a variable, as a file that is read would be data
FIRST_STEP = Path("first-step")


def points(split: str) -> TensorDataset:
    count = 32 * STEPS if split == "training" else 512
    inputs = torch.randn(count, 32, generator=torch.Generator().manual_seed(len(split)))
    return TensorDataset(inputs, inputs[:, :4].argmax(1))


class Perceptron(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 4))


class Witness(pl.Callback):
    """Notes the time of the first step, and kills the whole command at the step that `kill-at` names."""

    def on_train_batch_start(self, trainer: pl.Trainer, *_: Any) -> None:
        if not FIRST_STEP.exists():
            FIRST_STEP.write_text(f"{time.time()} {trainer.global_step}")
        if os.environ.get(KILL_AT) == str(trainer.global_step):
            os.killpg(0, signal.SIGKILL)


class Classifier(pl.LightningModule):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self.model = Perceptron()
        self.rate = rate

    def _step(self, batch: Any, name: str) -> torch.Tensor:
        loss = nn.functional.cross_entropy(self.model(batch[0]), batch[1])
        self.log(name, loss)
        return loss

    def training_step(self, batch: Any, index: int) -> torch.Tensor:
        return self._step(batch, "loss")

    def validation_step(self, batch: Any, index: int) -> None:
        self._step(batch, "val_loss")

    def test_step(self, batch: Any, index: int) -> None:
        self._step(batch, "test_loss")

    def on_train_start(self) -> None:
        self.trainer.optimizers[0].param_groups[0]["lr"] = self.rate

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.rate)


def main() -> None:
    torch.set_num_threads(1)
    last = Path("script/last.ckpt")
    for number, rate in enumerate(RATES, 1):
        weights = Path(f"script/{number}.safetensors")
        if weights.exists():
            continue
        saving = pl.callbacks.ModelCheckpoint("script", "last", every_n_train_steps=100, enable_version_counter=False)
        trainer = pl.Trainer(
            max_steps=number * STEPS,
            callbacks=[Witness(), saving],
            logger=pl.loggers.CSVLogger("script"),
            enable_progress_bar=False,
            accelerator="cpu",
        )
        module, training = Classifier(rate), DataLoader(points("training"), 32, shuffle=True)
        trainer.fit(module, training, ckpt_path=last if last.exists() else None)
        save_file(module.model.state_dict(), weights)
        trainer.validate(module, DataLoader(points("validation"), 32))
    trainer.test(module, DataLoader(points("test"), 32))


if __name__ == "__main__":
    main()
