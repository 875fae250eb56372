"""Finds the stored results that can be seen to rest on a fault which revision 2 has corrected. They are outdated.

That revision made Hugging Face models train as in their own Trainer. A result that shows no such fault stands.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from stagewise.config.schema.settings import Settings
from stagewise.config.tree import TARGET
from stagewise.nested import tree_leaves
from stagewise.store.folders import PROBE, StageFolder
from stagewise.store.outputs import output_record
from stagewise.store.skimming import SkimmedTensor, skim

_CORRECTED_IN = 2
_16_BITS = ("BFloat16Storage", "HalfStorage")
_EVAL_MODE_WARNING = b"These modules will train in eval mode"
_UNSHIFTED = "an earlier release did not shift the labels for its metrics"


def faults_of_stage(folder: StageFolder) -> list[str]:
    """A phrase for each fault in the steps that the folder holds, finished or not."""
    stored = _StoredStage.of(folder) if folder.record().revision < _CORRECTED_IN else None
    return list(stored.faults()) if stored and stored.has_steps else []


def faults_of_evaluation(folder: StageFolder, output: Path) -> list[str]:
    """The same for one of the stage's evaluations."""
    record = output_record(output)
    if (record and record.revision >= _CORRECTED_IN) or not output.is_file() or not (stored := _StoredStage.of(folder)):
        return []
    with suppress(ValueError, KeyError):
        names = {name.partition("/")[0] for name in json.loads(output.read_bytes())["metrics"]}
        return [_UNSHIFTED] if any(map(stored.was_unshifted, names - {"loss"})) else []
    return []


class _StoredStage:
    """What the files of a stage show whose model has parts of Hugging Face's."""

    def __init__(self, folder: StageFolder, settings: Settings, checkpoint: dict[str, Any]) -> None:
        self.folder = folder
        self.settings = settings
        self.checkpoint = checkpoint
        self.entry = entry = checkpoint["stagewise"]
        files = {path: part["files"] for path, part in entry.get("pretrained", {}).items()} or {
            "": entry["hugging_face"]
        }
        self.configs = {path: json.loads(of_part["config.json"]) for path, of_part in files.items() if of_part}
        self.has_steps = checkpoint["global_step"] > entry["start"]

    @classmethod
    def of(cls, folder: StageFolder) -> "_StoredStage | None":
        for path in (folder.checkpoint, *sorted(folder.checkpoints.glob("step-*"), reverse=True)):
            checkpoint = skim(path / "outline.ckpt" if path.is_dir() else path, only_with=b"config.json")
            if checkpoint is not None:
                settings = folder.read_config() if checkpoint else None
                stored = cls(folder, settings, checkpoint) if settings else None
                return stored if stored and stored.configs else None
        return None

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
        """Those of all configs, at any depth."""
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
        if types := {tensor.storage for tensor in tensors if isinstance(tensor, SkimmedTensor) and tensor.shape}:
            return not types.isdisjoint(_16_BITS)
        has_adapter = any(".base_layer." in key for key in self.checkpoint["state_dict"])  # shares have no type here
        return not has_adapter and self.configs.get("", {}).get("dtype") in ("bfloat16", "float16")

    def _differs_in_train_mode(self) -> bool:
        rates = [value for name, value in self._options() if re.search("drop|jitter", name) and "summary" not in name]
        has_statistics = any(key.endswith("running_mean") for key in self.checkpoint["state_dict"])
        return has_statistics or any(isinstance(rate, float) and rate > 0 for rate in rates)

    def _was_in_eval_mode(self) -> bool:
        """Those releases warned of it. A part of the model may be so on purpose, which only training on can tell."""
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
        probe = skim(self.folder.path / PROBE, only_with=b"position_ids") or {}
        for _, named in (call["arguments"] for call in probe.get("calls", ())):
            positions = named.get("position_ids")
            if isinstance(positions, SkimmedTensor) and not {"attention_mask", "use_cache"} & set(named):
                return positions.whole_numbers().count(0) > positions.shape[0]  # they start again within a row
        return False

    def was_unshifted(self, metric: str) -> bool:
        """A metric of the user's own may have shifted them itself."""
        config, settings = self.configs.get("", {}), self.settings
        is_causal = re.search("ForCausalLM|LMHeadModel", str(config.get("architectures")))
        if not is_causal or "decoder_layers" in config or settings.loss or settings.losses:  # BART's kind shifts none
            return False
        if metric not in settings.metrics:  # it was added later
            return bool(self.entry["model_prefix"])
        return str(settings.metrics[metric].get(TARGET)).startswith("torchmetrics.")

    def _steers(self, metric: str) -> bool:
        settings = self.settings
        is_steered = settings.selects or "validation" in self.folder.made_from.conditions
        readers = settings.model_dump(include={"score", "monitors", "scheduler", "optimizers", "callbacks"})
        return is_steered and metric in str(readers)
