"""Translates the keys of a Lightning Trainer, as a Hydra project sets them, into Stagewise's."""

from collections.abc import Mapping
from typing import Any

_SAME_MEANING = {
    "precision": "trainer.precision",
    "gradient_clip_val": "trainer.gradient_clip_val",
    "gradient_clip_algorithm": "trainer.gradient_clip_algorithm",
    "deterministic": "trainer.deterministic",
    "detect_anomaly": "trainer.detect_anomaly",
    "profiler": "trainer.profiler",
    "log_every_n_steps": "trainer.log_every_steps",
    "check_val_every_n_epoch": "validation.every_epochs",
    "reload_dataloaders_every_n_epochs": "loader.rebuild_every_epochs",
}
_NOT_NEEDED = {
    "_target_": "Stagewise builds the trainer",
    "default_root_dir": "each stage has a folder of its own",
    "enable_checkpointing": "checkpoints are always saved; see `checkpoint`",
    "enable_progress_bar": "Stagewise shows its own progress",
    "enable_model_summary": "for a summary, add the ModelSummary callback",
    "num_sanity_val_steps": "there is no sanity check; `debug: true` tries every rule",
    "fast_dev_run": "`debug: true` does that",
    "strategy": "several processes use DDP; see trainer.strategy",
    "min_epochs": "for monitors, see stopping.min_steps",
    "min_steps": "for monitors, see stopping.min_steps",
    "max_time": "see resources.runtime, or stopping.max_minutes",
    "use_distributed_sampler": "Stagewise gives each process its share",
    "logger": "see `loggers`",
    "callbacks": "see `callbacks`",
}


class TrainerTranslation:
    """What a `trainer` section becomes."""

    def __init__(self, trainer: Mapping[str, Any], batch_size: int | None) -> None:
        """`batch_size` is that of the project's data section, if it has one."""
        self.trainer = trainer
        self.settings: dict[str, Any] = {"validation.every_epochs": 1}  # by dotted key; this is Lightning's default
        self.length: dict[str, Any] = {"epochs": 1}
        self._made: dict[str, str] = {}  # by the trainer's key, what has become of it
        self._translate_same()
        self._translate_length()
        self._translate_validation()
        self._translate_devices()
        self._translate_accumulation(batch_size)

    def lines(self) -> list[str]:
        """One for each of the trainer's keys."""
        return [f"trainer.{key}: {self._made.get(key) or self._why_left_out(key)}" for key in self.trainer]

    def _why_left_out(self, key: str) -> str:
        if key in _NOT_NEEDED:
            return f"left out; {_NOT_NEEDED[key]}"
        if self.trainer[key] in (None, False, -1) or (key.startswith("limit_") and repr(self.trainer[key]) == "1.0"):
            return "left out; it is off"
        return "LEFT OUT; Stagewise has no key for it, so training may differ"

    def _set(self, key: str, own_key: str, value: Any = None) -> None:
        self.settings[own_key] = f"${{composed.trainer.{key}}}" if value is None else value
        self._made[key] = own_key

    def _count(self, key: str) -> int | None:
        value = self.trainer.get(key)
        return value if type(value) is int and value > 0 else None

    def _translate_same(self) -> None:
        for key, own_key in _SAME_MEANING.items():
            value = self.trainer.get(key)
            if key == "deterministic" and value == "warn":
                self._made[key] = "left out; that is the default on a GPU"
            elif value and not isinstance(value, dict):
                self._set(key, own_key)

    def _translate_length(self) -> None:
        for key, own_key in (("max_epochs", "epochs"), ("max_steps", "steps")):
            if self._count(key):
                self.length = {own_key: f"${{composed.trainer.{key}}}"}
                self._made[key] = f"the first stage's {own_key}"
        if self._count("max_epochs") and self._count("max_steps"):
            self._made["max_epochs"] = "LEFT OUT; a stage has one length, which is max_steps"

    def _translate_validation(self) -> None:
        interval, limit = self.trainer.get("val_check_interval"), self.trainer.get("limit_val_batches")
        if batches := self._count("val_check_interval"):
            del self.settings["validation.every_epochs"]
            steps = max(1, batches // (self._count("accumulate_grad_batches") or 1))
            self._set("val_check_interval", "validation.every_steps", steps)
        elif isinstance(interval, float) and interval < 1:
            self._set("val_check_interval", "validation.every_epochs")
        elif interval is not None:
            self._made["val_check_interval"] = "left out; it is the default"
        if "check_val_every_n_epoch" in self._made and self._made.get("val_check_interval", "").startswith(
            "validation"
        ):
            self._made["check_val_every_n_epoch"] = "left out; val_check_interval says when to validate"
        if self._count("limit_val_batches"):
            self._set("limit_val_batches", "validation.limit_batches")
        elif limit == 0:
            self.settings = {key: value for key, value in self.settings.items() if not key.startswith("validation.")}
            self._made["limit_val_batches"] = "no validation during training"

    def _translate_devices(self) -> None:
        devices = self.trainer.get("devices")
        count = len(devices) if isinstance(devices, list) else self._count("devices") or 1
        if self.trainer.get("accelerator") in ("gpu", "cuda"):
            self._set("accelerator", "resources.gpus", count)
            self._made["devices"] = "resources.gpus"
        else:
            self._made["accelerator"] = "left out; it trains on the CPU unless you set resources.gpus"
            self._made["devices"] = "one process"
            if count > 1:
                self._set("devices", "resources.processes", count)
        if count > 1:
            self._made["devices"] += "; the loader's batch size now counts for all processes together"
        self._made["num_nodes"] = "one node"
        if (self._count("num_nodes") or 1) > 1:
            self._set("num_nodes", "resources.nodes")

    def _translate_accumulation(self, batch_size: int | None) -> None:
        key, passes = "accumulate_grad_batches", self._count("accumulate_grad_batches") or 1
        if passes == 1:
            self._made[key] = "left out; it is off"
        elif batch_size is None:
            self._made[key] = f"LEFT OUT; set loader.batch_size to {passes} times loader.micro_batch_size"
        else:
            processes = self.settings.get("resources.gpus") or self.settings.get("resources.processes") or 1
            step_size = batch_size * passes * processes * (self._count("num_nodes") or 1)
            self.settings.update({"loader.batch_size": step_size, "loader.micro_batch_size": batch_size})
            self._made[key] = "loader.batch_size and loader.micro_batch_size"
