"""The one interface through which a stage uses its Lightning module: the user's own, or the shared one."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import nn

from stagewise.patches.of_lightning import exclude_logging_from_compilation
from stagewise.training.lightning.internals import training_step_arguments
from stagewise.training.losses.reductions import Reduction, Term
from stagewise.training.model.shared_module import SharedModule
from stagewise.training.model.starting_weights import StartingWeights


class TrainModule:
    """A user's own LightningModule. Its steps and hooks may read and change anything."""

    has_user_hooks = True
    model_prefix = ""  # of the user's own keys in the module's state dict

    def __init__(self, module: LightningModule) -> None:
        self.module = module

    @property
    def model(self) -> nn.Module:
        """The model as the user's code built it, or the PeftModel that `adapter` has wrapped it in."""
        return self.module

    @property
    def loss(self) -> Any:
        """What the config's `loss`, `losses` or `objective` has built."""
        return None

    @property
    def loss_gets_whole_batch(self) -> bool:
        return False

    def modules_without_dropout(self) -> list[nn.Module]:
        """The modules to keep in eval mode, if the objective wants dropout to be off."""
        is_wanted = getattr(self.loss, "without_dropout", False)
        return [part for part in self.model.modules() if _drops(part)] if is_wanted else []

    def take_starting_weights(self) -> None:
        """Before a stage's first step."""
        for part in self.loss.modules() if isinstance(self.loss, nn.Module) else ():
            if isinstance(part, StartingWeights):
                part.take(self.model)

    def compiled(self) -> Any:
        """What to give to `Trainer.fit` for `trainer.compile`."""
        exclude_logging_from_compilation(self.module)
        return torch.compile(self.module)

    def before_micro_batches(
        self, micro_batches: Iterator[Any], preview: Callable[[list[Any]], Iterable[Any]]
    ) -> Iterator[Any]:
        """At the start of a step. `preview` gives loaded micro-batches as `training_step` will get them."""
        return micro_batches

    def forward_pass(self, batch: Any, index: int) -> None:
        """Run the model as a training step does, without the backward pass."""
        self._training_step(batch, index)

    def loss_terms(self, batch: Any, index: int) -> dict[str, Term]:
        """The terms of a training step's loss, each with the number of items that it averages."""
        output = self._training_step(batch, index)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        return {"loss": Term(torch.zeros(()) if loss is None else loss, Reduction())}

    def _training_step(self, batch: Any, index: int) -> Any:
        return self.module.training_step(*training_step_arguments(self.module.trainer, batch, index))

    def observing_inputs(self, observer: Callable[[Any], None]) -> AbstractContextManager[None] | None:
        """A context in which `observer` gets the model's inputs. None if only hooks on its submodules can see them."""
        return None

    def name_evaluation_sets(self, names: list[str]) -> None:
        """Before an evaluation. A user's module tells its sets apart by `dataloader_idx`."""

    def depends_on_validation(self, watchers: Sequence[Any]) -> bool:
        """Whether validation can change training, given the schedulers and callbacks that monitor a metric."""
        return bool(watchers)  # a metric's name does not tell whether validation logs it


class SharedTrainModule(TrainModule):
    """The shared module, which runs only the user's `forward` and loss."""

    has_user_hooks = False
    model_prefix = "model."
    module: SharedModule

    @property
    def model(self) -> nn.Module:
        return self.module.model

    @property
    def loss(self) -> Any:
        return self.module.loss

    @property
    def loss_gets_whole_batch(self) -> bool:
        return self.module.loss_gets_whole_batch

    def compiled(self) -> Any:
        self.model.compile()
        return self.module

    def before_micro_batches(
        self, micro_batches: Iterator[Any], preview: Callable[[list[Any]], Iterable[Any]]
    ) -> Iterator[Any]:
        if not self.module.looks_ahead:
            return micro_batches
        loaded = list(micro_batches)
        self.module.look_ahead(preview(loaded))
        return iter(loaded)

    def forward_pass(self, batch: Any, index: int) -> None:
        self.module.loss_terms(batch, counts=False)

    def loss_terms(self, batch: Any, index: int) -> dict[str, Term]:
        return self.module.loss_terms(batch, counts=True)

    def observing_inputs(self, observer: Callable[[Any], None]) -> AbstractContextManager[None] | None:
        return None if self.module.has_objective else self.module.observing_inputs(observer)

    def name_evaluation_sets(self, names: list[str]) -> None:
        self.module.expect_sets(names)

    def depends_on_validation(self, watchers: Sequence[Any]) -> bool:
        steps_at_validation = any(spec["interval"] == "validation" for spec in self.module.schedules)
        return steps_at_validation or any(watcher.monitor != "loss" for watcher in watchers)


def _drops(part: nn.Module) -> bool:
    """Whether it is a dropout layer, or may apply the rate of one by its own mode, as attention does."""
    rates = [one.p for one in (part, *part.children()) if isinstance(one, nn.Dropout)]
    return any([*rates, *(value for name, value in vars(part).items() if "drop" in name and type(value) is float)])


def train_module(module: LightningModule) -> TrainModule:
    return SharedTrainModule(module) if isinstance(module, SharedModule) else TrainModule(module)


def user_model(module: LightningModule) -> nn.Module:
    return train_module(module).model
