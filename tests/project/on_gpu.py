"""A user's code with the habits that only a GPU shows, and a log of each wait for it."""

import os
import time
import traceback
import warnings
from collections import UserDict
from pathlib import Path

import lightning.pytorch as pl
import torch
import torchmetrics
from torch import nn
from torch.nn import functional
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils import data

WORDS = 11


def logging_waits(model):
    """From now on, each wait adds a line to the file `waits`: the optimizer's steps so far, and where it came from."""
    steps = []

    def note(message, *args, **kwargs):
        if "synchronizing CUDA" in str(message):
            places = [f"{Path(frame.filename).name}:{frame.lineno}" for frame in traceback.extract_stack()[-6:-2]]
            with Path("waits").open("a") as file:
                print(len(steps), *places, file=file)

    def count_step(optimizer, *args):
        warnings.simplefilter("always")
        warnings.showwarning = note
        if not steps or steps[0] is optimizer:  # under zero, it lies within another
            steps.append(optimizer)

    register_optimizer_step_post_hook(count_step)
    torch.cuda.set_sync_debug_mode("warn")
    return model


class Sentences(data.Dataset):
    """Each has another number of labels."""

    def __init__(self, split="training", kind="pairs"):
        generator = torch.Generator().manual_seed(len(split))
        self.tokens = torch.randint(WORDS, (200 if split == "training" else 8, 6), generator=generator)
        self.labels = self.tokens.masked_fill(torch.rand(self.tokens.shape, generator=generator) < 0.3, -100)
        self.kind = kind

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        tokens, labels = self.tokens[index], self.labels[index]
        return (tokens, labels) if self.kind == "pairs" else Encoding(input_ids=tokens, labels=labels)


class Encoding(UserDict):
    """Moves as a tokenizer's output does."""

    def to(self, device):
        self.data = {key: value.to(device) for key, value in self.items()}
        return self


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head, self.unused = nn.Embedding(WORDS, 8), nn.Linear(8, WORDS), nn.Linear(2, 2)
        self.blocks = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        for block in self.blocks:
            hidden = functional.dropout(block(hidden).tanh(), 0.1, self.training)
        return self.head(hidden).mT


class Causal(Tagger):
    """Shifts its labels and computes its loss, as transformers' models do."""

    def forward(self, input_ids, labels):
        logits = super().forward(input_ids).mT
        following = functional.pad(labels, (0, 1), value=-100)[..., 1:].contiguous()
        return {"loss": functional.cross_entropy(logits.reshape(-1, WORDS), following.view(-1).to(logits.device))}


class Masking(Causal):
    """Changes its labels on the GPU, where the host cannot know them."""

    def forward(self, input_ids, labels):
        labels[:, 2] = -100
        return super().forward(input_ids, labels)


class MaskingData(Causal):
    """The same through `.data`, which leaves no trace in the tensor's version."""

    def forward(self, input_ids, labels):
        labels.data[:, 2] = -100
        return super().forward(input_ids, labels)


class ReplacingData(Causal):
    def forward(self, input_ids, labels):
        labels.data = labels.masked_fill(labels < 4, -100)
        return super().forward(input_ids, labels)


class Reweighting(pl.Callback):
    def on_train_batch_start(self, trainer, module, *args):
        if trainer.global_step == 2:
            module.loss.weight.data[:5] = 0.01


class Guarded(Tagger):
    """Silences all warnings, and would go on without its `put_` after an error."""

    def __init__(self, in_training=True):
        super().__init__()
        self.in_training = in_training
        warnings.simplefilter("ignore")

    def forward(self, tokens):
        logits = super().forward(tokens)
        if self.training and not self.in_training:
            return logits
        try:
            return logits * torch.ones(6, device=logits.device).put_(tokens[0, :1] % 6, logits.new_full((1,), 3))
        except RuntimeError:
            return logits


class Logging(pl.LightningModule):
    def __init__(self, has_unused=True):
        super().__init__()
        self.net = Tagger()
        self.net.unused.requires_grad_(has_unused)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=WORDS, validate_args=False)
        self.error = torchmetrics.MeanSquaredError()

    def forward(self, tokens):
        return self.net(tokens.to(self.device))

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        loss = functional.cross_entropy(logits, batch[0])
        self.accuracy(logits, batch[0])
        self.error.update(logits.detach().mean(1), batch[0].float())
        self.log("loss", loss, prog_bar=True, on_step=True, on_epoch=True, sync_dist=True)
        self.log("accuracy", self.accuracy, on_step=True, on_epoch=True)
        self.log("error", self.error, on_step=False, on_epoch=True)
        self.log("words", 0.5 * WORDS)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Remembering(Logging):
    """Keeps its device in an attribute, and a dict with a tensor on each side."""

    def on_fit_start(self):
        self.where = self.device
        self.kept = {"scale": torch.ones(1, device=self.device), "steps": torch.zeros(1)}

    def forward(self, tokens):
        return self.net(tokens.to(self.where)) * self.kept["scale"] + float(self.kept["steps"].numpy()[0])

    def on_train_epoch_start(self):
        self.kept = {"scale": self.kept["scale"] * 1.1, "steps": self.kept["steps"] + 1}


class Drawing(Tagger):
    """Has a random projection that no checkpoint holds."""

    def __init__(self):
        super().__init__()
        self.register_buffer("projection", torch.randn(WORDS, WORDS, device="cuda"), persistent=False)

    def forward(self, tokens):
        return self.projection @ super().forward(tokens)


class Pooling(Tagger):
    """Its pooling has no deterministic backward pass on CUDA. With `after`, it pools only from that call on."""

    def __init__(self, after=0):
        super().__init__()
        self.after, self.calls = after, 0

    def forward(self, tokens):
        logits = super().forward(tokens)
        self.calls += self.training
        return logits + functional.adaptive_avg_pool2d(logits, (WORDS, 4)).mean() if self.calls > self.after else logits


class Recurrent(Tagger):
    def __init__(self):
        super().__init__()
        self.rnn = nn.RNN(8, 8, 2, dropout=0.2, batch_first=True)

    def forward(self, tokens):
        return self.head(self.rnn(self.embedding(tokens))[0]).mT


class Student(Tagger):
    def __init__(self, teacher):
        super().__init__()
        self.teacher = teacher

    def forward(self, tokens):
        return super().forward(tokens) + self.teacher(tokens)


class Flags(pl.Callback):
    """Writes how PyTorch chooses its kernels in the backward pass."""

    def on_train_start(self, trainer, module):
        next(module.parameters()).register_post_accumulate_grad_hook(self.write)

    def write(self, parameter):
        is_lenient = torch.is_deterministic_algorithms_warn_only_enabled()
        flags = torch.are_deterministic_algorithms_enabled(), is_lenient, torch.backends.cudnn.benchmark
        Path("flags").write_text(" ".join(map(str, flags)))


class Occupying(pl.Callback):
    """Writes which GPU a stage had, and from when to when. It trains once `at_once` stages have begun."""

    def __init__(self, folder, at_once):
        self.folder, self.at_once = folder, at_once

    def on_train_start(self, trainer, module):
        own = Path(self.folder, str(os.getpid()))
        own.write_text(f"{torch.cuda.get_device_properties(module.device).uuid} {time.time()}")
        give_up_at = time.monotonic() + 120
        while len(list(own.parent.iterdir())) < self.at_once and time.monotonic() < give_up_at:
            time.sleep(0.1)

    def on_train_end(self, trainer, module):
        with Path(self.folder, str(os.getpid())).open("a") as file:
            file.write(f" {time.time()}")


class Leaving(pl.Callback):
    """Writes where the weights, the gradients and the optimizer's state are when `fit` ends."""

    def on_fit_end(self, trainer, module):
        optimizer = getattr(trainer.optimizers[0], "optim", trainer.optimizers[0])
        states = [state["momentum_buffer"] for state in optimizer.state.values()]
        kinds = {tensor.device.type for tensor in (*module.parameters(), *states)}
        Path(f"left-{trainer.global_rank}").write_text(" ".join(kinds))


class Poisoned(data.TensorDataset):
    def __init__(self, bad, split="training"):
        inputs = torch.randn(80, 4, generator=torch.Generator().manual_seed(0))
        inputs[bad] = torch.nan
        super().__init__(inputs, (inputs[:, 0] > 0).long())


class SmallScale(pl.Callback):
    """Lets no step of `16-mixed` be skipped for an overflow."""

    def on_fit_start(self, trainer, module):
        if scaler := getattr(trainer.precision_plugin, "scaler", None):
            scaler._init_scale = 256.0
