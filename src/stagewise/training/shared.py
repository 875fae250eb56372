"""The Lightning module that trains any `nn.Module`."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from stagewise.config.objects import build, build_callable, locate, takes
from stagewise.config.tree import TARGET
from stagewise.config.values import SCHEDULER_KEYS
from stagewise.errors import StagewiseError, did_you_mean
from stagewise.training.objectives import Losses, described, mean_loss
from stagewise.training.scopes import Together, build_optimizers
from stagewise.training.scores import Scores

Spec = dict[str, Any]
VALIDATION_PREFIX = "val_"
STAGE_STEPS = "stage_steps"


def spans_stage(scheduler: Spec) -> bool:
    return STAGE_STEPS not in scheduler and takes(locate(scheduler[TARGET]), STAGE_STEPS)


def call(model: nn.Module, inputs: Any) -> Any:
    return model(**inputs) if isinstance(inputs, Mapping) else model(inputs)


class SharedModule(LightningModule):
    """Each argument is the config section of that name. The user's model is `self.model`."""

    def __init__(
        self,
        model: Spec,
        loss: Spec | None = None,
        metrics: dict[str, Spec] | None = None,
        optimizer: Spec | None = None,
        scheduler: Spec | None = None,
        *,
        losses: dict[str, Spec] | None = None,
        optimizers: dict[str, Spec] | None = None,
        batch_transforms: list[Spec] | None = None,
        built: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(ignore="built", logger=False)
        self.model = build(model) if built is None else built
        self.loss = Losses(losses) if losses else build_callable(loss) if loss else None
        self.transforms = [build_callable(spec) for spec in batch_transforms or ()]
        self.scopes = optimizers or (
            {"": {"keys": None, "optimizer": optimizer, "scheduler": scheduler}} if optimizer else {}
        )
        self.schedules = [scope["scheduler"] for scope in self.scopes.values() if scope["scheduler"]]
        self.watches_loss = any(str(spec["monitor"]).startswith("loss") for spec in self.schedules)
        self.has_onlookers = True  # whether callbacks may read the loss of any step
        self.set_names = [""]  # the evaluation sets
        self.sharded = False  # whether each process sees only its share of them
        self._step_losses: dict[str, Tensor] = {}
        self._scores: Scores | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def _run(self, batch: Any) -> tuple[dict[str, Tensor], Any, Any]:
        """The losses by name, the output and the target."""
        if self.loss is None:
            output = call(self.model, batch)
            loss = output if isinstance(output, Tensor) else _field(output, "loss")
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                raise StagewiseError(
                    "There is no `loss` section, so the model must return one number as its loss, or something "
                    f"with a `loss` field; it returned {described(output)}. Add a `loss` section."
                )
            return {"loss": loss}, output, batch
        if not isinstance(batch, list | tuple) or len(batch) not in (2, 3):
            raise StagewiseError(
                f"With a `loss` section, a batch must be (inputs, target) or (inputs, target, weights); this one is "
                f"{described(batch)}. Return pairs from the dataset, or remove `loss` and let the model compute it."
            )
        output, target, weights = call(self.model, batch[0]), batch[1], batch[2] if len(batch) == 3 else None
        if isinstance(self.loss, Losses):
            return self.loss(output, target, weights), output, target
        return {"loss": mean_loss(self.loss, output, target, weights)}, output, target

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        for transform in self.transforms:
            batch = transform(batch)
        losses, trainer = self._run(batch)[0], self.trainer
        looked_at = self.watches_loss or (self.global_step + 1) % trainer.log_every_n_steps == 0  # type: ignore[attr-defined]
        if looked_at or self.has_onlookers:
            passes = trainer.accumulate_grad_batches
            totals = {name: loss.detach().float() + self._step_losses.get(name, 0) for name, loss in losses.items()}
            self._step_losses = totals if (batch_idx + 1) % passes else {}
            for name, total in totals.items() if not self._step_losses else ():
                # Processes exchange their losses only where someone looks at the mean.
                self.log(name, trainer.strategy.reduce(total / passes) if looked_at else total / passes)
        return losses["loss"]

    def configure_optimizers(self) -> Any:
        if not self.scopes:  # a stage of no steps
            return torch.optim.SGD([torch.zeros(())], lr=0)
        trainable = [parameter for parameter in self.parameters() if parameter.requires_grad]
        if not trainable:
            raise StagewiseError("The model has no trainable parameter. Check `trainable` and `frozen`.")
        optimizers = build_optimizers(dict(self.model.named_parameters(remove_duplicate=False)), trainable, self.scopes)
        pairs = zip(self.scopes.values(), optimizers, strict=True)
        # Lightning takes several optimizers only from a module that steps them by hand. on_fit_start goes on from here.
        self.automatic_optimization = False
        return optimizers, [self._scheduler(scope["scheduler"], own) for scope, own in pairs if scope["scheduler"]]

    def _scheduler(self, spec: Spec, optimizer: torch.optim.Optimizer) -> Any:
        arguments = {key: value for key, value in spec.items() if key not in SCHEDULER_KEYS}
        if spans_stage(spec):
            steps = self.trainer.estimated_stepping_batches
            arguments[STAGE_STEPS] = steps if spec["frequency"] == 1 else steps / spec["frequency"]
            if spec["interval"] != "step":
                raise StagewiseError(f"{spec[TARGET]} spans the stage's steps, so its interval must be step.")
        scheduler = build(arguments, optimizer)
        if isinstance(scheduler, ReduceLROnPlateau) != bool(spec["monitor"]):
            raise StagewiseError("scheduler.monitor goes with ReduceLROnPlateau, which needs one such as val_loss.")
        return scheduler

    def on_fit_start(self) -> None:
        self.automatic_optimization, strategy = True, self.trainer.strategy
        for config, spec in zip(strategy.lr_scheduler_configs, self.schedules, strict=True):
            # Lightning counts a frequency in micro-batches and knows no validation interval; both are done here.
            config.interval = "epoch" if spec["interval"] == "epoch" else "step"
            config.frequency = {"step": 1, "epoch": spec["frequency"], "validation": sys.maxsize}[spec["interval"]]
            config.monitor, config.reduce_on_plateau = spec["monitor"], bool(spec["monitor"])
        if len(strategy.optimizers) > 1:
            together = Together(strategy.optimizers)
            strategy._lightning_optimizers = [LightningOptimizer._to_lightning_optimizer(together, strategy)]

    def optimizer_zero_grad(self, *_: Any) -> None:
        for optimizer in self.trainer.optimizers:
            optimizer.zero_grad()

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        pairs = zip(self.trainer.lr_scheduler_configs, self.schedules, strict=True)
        spec = next(spec for config, spec in pairs if config.scheduler is scheduler)
        if spec["interval"] != "step" or self.global_step % spec["frequency"] == 0:
            super().lr_scheduler_step(scheduler, metric)

    def on_validation_end(self) -> None:
        for config, spec in zip(self.trainer.lr_scheduler_configs, self.schedules, strict=False):
            metrics, monitor = self.trainer.callback_metrics, spec["monitor"]
            if spec["interval"] != "validation":
                continue
            if monitor and monitor not in metrics:
                hint = did_you_mean(monitor, metrics) or f" There are: {', '.join(metrics)}."
                raise StagewiseError(f'scheduler.monitor is "{monitor}", which is no metric.{hint}')
            self.lr_scheduler_step(config.scheduler, metrics.get(monitor))

    def on_validation_epoch_start(self) -> None:
        self._scores = Scores(self.hparams["metrics"] or {}, self.set_names, self.device, self.sharded)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        assert self._scores is not None
        assert self.trainer._results is not None
        losses, output, target = self._run(batch)
        if isinstance(self.loss, Losses):
            usual = self.loss.measured(output, target)
        elif self.loss is None:
            usual = _field(output, "logits", output), _field(target, "labels", target)
        else:
            usual = output, target
        self._scores.add(dataloader_idx, losses, (output, target), usual, self.trainer._results.batch_size or 1)

    def on_validation_epoch_end(self) -> None:
        assert self._scores is not None
        values, self._scores = self._scores.results(), None
        prefix = VALIDATION_PREFIX if self.trainer.state.fn == "fit" else ""
        self.log_dict({prefix + name: value for name, value in values.items()})

    def on_test_epoch_start(self) -> None:
        self.on_validation_epoch_start()

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.validation_step(batch, batch_idx, dataloader_idx)

    def on_test_epoch_end(self) -> None:
        self.on_validation_epoch_end()


def _field(holder: Any, name: str, default: Any = None) -> Any:
    return holder.get(name, default) if isinstance(holder, Mapping) else getattr(holder, name, default)
