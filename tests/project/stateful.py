"""Models that keep state in each of the places where a checkpoint of Lightning's does not look."""

import copy
import functools
import itertools
import random

import lightning.pytorch as pl
import numpy as np
import torch
from torch import nn

import toys

NOISE = np.random.default_rng(1)
CALLS = 0


def reset():
    """As a new process has them."""
    global NOISE, CALLS
    NOISE, CALLS, Drifting.calls = np.random.default_rng(1), 0, 0


def rows(split="training"):
    inputs = torch.randn(16, 4, generator=torch.Generator().manual_seed(len(split)))
    inputs *= 1 if split == "training" else 6
    return torch.utils.data.TensorDataset(inputs, inputs[:, :1] - inputs[:, 1:2])


def layers():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = layers()

    def forward(self, inputs):
        return self.net(inputs)

    def training_step(self, batch, batch_idx):
        loss = (self(batch[0]) - batch[1]).square().mean()
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("error", (self(batch[0]) - batch[1]).square().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.net.parameters(), 0.05, momentum=0.9)


def count_call():
    global CALLS
    CALLS += 1
    return CALLS


def counter():
    calls = 0

    def count():
        nonlocal calls
        calls += 1
        return calls

    return count


def iterator_in_closure():
    numbers = itertools.count(1)
    return lambda: next(numbers)


class Drifting(Net):
    """Each forward pass moves the state that `kept` names, and adds it to the output."""

    calls = 0

    def __init__(self, kept):
        super().__init__()
        self.kept = kept
        self.generators = {"torch": torch.Generator().manual_seed(1), "python": random.Random(1)}
        self.legacy = np.random.RandomState(1)
        self.count = iterator_in_closure() if kept == "iterator" else counter()

    def drift(self):
        if self.kept == "class attribute":
            type(self).calls += 1
            return self.calls
        return {
            "torch.Generator": lambda: torch.rand((), generator=self.generators["torch"]).item(),
            "random.Random": self.generators["python"].random,
            "RandomState": self.legacy.rand,
            "global generator": lambda: NOISE.normal(),
            "global counter": count_call,
            "closure": self.count,
            "iterator": self.count,
        }[self.kept]()

    def forward(self, inputs):
        return self.net(inputs) + 0.05 * self.drift()


class Anchored(Net):
    """Stays near a copy of itself, as a KL term does."""

    def __init__(self, kept):
        super().__init__()
        self.kept = kept
        if "hook" in kept:  # so that no checkpoint can make it from its layout
            self.net.register_forward_hook(lambda module, inputs, outputs: 0.9 * outputs)

    def take_copy(self):
        first = copy.deepcopy(self.net).requires_grad_(False)
        self.first = [first] if "list" in self.kept else first

    def on_fit_start(self):
        if "start" in self.kept:
            self.take_copy()

    def on_train_epoch_start(self):
        if "later" in self.kept and self.current_epoch == 1:
            self.take_copy()

    def forward(self, inputs):
        first = getattr(self, "first", None)
        return self.net(inputs) + (0 if first is None else (first[0] if "list" in self.kept else first)(inputs))


class Annealing(pl.Callback):
    """Counts for itself, and has no state_dict."""

    def __init__(self):
        self.epochs = 0

    def on_train_epoch_start(self, trainer, module):
        self.epochs += 1
        trainer.optimizers[0].param_groups[0]["lr"] = 0.05 / self.epochs


def pruning(permanent=True):
    return pl.callbacks.ModelPruning(
        "l1_unstructured",
        parameter_names=["weight"],
        amount=0.2,
        use_lottery_ticket_hypothesis=False,
        make_pruning_permanent=permanent,
    )


class Compiling(Net):
    def __init__(self, compiles):
        super().__init__()
        self.compiles = compiles

    def setup(self, stage):
        if self.compiles and stage == "fit":
            self.net = torch.compile(self.net, backend="eager")


class Shrinking(Net):
    def on_train_end(self):
        self.net[2].weight.data.mul_(0.5)


class NewProcess(toys.Saboteur):
    """Each attempt begins with the globals of a new process."""

    def __init__(self):
        reset()


def quantized():
    from torch.ao import quantization

    model = nn.Sequential(quantization.QuantStub(), *layers(), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("fbgemm")
    return quantization.prepare_qat(model)


class Quantized(Net):
    def __init__(self):
        super().__init__()
        self.net = quantized()


class Watchful(Net):
    """Keeps its best error. With `steers`, training reads what validation has found."""

    def __init__(self, steers):
        super().__init__()
        self.errors, self.best, self.weight = [], 1e9, 1.0
        self.steers = steers

    def validation_step(self, batch, batch_idx):
        self.errors.append((self(batch[0]) - batch[1]).square().mean().item())

    def on_validation_epoch_end(self):
        self.best = min(self.best, sum(self.errors))
        self.log("best", self.best)
        self.errors.clear()
        if self.steers:
            self.weight *= 0.5

    def training_step(self, batch, batch_idx):
        return self.weight * super().training_step(batch, batch_idx)


class Coupled(Net):
    """Its loss joins the samples, or only looks as if it might, in the way that `how` names."""

    def __init__(self, how):
        super().__init__()
        self.how = how
        self.norm = nn.BatchNorm1d(4) if how == "batch norm" else nn.Dropout(0.5 * (how == "dropout"))
        self.teacher = nn.Parameter(torch.zeros(()), requires_grad=False)

    def training_step(self, batch, batch_idx):
        inputs, targets = batch
        if self.how == "noise":
            inputs = inputs + torch.randn_like(inputs)
        if self.how == "centered":
            inputs = inputs - inputs.mean(0)
        outputs = self(self.norm(inputs)) + self.teacher
        if self.how == "all_gather":
            outputs, targets = (self.all_gather(one, sync_grads=True).reshape(-1, 1) for one in (outputs, targets))
        if self.how == "torch.distributed" and torch.distributed.is_initialized():
            torch.distributed.all_reduce(targets)
        if self.how == "hardest":
            return (outputs - targets).square().flatten().sort().values[-4:].mean()
        epochs = {"negatives": range(4), "negatives later": [3], "negatives in between": [1]}
        if self.current_epoch in epochs.get(self.how, ()):
            return nn.functional.cross_entropy(outputs @ targets.T, torch.arange(len(targets)))
        errors = (outputs - targets).square()
        if self.how == "a file":
            with open("errors", "a") as file:  # noqa: PTH123
                print(len(errors), file=file)
        if self.how == "rank":
            errors = errors * (1 + self.global_rank)
        if self.how == "batch_idx":
            errors = errors / (1 + batch_idx)
        self.log("loss", errors.mean(), sync_dist=True)
        return errors.sum() if self.how == "sum" else errors.mean()

    def on_train_batch_end(self, *_):
        if self.how == "teacher":
            self.teacher.data.lerp_(self.net[2].bias[0].detach(), 0.1)


class Skipping(Net):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) if batch[0][0, 0] > -0.5 else None


class Gathering(Net):
    def __init__(self):
        super().__init__()
        self.seen = []

    def validation_step(self, batch, batch_idx):
        self.seen.append(batch[1])

    def on_validation_epoch_end(self):
        count = torch.tensor(float(len(torch.cat(self.seen))))
        torch.distributed.all_reduce(count)
        self.log("count", count)
        self.log("share", self.all_gather(count).sum() / self.trainer.world_size)
        self.seen = []


class Exhausted(Net):
    def training_step(self, batch, batch_idx):
        return next(iter([]))


def mixing_collate(samples):
    inputs, targets = torch.utils.data.default_collate(samples)
    return 0.8 * inputs + 0.2 * inputs.roll(1, 0), targets


def padding_collate(samples):
    """Each input is a sequence, of a length that goes by its target."""
    sequences = [inputs.expand(1 + int(3 * abs(target)), 4) for inputs, target in samples]
    return nn.utils.rnn.pad_sequence(sequences, batch_first=True), torch.stack([target for _, target in samples])


class Pooling(nn.Module):
    def __init__(self, masks):
        super().__init__()
        self.net, self.dropout, self.masks = layers(), nn.Dropout(0.3), masks

    def forward(self, inputs):
        real = inputs.any(2, keepdim=True) if self.masks else torch.ones_like(inputs[..., :1])
        return (self.net(self.dropout(inputs)) * real).sum(1) / real.sum(1)


def spoiled_rows(split="training"):
    """The third step's batch holds a NaN."""
    inputs, targets = (torch.cat([tensor] * 4) for tensor in rows().tensors)
    inputs[20] = float("nan")
    return torch.utils.data.TensorDataset(inputs, targets)


class Scheduled(Net):
    """Takes each epoch's weight from an iterator. With `restores`, it brings that back itself."""

    def __init__(self, kind, restores=False):
        super().__init__()
        weights = [1.0, 0.5, 0.25, 0.125]
        iterators = {"list": iter(weights), "generator": (0.5**number for number in range(9))}
        self.weights, self.restores = iterators[kind], restores

    def on_train_epoch_start(self):
        self.weight = next(self.weights)

    def training_step(self, batch, batch_idx):
        return self.weight * super().training_step(batch, batch_idx)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["taken"] = (self.global_step + 3) // 4

    def on_load_checkpoint(self, checkpoint):
        for _ in range(checkpoint["taken"] * self.restores):
            next(self.weights)


class Lookahead(torch.optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters, 0.05)
        self.steps, self.slow = 0, [weight.detach().clone() for weight in self.param_groups[0]["params"]]

    def step(self, closure=None):
        loss, self.steps = super().step(closure), self.steps + 1
        for slow, weight in zip(self.slow, self.param_groups[0]["params"], strict=True) if self.steps % 4 == 0 else ():
            weight.data.copy_(slow.lerp_(weight.data, 0.5))
        return loss


def absolute_error(outputs, targets):
    return (outputs - targets).abs().mean()


class ByEpoch(Net):
    """What `kept` names is used or changed only at an epoch's end."""

    def __init__(self, kept):
        super().__init__()
        self.kept, self.level, self.mean = kept, nn.Parameter(torch.zeros(())), np.float64(0)
        self.second = torch.optim.Adam([self.level], 0.3)
        self.criterion, self.history = nn.functional.mse_loss, {"training": 0.0, "validation": 0.0}

    def configure_optimizers(self):
        optimizer = (
            Lookahead(self.net.parameters()) if self.kept == "optimizer class" else super().configure_optimizers()
        )
        self.schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.1)
        return optimizer

    def step_on(self, batch, split):
        loss = self.criterion(self(batch[0]), batch[1])
        self.history[split] += loss.item()
        return loss

    def training_step(self, batch, batch_idx):
        return self.step_on(batch, "training") * self.level.detach().exp()

    def validation_step(self, batch, batch_idx):
        self.log("error", self.step_on(batch, "validation"))

    def on_train_epoch_end(self):
        self.mean = (self.mean + 1).round(2)
        if self.kept == "scheduler":
            self.schedule.step()
        elif self.kept == "second optimizer":
            self.second.zero_grad()
            (self.level * self.history["training"]).backward()
            self.second.step()
        elif self.kept == "function":
            self.criterion = absolute_error
        elif self.kept == "lambda":
            self.criterion = lambda outputs, targets: absolute_error(outputs, targets)
        elif self.kept == "history":
            self.level.data -= 0.001 * self.history["validation"]


@functools.cache
def meter():
    return {"total": 0.0}


class Metered(Net):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        meter()["total"] += loss.item()
        return loss

    def on_fit_start(self):
        meter.cache_clear()

    def on_train_epoch_end(self):
        self.trainer.optimizers[0].param_groups[0]["lr"] = 0.1 / meter()["total"]
