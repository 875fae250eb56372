"""Every setting of a stage, with its type and its default. docs/configuration.md explains them."""

import math
import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from stagewise.config.tree import TARGET
from stagewise.errors import did_you_mean

Split = Literal["training", "validation", "test"]
SPLITS: tuple[Split, ...] = ("training", "validation", "test")
SCHEDULER_KEYS = ("interval", "frequency", "monitor")

_PRECISION_NAMES = {"16": "16-mixed", "bf16": "bf16-mixed", "32": "32-true", "64": "64-true"}
_MINUTES = {"s": 1 / 60, "m": 1, "min": 1, "h": 60, "d": 24 * 60, "w": 7 * 24 * 60}
_DURATION_PART = r"(\d+(?:\.\d+)?) *(min|[smhdw]) *"
# Near misses that Snakemake would accept as resources of its own, and that would then do nothing.
_MISTAKEN_RESOURCES = {
    "gpu": "gpus",
    "devices": "gpus",
    "cpus": "threads",
    "cores": "threads",
    "num_nodes": "nodes",
    "time": "runtime",
    "memory": "mem_mb",
    "partition": "slurm_partition",
    "account": "slurm_account",
    "tasks": "processes",
    "mpi": "nodes",
}


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false.")
    return value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_spec(value: Any) -> Any:
    return {TARGET: value} if isinstance(value, str) else value


def _check_spec(spec: dict[str, Any]) -> dict[str, Any]:
    target = spec.get(TARGET)
    if target is None:
        hint = did_you_mean(TARGET, spec).replace("Did you mean", "Is it misspelt as")
        raise ValueError(f"has no {TARGET}. Name the class or function, as in {TARGET}: models.Net.{hint}")
    if not isinstance(target, str) or not re.fullmatch(r"[^\W\d]\w*(\.[^\W\d]\w*)+", target):
        raise ValueError(f"has the {TARGET} {target!r}. Write a module and a name, such as models.Net.")
    return spec


def _check_splits(spec: dict[str, Any]) -> dict[str, Any]:
    splits = spec.get("splits") or {}
    if not isinstance(splits, dict):
        raise ValueError(f"has splits that are no mapping. Its keys are {', '.join(SPLITS)}.")
    for name, overrides in splits.items():
        if name not in SPLITS:
            hint = did_you_mean({"val": "validation"}.get(name, name), SPLITS)
            raise ValueError(f'has the split "{name}". The splits are {", ".join(SPLITS)}.{hint}')
        if overrides is not None and not isinstance(overrides, dict):
            raise ValueError(f"has a {name} split that is neither a mapping of arguments nor null.")
        if overrides is not None:
            _check_spec({**spec, **overrides})
    if splits.get("training", {}) is None:
        raise ValueError("has no training split. Remove `training: null`.")
    return spec if "training" in splits else _check_spec(spec)


def _check_scheduler(spec: dict[str, Any]) -> dict[str, Any]:
    if spec.get("interval") not in (None, "step", "epoch", "validation"):
        raise ValueError(f"has the interval {spec['interval']!r}. Write step, epoch or validation.")
    frequency = spec.get("frequency")
    if frequency is not None and (type(frequency) is not int or frequency < 1):
        raise ValueError(f"has the frequency {frequency!r}. Write a whole number from 1.")
    follows_validation = (spec.get("interval") or str(spec.get("monitor"))).startswith("val")
    if follows_validation and frequency not in (None, 1):
        raise ValueError("follows validation, so it takes no frequency. Set validation.every_steps instead.")
    if not isinstance(spec.get("monitor"), str | None):
        raise ValueError("has a monitor that is no metric's name. Write one such as val_loss.")
    return spec


def _without_nulls(value: Any) -> Any:
    return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value


def _minutes(value: Any) -> Any:
    if not isinstance(value, str) or value.isdigit():
        return _not_boolean(value)
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", value):
        days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
        return math.ceil((days * 24 + hours) * 60 + minutes + seconds / 60)
    if re.fullmatch(f"(?:{_DURATION_PART})+", value):
        return math.ceil(sum(float(n) * _MINUTES[unit] for n, unit in re.findall(_DURATION_PART, value)))
    raise ValueError(f"is {value!r}. Write minutes, or a duration such as 90m, 4h, 2d or 4:00:00.")


Whole = Annotated[int, BeforeValidator(_not_boolean), Field(ge=0, lt=2**63)]
Count = Annotated[Whole, Field(ge=1)]
Positive = Annotated[float, BeforeValidator(_not_boolean), Field(gt=0, allow_inf_nan=False)]
Texts = Annotated[list[str], BeforeValidator(_as_list)]
Spec = Annotated[dict[str, Any], BeforeValidator(_as_spec), AfterValidator(_check_spec)]
Precision = Annotated[
    Literal["32-true", "bf16-mixed", "16-mixed", "64-true", "bf16-true", "16-true"],
    BeforeValidator(lambda value: _PRECISION_NAMES.get(str(value), value)),
]


class Section(BaseModel):
    """Settings in which `null` asks for the default."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        return _without_nulls(value)


class Loader(Section):
    batch_size: Count | None = None
    micro_batch_size: Count | None = None
    workers: Whole | None = None
    shuffle: bool | None = None
    collate: Spec | None = None
    rebuild_every_epochs: Count | None = None


class Trainer(Section):
    precision: Precision = "32-true"
    matmul_precision: Literal["highest", "high", "medium"] = "highest"
    gradient_clip_val: Positive | None = None
    gradient_clip_algorithm: Literal["norm", "value"] = "norm"
    deterministic: bool = False
    compile: bool = False
    accelerator: Literal["auto", "cpu"] = "auto"
    strategy: Literal["ddp", "zero"] = "ddp"
    log_every_steps: Count = 50


class Checkpoint(Section):
    every_steps: Count | None = None
    every_epochs: Count | None = None
    every_minutes: Positive = 15
    keep_last: Count = 2
    keep_every_steps: Count | None = None
    milestones: list[Count] = []


class Test(Section):
    batch_size: Count | None = None
    precision: Precision | None = None
    inference_mode: bool = True


class Validation(Test):
    DURING_TRAINING: ClassVar = ("every_steps", "every_epochs", "every_minutes", "limit_batches")

    every_steps: Count | None = None
    every_epochs: Positive | None = None
    every_minutes: Positive | None = None
    limit_batches: Count | None = None

    @model_validator(mode="after")
    def _whole_or_fraction(self) -> "Validation":
        if self.every_epochs and self.every_epochs > 1 and self.every_epochs % 1:
            raise ValueError(f"has every_epochs: {self.every_epochs}. Write a whole number or a fraction below 1.")
        return self

    @property
    def during_training(self) -> bool:
        return any(getattr(self, key) for key in self.DURING_TRAINING)


class Resources(Section):
    model_config = ConfigDict(extra="allow", frozen=True)

    gpus: Whole = 0
    nodes: Count = 1
    processes: Count | None = None
    threads: Count | None = None
    runtime: Annotated[int, BeforeValidator(_minutes), Field(ge=1)] | None = None
    mem_mb: Count | None = None

    @model_validator(mode="after")
    def _fit_for_snakemake(self) -> "Resources":
        for key, value in (self.model_extra or {}).items():
            hint = did_you_mean(_MISTAKEN_RESOURCES.get(key, key), [*Resources.model_fields, "slurm_partition"])
            if key in _MISTAKEN_RESOURCES or _is_typo(key):
                hint = hint or f' Did you mean "{_MISTAKEN_RESOURCES.get(key)}"?'
                raise ValueError(f'has the key "{key}", which would have no effect.{hint}')
            if not re.fullmatch(r"[a-zA-Z]\w*", key, re.ASCII) or type(value) not in (int, str):
                raise ValueError(f'has the key "{key}". Snakemake needs a plain name with a whole number or text.')
        if self.gpus and "gres" in (self.model_extra or {}):
            raise ValueError("has both gpus and gres. Name the type of GPU with gpu_model.")
        if not self.gpus and "gpu_model" in (self.model_extra or {}):
            raise ValueError("has a gpu_model, but no gpus. Add their number, or write gpu_model: null.")
        if self.gpus and self.processes not in (None, self.gpus):
            raise ValueError("has more or fewer processes than gpus. Each process takes one GPU.")
        return self

    @property
    def per_node(self) -> int:
        return self.processes or self.gpus or 1

    @property
    def world_size(self) -> int:
        return self.per_node * self.nodes


def _is_typo(key: str) -> bool:
    """Whether one added, lost, changed or swapped letter turns `key` into a known resource."""

    def shortened(word: str) -> set[str]:
        return {word, *(word[:at] + word[at + 1 :] for at in range(len(word)))}

    return key not in ("mem_mib", "gres") and any(shortened(key) & shortened(k) for k in Resources.model_fields)


class Init(Section):
    source: str = Field(alias="from")
    into: str = ""
    ignore: Texts = []
    optional: Texts = []
    strict: bool = True


class Shared(Section):
    """What the top level sets and stages override."""

    seed: Whole = 0
    version: str | None = None
    track: Texts = []
    vars: dict[str, Any] = {}
    model: Spec
    data: Annotated[dict[str, Any], BeforeValidator(_as_spec), AfterValidator(_check_splits)] | None = None
    loader: Loader = Loader()
    loss: Spec | None = None
    metrics: Annotated[dict[str, Spec], BeforeValidator(_without_nulls)] = {}
    optimizer: Spec | None = None
    scheduler: Annotated[Spec, AfterValidator(_check_scheduler)] | None = None
    callbacks: list[Spec] = []
    trainable: Texts | None = None
    frozen: Texts | None = None
    trainer: Trainer = Trainer()
    checkpoint: Checkpoint = Checkpoint()
    validation: Validation = Validation()
    test: Test = Test()
    resources: Resources = Resources()


class Length(Section):
    until_step: Whole | None = None
    steps: Whole | None = None
    epochs: Count | None = None


class Settings(Shared, Length):
    """One stage's settings, with all overrides applied."""

    handoff: Literal["full", "weights", "none"] = "full"
    init: Annotated[list[Init], BeforeValidator(lambda value: [value] if isinstance(value, dict) else value)] = []

    def plain(self) -> dict[str, Any]:
        return self.model_dump(by_alias=True, exclude_none=True)

    def split(self, name: Split) -> dict[str, Any] | None:
        """The object that holds a split, or None if the config names none."""
        if self.data is None:
            return None
        base = {key: value for key, value in self.data.items() if key != "splits"}
        overrides = (self.data.get("splits") or {}).get(name, {})
        spec: dict[str, Any] | None = _overlay(base, overrides)
        return spec if spec and TARGET in spec else None

    def has_split(self, name: Split) -> bool:
        """Without `data`, the model is expected to bring its own loaders."""
        return self.data is None or self.split(name) is not None


def _overlay(base: Any, override: Any) -> Any:
    """`tree.merge`, for plain values."""
    if not (isinstance(base, dict) and isinstance(override, dict)):
        return override
    if TARGET in base and override.get(TARGET, base[TARGET]) != base[TARGET]:
        return override
    return {**base, **{key: _overlay(base.get(key), value) for key, value in override.items()}}
