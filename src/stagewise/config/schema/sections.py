"""The config sections for losses, optimizers, selection, evaluation and export. docs/guides/ has examples."""

import operator
import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from stagewise.config.schema.value_types import (
    Count,
    FloatType,
    Fraction,
    Number,
    OptimizerSpec,
    Positive,
    Precision,
    SchedulerSpec,
    Section,
    Spec,
    Specs,
    Split,
    Texts,
    Whole,
    as_entries,
    as_list,
    as_spec,
    check_spec,
    without_nulls,
)
from stagewise.config.tree import TARGET

BUILT_IN_LOGGERS = {
    "tensorboard": "lightning.pytorch.loggers.TensorBoardLogger",
    "wandb": "lightning.pytorch.loggers.WandbLogger",
}
MAX_EVALUATED_STEPS = 200
MAX_SKIPPED_STEPS = 1_000_000
MAX_RAMP_POINTS = 1000
_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_BOUND = re.compile(r"\s*([<>]=?)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*")

OutputPart = str | int | None
"""A key, field or position within the model's output or the batch's target."""


class Compose(Section):
    """A Hydra config tree, and how to compose it."""

    folder: str | None = None
    name: str | None = None
    overrides: Texts = []
    imports: Texts = []


class Loss(Section):
    """One named term of the loss."""

    loss: Spec
    output: OutputPart = None
    target: OutputPart = None
    weight: Number = 1
    each: bool | list[Number] = False


def _check_metric(entry: dict[str, Any]) -> dict[str, Any]:
    if TARGET in entry or "metric" not in entry:
        return check_spec(entry)
    if unknown := entry.keys() - {"metric", "output", "target"}:
        raise ValueError(f'has the key "{min(unknown)}". With metric, the only other keys are output and target.')
    if not isinstance(spec := as_spec(entry["metric"]), dict):
        raise ValueError("has a metric that is not an object.")
    return {**entry, "metric": check_spec(spec)}


Metric = Annotated[dict[str, Any], BeforeValidator(as_spec), AfterValidator(_check_metric)]


def metric_spec(entry: dict[str, Any]) -> dict[str, Any]:
    """Return the metric's spec from an entry of `metrics`, which may wrap it with `output` and `target`."""
    spec: dict[str, Any] = entry if TARGET in entry else entry["metric"]
    return spec


class NamedOptimizer(Section):
    """One of several optimizers, and the parameters that it takes."""

    keys: Texts | None = None
    optimizer: OptimizerSpec
    scheduler: SchedulerSpec | None = None


class Ema(Section):
    """An exponential moving average of the weights."""

    decay: Fraction
    use: bool = True


class ScoreTerm(Section):
    """One metric's term in the score that ranks validations."""

    direction: Literal["max", "min"]
    weight: Positive = 1

    @model_validator(mode="before")
    @classmethod
    def _from_direction_alone(cls, value: Any) -> Any:
        return {"direction": value} if isinstance(value, str) else value

    @property
    def signed_weight(self) -> float:
        return float(self.weight if self.direction == "max" else -self.weight)


class Stopping(Section):
    """Bounds on when a stage may end."""

    min_steps: Whole = 0
    max_minutes: Positive | None = None


SkippedSteps = Annotated[Count, Field(le=MAX_SKIPPED_STEPS)]


class Skip(Section):
    """Data that a stage skips."""

    at: Whole
    steps: SkippedSteps


class Recovery(Section):
    """What a stage does when its loss blows up."""

    spike: Positive | None = None
    back_steps: Whole = 100
    skip_steps: SkippedSteps = 200
    limit: Whole = 3


class Block(Section):
    """Columns of a table, and the steps that encode them."""

    columns: Texts | None = None
    steps: Specs = []


class Holdout(Section):
    """The fractions of the training data that are held out for evaluation."""

    validation: Fraction | None = None
    test: Fraction | None = None
    seed: Whole = 0

    @model_validator(mode="after")
    def _leave_training_data(self) -> "Holdout":
        if (self.validation or 0) + (self.test or 0) >= 1:
            raise ValueError("leaves nothing to train on. Write smaller fractions.")
        return self


class Evaluation(Section):
    """An additional evaluation: with different data or metrics, or at earlier steps."""

    split: Literal["validation", "test"] = "test"
    data: Annotated[dict[str, Any], BeforeValidator(as_spec)] = {}
    metrics: dict[str, Metric | None] = {}  # None removes one of the stage's metrics
    batch_size: Count | None = None
    precision: Precision | None = None
    at: Annotated[list[Whole], BeforeValidator(as_list), Field(max_length=MAX_EVALUATED_STEPS)] = []


def _check_evaluation_names(evaluations: dict[str, Evaluation]) -> dict[str, Evaluation]:
    with_steps = {f"{name}-{step}" for name, evaluation in evaluations.items() for step in evaluation.at}
    for name in evaluations:
        if not re.fullmatch(r"\w[\w.-]{0,59}", name):
            raise ValueError(f'has the name "{name}". It names a file, so use up to 60 letters, digits, - and _.')
        if name in with_steps:
            raise ValueError(f'has the name "{name}", which clashes with a step of another evaluation. Rename it.')
    return evaluations


def _as_weights(value: Any) -> Any:
    """Give equal weights to a plain list of names."""
    if isinstance(value, list):
        return {str(name): 1 for name in value}
    return {str(name): weight for name, weight in without_nulls(value).items()} if isinstance(value, dict) else value


class Export(Section):
    """The files that are exported from a stage's weights."""

    onnx: bool = False
    optimize: bool = False
    opset: Count | None = None
    predictions: Annotated[list[Split], BeforeValidator(as_list)] = []
    dtype: FloatType | None = None
    submodule: str | None = None
    shard_mb: Positive | None = None
    tokenizer: Annotated[str, Field(min_length=1)] | None = None
    publish: Annotated[str, Field(pattern=r"^\w[\w.-]*/\w[\w.-]*$")] | None = None
    private: bool = True

    @model_validator(mode="after")
    def _require_onnx(self) -> "Export":
        if (self.optimize or self.opset) and not self.onnx:
            raise ValueError("sets optimize or opset, which need onnx: true.")
        return self

    @property
    def converts(self) -> bool:
        return bool(self.dtype or self.submodule or self.shard_mb)


def read_bound(bound: str) -> Callable[[float], bool]:
    """Turn a bound such as ">= 0.8" into a function that says whether a value meets it."""
    if not isinstance(bound, str) or not (match := _BOUND.fullmatch(bound)):
        raise ValueError(f'is {bound!r}. Write a comparison in quotes, such as ">= 0.8" or "< 1.5".')
    return lambda value: bool(_COMPARISONS[match[1]](value, float(match[2])))


def _checked_bound(bound: Any) -> Any:
    read_bound(bound)
    return bound


def _with_logger_target(entry: Any) -> Any:
    spec = as_spec(entry)
    if isinstance(spec, dict) and isinstance(name := spec.get(TARGET), str):
        if "." not in name and name not in BUILT_IN_LOGGERS:
            raise ValueError(f'is "{name}". Write tensorboard, wandb, or a Lightning logger as {TARGET}.')
        return {**spec, TARGET: BUILT_IN_LOGGERS.get(name, name)}
    return spec


def _as_points(value: Any) -> dict[int, int | float]:
    if not (isinstance(value, dict) and (points := without_nulls(value))):
        raise ValueError("needs steps of the run, each with a value, as in {0: 0.1, 1000: 1.0}.")
    if len(points) > MAX_RAMP_POINTS:
        raise ValueError(f"has more than the limit of {MAX_RAMP_POINTS:,} points.")
    for step, number in points.items():
        if isinstance(number, dict):
            raise ValueError(f'has a mapping under "{step}". Write the setting as one dotted key, as in optimizer.lr.')
        if not re.fullmatch(r"\d{1,15}(\.0)?", str(step)):
            raise ValueError(f"has the step {step!r}. Write a whole number from 0, counted from the start of the run.")
        if type(number) not in (int, float) or not abs(number) < 1e300:
            raise ValueError(f"has the value {number!r} at step {step}. Write a finite number.")
    return dict(sorted((int(float(step)), number) for step, number in points.items()))


Ramps = Annotated[
    dict[str, Annotated[dict[int, int | float], BeforeValidator(_as_points)]], BeforeValidator(without_nulls)
]
Require = Annotated[dict[str, Annotated[str, BeforeValidator(_checked_bound)]], BeforeValidator(without_nulls)]
Loggers = Annotated[list[Annotated[Spec, BeforeValidator(_with_logger_target)]], BeforeValidator(as_entries)]
Evaluations = Annotated[dict[str, Evaluation], BeforeValidator(without_nulls), AfterValidator(_check_evaluation_names)]
AverageWeights = Annotated[dict[str, Positive], BeforeValidator(_as_weights)]
