"""Every optimizer and every scheduler of torch, on a small perceptron."""

import inspect

import torch
from torch.optim import lr_scheduler, swa_utils

from stagewise.config.instantiate import build
from zoo.case import BATCH_SIZE, Case

_FALLING = {"_target_": "zoo.user_code.slowly_falling", "_partial_": True}
_SCHEDULERS = {
    "ChainedScheduler": {"_target_": "zoo.user_code.chained"},
    "CosineAnnealingLR": {"T_max": 7},
    "CosineAnnealingWarmRestarts": {"T_0": 2, "T_mult": 2},
    "ConstantLR": {"total_iters": 7},
    "CyclicLR": {"base_lr": 0.01, "max_lr": 0.1, "step_size_up": 3, "mode": "triangular2"},
    "ExponentialLR": {"gamma": 0.8},
    "LambdaLR": {"lr_lambda": _FALLING},
    "LinearLR": {"total_iters": 7},
    "MultiStepLR": {"milestones": [2, 7]},
    "MultiplicativeLR": {"lr_lambda": _FALLING},
    "OneCycleLR": {"max_lr": 0.1, "total_steps": 9},
    "PolynomialLR": {"total_iters": 9, "power": 2},
    "ReduceLROnPlateau": {"patience": 1, "threshold": 0.5, "factor": 0.5},
    "SWALR": {"swa_lr": 0.1, "anneal_epochs": 7},
    "SequentialLR": {"_target_": "zoo.user_code.in_sequence"},
    "StepLR": {"step_size": 3, "gamma": 0.5},
}


def _subclasses(base, *modules):
    """The names of the modules' public subclasses of `base`."""
    members = [member for module in modules for member in inspect.getmembers(module, inspect.isclass)]
    return sorted({name for name, found in members if issubclass(found, base) and found is not base and name[0] != "_"})


def points():
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(3 * BATCH_SIZE, 4, generator=generator)
    return [{"inputs": row, "labels": (row[:2] > 0).sum()} for row in inputs]


class OptimizerCase(Case):
    steps = 9  # RAdam changes its rule after the fifth
    saved_step = 4
    killed_step = 7

    @staticmethod
    def names():
        return _subclasses(torch.optim.Optimizer, torch.optim)

    def __init__(self, name):
        super().__init__(points())
        self.model = {"_target_": f"zoo.user_code.{'SparseTable' if name == 'SparseAdam' else 'Perceptron'}"}
        self.optimizer = {"_target_": f"torch.optim.{name}", "lr": self.rate}
        if "momentum" in inspect.signature(getattr(torch.optim, name)).parameters:
            self.optimizer["momentum"] = 0.9

    def sections(self):
        return {"model": self.model, "optimizer": self.optimizer}

    def build_model(self):
        return build(self.model)

    def build_optimizer(self, parameters):
        return build(self.optimizer, parameters)


class SchedulerCase(OptimizerCase):
    @staticmethod
    def names():
        return _subclasses(lr_scheduler.LRScheduler, lr_scheduler, swa_utils)

    def __init__(self, name):
        super().__init__("SGD")
        module = lr_scheduler if hasattr(lr_scheduler, name) else swa_utils
        self.scheduler = {"_target_": f"{module.__name__}.{name}", **_SCHEDULERS.get(name, {})}
        self.watches_loss = name == "ReduceLROnPlateau"

    def sections(self):
        monitor = {"monitor": "loss"} if self.watches_loss else {}
        return {**super().sections(), "scheduler": {**self.scheduler, **monitor}}

    def build_optimizer(self, parameters):
        optimizer = super().build_optimizer(parameters)
        self.running = build(self.scheduler, optimizer)
        return optimizer

    def after_step(self, loss):
        self.running.step(*([loss] if self.watches_loss else []))
