"""The Lightning module that trains any `nn.Module`."""

import sys
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from stagewise.config.objects import build, build_callable
from stagewise.config.schema import SCHEDULER_KEYS
from stagewise.errors import StagewiseError, did_you_mean
from stagewise.training.scores import Scores

Spec = dict[str, Any]
VALIDATION_PREFIX = "val_"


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
        built: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(ignore="built", logger=False)
        self.model = build(model) if built is None else built
        self.loss = build_callable(loss) if loss else None
        self.set_names = [""]  # the evaluation sets
        self.sharded = False  # whether each process sees only its share of them
        self._step_loss: Tensor | None = None
        self._scores: Scores | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def _run(self, batch: Any) -> tuple[Tensor, Any, Any]:
        """The loss, and the prediction and target that metrics get."""
        if self.loss is None:
            output = self._call(batch)
            loss = output if isinstance(output, Tensor) else _field(output, "loss")
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                raise StagewiseError(
                    "There is no `loss` section, so the model must return one number as its loss, or something "
                    f"with a `loss` field; it returned {_described(output)}. Add a `loss` section."
                )
            return loss, _field(output, "logits", output), _field(batch, "labels", batch)
        if not isinstance(batch, list | tuple) or len(batch) != 2:
            raise StagewiseError(
                f"With a `loss` section, a batch must be (inputs, target); this one is {_described(batch)}. "
                "Return pairs from the dataset, or remove `loss` and let the model compute it."
            )
        output = self._call(batch[0])
        return self.loss(output, batch[1]), output, batch[1]

    def _call(self, inputs: Any) -> Any:
        return self.model(**inputs) if isinstance(inputs, Mapping) else self.model(inputs)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        loss = self._run(batch)[0]
        passes = self.trainer.accumulate_grad_batches
        total = loss.detach().float() + (0 if self._step_loss is None else self._step_loss)
        self._step_loss = total if (batch_idx + 1) % passes else None
        if self._step_loss is None:
            # Processes exchange their losses only where someone looks at the mean.
            logged = (self.global_step + 1) % self.trainer.log_every_n_steps == 0  # type: ignore[attr-defined]
            watched = (self.hparams["scheduler"] or {}).get("monitor") == "loss"
            mean = total / passes
            self.log("loss", self.trainer.strategy.reduce(mean) if logged or watched else mean)
        return loss

    def configure_optimizers(self) -> Any:
        parameters = [parameter for parameter in self.parameters() if parameter.requires_grad]
        if not parameters:
            raise StagewiseError("The model has no trainable parameter. Check `trainable` and `frozen`.")
        optimizer = build(self.hparams["optimizer"], parameters)
        spec = self.hparams["scheduler"]
        if spec is None:
            return optimizer
        scheduler = build({key: value for key, value in spec.items() if key not in SCHEDULER_KEYS}, optimizer)
        if isinstance(scheduler, ReduceLROnPlateau) != bool(spec["monitor"]):
            raise StagewiseError("scheduler.monitor goes with ReduceLROnPlateau, which needs one such as val_loss.")
        # Lightning counts a frequency in micro-batches and knows no validation interval; both are done here.
        frequency = {"step": 1, "epoch": spec["frequency"], "validation": sys.maxsize}[spec["interval"]]
        interval = "epoch" if spec["interval"] == "epoch" else "step"
        settings = {
            "scheduler": scheduler,
            "interval": interval,
            "frequency": frequency,
            "monitor": spec["monitor"],
        }
        return {"optimizer": optimizer, "lr_scheduler": settings}

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        spec = self.hparams["scheduler"]
        if spec["interval"] != "step" or self.global_step % spec["frequency"] == 0:
            super().lr_scheduler_step(scheduler, metric)

    def on_validation_end(self) -> None:
        spec = self.hparams["scheduler"]
        if not self.trainer.lr_scheduler_configs or spec["interval"] != "validation":
            return
        metrics, monitor = self.trainer.callback_metrics, spec["monitor"]
        if monitor and monitor not in metrics:
            hint = did_you_mean(monitor, metrics) or f" There are: {', '.join(metrics)}."
            raise StagewiseError(f'scheduler.monitor is "{monitor}", which is no metric.{hint}')
        self.lr_scheduler_step(self.trainer.lr_scheduler_configs[0].scheduler, metrics.get(monitor))

    def on_validation_epoch_start(self) -> None:
        self._scores = Scores(self.hparams["metrics"] or {}, self.set_names, self.device, self.sharded)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        assert self._scores is not None
        assert self.trainer._results is not None
        self._scores.add(dataloader_idx, *self._run(batch), samples=self.trainer._results.batch_size or 1)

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


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)}"
    return f"a {type(value).__name__}" + (f" of {len(value)}" if isinstance(value, list | tuple | Mapping) else "")
