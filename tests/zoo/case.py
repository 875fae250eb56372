"""A subject of the zoo, both as a config and as a loop written by hand."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.overrides import TorchFunctionMode
from torch.utils.data import default_collate

from stagewise.data.seeds import derive_seed, reseed

BATCH_SIZE = 4
PARTS = 2  # of a divided batch
IGNORED = -100
# What a micro-batch's loss counts for in that of its batch.
SHARES = {
    "labels": lambda part, whole: int((part["labels"] != IGNORED).sum()) / int((whole["labels"] != IGNORED).sum()),
    "samples": lambda part, whole: len(part["labels"]) / len(whole["labels"]),
    "sum": lambda part, whole: 1,
}


class Skipped(Exception):
    """The subject cannot be built small, or fails without Stagewise."""


@dataclass(frozen=True)
class Reference:
    """What training gives without Stagewise."""

    model: torch.nn.Module
    first_weights: dict
    weights: dict  # as training has left them


class Case(ABC):
    """Its constructor may write files into the working directory. A model takes a batch as keyword arguments."""

    steps = 3
    saved_step = 1
    killed_step = 2
    rate = 0.02

    def __init__(self, samples):
        """`samples` are those of one epoch, in order. The first batch is also the validation split."""
        self.samples = samples
        self.file = Path("samples.pt").resolve()
        torch.save({"training": samples, "validation": samples[:BATCH_SIZE]}, self.file)

    @abstractmethod
    def build_model(self):
        """The model before training."""

    @abstractmethod
    def sections(self):
        """What the config says beside, or in place of, the sections that all subjects share."""

    def settings(self):
        return {
            "name": "zoo",
            "data": {"_target_": "zoo.user_code.samples", "file": str(self.file), "splits": {"test": None}},
            "loader": {"batch_size": BATCH_SIZE, "shuffle": False},
            # Adam would turn the rounding errors of a gradient that is zero into whole steps.
            "optimizer": {"_target_": "torch.optim.SGD", "lr": self.rate, "momentum": 0.9},
            "trainer": {"log_every_steps": 1},
            "callbacks": [],
            "stages": [{"name": "a", "steps": self.steps}],
            **self.sections(),
        }

    def batch(self, step, parts=1):
        """The micro-batches of a step."""
        start, size = step * BATCH_SIZE % len(self.samples), BATCH_SIZE // parts
        return [default_collate(self.samples[at : at + size]) for at in range(start, start + BATCH_SIZE, size)]

    def run(self, model, batch):
        return model(**batch)

    def backward(self, model, step, parts, share, only=None):
        """Compute a step's gradient, with the random numbers that Stagewise promises for it. Returns the loss."""
        model.zero_grad()
        (whole,), total = self.batch(step), 0
        for number, part in enumerate(self.batch(step, parts)):
            if only not in (None, number):
                continue
            reseed(derive_seed(0, "step", step, number))
            weight = SHARES[share](part, whole)
            loss = self.run(model, part)["loss"] * weight
            loss.backward()
            total += loss.detach()
        return total

    def build_optimizer(self, parameters):
        return torch.optim.SGD(parameters, self.rate, momentum=0.9)

    def after_step(self, loss):
        """Where a scheduler steps."""
        return

    def reference(self, parts=1, share="labels"):
        model = self.build_model().train()
        first_weights = weights_of(model)
        optimizer = self.build_optimizer([weight for weight in model.parameters() if weight.requires_grad])
        for step in range(self.steps):
            self.after_step(optimizer.step(lambda step=step: self.backward(model, step, parts, share)))
        return Reference(model, first_weights, weights_of(model))

    def reference_of_replicas(self, share):
        """As DDP trains: each micro-batch has a model of its own, and the first one's is the result."""
        first, *others = models = [self.build_model().train() for _ in range(PARTS)]
        first_weights = weights_of(first)
        optimizer = self.build_optimizer([weight for weight in first.parameters() if weight.requires_grad])
        for step in range(self.steps):
            for other in others:
                other.load_state_dict(first.state_dict())
            for number, model in enumerate(models):
                self.backward(model, step, PARTS, share, only=number)
            for weights in zip(*(model.parameters() for model in models), strict=True):
                if gradients := [weight.grad for weight in weights if weight.grad is not None]:
                    weights[0].grad = sum(gradients)
            optimizer.step()
        return Reference(first, first_weights, weights_of(first))

    def exact_share(self):
        """The key of SHARES by which micro-batches give the undivided gradient. None if samples see each other."""
        model = self.build_model().train()
        first_weights = weights_of(model)

        def effects(parts, share):
            """The gradients, and the buffers that the forward passes leave."""
            model.load_state_dict(first_weights, strict=False)
            with _NoRandomness():
                self.backward(model, 0, parts, share)
            gradients = {key: weight.grad for key, weight in model.named_parameters() if weight.grad is not None}
            buffers = {key: value for key, value in model.named_buffers() if key in first_weights}
            return {key: value.to_dense().to(torch.float64, copy=True) for key, value in (gradients | buffers).items()}

        whole = effects(1, "samples")
        noise = 1e-6 * sum(weight.grad.to_dense().norm() for weight in model.parameters() if weight.grad is not None)

        def equals_whole(found):
            differences = {key: (found.get(key, 0) - value).nan_to_num() for key, value in whole.items()}
            return all(differences[key].norm() <= 1e-3 * value.norm() + noise for key, value in whole.items())

        return next((share for share in SHARES if equals_whole(effects(PARTS, share))), None)

    def answer(self, model):
        """The loss and the logits for the validation split."""
        reseed(0)
        with torch.no_grad():
            output = self.run(model.eval(), self.batch(0)[0])
        return {"loss": output["loss"], "logits": output["logits"]}

    def exports(self, folder, trained):
        """By name, each export in a stage's folder as a user would open it. None for one that may be left out.

        `trained` is the reference's model.
        """
        model = self.build_model()
        model.load_state_dict(load_file(folder / "model.safetensors"))
        return {"model.safetensors": model}

    def comparable(self, weights):
        """The weights without the wrappers that only one side has."""
        return weights


def weights_of(model):
    return {key: value.clone() for key, value in model.state_dict().items() if isinstance(value, torch.Tensor)}


class _NoRandomness(TorchFunctionMode):
    """Turns off dropout, stochastic depth and noise, but leaves the model in train mode."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name.startswith("dropout"):
            return args[0] if args else kwargs["input"]
        if name == "scaled_dot_product_attention":
            args, kwargs = args[:4], {**kwargs, **dict(zip(["dropout_p", "is_causal"], args[4:], strict=False))}
            kwargs["dropout_p"] = 0.0
        result = func(*args, **kwargs)
        if isinstance(result, torch.nn.Parameter):  # of a module that is being built
            return result
        if name in ("rand", "rand_like", "uniform_", "bernoulli", "bernoulli_", "exponential_"):
            return result.fill_(0.999)
        return result.zero_() if name in ("randn", "randn_like", "normal_") else result
