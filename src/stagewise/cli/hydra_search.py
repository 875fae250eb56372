"""Finds a Hydra project's config tree, its primary config and the modules that prepare Hydra, without running any."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from stagewise.errors import StagewiseError

_MAIN = re.compile(r"@hydra\.main\((.*?)\)\s*(?:@|def )", re.DOTALL)
_PREPARES_HYDRA = re.compile(r"register_new_resolver|register_resolver|ConfigStore|setup_root|load_dotenv")
_NO_SOURCES = ("results", "outputs", "logs", "tests", "node_modules", "site-packages", "__pycache__")
_MAX_DEPTH = 4
_USUAL_FOLDERS = ("configs", "conf", "config", "configurations")
_USUAL_NAMES = ("train", "config", "main", "default")


@dataclass(frozen=True)
class HydraTree:
    """Paths are relative to the working directory."""

    folder: Path
    name: str
    import_choices: list[list[str]]  # the values of `compose.imports` that are worth a try, the likeliest first


def has_main_script(folder: Path) -> bool:
    return any(_MAIN.search(text) for _, text in _sources(folder))


def find_tree(given: Path) -> HydraTree:
    """`given` is the tree, or the project that holds it. The working directory is the project."""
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
    if preparing and script and "__main__" in sources[script]:  # or importing it would start training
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
