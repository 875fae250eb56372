"""Detects stored results that were affected by a bug in an earlier release, and are therefore outdated.

Revision 1 fixed, among other things, how micro-batches are weighted. Revision 2 made Hugging Face models train as in
their own Trainer, and revision 3 carries more over a hand-off. A result with no sign of such a bug is reused.
"""

import array
import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from stagewise.config.schema.settings import Settings
from stagewise.config.tree import TARGET
from stagewise.nested import tree_leaves
from stagewise.plan.fingerprints import digest, optimizer_specs
from stagewise.store.folders import PROBE, StageFolder
from stagewise.store.metrics_table import read_rows
from stagewise.store.migrations.faulty_handoffs import faults_of_handoff
from stagewise.store.migrations.stored_checkpoints import contents, newest_checkpoint
from stagewise.store.outputs import output_record
from stagewise.tensor_files.safetensors_reader import read_safetensors
from stagewise.tensor_files.stored_tensors import StoredTensor

_16_BITS = ("bfloat16", "float16")
_EVAL_MODE_WARNING = b"These modules will train in eval mode"
_UNSHIFTED = "an earlier release did not shift the labels for its metrics"


def faults_of_stage(folder: StageFolder, conditions: Mapping[str, str]) -> list[str]:
    """Describe each bug that affected the folder's steps, finished or not. `conditions` come from the config."""
    record, faults = folder.record(), []
    if record.revision < 1 and record.attempts and folder.has_work() and (settings := folder.read_config()):
        faults += [f"an earlier release {fault}" for fault in _faults_of_revision_0(folder, settings, conditions)]
    if record.revision < 2 and (stored := _StoredStage.of(folder)) and stored.has_steps:
        faults += stored.faults()
    if record.revision < 3 and record.made_from.results:
        faults += [f"an earlier release {fault}" for fault in faults_of_handoff(folder)]
    return faults


def faults_of_evaluation(folder: StageFolder, output: Path) -> list[str]:
    """Describe each bug that affected one of the stage's evaluations."""
    record = output_record(output)
    if (record and record.revision >= 2) or not output.is_file():
        return []
    is_of_revision_0 = record is None and not output.with_name(f".{output.name}.revision").exists()
    with suppress(ValueError, KeyError):
        if is_of_revision_0 and folder.record().revision < 1 and (settings := folder.read_config()):
            if _has_uneven_loss(folder, settings):
                return ["an earlier release weighted its batches by their samples, not by the items of the loss"]
            if output.stem == "validation" and (difference := _difference_from_training(folder, settings, output)):
                return [f"an earlier release did not rebuild the model as it was trained: {difference}"]
        names = {name.partition("/")[0] for name in json.loads(output.read_bytes())["metrics"]}
        if (stored := _StoredStage.of(folder)) and any(map(stored.was_unshifted, names - {"loss"})):
            return [_UNSHIFTED]
    return []


def is_faulty_conversion(folder: StageFolder) -> bool:
    """Whether files that `convert` wrote before it had checks may be wrong."""
    log = folder.log("convert")
    if folder.adapter.exists() or (log.exists() and b"leaves out these weights" in log.read_bytes()):
        return True
    is_compiled = folder.record().revision < 2 and _has_key_with(folder.model, "_orig_mod.")
    return is_compiled or _has_key_with(folder.hugging_face / folder.model.name, ".base_layer.")  # an unmerged adapter


def _has_key_with(weights: Path, part: str) -> bool:
    with suppress(Exception):  # damage can show as any error
        return any(part in key for key in read_safetensors(weights)[0])
    return False


def _faults_of_revision_0(folder: StageFolder, settings: Settings, conditions: Mapping[str, str]) -> Iterator[str]:
    record, loader = folder.record(), settings.loader
    if settings.resources.world_size > 1 or loader.micro_batch_size not in (None, loader.batch_size):
        if _has_uneven_loss(folder, settings):
            yield "weighted its micro-batches equally, however many items each one's loss held"
        if any(scope["optimizer"][TARGET].endswith(".LBFGS") for scope in optimizer_specs(settings).values()):
            yield "gave LBFGS only a part of each batch"
    is_done = record.state == "done"
    if is_done and any(spec[TARGET].endswith(".StochasticWeightAveraging") for spec in settings.callbacks):
        yield "took the last weights as its result, not their average"
    if conditions.get("schedule", digest([])) != digest([]):
        yield "continued a schedule that reads the stage's length from the stage before"
    if is_done and settings.select == "best" and record.best and record.best["step"] != record.step:
        yield f"took step {record.step} as its result, not the best, step {record.best['step']}"
    if _loaded_quantized_weights(folder):
        yield "loaded quantized weights without their scales"
    if _has_fit_of_other_seed(folder, settings):
        yield "fitted its blocks once for several seeds, whose training rows may differ"


def _has_uneven_loss(folder: StageFolder, settings: Settings) -> bool:
    specs = [term.loss for term in settings.losses.values()] + ([settings.loss] if settings.loss else [])
    if not specs:
        return bool(optimizer_specs(settings)) and folder.hugging_face.exists()
    return any(
        spec.get("reduction") == "sum" or spec.get("ignore_index") is not None or spec.get("weight") is not None
        for spec in specs
    )


def _loaded_quantized_weights(folder: StageFolder) -> bool:
    loads = json.loads(folder.load_reports.read_bytes())["loads"] if folder.load_reports.exists() else []
    return any(
        cast.startswith(("int8 to", "float8")) and "float8" not in cast.partition(" to ")[2]
        for load in loads
        if any("scale" in name or "SCB" in name for name in (*load["unexpected"], *load["ignored"]))
        for cast in load["cast"].values()
    )


def _has_fit_of_other_seed(folder: StageFolder, settings: Settings) -> bool:
    has_fixed_rows = (settings.split("training") or {}).get(TARGET) == "stagewise.Table"
    if has_fixed_rows or not _fitted_blocks_itself(folder):
        return False
    return any(
        other.blocks.read_bytes() == folder.blocks.read_bytes() and other.stored_settings().get("seed") != settings.seed
        for other in folder.store.all_folders()
        if _fitted_blocks_itself(other) and other.record().revision < 1
    )


def _fitted_blocks_itself(folder: StageFolder) -> bool:
    earlier = [folder.store.folder(name).blocks for name in folder.made_from.results]
    return folder.blocks.exists() and not any(blocks.exists() for blocks in earlier)


def _difference_from_training(folder: StageFolder, settings: Settings, output: Path) -> str | None:
    """Describe how validation.json differs from a full validation during training at the same step."""
    if settings.validation.limit_batches or settings.debug or not folder.metrics.exists():
        return None
    stored: dict[str, Any] = json.loads(output.read_bytes())
    header, _, body = folder.metrics.read_bytes().partition(b"\n")
    start = (b"\n" + body).rfind(f"\n{stored['step']},".encode())
    row = next(read_rows(header + b"\n" + body[start:]), {}) if start >= 0 else {}
    for name, value in stored["metrics"].items():
        # The shared module logs its training loss as `loss`; a user's module logs one name in both places.
        logged = row.get(f"val_{name}" if optimizer_specs(settings) else name)
        if logged and value is not None and not math.isclose(float(logged), value, rel_tol=0.05, abs_tol=1e-3):
            return f"{name} is {value:.4g} there and was {float(logged):.4g} in training"
    return None


def _count_zeros(integers: StoredTensor) -> int:
    if integers.blob is None or not (code := {"int64": "q", "int32": "i"}.get(integers.dtype)):
        return 0
    with integers.blob.opened(0) as file:
        return array.array(code, file.read(integers.blob.size)).count(0)


class _StoredStage:
    """The evidence in the stored files of a stage whose model has Hugging Face parts."""

    def __init__(self, folder: StageFolder, settings: Settings, checkpoint: dict[str, Any]) -> None:
        self.folder = folder
        self.settings = settings
        self.checkpoint = checkpoint
        self.entry = entry = checkpoint["stagewise"]
        parts = entry["pretrained"].items()
        self.configs = {path: json.loads(part["files"]["config.json"]) for path, part in parts if part["files"]}
        self.has_steps = checkpoint["global_step"] > entry["start"]

    @classmethod
    def of(cls, folder: StageFolder) -> "_StoredStage | None":
        checkpoint = newest_checkpoint(folder, only_with=b"config.json")
        settings = folder.read_config() if checkpoint else None
        stored = cls(folder, settings, checkpoint) if settings else None
        return stored if stored and stored.configs else None

    def faults(self) -> Iterator[str]:
        settings = self.settings
        is_true_16_bits = settings.trainer.precision in ("bf16-true", "16-true")
        if not is_true_16_bits and self._trained_in_16_bits():
            yield "an earlier release trained its weights in 16 bits, in which most updates vanish"
        if is_true_16_bits and any(value and re.search("rope|rotary", name) for name, value in self._options()):
            yield "an earlier release rounded its rotary frequencies to 16 bits"
        if not settings.modes.trainable and self._differs_in_train_mode() and self._was_in_eval_mode():
            yield "an earlier release trained it in eval mode, without dropout or new statistics"
        if self._had_cache() and self._packs_documents():
            yield "an earlier release left the cache on, so its packed documents attended to each other"
        if any(self.was_unshifted(name) and self._steers(name) for name in settings.metrics):
            yield _UNSHIFTED

    def _options(self) -> Iterator[tuple[str, Any]]:
        """Yield every option of all the model's configs, at any depth."""
        waiting = list(self.configs.values())
        while waiting:
            for name, value in waiting.pop().items():
                yield name, value
                waiting += [value] if isinstance(value, dict) else []

    def _trained_in_16_bits(self) -> bool:
        if not self.entry["model_prefix"]:  # a module's own optimizer may also list frozen weights
            tensors = tree_leaves([saved["state"] for saved in self.checkpoint["optimizer_states"]])
        else:
            tensors = map(self.checkpoint["state_dict"].get, tree_leaves(self.entry["parameter_names"]))
        if types := {tensor.dtype for tensor in tensors if isinstance(tensor, StoredTensor) and tensor.shape}:
            return not types.isdisjoint(_16_BITS)
        has_adapter = any(".base_layer." in key for key in self.checkpoint["state_dict"])  # shards have no dtype here
        return not has_adapter and self.configs.get("", {}).get("dtype") in _16_BITS

    def _differs_in_train_mode(self) -> bool:
        rates = [value for name, value in self._options() if re.search("drop|jitter", name) and "summary" not in name]
        has_statistics = any(key.endswith("running_mean") for key in self.checkpoint["state_dict"])
        return has_statistics or any(isinstance(rate, float) and rate > 0 for rate in rates)

    def _was_in_eval_mode(self) -> bool:
        """Whether the log has the eval-mode warning. For a submodule that may be intended, so finished stages pass."""
        if self.folder.train_log.exists():
            text = self.folder.train_log.read_bytes().partition(_EVAL_MODE_WARNING)[2].partition(b"\n")[0]
            is_whole = b"the whole model" in text or "" in self.configs or len(self.configs) == 1
            return bool(text) and (is_whole or self.folder.record().state != "done")
        return self.settings.model[TARGET].endswith(".from_pretrained") and not self.settings.callbacks

    def _had_cache(self) -> bool:
        """Flash attention keeps documents apart also with the cache."""
        is_flash = "flash" in str(self.settings.model.get("attn_implementation"))
        return not is_flash and any(name == "use_cache" and value for name, value in self._options())

    def _packs_documents(self) -> bool:
        if "DataCollatorWithFlattening" in str(self.settings.loader.collate):
            return True
        probe = contents(self.folder.path / PROBE, only_with=b"position_ids") or {}
        for _, named in (call["arguments"] for call in probe.get("calls", ())):
            positions = named.get("position_ids")
            if isinstance(positions, StoredTensor) and not {"attention_mask", "use_cache"} & set(named):
                return _count_zeros(positions) > positions.shape[0]  # positions restart within a row
        return False

    def was_unshifted(self, metric: str) -> bool:
        """Whether the metric got unshifted labels. A custom metric may shift them itself, so it is not reported."""
        config, settings = self.configs.get("", {}), self.settings
        is_causal = re.search("ForCausalLM|LMHeadModel", str(config.get("architectures")))
        if not is_causal or "decoder_layers" in config or settings.loss or settings.losses:  # BART does not shift
            return False
        if metric not in settings.metrics:  # it was added later
            return bool(self.entry["model_prefix"])
        return str(settings.metrics[metric].get(TARGET)).startswith("torchmetrics.")

    def _steers(self, metric: str) -> bool:
        settings = self.settings
        is_steered = settings.selects or "validation" in self.folder.made_from.conditions
        readers = settings.model_dump(include={"score", "monitors", "scheduler", "optimizers", "callbacks"})
        return is_steered and metric in str(readers)
