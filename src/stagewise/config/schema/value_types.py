"""The kinds of value that settings have, and how each is checked."""

import math
import re
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from stagewise.config.tree import TARGET
from stagewise.errors import did_you_mean

Split = Literal["training", "validation", "test"]
GradientSum = Literal["ordered", "fastest"]
SPLITS: tuple[Split, ...] = ("training", "validation", "test")

EVALUATED: tuple[Split, ...] = ("validation", "test")
FloatType = Literal["float16", "bfloat16", "float32", "float64"]
FLOAT_TYPES = get_args(FloatType)
SCHEDULER_KEYS = ("interval", "frequency", "monitor")

_PRECISION_NAMES = {"16": "16-mixed", "bf16": "bf16-mixed", "32": "32-true", "64": "64-true"}
_MINUTES = {"s": 1 / 60, "m": 1, "min": 1, "h": 60, "d": 24 * 60, "w": 7 * 24 * 60}
_DURATION_PART = r"(\d+(?:\.\d+)?) *(min|[smhdw]) *"


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false.")
    return value


def as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def as_split(name: str) -> Split:
    """Narrow a string to `Split`, for the type checker."""
    return SPLITS[SPLITS.index(name)]


def as_spec(value: Any) -> Any:
    """Expand a bare target name into a spec without arguments."""
    return {TARGET: value} if isinstance(value, str) else value


def check_spec(spec: dict[str, Any]) -> dict[str, Any]:
    target = spec.get(TARGET)
    if target is None:
        hint = did_you_mean(TARGET, spec).replace("Did you mean", "Is it misspelt as")
        raise ValueError(f"has no {TARGET}. Name the class or function, as in {TARGET}: models.Net.{hint}")
    if not isinstance(target, str) or not re.fullmatch(r"[^\W\d]\w*(\.[^\W\d]\w*)+", target):
        raise ValueError(f"has the {TARGET} {target!r}. Write a module and a name, such as models.Net.")
    return spec


def check_splits(spec: dict[str, Any]) -> dict[str, Any]:
    splits = spec.get("splits") or {}
    if not isinstance(splits, dict):
        raise ValueError(f"has splits that are not a mapping. Its keys are {', '.join(SPLITS)}.")
    for name, overrides in splits.items():
        if name not in SPLITS:
            hint = did_you_mean({"val": "validation"}.get(name, name), SPLITS)
            raise ValueError(f'has the split "{name}". The splits are {", ".join(SPLITS)}.{hint}')
        if overrides is not None and not isinstance(overrides, dict):
            raise ValueError(f"has a {name} split that is neither a mapping of arguments nor null.")
        if overrides is not None:
            check_spec({**spec, **overrides})
    if splits.get("training", {}) is None:
        raise ValueError("has no training split. Remove `training: null`.")
    return spec if "training" in splits else check_spec(spec)


def check_scheduler(spec: dict[str, Any]) -> dict[str, Any]:
    if spec.get("interval") not in (None, "step", "epoch", "validation"):
        raise ValueError(f"has the interval {spec['interval']!r}. Write step, epoch or validation.")
    frequency = spec.get("frequency")
    if frequency is not None and (type(frequency) is not int or frequency < 1):
        raise ValueError(f"has the frequency {frequency!r}. Write a whole number from 1.")
    if spec.get("interval"):
        follows_validation = spec["interval"] == "validation"
    else:
        follows_validation = str(spec.get("monitor")).startswith("val")
    if follows_validation and frequency not in (None, 1):
        raise ValueError("follows validation, so it takes no frequency. Set validation.every_steps instead.")
    if not isinstance(spec.get("monitor"), str | None):
        raise ValueError("has a monitor that is not a metric's name. Write one such as val_loss.")
    return spec


def without_nulls(value: Any) -> Any:
    return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value


def as_minutes(value: Any) -> Any:
    """A duration such as 90m, 1h30m or 4:00:00, in whole minutes."""
    if not isinstance(value, str) or value.isdigit():
        return _not_boolean(value)
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", value):
        days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
        return math.ceil((days * 24 + hours) * 60 + minutes + seconds / 60)
    if re.fullmatch(f"(?:{_DURATION_PART})+", value):
        return math.ceil(sum(float(n) * _MINUTES[unit] for n, unit in re.findall(_DURATION_PART, value)))
    raise ValueError(f"is {value!r}. Write minutes, or a duration such as 90m, 4h, 2d or 4:00:00.")


def _check_groups(spec: dict[str, Any]) -> dict[str, Any]:
    groups = spec.get("groups")
    if groups is None:
        return {key: value for key, value in spec.items() if key != "groups"}
    if not isinstance(groups, list) or not all(isinstance(group, dict) and group.get("keys") for group in groups):
        raise ValueError('has groups that are not a list like [{keys: "*.bias", weight_decay: 0}].')
    return {**spec, "groups": [{**group, "keys": [str(key) for key in as_list(group["keys"])]} for group in groups]}


def as_entries(value: Any) -> Any:
    """Wrap a single entry in a list."""
    return [value] if isinstance(value, dict | str) else value


Whole = Annotated[int, BeforeValidator(_not_boolean), Field(ge=0, lt=2**63)]
Count = Annotated[Whole, Field(ge=1)]
Positive = Annotated[float, BeforeValidator(_not_boolean), Field(gt=0, allow_inf_nan=False)]
Texts = Annotated[list[str], BeforeValidator(as_list)]
Spec = Annotated[dict[str, Any], BeforeValidator(as_spec), AfterValidator(check_spec)]
Specs = Annotated[list[Spec], BeforeValidator(as_entries)]
OptimizerSpec = Annotated[Spec, AfterValidator(_check_groups)]
SchedulerSpec = Annotated[Spec, AfterValidator(check_scheduler)]
Number = Annotated[float, BeforeValidator(_not_boolean), Field(allow_inf_nan=False)]
Fraction = Annotated[Positive, Field(lt=1)]
Precision = Annotated[
    Literal["32-true", "bf16-mixed", "16-mixed", "64-true", "bf16-true", "16-true"],
    BeforeValidator(lambda value: _PRECISION_NAMES.get(str(value), value)),
]


class Section(BaseModel):
    """A config section, in which `null` means the default."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        return without_nulls(value)
