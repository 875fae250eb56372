"""Every setting of a stage or task, with its type and its default. docs/reference/configuration.md explains them."""

import math
import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from stagewise.config.ramps import BATCH_SIZE
from stagewise.config.schema.ranges import Bounds, Minutes, Nodes
from stagewise.config.schema.sections import (
    AverageWeights,
    Block,
    Ema,
    Evaluations,
    Export,
    Holdout,
    Loggers,
    Loss,
    Metric,
    NamedOptimizer,
    Ramps,
    Recovery,
    Require,
    ScoreTerm,
    Skip,
    Stopping,
)
from stagewise.config.schema.value_types import (
    Count,
    GradientSum,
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
    check_splits,
    without_nulls,
)
from stagewise.config.tree import TARGET
from stagewise.errors import did_you_mean
from stagewise.nested import children

MAX_STREAM_SHARDS = 4096
# Likely mistakes that Snakemake would accept as custom resources and then ignore.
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


class Loader(Section):
    """How batches are made."""

    batch_size: Count | None = None
    micro_batch_size: Count | None = None
    whole_batch_loss: bool | None = None
    workers: Whole | None = None
    shuffle: bool | None = None
    collate: Spec | None = None
    rebuild_every_epochs: Count | None = None
    stream_shards: Annotated[Count, Field(le=MAX_STREAM_SHARDS)] | None = None


class Trainer(Section):
    """How a step is computed."""

    precision: Precision = "32-true"
    matmul_precision: Literal["highest", "high", "medium"] = "highest"
    gradient_clip_val: Positive | None = None
    gradient_clip_algorithm: Literal["norm", "value"] = "norm"
    deterministic: bool | None = None
    compile: bool = False
    accelerator: Literal["auto", "cpu"] = "auto"
    strategy: Literal["ddp", "zero", "fsdp"] = "ddp"
    gradient_sum: GradientSum | None = None
    shard: Texts | None = None
    recompute: Texts = []
    build_on_disk: bool = False
    log_every_steps: Count = 50
    detect_anomaly: bool = False
    profiler: Literal["simple", "advanced", "pytorch"] | None = None


class Modes(Section):
    """Whether modules run in train or in eval mode."""

    frozen: Literal["train", "eval"] | None = None
    trainable: Literal["train", "eval"] | None = None


class Checkpoint(Section):
    """When checkpoints are saved, and which are kept."""

    every_steps: Count | None = None
    every_epochs: Count | None = None
    every_minutes: Positive = 15
    keep_last: Count = 2
    keep_best: Whole = 0
    keep_every_steps: Count | None = None
    milestones: list[Count] = []


class Test(Section):
    """How the test split is evaluated."""

    batch_size: Count | None = None
    precision: Precision | None = None
    inference_mode: bool = True
    divided: bool = True  # under fsdp


class Validation(Test):
    """How the validation split is evaluated, and when during training."""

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
    """What a stage's jobs ask for. Other keys go to Snakemake."""

    model_config = ConfigDict(extra="allow")

    gpus: Whole = 0
    nodes: Nodes = 1
    processes: Count | None = None
    threads: Count | None = None
    runtime: Minutes | None = None
    mem_mb: Count | None = None

    @model_validator(mode="after")
    def _check_keys(self) -> "Resources":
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
            raise ValueError("has different numbers of processes and gpus. Each process takes one GPU.")
        return self

    @property
    def per_node(self) -> int:
        """The training processes on each node."""
        return self.processes or self.gpus or 1

    @property
    def min_nodes(self) -> int:
        return self.nodes.min if isinstance(self.nodes, Bounds) else self.nodes

    @property
    def max_runtime(self) -> int | None:
        return self.runtime.max if isinstance(self.runtime, Bounds) else self.runtime

    @property
    def has_range(self) -> bool:
        return isinstance(self.nodes, Bounds) or isinstance(self.runtime, Bounds)

    @property
    def world_size(self) -> int:
        """The training processes; for a range of nodes, the fewest."""
        return self.per_node * self.min_nodes


def _is_typo(key: str) -> bool:
    """Whether one added, lost, changed or swapped letter turns `key` into a known resource."""

    def shortened(word: str) -> set[str]:
        return {word, *(word[:at] + word[at + 1 :] for at in range(len(word)))}

    if key in ("mem_mib", "gres"):  # Snakemake's own
        return False
    return any(shortened(key) & shortened(known) for known in Resources.model_fields)


class Init(Section):
    """One source of weights."""

    source: str = Field(alias="from")
    key: str | None = None
    prefix: str | None = None
    rename: dict[str, str] = {}
    into: str = ""
    ignore: Texts = []
    optional: Texts = []
    strict: bool = True

    @model_validator(mode="before")
    @classmethod
    def _from_source_alone(cls, value: Any) -> Any:
        return {"from": value} if isinstance(value, str) else value

    @property
    def names_keys(self) -> bool:
        """Whether the config maps the source's keys explicitly, in which case adapter keys are not translated."""
        return bool(self.rename) or self.prefix is not None or self.key is not None


class Zero(Section):
    """Tensors to clear at the stage's start."""

    keys: Texts
    chunks: Count | None = None
    at: Annotated[list[Whole], BeforeValidator(as_list)] = []
    dim: int = 0
    if_not_loaded: bool = False

    @model_validator(mode="after")
    def _chunks_exist(self) -> "Zero":
        if bool(self.chunks) != bool(self.at):
            raise ValueError("needs both chunks and at, or neither.")
        if self.chunks and max(self.at) >= self.chunks:
            raise ValueError(f"has at: {max(self.at)}, but its chunks count from 0 to {self.chunks - 1}.")
        return self


class Shared(Section):
    """What the top level sets and stages override."""

    seed: Whole = 0
    version: str | None = None
    track: Texts = []
    untracked: Texts = []
    vars: dict[str, Any] = {}
    model: Spec
    data: Annotated[dict[str, Any], BeforeValidator(as_spec), AfterValidator(check_splits)] | None = None
    loader: Loader = Field(default_factory=Loader)
    loss: Spec | None = None
    losses: Annotated[dict[str, Loss], BeforeValidator(without_nulls)] = {}
    objective: Spec | None = None
    batch_transforms: Specs = []
    metrics: Annotated[dict[str, Metric], BeforeValidator(without_nulls)] = {}
    optimizer: OptimizerSpec | None = None
    scheduler: SchedulerSpec | None = None
    optimizers: Annotated[dict[str, NamedOptimizer], BeforeValidator(without_nulls)] = {}
    warmup_steps: Whole = 0
    ramps: Ramps = {}
    ema: Ema | None = None
    score: Annotated[dict[str, ScoreTerm], BeforeValidator(without_nulls)] = {}
    select: Literal["last", "best"] = "last"
    monitors: Specs = []
    stopping: Stopping = Field(default_factory=Stopping)
    recovery: Recovery | None = None
    blocks: Annotated[dict[str, Block], BeforeValidator(without_nulls)] = {}
    holdout: Holdout = Field(default_factory=Holdout)
    loggers: Loggers = []
    callbacks: list[Spec] = []
    adapter: Spec | None = None
    trainable: Texts | None = None
    frozen: Texts | None = None
    modes: Modes = Field(default_factory=Modes)
    trainer: Trainer = Field(default_factory=Trainer)
    checkpoint: Checkpoint = Field(default_factory=Checkpoint)
    validation: Validation = Field(default_factory=Validation)
    test: Test = Field(default_factory=Test)
    evaluations: Evaluations = {}
    resources: Resources = Field(default_factory=Resources)


class Length(Section):
    """How long a stage is. It has exactly one of these."""

    until_step: Whole | None = None
    steps: Whole | None = None
    epochs: Count | None = None
    tokens: Count | None = None


class Settings(Shared, Length):
    """One stage's settings, with all overrides applied."""

    handoff: Literal["full", "weights", "none"] = "full"
    average: AverageWeights = {}
    init: Annotated[list[Init], BeforeValidator(as_entries)] = []
    zero: Annotated[list[Zero], BeforeValidator(as_entries)] = []
    skip: Annotated[list[Skip], BeforeValidator(as_entries)] = []
    continues: str | None = Field(default=None, alias="continue")
    require: Require = {}
    export: Export = Field(default_factory=Export)
    debug: bool = False

    @model_validator(mode="after")
    def _raise_min_nodes(self) -> "Settings":
        """Let a range of nodes begin at a count that the stage can use."""
        if isinstance(nodes := self.resources.nodes, Bounds) and (counts := self.node_counts):
            vars(self)["resources"] = self.resources.model_copy(update={"nodes": Bounds(min=counts[0], max=nodes.max)})
        return self

    @property
    def node_counts(self) -> list[int]:
        """The numbers of nodes that the stage may train on. In a range, those that divide each step's micro-batches."""
        nodes, loader = self.resources.nodes, self.loader
        if not isinstance(nodes, Bounds):
            return [nodes]
        common = math.gcd(loader.batch_size or 0, *map(int, self.ramps.get(BATCH_SIZE, {}).values()))
        of_node = (loader.micro_batch_size or 1) * self.resources.per_node
        return [count for count in range(nodes.min, nodes.max + 1) if common % (count * of_node) == 0]

    @property
    def selects(self) -> bool:
        """Whether validation's score decides the result."""
        return self.select == "best" or bool(self.monitors)

    @property
    def score_weights(self) -> dict[str, float]:
        """By metric, its weight in the score. A higher score is better."""
        weights = {name: term.signed_weight for name, term in sorted(self.score.items())}
        is_rewarded = "rewards" in (self.objective or {})  # the loss of a policy gradient says nothing about quality
        return weights or ({"reward": 1.0} if is_rewarded else {"loss": -1.0})

    @property
    def needs_score(self) -> bool:
        """Whether each validation during training must be scored."""
        return self.selects or self.checkpoint.keep_best > 0

    @property
    def has_variable_end(self) -> bool:
        """Whether the stage may end at a different step than its configured length."""
        return bool(self.monitors or self.stopping.max_minutes)

    @property
    def batch_size(self) -> int | None:
        """`loader.batch_size`, or else the first value of its ramp."""
        first = next(iter(self.ramps.get(BATCH_SIZE, {}).values()), None)
        return self.loader.batch_size or (int(first) if first else None)

    @property
    def uses_gpus(self) -> bool:
        return bool(self.resources.gpus) and self.trainer.accelerator != "cpu"

    @property
    def is_sharded(self) -> bool:
        """Whether the weights are sharded across processes."""
        return self.trainer.strategy == "fsdp" and self.resources.world_size > 1

    def divides(self, split: Split) -> bool:
        """Whether the job that evaluates this split shards the model, as training does."""
        return self.is_sharded and (self.test if split == "test" else self.validation).divided

    def is_held_out(self, name: Split) -> bool:
        return name != "training" and getattr(self.holdout, name) is not None

    def plain(self) -> dict[str, Any]:
        """The settings as a config would have them, without those that are empty."""
        dumped = self.model_dump(by_alias=True, exclude_none=True)
        return {key: value for key, value in dumped.items() if value not in ({}, []) or key in ("trainable", "frozen")}

    def value_at(self, key: str) -> Any:
        """The setting at a dotted key, or None. Under `data`, it is that of the training split."""
        found: Any = {**self.plain(), "data": self.split("training")}
        for part in key.split("."):
            items = children(found) if isinstance(found, dict | list) else ()
            found = next((item for name, item in items if str(name) == part), None)
        return found

    def split(self, name: Split) -> dict[str, Any] | None:
        """Return the spec of a split's data, or None if the config has none."""
        if self.data is None:
            return None
        base = {key: value for key, value in self.data.items() if key != "splits"}
        overrides = (self.data.get("splits") or {}).get(name, {})
        if self.is_held_out(name):  # a part of the training data, possibly built with different arguments
            base, overrides = self.split("training") or {}, overrides or {}
        spec: dict[str, Any] | None = _overlay(base, overrides)
        return spec if spec and TARGET in spec else None

    def has_split(self, name: Split) -> bool:
        """Whether the config names the split. Without `data`, the model is expected to bring its own loaders."""
        return self.data is None or self.split(name) is not None

    def for_evaluation(self, name: str) -> "Settings":
        """Return settings in which the named entry of `evaluations` is the regular evaluation of its split."""
        evaluation = self.evaluations[name]
        split = evaluation.split
        section = self.validation if split == "validation" else self.test
        changes = {
            split: section.model_copy(
                update=evaluation.model_dump(include={"batch_size", "precision"}, exclude_none=True)
            ),
            "metrics": without_nulls({**self.metrics, **evaluation.metrics}),
        }
        if evaluation.data:
            data = self.data or {}
            base = self.split(split) or {key: value for key, value in data.items() if key != "splits"}
            splits = {**(data.get("splits") or {}), split: _overlay(base, evaluation.data)}
            changes["data"] = {**data, "splits": splits}
        if TARGET in evaluation.data:  # a separate dataset is used whole
            changes["holdout"] = self.holdout.model_copy(update={split: None})
        return self.model_copy(update=changes)


class TaskSettings(Section):
    """One entry of `tasks`: a function or shell command that writes files into a folder."""

    run: Spec | None = None
    shell: str | None = None
    version: str | None = None
    track: Texts = []
    resources: Resources = Field(default_factory=Resources)
    require: Require = {}
    push: bool = True

    @model_validator(mode="after")
    def _has_one_thing_to_do(self) -> "TaskSettings":
        if bool(self.run) == bool(self.shell):
            raise ValueError("needs either run, which names a function, or shell, which holds a command.")
        if self.run and "out" in self.run:
            raise ValueError("sets out, but that is the folder which Stagewise gives the function. Remove it.")
        if self.resources.has_range:
            raise ValueError("has a range in its resources, but a task cannot save and resume. Write one number.")
        if self.resources.min_nodes > 1 or self.resources.processes:
            raise ValueError("asks for nodes or processes, but a task is one process. Use threads and gpus.")
        return self


def _overlay(base: Any, override: Any) -> Any:
    """Merge plain values as `tree.merge` does nodes."""
    if not (isinstance(base, dict) and isinstance(override, dict)):
        return override
    if TARGET in base and override.get(TARGET, base[TARGET]) != base[TARGET]:
        return override
    return {**base, **{key: _overlay(base.get(key), value) for key, value in override.items()}}
