"""The schema of a checkpoint's `stagewise` entry: all of a stage's state that Lightning does not save.

Checkpoints store these fields by name, so none may be renamed. store/migrations fills in those that an older one lacks.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NotRequired, Self, TypedDict

from stagewise.config.schema.value_types import GradientSum
from stagewise.errors import StagewiseError
from stagewise.store.records import FORMAT

ENTRY_KEY = "stagewise"
EMA_KEY = "ema_state_dict"
"""The checkpoint key of the weights' moving average."""
MERGED_KEY = "merged_state_dict"
"""The key, in a finished stage's checkpoint, of the weights with adapters merged in, under their plain names."""


class SavedAttribute(TypedDict):
    """One attribute that training has changed."""

    value: Any
    at_start: str | None  # a digest of the value that it had when training began
    on_device: bool
    in_place: bool  # whether it is still the same object as when training began


SavedAttributes = dict[str, dict[str, SavedAttribute]]
"""Maps an object's path, then an attribute's name, to the attribute."""


class SavedDataChanges(TypedDict):
    """What hooks have changed in the training data."""

    datamodule: SavedAttributes
    at_build: SavedAttributes  # the data module's changes when the training split was last built
    parts: SavedAttributes  # in the datasets, samplers and collate functions


class SavedLeftOut(TypedDict):
    """The weights that a module keeps out of its state dict."""

    values: dict[str, Any]  # the weights that differ from what the constructor creates
    exported: list[str]  # the keys of `values` that go into model.safetensors
    as_built: dict[str, Any]  # a few values of each other weight


class SavedPretrained(TypedDict):
    """A part of the model that `from_pretrained` can open."""

    files: dict[str, str]  # the files that it needs besides the weights
    model_class: str | None  # as module:name; None unless the class is from transformers
    origin: str  # the folder or repository that it was built from; may be empty
    has_adapter: bool


class SavedAdapter(TypedDict):
    """The contents of a PEFT adapter folder."""

    config: str  # the text of adapter_config.json
    weights: dict[str, Any]
    is_wrapped: NotRequired[bool]  # whether the model contains the PeftModel itself, which prefixes its keys


class DataSignature(TypedDict):
    """Values that identify the training data."""

    generation: int  # the epoch that it was built for
    sizes: list[int]
    digests: list[int]  # of a few samples
    sketches: NotRequired[list[tuple[int, float, float]]]  # of the same samples, to compare them up to rounding


class Conditions(TypedDict):
    """Circumstances that are not part of the experiment, but affect rounding."""

    torch: str
    device: str
    gpu: NotRequired[str]  # the GPU's model name
    processes: int
    threads: int
    micro_batch_size: int
    compile: bool


class Limits(TypedDict):
    """The stage's length, as the trainer reports it."""

    max_steps: int
    max_epochs: int | None
    own_steps: float


BuiltOptimizer = TypedDict(
    "BuiltOptimizer",
    {
        "class": str,
        "class_in_use": NotRequired[str],  # when it was saved; a hook may have replaced the optimizer
        "names": list[list[str]],  # of the parameters in each group
        "groups": list[dict[str, Any]],  # each group's settings
        "schedulers": dict[int, str],  # by index in the trainer, a text that is equal for equal schedules
    },
)
"""An optimizer as `configure_optimizers` returned it, before any step."""


@dataclass(frozen=True, kw_only=True)
class ProcessState:
    """The state that differs from one process to another."""

    attributes: SavedAttributes  # those of the module that training has changed
    epoch_sums: dict[str, dict[str, Any]]  # the running sums of values logged with on_epoch=True
    metrics: dict[str, Any]  # the trainer's callback_metrics
    logged: dict[str, dict[str, Any]]  # how each value was logged
    data: SavedDataChanges | None
    iterators: dict[str, str]  # each iterator's position, for comparison on a resume


@dataclass(frozen=True, kw_only=True)
class StageEntry:
    """The schema of checkpoint["stagewise"]."""

    format: int
    stage: str  # its name
    config: dict[str, Any]  # its settings
    counted_config: dict[str, Any] | None  # the settings as they are fingerprinted, if that differs
    conditions: Conditions
    hash_seed: str | None
    gradient_sum: GradientSum | None  # None if one process trained it, so that no choice was made

    # Progress
    start: int  # the step at which the stage began
    start_place: dict[str, Any]  # the DataPosition at that step
    place: dict[str, Any]  # the current DataPosition
    length_was_read: bool  # whether a longer stage might have trained these steps differently
    only_schedule_read_length: bool  # whether that is because of a WarmupStableDecay alone
    ended_by_callback: bool
    limits: Limits | None
    selection: dict[str, Any]  # the validations so far, and what the monitors have decided
    curves: list[Any] = field(default_factory=list)  # in a result, each stage's metrics.csv, compressed, as a tensor
    skipped: dict[int, int]  # by step, how many steps of data were skipped there
    rollbacks: list[dict[str, Any]]
    losses: dict[str, Any]  # the recent losses, and how far any loss has risen above them
    division: dict[str, Any] | None  # how the batch was divided, if the result depends on that
    whole_batch_loss: bool  # whether the loss gets the outputs of the whole batch
    depends_on_validation: bool  # whether validation hooks have changed what training sees

    # The model
    model_prefix: str  # the prefix of the user's model in the state dict
    pretrained: dict[str, SavedPretrained]  # by module path without adapters
    adapters: dict[str, SavedAdapter] = field(default_factory=dict)  # keyed likewise; only in the stage's result
    exports_ema: bool
    left_out: SavedLeftOut | None
    start_attributes: SavedAttributes  # set by the hooks that start a fit
    unsaved_attributes: list[str]
    callbacks: dict[str, str]  # by state key, a digest of each callback's settings

    # The optimizers
    optimizers: list[BuiltOptimizer]
    parameter_names: list[list[list[str]]]  # by optimizer and group, as they are now
    gradients: dict[str, Any]  # gradients that a module is accumulating manually
    warmup_start: int

    # The data
    data: str  # a digest of the settings that decide its order
    batch_size: int  # without its ramp
    evidence: DataSignature | None
    table: dict[str, Any] | None  # the TableLayout of the training table
    blocks: str | None  # the text of blocks.json
    has_datamodule: bool | None
    has_batch_hooks: bool | None
    tokens: int | None  # seen so far, including earlier stages
    own_tokens: tuple[int, int] | None  # those of this stage, before and after its last step

    held: dict[str, float]  # by a ramp's key, the settings that are known to have this value where they have no ramp

    processes: list[ProcessState]  # by rank

    @classmethod
    def read(cls, stored: Mapping[str, Any]) -> Self:
        if stored["format"] > FORMAT:
            raise StagewiseError("The checkpoint was written by a newer Stagewise. Upgrade to use it.")
        processes = [ProcessState(**_known_fields(ProcessState, state)) for state in stored["processes"]]
        return cls(**{**_known_fields(cls, stored), "processes": processes})

    def plain(self) -> dict[str, Any]:
        """Return the stored form, without copying tensors."""
        return {**vars(self), "processes": [dict(vars(state)) for state in self.processes]}

    @property
    def all_attributes(self) -> tuple[SavedAttributes, SavedAttributes]:
        """Rank 0's saved attributes, in the order in which they were set."""
        return self.start_attributes, self.processes[0].attributes

    def matches_single_process(self) -> bool:
        return self.conditions["processes"] == 1 or self.gradient_sum == "ordered"

    def state_of_rank(self, rank: int) -> ProcessState:
        """Return a rank's saved state, or rank 0's if the checkpoint has none for it."""
        return self.processes[rank] if rank < len(self.processes) else self.processes[0]


def has_unmerged_adapter(checkpoint: Mapping[str, Any]) -> bool:
    """Whether a stage's checkpoint has an adapter but no merged weights."""
    entry = checkpoint[ENTRY_KEY]
    return MERGED_KEY not in checkpoint and bool(entry["config"].get("adapter") or entry.get("adapters"))


def _known_fields(record: Any, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the fields that a later release has added to the same format."""
    return {known.name: stored[known.name] for known in dataclasses.fields(record) if known.name in stored}
