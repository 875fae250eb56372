"""The Lightning module that trains any `nn.Module`."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from stagewise.config.instantiate import build, build_callable, locate, takes
from stagewise.config.names import VALIDATION_PREFIX, suggest_metric
from stagewise.config.schema.value_types import SCHEDULER_KEYS
from stagewise.config.tree import TARGET
from stagewise.errors import StagewiseError
from stagewise.nested import tree_leaves
from stagewise.training.lightning.internals import evaluation_batch_size, is_fitting, step_through
from stagewise.training.losses.evaluation_metrics import EvaluationMetrics, Prediction, predicts_next_label
from stagewise.training.losses.mixup import Blend
from stagewise.training.losses.objectives import Losses, describe, loss_term
from stagewise.training.losses.output_numbers import StepNumbers, numbers_in
from stagewise.training.losses.reductions import Reduction, Term, counted_term, watch_losses
from stagewise.training.losses.step_loss import Counts, StepLoss, StepWeights, counts_of
from stagewise.training.model.side_effects import without_side_effects
from stagewise.training.optim.optimizer_building import JointOptimizer, build_optimizers
from stagewise.training.optim.schedules import WarmupStableDecay
from stagewise.training.parallel.ordered import OrderedStrategy

ObjectSpec = dict[str, Any]
STAGE_STEPS = "stage_steps"
"""The argument through which a scheduler gets the stage's length."""
_TEXTS = 4  # that an evaluation keeps, for the report


def spans_stage(scheduler: ObjectSpec) -> bool:
    """Whether the scheduler takes the stage's length, and the config leaves that to Stagewise."""
    return STAGE_STEPS not in scheduler and takes(locate(scheduler[TARGET]), STAGE_STEPS)


def call_model(model: nn.Module, inputs: Any) -> Any:
    """Call the model, with a mapping as keyword arguments."""
    return model(**inputs) if isinstance(inputs, Mapping) else model(inputs)


@dataclass(frozen=True)
class _Forward:
    """What a forward pass gives."""

    terms: dict[str, Term]  # of the loss, by name
    output: Any
    target: Any
    loss_targets: Sequence[Tensor] = ()  # the labels as the model's own loss has used them

    def reductions(self) -> dict[str, Reduction]:
        return {name: term.reduction for name, term in self.terms.items()}


class _Transient:
    """What the shared module keeps from one call to the next.

    As attributes of the module, or as a dataclass, this would be taken for state and saved in checkpoints.
    """

    def __init__(self) -> None:
        self.loss: StepLoss | None = None  # of the step that is under way
        self.numbers = StepNumbers()  # beside the loss
        self.planned: Counts | None = None  # of the current step
        self.input_observer: Callable[[Any], None] | None = None
        self.tokens: int | None = None  # the sum of `token_count`
        self.schedule_of: dict[int, ObjectSpec] = {}  # by the id of the scheduler
        self.counting_needs_outputs = True
        self.set_names = [""]  # of the evaluation sets
        self.texts: list[Any] = []  # the first few that the objective has returned in the latest evaluation
        self.metrics: EvaluationMetrics | None = None  # of the current evaluation


class SharedModule(LightningModule):
    """Trains and evaluates a plain `nn.Module`, which is `self.model`."""

    def __init__(
        self,
        model: ObjectSpec,
        loss: ObjectSpec | None = None,
        metrics: dict[str, ObjectSpec] | None = None,
        optimizer: ObjectSpec | None = None,
        scheduler: ObjectSpec | None = None,
        *,
        losses: dict[str, ObjectSpec] | None = None,
        optimizers: dict[str, ObjectSpec] | None = None,
        batch_transforms: list[ObjectSpec] | None = None,
        objective: ObjectSpec | None = None,
        built: nn.Module | None = None,
        log_every_step: bool = True,
    ) -> None:
        """Each argument is the config section of that name, except for the last two.

        `built` is the model, if it has been built already. `log_every_step` is for callbacks, which may read the loss
        of any step.
        """
        super().__init__()
        self.save_hyperparameters(ignore=["built", "log_every_step"], logger=False)
        self.model = build(model) if built is None else built
        self.loss = _build_loss(objective or loss, losses)
        self.has_objective = objective is not None
        self.transforms = [build_callable(spec) for spec in batch_transforms or ()]
        self.optimizer_specs = optimizers or {}
        if optimizer and not optimizers:
            self.optimizer_specs = {"": {"keys": None, "optimizer": optimizer, "scheduler": scheduler}}
        self.schedules = [spec["scheduler"] for spec in self.optimizer_specs.values() if spec["scheduler"]]
        self.watches_loss = any(str(spec["monitor"]).startswith("loss") for spec in self.schedules)
        self.log_every_step = log_every_step
        self._transient = _Transient()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_current_fx_name":  # Lightning sets it 45 times in a step, and PyTorch's way is slow
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def _forward_and_loss(self, batch: Any, *, counts: bool) -> _Forward:
        """`counts` asks for the terms' reductions, which only a divided batch needs."""
        if self.loss is None or self.has_objective:
            return self._loss_from_output(batch, counts=counts)
        inputs, target, weights = split_batch(batch)
        self._notify_observer(inputs)
        output = self._output_for(inputs)
        return _Forward(self.terms_of(output, target, weights, counts=counts), output, target)

    def _output_for(self, inputs: Any) -> Any:
        return call_model(self.model, inputs)

    def terms_of(self, output: Any, target: Any, weights: Tensor | None, *, counts: bool) -> dict[str, Term]:
        if isinstance(self.loss, Losses):
            return self.loss(output, target, weights, counts=counts)  # type: ignore[no-any-return]
        return {"loss": loss_term(self.loss, output, target, weights, counts=counts)}

    def _loss_from_output(self, batch: Any, *, counts: bool) -> _Forward:
        """Give the whole batch to the objective, or else to the model, which returns the loss."""
        self._notify_observer(batch)
        compute = partial(self.loss if self.has_objective else call_model, self.model, batch)
        output, calls = watch_losses(compute, counts=counts)
        loss = output if isinstance(output, Tensor) else _field(output, "loss")
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            wanted = f"one number as its loss, or something with a `loss` field; it returned {describe(output)}."
            raise StagewiseError(
                f"The objective must return {wanted}"
                if self.has_objective
                else f"There is no `loss` section, so the model must return {wanted} Add a `loss` section."
            )
        if self.has_objective and isinstance(batch, list | tuple) and len(batch) > 1:
            batch = batch[1]  # the target, for metrics
        if (count := _field(output, "loss_count")) is not None:
            return _Forward({"loss": counted_term(loss, count)}, output, batch, calls.labels)
        is_hugging_face = type(output).__module__.startswith("transformers")
        term = Term(loss, calls.reduction_of(loss, of_whole_batch=is_hugging_face))
        return _Forward({"loss": term}, output, batch, calls.labels)

    @contextmanager
    def observing_inputs(self, observer: Callable[[Any], None]) -> Iterator[None]:
        """Context in which `observer` is called with the model's inputs before each forward pass."""
        self._transient.input_observer = observer
        try:
            yield
        finally:
            self._transient.input_observer = None

    @property
    def reported_tokens(self) -> int | None:
        """The sum of each `token_count` that the objective or the model has returned in training."""
        return self._transient.tokens

    def _notify_observer(self, inputs: Any) -> None:
        if self._transient.input_observer:
            self._transient.input_observer(inputs)

    def _with_total(self, terms: dict[str, Tensor]) -> dict[str, Tensor]:
        return self.loss.with_total(terms) if isinstance(self.loss, Losses) else terms

    def _transformed(self, batch: Any) -> Any:
        for transform in self.transforms:
            batch = transform(batch)
        return batch

    def loss_terms(self, batch: Any, *, counts: bool) -> dict[str, Term]:
        """The forward pass of a training step. Nothing is logged."""
        return self._forward_and_loss(self._transformed(batch), counts=counts).terms

    @property
    def loss_gets_whole_batch(self) -> bool:
        return False

    @property
    def looks_ahead(self) -> bool:
        """Whether a step needs `look_ahead`. Several terms share one gradient, which cannot be rescaled afterwards."""
        return isinstance(self.loss, Losses) and len(self.loss.terms) > 1 and self._passes > 1

    @property
    def _ordered(self) -> OrderedStrategy | None:
        return self.trainer.strategy if isinstance(self.trainer.strategy, OrderedStrategy) else None

    @property
    def _passes(self) -> int:
        """The number of micro-batches that this rank weights: all ranks' under the ordered sum, else its own."""
        return self.trainer.accumulate_grad_batches * (self.trainer.world_size if self._ordered else 1)

    def look_ahead(self, micro_batches: Iterable[Any]) -> None:
        """Count each term's items in this rank's micro-batches of the next step."""
        assert isinstance(self.loss, Losses)
        planned: Counter[str] = Counter()
        needs_outputs = False
        with without_side_effects(self), self.trainer.precision_plugin.train_step_context():
            for batch in map(self._transformed, micro_batches):
                _, target, weights = split_batch(batch)
                known = self.loss.known_reductions(target, weights)
                reductions = {name: reduction or Reduction() for name, reduction in known.items()}
                if None in known.values() and self._transient.counting_needs_outputs:
                    found = self._reductions_by_forward_pass(batch)
                    needs_outputs |= found != reductions
                    reductions = found
                planned.update(counts_of(self._by_samples(reductions, target)))
        if ordered := self._ordered:
            by_rank = ordered.process_group.gather_numbers([*planned.values(), needs_outputs])
            *counts, needing = map(sum, zip(*by_rank, strict=True))
            planned, needs_outputs = Counter(dict(zip(planned, counts, strict=True))), bool(needing)
        self._transient.planned = dict(planned)
        self._transient.counting_needs_outputs = needs_outputs

    def _reductions_by_forward_pass(self, batch: Any) -> dict[str, Reduction]:
        forward_pass = partial(self._forward_and_loss, batch, counts=True)
        forward: _Forward = self._ordered.run_model(forward_pass) if self._ordered else forward_pass()
        return forward.reductions()

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        trainer, ordered = self.trainer, self._ordered
        rounds = trainer.accumulate_grad_batches
        is_divided = rounds * trainer.world_size > 1
        is_last = (batch_idx + 1) % rounds == 0
        if batch_idx % rounds == 0:
            processes = 1 if ordered else trainer.world_size
            weights = StepWeights(self._passes, processes, self._sum_over_processes, self._transient.planned)
            self._transient.loss = StepLoss(weights if is_divided else None, self._with_total)
        forward = self._forward_and_loss(self._transformed(batch), counts=is_divided)
        terms = forward.terms
        if (tokens := _field(forward.output, "token_count")) is not None:
            self._transient.tokens = (self._transient.tokens or 0) + int(tokens)
        if self._has_row:
            self._transient.numbers.add(
                {name: one for name, one in numbers_in(forward.output).items() if name not in terms}
            )
        if is_divided:
            reductions = self._by_samples(forward.reductions(), forward.target)
            terms = {name: Term(term.value, reductions[name]) for name, term in terms.items()}
        step_loss = self._transient.loss
        assert step_loss is not None
        if ordered:
            loss, ordered.rescales = step_loss.add_round(terms, ordered.process_group, is_last=is_last)
        else:
            loss, rescale = step_loss.add(terms, is_last=is_last)
            self._rescale_gradients(rescale)
        if is_last:
            self._log_losses(step_loss.totals)
        return loss

    def _by_samples(self, reductions: dict[str, Reduction], target: Any) -> dict[str, Reduction]:
        """Give each term without a count its number of samples, if the loader batches by itself and sizes may vary."""
        if not self.trainer.train_dataloader.source.parts[0].prebatched:  # type: ignore[union-attr]
            return reductions
        samples = samples_in(target)
        return {
            name: Reduction(samples) if reduction == Reduction() and reduction.labels_within is None else reduction
            for name, reduction in reductions.items()
        }

    def _rescale_gradients(self, factor: float) -> None:
        if factor != 1:
            for parameter in self.parameters():
                if parameter.grad is not None:
                    parameter.grad.mul_(factor)

    def _log_losses(self, totals: Mapping[str, Tensor]) -> None:
        """Log the step's losses. Under DDP, they are exchanged only where a row or a scheduler needs the mean."""
        is_needed = self._has_row or self.watches_loss
        for name, total in totals.items():
            if is_needed and not self._ordered:
                self.log(name, self.trainer.strategy.reduce(total / self._passes))
            elif is_needed or self.log_every_step:
                self.log(name, total / self._passes)
        if self._has_row:
            self.log_dict(self._transient.numbers.take_means(getattr(self.trainer, "process_group", None)))

    @property
    def _has_row(self) -> bool:
        return bool((self.global_step + 1) % self.trainer.log_every_n_steps == 0)  # type: ignore[attr-defined]

    def _sum_over_processes(self, counts: Counts) -> Counts:
        if self.trainer.world_size == 1 or self._ordered:
            return counts
        sums = self.trainer.process_group.sum_numbers(list(counts.values()))  # type: ignore[attr-defined]
        return dict(zip(counts, sums, strict=True))

    def configure_optimizers(self) -> Any:
        if not self.optimizer_specs:  # a stage of no steps
            return torch.optim.SGD([torch.zeros(())], lr=0)
        trainable = [parameter for parameter in self.parameters() if parameter.requires_grad]
        if not trainable:
            raise StagewiseError("The model has no trainable parameter. Check `trainable` and `frozen`.")
        optimizers = build_optimizers(
            dict(self.model.named_parameters(remove_duplicate=False)), trainable, self.optimizer_specs
        )
        pairs = zip(self.optimizer_specs.values(), optimizers, strict=True)
        # Lightning accepts several optimizers only under manual optimization. `on_fit_start` switches back.
        self.automatic_optimization = False
        return optimizers, [
            self._scheduler(spec["scheduler"], optimizer) for spec, optimizer in pairs if spec["scheduler"]
        ]

    def _scheduler(self, spec: ObjectSpec, optimizer: torch.optim.Optimizer) -> Any:
        arguments = {key: value for key, value in spec.items() if key not in SCHEDULER_KEYS}
        if spans_stage(spec):
            trainer: Any = self.trainer
            is_known = locate(spec[TARGET]) is WarmupStableDecay and hasattr(trainer, "length_for_schedule")
            steps = (
                trainer.length_for_schedule()
                if is_known and spec["frequency"] == 1
                else trainer.estimated_stepping_batches
            )
            arguments[STAGE_STEPS] = steps if spec["frequency"] == 1 else steps / spec["frequency"]
            if spec["interval"] != "step":
                raise StagewiseError(f"{spec[TARGET]} spans the stage's steps, so its interval must be step.")
        scheduler = build(arguments, optimizer)
        if isinstance(scheduler, ReduceLROnPlateau) != bool(spec["monitor"]):
            raise StagewiseError("scheduler.monitor goes with ReduceLROnPlateau, which needs one such as val_loss.")
        return scheduler

    def on_fit_start(self) -> None:
        """Go back to automatic optimization, with all optimizers as one and each scheduler at its interval."""
        self.automatic_optimization = True
        for config, spec in zip(self.trainer.lr_scheduler_configs, self.schedules, strict=True):
            # Lightning counts a frequency in micro-batches and knows no validation interval; both are done here.
            config.interval = "epoch" if spec["interval"] == "epoch" else "step"
            config.frequency = {"step": 1, "epoch": spec["frequency"], "validation": sys.maxsize}[spec["interval"]]
            config.monitor = spec["monitor"]
            config.reduce_on_plateau = bool(spec["monitor"])
            self._transient.schedule_of[id(config.scheduler)] = spec
        if len(self.trainer.optimizers) > 1:
            step_through(self.trainer, JointOptimizer(self.trainer.optimizers))

    def optimizer_zero_grad(self, *_: Any) -> None:
        for optimizer in self.trainer.optimizers:
            optimizer.zero_grad()

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        spec = self._transient.schedule_of.get(id(scheduler))  # a callback may have brought one of its own
        if spec is None or spec["interval"] != "step" or self.global_step % spec["frequency"] == 0:
            super().lr_scheduler_step(scheduler, metric)

    def on_validation_end(self) -> None:
        """Step the schedulers whose interval is the validation."""
        for config in self.trainer.lr_scheduler_configs:
            spec = self._transient.schedule_of.get(id(config.scheduler))
            if spec is None or spec["interval"] != "validation":
                continue
            metrics, monitor = self.trainer.callback_metrics, spec["monitor"]
            if monitor and monitor not in metrics:
                hint = suggest_metric(monitor, metrics)
                raise StagewiseError(f'scheduler.monitor is "{monitor}", which is not a metric.{hint}')
            self.lr_scheduler_step(config.scheduler, metrics.get(monitor))

    def expect_sets(self, names: list[str]) -> None:
        """Set the names of the evaluation sets."""
        self._transient.set_names = names

    def on_validation_epoch_start(self) -> None:
        names, self._transient.texts = self._transient.set_names, []
        self._transient.metrics = EvaluationMetrics(self.hparams["metrics"] or {}, names, self.device)

    @property
    def texts(self) -> list[Any]:
        return self._transient.texts

    def running_evaluation(self) -> EvaluationMetrics:
        assert self._transient.metrics is not None
        return self._transient.metrics

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        forward = self._forward_and_loss(batch, counts=True)
        whole, shifted = Prediction(forward.output, forward.target), None
        if isinstance(self.loss, Losses):
            default = Prediction(*self.loss.default_metric_inputs(*whole))
        elif self.loss is None or self.has_objective:
            if self.has_objective:
                self._refuse_metrics_without_output(whole.output)
                self._transient.texts = [*self.texts, *_field(whole.output, "texts", ())][:_TEXTS]
            default = Prediction(
                _field(whole.output, "logits", whole.output), _field(whole.target, "labels", whole.target)
            )
            if self.hparams["metrics"]:
                shifted = self._with_next_labels(default, forward)
        else:
            default = whole
        samples = evaluation_batch_size(self.trainer) or 1
        self.running_evaluation().add(dataloader_idx, forward.terms, whole, default, samples, shifted)
        self.running_evaluation().add_numbers(dataloader_idx, numbers_in(forward.output), samples)

    def _refuse_metrics_without_output(self, output: Any) -> None:
        for name, entry in (self.hparams["metrics"] or {}).items():
            if (TARGET in entry or "output" not in entry) and _field(output, "logits") is None:
                raise StagewiseError(
                    f'The metric "{name}" needs the model\'s output, but the objective returns no `logits`. Return '
                    "them beside `loss`, name another entry with the metric's `output`, or remove the metric."
                )

    def _with_next_labels(self, default: Prediction, forward: _Forward) -> Prediction | None:
        """Return logits with next-token labels, or None unless the model is causal and shifts its labels itself."""
        logits, labels = default
        if (given := _field(forward.target, "shift_labels")) is not None:
            return Prediction(logits, given)
        if predicts_next_label(self.model, logits, labels, forward.loss_targets):
            return Prediction(logits[:, :-1].contiguous(), labels[:, 1:].contiguous())
        return None

    def on_validation_epoch_end(self) -> None:
        values = self.running_evaluation().results(self._with_total)
        self._transient.metrics = None
        prefix = VALIDATION_PREFIX if is_fitting(self.trainer) else ""
        self.log_dict({prefix + name: value for name, value in values.items()})

    def on_test_epoch_start(self) -> None:
        self.on_validation_epoch_start()

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.validation_step(batch, batch_idx, dataloader_idx)

    def on_test_epoch_end(self) -> None:
        self.on_validation_epoch_end()


def split_batch(batch: Any) -> tuple[Any, Any, Tensor | None]:
    """The inputs, the target and the samples' weights."""
    if not isinstance(batch, list | tuple) or len(batch) not in (2, 3):
        raise StagewiseError(
            f"With a `loss` section, a batch must be (inputs, target) or (inputs, target, weights); this one is "
            f"{describe(batch)}. Return pairs from the dataset, or remove `loss` and let the model compute it."
        )
    return batch[0], batch[1], batch[2] if len(batch) == 3 else None


def samples_in(target: Any) -> int:
    """Return the length of the target's first non-scalar tensor, or 1."""
    leaves = tree_leaves(target.target if isinstance(target, Blend) else target)
    return next((len(leaf) for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim), 1)


def _build_loss(loss: ObjectSpec | None, losses: dict[str, ObjectSpec] | None) -> Any:
    """Build the loss, or return None if the model computes it itself."""
    if losses:
        return Losses(losses)
    return build_callable(loss) if loss else None


def _field(value: Any, name: str, default: Any = None) -> Any:
    return value.get(name, default) if isinstance(value, Mapping) else getattr(value, name, default)
