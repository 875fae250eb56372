"""The right values for the models of tests/project/stateful.py: those of a stock Trainer."""

import lightning.pytorch as pl
import torch

import stagewise
import stateful
from harness import OWN, config

STATEFUL = config(
    OWN,
    model="stateful.Net",
    data={"_target_": "stateful.rows", "splits": {"test": None}},
    loader={"shuffle": False},
    callbacks=["stateful.NewProcess"],
    checkpoint={"every_steps": 1},
    stages=[{"name": "a", "steps": 8}],
)


def stateful_config(model, *callbacks, **sections):
    return config(STATEFUL, model=model, callbacks=[*STATEFUL["callbacks"], *callbacks], **sections)


def stock_fit(module, *callbacks, steps=8, batch_size=8, **options):
    stateful.reset()
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = pl.Trainer(max_steps=steps, accelerator="cpu", callbacks=list(callbacks), **quiet, **options)
    trainer.fit(module, torch.utils.data.DataLoader(stateful.rows(), batch_size))
    return module


def assert_has_weights_of(module, folder):
    torch.testing.assert_close(stagewise.read_weights(folder.checkpoint), dict(module.state_dict()), rtol=0, atol=0)


def error_of(module):
    inputs, targets = stateful.rows("validation").tensors
    return (module(inputs) - targets).square().mean().item()
