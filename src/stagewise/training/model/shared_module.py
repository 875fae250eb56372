"""The Lightning module that trains any `nn.Module`."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from stagewise.config.instantiate import build, build_callable, locate, takes
from stagewise.config.schema.value_types import SCHEDULER_KEYS
from stagewise.config.tree import TARGET
from stagewise.errors import StagewiseError, did_you_mean
from stagewise.training.losses.evaluation_metrics import EvaluationMetrics
from stagewise.training.losses.objectives import Losses, described, loss_term, warn_unless_a_mean
from stagewise.training.losses.reductions import Reduction, Term, stated, watched
from stagewise.training.losses.step_weights import Counts, StepWeights, counts_of, scaled
from stagewise.training.optim.optimizer_building import JointOptimizer, build_optimizers

Spec = dict[str, Any]
VALIDATION_PREFIX = "val_"
STAGE_STEPS = "stage_steps"
_TRIED_MICRO_BATCHES = 4


def spans_stage(scheduler: Spec) -> bool:
    return STAGE_STEPS not in scheduler and takes(locate(scheduler[TARGET]), STAGE_STEPS)


def call(model: nn.Module, inputs: Any) -> Any:
    return model(**inputs) if isinstance(inputs, Mapping) else model(inputs)


class _Scratch:
    """What the shared module keeps from one call to the next. None of it is state for a checkpoint."""

    def __init__(self) -> None:
        self.weights: StepWeights | None = None
        self.planned: Counts | None = None
        self.losses: dict[str, Tensor] = {}  # weighted, and summed over the step's micro-batches so far
        self.show_inputs: Callable[[Any], None] | None = None
        self.schedule_of: dict[int, Spec] = {}  # by the id of the scheduler
        self.micro_batches_seen = 0
        self.counting_needs_outputs = True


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
        self._scratch = _Scratch()
        self._scores: EvaluationMetrics | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def _run(self, batch: Any, *, counts: bool) -> tuple[dict[str, Term], Any, Any]:
        """The loss's terms by name, the output and the target. `counts` asks for the terms' reductions."""
        if self.loss is None:
            self._show(batch)
            output, calls = watched(lambda: call(self.model, batch), counts=counts)
            loss = output if isinstance(output, Tensor) else _field(output, "loss")
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                raise StagewiseError(
                    "There is no `loss` section, so the model must return one number as its loss, or something "
                    f"with a `loss` field; it returned {described(output)}. Add a `loss` section."
                )
            if (count := _field(output, "loss_count")) is not None:
                return {"loss": stated(loss, count)}, output, batch
            is_hugging_face = type(output).__module__.startswith("transformers")
            return {"loss": Term(loss, calls.reduction_of(loss, of_whole_batch=is_hugging_face))}, output, batch
        inputs, target, weights = _parts_of(batch)
        self._show(inputs)
        output = call(self.model, inputs)
        if isinstance(self.loss, Losses):
            return self.loss(output, target, weights, counts=counts), output, target
        return {"loss": loss_term(self.loss, output, target, weights, counts=counts)}, output, target

    @contextmanager
    def showing_inputs(self, observer: Callable[[Any], None]) -> Iterator[None]:
        """In here, `observer` gets what the model does."""
        self._scratch.show_inputs = observer
        try:
            yield
        finally:
            self._scratch.show_inputs = None

    def _show(self, inputs: Any) -> None:
        if self._scratch.show_inputs:
            self._scratch.show_inputs(inputs)

    def _with_total(self, terms: dict[str, Tensor]) -> dict[str, Tensor]:
        return self.loss.with_total(terms) if isinstance(self.loss, Losses) else terms

    def _transformed(self, batch: Any) -> Any:
        for transform in self.transforms:
            batch = transform(batch)
        return batch

    def run_forward(self, batch: Any) -> None:
        """The forward pass of a training step, and no more."""
        self._run(self._transformed(batch), counts=False)

    @property
    def counts_ahead(self) -> bool:
        """Whether a step needs `count_ahead`. Several terms share one gradient, which no later factor can mend."""
        return isinstance(self.loss, Losses) and len(self.loss.terms) > 1 and self.trainer.accumulate_grad_batches > 1

    def count_ahead(self, micro_batches: Iterable[Any]) -> None:
        """Count each term's items in this process's share of the next step."""
        assert isinstance(self.loss, Losses)
        planned: Counter[str] = Counter()
        needs_outputs = False
        for batch in map(self._transformed, micro_batches):
            known = self.loss.known_reductions(*_parts_of(batch)[1:])
            reductions = {name: reduction or Reduction() for name, reduction in known.items()}
            if None in known.values() and self._scratch.counting_needs_outputs:
                found = {name: term.reduction for name, term in self._run(batch, counts=True)[0].items()}
                needs_outputs |= found != reductions
                reductions = found
            planned.update(counts_of(reductions))
        self._scratch.planned, self._scratch.counting_needs_outputs = dict(planned), needs_outputs

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        trainer, step = self.trainer, self._scratch
        passes = trainer.accumulate_grad_batches
        is_divided, is_last = passes * trainer.world_size > 1, (batch_idx + 1) % passes == 0
        if batch_idx % passes == 0:
            step.weights, step.losses = StepWeights(passes, trainer.world_size, self._summed, step.planned), {}
        terms, output, target = self._run(self._transformed(batch), counts=is_divided)
        if is_divided:
            self._try_division(terms, output, target)
            losses, correction = self._weighted(terms, is_last)
        else:
            losses, correction = self._with_total({name: term.value for name, term in terms.items()}), None
        step.losses = {name: loss.detach().float() + step.losses.get(name, 0) for name, loss in losses.items()}
        looked_at = self.watches_loss or (self.global_step + 1) % trainer.log_every_n_steps == 0  # type: ignore[attr-defined]
        if is_last and (looked_at or self.has_onlookers):
            for name, total in step.losses.items():
                # Processes exchange their losses only where someone looks at the mean.
                self.log(name, trainer.strategy.reduce(total / passes) if looked_at else total / passes)
        return losses["loss"] if correction is None else losses["loss"] + correction

    def _weighted(self, terms: dict[str, Term], is_last: bool) -> tuple[dict[str, Tensor], Tensor | None]:
        """The losses with their share of the step, and what that changes in the losses of earlier micro-batches."""
        step = self._scratch
        assert step.weights is not None
        weighting = step.weights.weigh({name: term.reduction for name, term in terms.items()}, is_last=is_last)
        losses = self._with_total({name: scaled(term.value, weighting.factors[name]) for name, term in terms.items()})
        if weighting.rescale == 1:
            return losses, None
        for parameter in self.parameters():
            if parameter.grad is not None:
                parameter.grad.mul_(weighting.rescale)
        correction = step.losses["loss"] * (weighting.rescale - 1)
        step.losses = {name: loss * weighting.rescale for name, loss in step.losses.items()}
        return losses, correction

    def _summed(self, counts: Counts) -> Counts:
        if self.trainer.world_size == 1:
            return counts
        own = torch.tensor(list(counts.values()), dtype=torch.float64, device=self.device)
        return dict(zip(counts, self.trainer.strategy.reduce(own, reduce_op="sum").tolist(), strict=True))

    def _try_division(self, terms: dict[str, Term], output: Any, target: Any) -> None:
        self._scratch.micro_batches_seen += 1
        if self.loss is None or self._scratch.micro_batches_seen > _TRIED_MICRO_BATCHES:
            return
        inputs = {"loss": (self.loss, output, target)}
        if isinstance(self.loss, Losses):
            inputs = self.loss.inputs_of(output, target)
        for name, term in terms.items():
            if term.reduction == Reduction():
                warn_unless_a_mean(*inputs[name])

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
            self._scratch.schedule_of[id(config.scheduler)] = spec
        if len(strategy.optimizers) > 1:
            together = JointOptimizer(strategy.optimizers)
            strategy._lightning_optimizers = [LightningOptimizer._to_lightning_optimizer(together, strategy)]

    def optimizer_zero_grad(self, *_: Any) -> None:
        for optimizer in self.trainer.optimizers:
            optimizer.zero_grad()

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        spec = self._scratch.schedule_of.get(id(scheduler))  # a callback may have brought one of its own
        if spec is None or spec["interval"] != "step" or self.global_step % spec["frequency"] == 0:
            super().lr_scheduler_step(scheduler, metric)

    def on_validation_end(self) -> None:
        for config in self.trainer.lr_scheduler_configs:
            spec = self._scratch.schedule_of.get(id(config.scheduler))
            if spec is None or spec["interval"] != "validation":
                continue
            metrics, monitor = self.trainer.callback_metrics, spec["monitor"]
            if monitor and monitor not in metrics:
                hint = did_you_mean(monitor, metrics) or f" There are: {', '.join(metrics)}."
                raise StagewiseError(f'scheduler.monitor is "{monitor}", which is no metric.{hint}')
            self.lr_scheduler_step(config.scheduler, metrics.get(monitor))

    def on_validation_epoch_start(self) -> None:
        self._scores = EvaluationMetrics(self.hparams["metrics"] or {}, self.set_names, self.device, self.sharded)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        assert self._scores is not None
        assert self.trainer._results is not None
        losses, output, target = self._run(batch, counts=True)
        if isinstance(self.loss, Losses):
            usual = self.loss.measured(output, target)
        elif self.loss is None:
            usual = _field(output, "logits", output), _field(target, "labels", target)
        else:
            usual = output, target
        self._scores.add(dataloader_idx, losses, (output, target), usual, self.trainer._results.batch_size or 1)

    def on_validation_epoch_end(self) -> None:
        assert self._scores is not None
        values, self._scores = self._scores.results(self._with_total), None
        prefix = VALIDATION_PREFIX if self.trainer.state.fn == "fit" else ""
        self.log_dict({prefix + name: value for name, value in values.items()})

    def on_test_epoch_start(self) -> None:
        self.on_validation_epoch_start()

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.validation_step(batch, batch_idx, dataloader_idx)

    def on_test_epoch_end(self) -> None:
        self.on_validation_epoch_end()


def _parts_of(batch: Any) -> tuple[Any, Any, Tensor | None]:
    """The inputs, the target and the samples' weights."""
    if not isinstance(batch, list | tuple) or len(batch) not in (2, 3):
        raise StagewiseError(
            f"With a `loss` section, a batch must be (inputs, target) or (inputs, target, weights); this one is "
            f"{described(batch)}. Return pairs from the dataset, or remove `loss` and let the model compute it."
        )
    return batch[0], batch[1], batch[2] if len(batch) == 3 else None


def _field(holder: Any, name: str, default: Any = None) -> Any:
    return holder.get(name, default) if isinstance(holder, Mapping) else getattr(holder, name, default)
