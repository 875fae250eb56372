"""`stagewise init --from-hydra`: writes a first config that refers to a project's Hydra configs."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import chdir, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from stagewise.cli.projects import workflow_files, write_files
from stagewise.config.composing.compositions import Composer
from stagewise.config.composing.hydra_protocol import Request, Value
from stagewise.config.load import DEFAULT_FILE, load_config
from stagewise.config.names import safe_name
from stagewise.config.tree import TARGET, dotted
from stagewise.errors import StagewiseError, some_of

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
    "use_distributed_sampler": "Stagewise gives each process its part of the batch",
    "logger": "see `loggers`",
    "callbacks": "see `callbacks`",
}
_MAIN = re.compile(r"@hydra\.main\((.*?)\)\s*(?:@|def )", re.DOTALL)
_PREPARES_HYDRA = re.compile(r"register_new_resolver|register_resolver|ConfigStore|setup_root|load_dotenv")
_NO_SOURCES = ("results", "outputs", "logs", "tests", "node_modules", "site-packages", "__pycache__")
_MAX_DEPTH = 4
_USUAL_FOLDERS = ("configs", "conf", "config", "configurations")
_USUAL_NAMES = ("train", "config", "main", "default")
_USUAL_KEYS = {
    "model": ("model", "module", "lit_module", "lightning_module", "system", "task"),
    "data": ("data", "datamodule", "data_module", "dataset"),
}
_UNTRACKED = (
    "num_workers",
    "pin_memory",
    "persistent_workers",
    "prefetch_factor",
    "data_dir",
    "data_root",
    "cache_dir",
)
_REPLACED_CALLBACKS = ("ModelCheckpoint", "ProgressBar", "ModelSummary")
_BESIDE_THE_TREE = Path("stagewise.yaml")


class TrainerTranslation:
    """Translates a Lightning `trainer` section into Stagewise's settings."""

    def __init__(self, trainer: Mapping[str, Any], batch_size: int | None) -> None:
        """`batch_size` is that of the project's data section, if it has one."""
        self.trainer = trainer
        self.settings: dict[str, Any] = {"validation.every_epochs": 1}  # by dotted key; this is Lightning's default
        self.length: dict[str, Any] = {"epochs": 1}
        self._outcomes: dict[str, str] = {}  # by trainer key, how it was translated
        self._translate_same()
        self._translate_length()
        self._translate_validation()
        self._translate_devices()
        self._translate_accumulation(batch_size)

    def lines(self) -> list[str]:
        """Return a line for each trainer key that says how it was translated."""
        return [f"trainer.{key}: {self._outcomes.get(key) or self._why_left_out(key)}" for key in self.trainer]

    def _why_left_out(self, key: str) -> str:
        if key in _NOT_NEEDED:
            return f"left out; {_NOT_NEEDED[key]}"
        if self.trainer[key] in (None, False, -1) or (key.startswith("limit_") and repr(self.trainer[key]) == "1.0"):
            return "left out; it is off"
        return "LEFT OUT; Stagewise has no key for it, so training may differ"

    def _set(self, key: str, own_key: str, value: Any = None) -> None:
        self.settings[own_key] = f"${{composed.trainer.{key}}}" if value is None else value
        self._outcomes[key] = own_key

    def _count(self, key: str) -> int | None:
        value = self.trainer.get(key)
        return value if type(value) is int and value > 0 else None

    def _translate_same(self) -> None:
        for key, own_key in _SAME_MEANING.items():
            value = self.trainer.get(key)
            if key == "deterministic" and value == "warn":
                self._outcomes[key] = "left out; that is the default on a GPU"
            elif value and not isinstance(value, dict):
                self._set(key, own_key)

    def _translate_length(self) -> None:
        for key, own_key in (("max_epochs", "epochs"), ("max_steps", "steps")):
            if self._count(key):
                self.length = {own_key: f"${{composed.trainer.{key}}}"}
                self._outcomes[key] = f"the first stage's {own_key}"
        if self._count("max_epochs") and self._count("max_steps"):
            self._outcomes["max_epochs"] = "LEFT OUT; a stage has one length, which is max_steps"

    def _translate_validation(self) -> None:
        interval, limit = self.trainer.get("val_check_interval"), self.trainer.get("limit_val_batches")
        if batches := self._count("val_check_interval"):
            del self.settings["validation.every_epochs"]
            steps = max(1, batches // (self._count("accumulate_grad_batches") or 1))
            self._set("val_check_interval", "validation.every_steps", steps)
        elif isinstance(interval, float) and interval < 1:
            self._set("val_check_interval", "validation.every_epochs")
        elif interval is not None:
            self._outcomes["val_check_interval"] = "left out; it is the default"
        if "check_val_every_n_epoch" in self._outcomes and self._outcomes.get("val_check_interval", "").startswith(
            "validation"
        ):
            self._outcomes["check_val_every_n_epoch"] = "left out; val_check_interval says when to validate"
        if self._count("limit_val_batches"):
            self._set("limit_val_batches", "validation.limit_batches")
        elif limit == 0:
            self.settings = {key: value for key, value in self.settings.items() if not key.startswith("validation.")}
            self._outcomes["limit_val_batches"] = "no validation during training"

    def _translate_devices(self) -> None:
        devices = self.trainer.get("devices")
        count = len(devices) if isinstance(devices, list) else self._count("devices") or 1
        if self.trainer.get("accelerator") in ("gpu", "cuda"):
            self._set("accelerator", "resources.gpus", count)
            self._outcomes["devices"] = "resources.gpus"
        else:
            self._outcomes["accelerator"] = "left out; it trains on the CPU unless you set resources.gpus"
            self._outcomes["devices"] = "one process"
            if count > 1:
                self._set("devices", "resources.processes", count)
        if count > 1:
            self._outcomes["devices"] += "; the loader's batch size is now the total over all processes"
        self._outcomes["num_nodes"] = "one node"
        if (self._count("num_nodes") or 1) > 1:
            self._set("num_nodes", "resources.nodes")

    def _translate_accumulation(self, batch_size: int | None) -> None:
        key, passes = "accumulate_grad_batches", self._count("accumulate_grad_batches") or 1
        if passes == 1:
            self._outcomes[key] = "left out; it is off"
        elif batch_size is None:
            self._outcomes[key] = f"LEFT OUT; set loader.batch_size to {passes} times loader.micro_batch_size"
        else:
            processes = self.settings.get("resources.gpus") or self.settings.get("resources.processes") or 1
            step_size = batch_size * passes * processes * (self._count("num_nodes") or 1)
            self.settings.update({"loader.batch_size": step_size, "loader.micro_batch_size": batch_size})
            self._outcomes[key] = "loader.batch_size and loader.micro_batch_size"


@dataclass(frozen=True)
class HydraTree:
    """A project's Hydra configs. Paths are relative to the working directory."""

    folder: Path
    name: str
    import_choices: list[list[str]]  # candidates for `compose.imports`, likeliest first


def has_main_script(folder: Path) -> bool:
    return any(_MAIN.search(text) for _, text in _sources(folder))


def find_tree(given: Path) -> HydraTree:
    """Find the Hydra configs. `given` is their folder or the project, which must be the working directory."""
    sources = dict(_sources(Path()))
    scripts = sorted(
        (file for file in sources if _MAIN.search(sources[file])), key=lambda file: "train" not in file.stem
    )
    folder, name, script = _usual_folder(given), None, None
    for candidate in scripts:
        arguments = _MAIN.findall(sources[candidate])[0]
        named_folder = Path(os.path.normpath(candidate.parent / (_argument(arguments, "config_path") or ".")))
        if named_folder.is_dir() and (given == Path() or named_folder.resolve() == given.resolve()):
            folder, name, script = named_folder, _argument(arguments, "config_name"), candidate
            break
    preparing = [file for file, text in sources.items() if _PREPARES_HYDRA.search(text)]
    choices = [[], [_module(file) for file in preparing if file not in scripts]]
    if preparing and script and "__main__" in sources[script]:  # or else importing it starts training
        choices.insert(1, [_module(script)])
    return HydraTree(folder, (name or _usual_name(folder)).removesuffix(".yaml"), choices)


def _sources(root: Path) -> Iterator[tuple[Path, str]]:
    for folder, folders, files in os.walk(root):
        is_deep = len(Path(folder).relative_to(root).parts) >= _MAX_DEPTH
        is_skipped = is_deep or "pyvenv.cfg" in files
        folders[:] = (
            [] if is_skipped else sorted(name for name in folders if name[0] != "." and name not in _NO_SOURCES)
        )
        for name in sorted(files):
            if name.endswith(".py") and Path(folder, name).is_file():
                yield Path(folder, name), Path(folder, name).read_text(encoding="utf-8", errors="replace")


def _argument(arguments: str, name: str) -> str | None:
    match = re.search(rf"""{name}\s*=\s*["']([^"']*)["']""", arguments)
    return match[1] if match else None


def _module(file: Path) -> str:
    return ".".join(file.with_suffix("").parts).removesuffix(".__init__")


def _usual_folder(given: Path) -> Path:
    if given == Path():
        return next((Path(name) for name in _USUAL_FOLDERS if Path(name).is_dir()), given)
    return given


def _usual_name(folder: Path) -> str:
    names = sorted(file.stem for file in folder.glob("*.yaml"))
    if not names:
        raise StagewiseError(f"{folder} holds no .yaml file. Name the folder of Hydra's primary config.")
    return next((name for name in _USUAL_NAMES if name in names), names[0])


def import_project(given: Path, directory: Path | None) -> str:
    """Write the config and the workflow's files into the project. Return the message for the user."""
    if not given.is_dir():
        raise StagewiseError(f"{given} is not a folder. Name the Hydra project, or its folder of configs.")
    project = directory or (given if has_main_script(given) else Path())
    project.mkdir(parents=True, exist_ok=True)
    relative = Path(os.path.relpath(given, project))
    with chdir(project):
        tree = find_tree(relative)
        imports, composed = _compose(tree)
        config, notes = _config(tree, imports, composed)
        is_taken = tree.folder.resolve() == DEFAULT_FILE.parent.resolve()
        file = _BESIDE_THE_TREE if is_taken else DEFAULT_FILE
        files = {name: text for name, text in workflow_files().items() if not (is_taken and name.startswith("config/"))}
        write_files(Path(), {**files, str(file): yaml.safe_dump(config, sort_keys=False, allow_unicode=True)})
        try:
            load_config([file])
        except StagewiseError as error:
            notes += ["", f"The config still needs a fix:\n{error}"]
    commands = [] if project == Path() else [f"cd {shlex.quote(str(project))}"]
    option = f" --configfile {file}" if is_taken else ""
    commands += [f"stagewise verify{option}", f"snakemake --cores 2{option}"]
    listed = "\n".join(f"  {command}" for command in commands)
    return "\n".join([f"Wrote {project / file}.", "", *notes, "", "To try it, and to train it:", "", listed])


def _compose(tree: HydraTree) -> tuple[list[str], dict[str, Any]]:
    """Compose with each choice of imports. Return the one with the fewest errors, and its config."""
    with closing(Composer()) as composer:
        answers = [
            (imports, composer.answer(Request(folder=str(tree.folder), name=tree.name, imports=tuple(imports))))
            for imports in tree.import_choices
        ]
    composed = [(imports, answer.config) for imports, answer in answers if answer.config]
    if not composed:
        raise StagewiseError(f"Hydra cannot compose {tree.folder / tree.name}: {answers[0][1].failure}")
    imports, config = min(composed, key=lambda choice: _count_errors(choice[1]))
    return imports, _plain(config)


def _count_errors(value: Value) -> int:
    return (value.kind == "error") + sum(_count_errors(child) for _, child in value.children)


def _plain(value: Value) -> Any:
    """Convert to plain values, with None for those that do not resolve."""
    if value.kind == "mapping":
        return {key: _plain(child) for key, child in value.children}
    if value.kind == "list":
        return [_plain(child) for _, child in value.children]
    return value.content if value.kind == "scalar" else None


def _is_object(value: Any) -> bool:
    return isinstance(value, dict) and TARGET in value


def _config(tree: HydraTree, imports: list[str], composed: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return the config, and notes on how it was translated."""
    config: dict[str, Any] = {
        "name": safe_name(Path.cwd().name) or "default",
        "compose": {"folder": str(tree.folder), "name": tree.name, **({"imports": imports} if imports else {})},
    }
    keys = {
        section: next((key for key in usual if _is_object(composed.get(key))), None)
        for section, usual in _USUAL_KEYS.items()
    }
    if keys["model"] is None:
        raise StagewiseError(
            f"{tree.folder / tree.name} has no model with a {TARGET}, only: {some_of(composed)}. Write the config by "
            f"hand, with compose and a line such as model: {{{TARGET}: models.Net, cfg: ${{composed.algorithm}}}}."
        )
    if type(composed.get("seed")) is int:
        keys = {"seed": "seed", **keys}
    if _is_object(composed.get("optimizer")) and _is_object(composed.get("loss")) and "trainer" not in composed:
        keys.update(loss="loss", optimizer="optimizer")
    keys["loggers"] = next((key for key in ("logger", "loggers") if composed.get(key)), None)
    config.update({section: f"${{composed.{key}}}" for section, key in keys.items() if key})
    notes = _add_callbacks(config, composed.get("callbacks"))

    data = composed[keys["data"]] if keys["data"] else {}
    if untracked := list(_untracked_keys(data, ("data",))):
        config["untracked"] = untracked
        notes.append(f"untracked: changing {', '.join(untracked)} retrains nothing")
    trainer = composed["trainer"] if isinstance(composed.get("trainer"), dict) else {}
    translation = TrainerTranslation(trainer, data["batch_size"] if type(data.get("batch_size")) is int else None)
    for key, value in translation.settings.items():
        section, name = key.split(".")
        config.setdefault(section, {})[name] = value
    config["stages"] = [{"name": "first", **translation.length}]
    if unused := [str(key) for key in composed if key not in (*keys.values(), "trainer", "callbacks")]:
        notes.append(f"Nothing refers to: {', '.join(unused)}")
    return config, [*translation.lines(), *notes]


def _add_callbacks(config: dict[str, Any], callbacks: Any) -> list[str]:
    """Add the callbacks that Stagewise does not replace to the config. Return a note for each of the others."""
    named = dict(enumerate(callbacks)) if isinstance(callbacks, list) else callbacks or {}
    targets = {name: str(spec[TARGET]) for name, spec in named.items() if _is_object(spec)}
    replaced = [
        name for name, target in targets.items() if "lightning" in target and target.endswith(_REPLACED_CALLBACKS)
    ]
    if kept := [f"${{composed.callbacks.{name}}}" for name in targets if name not in replaced]:
        config["callbacks"] = kept  # a list, which keeps Hydra's order
    return [f"callbacks.{name}: left out; see `checkpoint`, `select` and `stagewise status`" for name in replaced]


def _untracked_keys(section: dict[str, Any], path: tuple[str, ...]) -> Iterator[str]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _untracked_keys(value, (*path, key))
        elif key in _UNTRACKED:
            yield dotted((*path, key))
