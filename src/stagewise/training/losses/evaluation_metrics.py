"""The shared module's loss and metrics over one pass through the evaluation sets."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torchmetrics import Metric

from stagewise.config.instantiate import build_callable
from stagewise.config.schema.sections import metric_spec
from stagewise.config.tree import TARGET
from stagewise.nested import children
from stagewise.training import kernels
from stagewise.training.losses.objectives import pick
from stagewise.training.losses.reductions import Term, watch_losses
from stagewise.training.parallel.metric_parts import turn_off_syncing


class Prediction(NamedTuple):
    """What a metric compares."""

    output: Any
    target: Any


@dataclass(frozen=True)
class _Total:
    """The sum of a loss or metric over several batches, and the count to divide it by."""

    sum: Any = 0
    items: float = 0
    is_sum: bool = False

    @classmethod
    def of(cls, term: Term, samples: int) -> "_Total":
        value, count = torch.as_tensor(term.value).detach().double(), term.reduction.count(samples)
        if term.reduction.is_sum:
            return cls(value, 0, is_sum=True)
        return cls(value * count if count else torch.zeros_like(value), count)

    def __add__(self, other: "_Total") -> "_Total":
        return _Total(self.sum + other.sum, self.items + other.items, self.is_sum or other.is_sum)

    def value(self) -> Any:
        return self.sum if self.is_sum else self.sum / self.items


class EvaluationMetrics:
    """Accumulates the batches of one evaluation, so that the results are as if each set were one batch."""

    def __init__(self, metrics: Mapping[str, dict[str, Any]], sets: Sequence[str], device: torch.device) -> None:
        self.sets = sets
        self.losses: dict[tuple[int | None, str], _Total] = {}  # by set and name; None means all sets
        self.means: dict[str, _Total] = {}  # of the metrics that are plain functions
        self.shifts_by_itself: dict[str, bool] = {}  # by the name of a metric
        self.parts = {name: {} if TARGET in entry else entry for name, entry in metrics.items()}
        self.metrics = [{name: _build_metric(entry, device) for name, entry in metrics.items()} for _ in sets]

    def add(
        self,
        set_index: int,
        losses: Mapping[str, Term],
        whole: Prediction,
        default: Prediction,
        samples: int,
        shifted: Prediction | None = None,
    ) -> None:
        """Add a batch. A metric gets the parts of `whole` that it names, or else those in `default`.

        For a causal model, `shifted` is `default` with each position's next label.
        """
        scopes = [None, set_index] if len(self.sets) > 1 else [None]
        for scope in scopes:
            for name, term in losses.items():
                self.losses[scope, name] = self.losses.get((scope, name), _Total()) + _Total.of(term, samples)
        for name, metric in self.metrics[set_index].items():
            parts = self.parts[name]
            output = pick(whole.output, parts["output"], "output") if "output" in parts else default.output
            target = pick(whole.target, parts["target"], "target") if "target" in parts else default.target
            if shifted and "output" not in parts and "target" not in parts:
                if name not in self.shifts_by_itself:
                    self.shifts_by_itself[name] = shifts_by_itself(metric, output, target)
                if not self.shifts_by_itself[name]:
                    output, target = shifted
            if isinstance(metric, Metric):
                # With deterministic kernels, torchmetrics counts in a table of samples by classes by classes.
                with kernels.in_mode(deterministic=False, warn_only=False):
                    metric.update(output, target)
            else:
                mean, calls = watch_losses(partial(metric, output, target), counts=True)
                key = self._name(name, set_index)
                self.means[key] = self.means.get(key, _Total()) + _Total.of(
                    Term(mean, calls.reduction_of(mean)), samples
                )

    def add_numbers(self, set_index: int, numbers: Mapping[str, Term], samples: int) -> None:
        """Add the numbers that the model has returned, unless a metric or a loss has their name."""
        for name, term in numbers.items():
            if name not in self.parts and (None, name) not in self.losses:
                key = self._name(name, set_index)
                self.means[key] = self.means.get(key, _Total()) + _Total.of(term, samples)

    def stateful_metrics(self) -> list[Metric]:
        return [part for metrics in self.metrics for metric in metrics.values() for part in _metrics_within(metric)]

    def take_totals(self) -> Any:
        """Return the sums so far, and reset them."""
        taken = _on_cpu(self.losses), _on_cpu(self.means)
        self.losses, self.means = {}, {}
        return taken

    def add_totals(self, taken: Any) -> None:
        own: tuple[dict[Any, _Total], ...] = self.losses, self.means
        for totals, added in zip(own, taken, strict=True):
            for key, total in added.items():
                totals[key] = totals.get(key, _Total()) + total

    def results(self, with_total: Callable[[dict[str, Tensor]], dict[str, Tensor]]) -> dict[str, Tensor]:
        """Return each loss and metric as one number, by name. `with_total` adds the total loss to its terms."""
        terms, values = {key: total.value() for key, total in _on_cpu(self.losses).items()}, {}
        for scope in dict.fromkeys(scope for scope, _ in terms):
            losses = with_total({name: value for (of_set, name), value in terms.items() if of_set == scope})
            values.update({name if scope is None else self._name(name, scope): losses[name] for name in losses})
        values.update({key: total.value() for key, total in _on_cpu(self.means).items()})
        for set_index, metrics in enumerate(self.metrics):
            for name, metric in metrics.items():
                if isinstance(metric, Metric):
                    values[self._name(name, set_index)] = metric.compute()
        return dict(number for name, value in values.items() for number in _numbers(name, value))

    def _name(self, metric: str, set_index: int) -> str:
        return f"{metric}/{self.sets[set_index]}" if len(self.sets) > 1 else metric


def _on_cpu(totals: Mapping[Any, _Total]) -> dict[Any, _Total]:
    return {key: replace(total, sum=total.sum.cpu()) for key, total in totals.items()}


def _metrics_within(metric: Any) -> list[Metric]:
    return [part for part in metric.modules() if isinstance(part, Metric)] if isinstance(metric, nn.Module) else []


def _build_metric(entry: dict[str, Any], device: torch.device) -> Any:
    metric = build_callable(metric_spec(entry))
    if isinstance(metric, nn.Module):
        metric.to(device)
    for part in _metrics_within(metric):  # each process ends with all batches
        turn_off_syncing(part)
    return metric


def _numbers(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    """Yield a metric's scalar values. Several are named name/0, name/1, ... or name/key."""
    if isinstance(value, Tensor) and value.numel() == 1:
        yield name, value.reshape(()).double()
    else:
        for key, item in children(value):
            yield from _numbers(f"{name}/{key}", item)


def predicts_next_label(model: nn.Module, logits: Any, labels: Any, loss_targets: Sequence[Tensor]) -> bool:
    """Whether the model shifts its labels. Judged by its cross-entropy's targets, as the class name does not tell."""
    if not (isinstance(logits, Tensor) and isinstance(labels, Tensor)):
        return False
    if labels.ndim != 2 or labels.is_floating_point() or logits.shape[:-1] != labels.shape:
        return False
    following = labels[:, 1:]
    for target in loss_targets:
        if target.numel() == following.numel() and torch.equal(target.reshape_as(following), following):
            return True
        if target.numel() == labels.numel():
            if torch.equal(target.reshape_as(labels), labels):
                return False
            if torch.equal(target.reshape_as(labels)[:, :-1], following):  # padded with an ignored label
                return True
    return any(map(_is_causal, model.modules()))  # its loss is a fused kernel, or picks some positions first


def _is_causal(part: Any) -> bool:
    generates = hasattr(type(part), "can_generate") and part.can_generate()
    return bool(generates and not part.config.is_encoder_decoder)


def shifts_by_itself(metric: Any, logits: Tensor, labels: Tensor) -> bool:
    """Whether a user-defined metric drops the first label, as one written for Hugging Face's Trainer must."""
    if type(metric).__module__.startswith("torchmetrics."):
        return False
    watch = _FirstLabelDropped(labels[:1].clone())
    with suppress(Exception):  # the real call will raise it again
        trial = copy.deepcopy(metric)
        with watch:
            getattr(trial, "update", trial)(logits[:1].clone(), watch.labels)
    return watch.was_seen


class _FirstLabelDropped(TorchFunctionMode):
    """Detects an operation that drops the first label."""

    def __init__(self, labels: Tensor) -> None:
        super().__init__()
        self.labels = labels
        self.was_seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        source = args[0] if args else None
        if isinstance(source, Tensor) and not source.is_floating_point() and source.numel() >= self.labels.numel():
            if func is Tensor.__getitem__:
                last = args[1][-1] if isinstance(args[1], tuple) else args[1]
                self.was_seen |= isinstance(last, slice) and isinstance(last.start, int) and last.start == 1
            self.was_seen |= func in (torch.roll, Tensor.roll)
        return func(*args, **(kwargs or {}))
