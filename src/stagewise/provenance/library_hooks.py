"""Makes libraries report the files that their compiled code uses, and ties the cache of `datasets` to the code."""

import functools
import os
import pickletools
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from stagewise.file_digests import cached_digest
from stagewise.provenance import watching
from stagewise.provenance.reachability import Reach
from stagewise.provenance.scopes import files_named_in
from stagewise.provenance.sources import Sources, script_name


def adapt(module: ModuleType) -> None:
    """Patch one of the modules in `watching.ADAPTED`."""
    for name, kind, position in _PATH_ARGUMENTS.get(module.__name__, ()):
        *owners, attribute = name.split(".")
        owner = functools.reduce(getattr, owners, module)
        if hasattr(owner, attribute):
            setattr(owner, attribute, _reporting(getattr(owner, attribute), kind, position))
    if module.__name__ == "datasets.fingerprint":
        vars(module)["dumps"] = _with_users_code(module.dumps)
    if module.__name__ == "datasets.data_files":
        vars(module)["resolve_pattern"] = _reporting_matches(module.resolve_pattern)


# By module, the functions that take a path: (name, what it does to the file, the argument's position).
_PATH_ARGUMENTS = {
    "cv2": [("imread", "read", 0), ("imwrite", "write", 0)],
    "h5py": [("File.__init__", "by mode", 1)],
    "pandas.io.parquet": [("to_parquet", "write", 1)],
    "pyarrow.csv": [("read_csv", "read", 0)],
    "pyarrow.parquet": [("read_table", "read", 0), ("ParquetFile.__init__", "read", 1), ("write_table", "write", 1)],
    "safetensors.numpy": [("load_file", "read", 0), ("save_file", "write", 1)],
    "safetensors.torch": [("load_file", "read", 0), ("save_file", "write", 1)],
    "torch.serialization": [("_open_zipfile_writer", "write", 0)],  # for `torch.save`
}


def _reporting(function: Callable[..., Any], kind: str, position: int) -> Callable[..., Any]:
    @functools.wraps(function)
    def reporting(*args: Any, **kwargs: Any) -> Any:
        if len(args) > position and isinstance(args[position], str | os.PathLike):
            mode = kwargs.get("mode") or (*args, "r")[position + 1]
            by_mode = "read" if kind == "by mode" and mode == "r" else "write"
            watching.note(by_mode if kind == "by mode" else kind, args[position])
        return function(*args, **kwargs)

    return reporting


def _reporting_matches(resolve_pattern: Callable[..., list[str]]) -> Callable[..., list[str]]:
    """Report the files that a pattern matches, as `load_dataset` does not open them on a cache hit."""

    @functools.wraps(resolve_pattern)
    def reporting(pattern: str, base_path: str, *args: Any, **kwargs: Any) -> list[str]:
        files = resolve_pattern(pattern, base_path, *args, **kwargs)
        if "*" in pattern and "[" not in pattern and "://" not in pattern + base_path:
            watching.note("pattern", os.path.join(base_path, pattern))
        for file in files:
            if "://" not in file:
                watching.note("read", file)
        return files

    return reporting


def _with_users_code(dumps: Callable[[Any], bytes]) -> Callable[[Any], bytes]:
    """Add the user's code to the cache key of `Dataset.map`. A pickle holds only an importable function's name."""

    def with_code(value: Any) -> bytes:
        pickled = dumps(value)
        with watching.unwatched():
            return pickled + "".join(_digests_of_code_in(pickled)).encode()

    return with_code


def _digests_of_code_in(pickled: bytes) -> Iterator[str]:
    modules = _users_modules(tuple(sys.modules), os.getcwd())
    paths = {name: path for name, path in modules.items() if name.encode() in pickled or name == "__main__"}
    if not paths:
        return
    arguments = (argument for _, argument, _ in pickletools.genops(pickled) if isinstance(argument, str))
    words = {word for argument in arguments if len(argument) < 300 for word in argument.split()}
    paths = {script_name(path) if name == "__main__" else name: path for name, path in paths.items() if name in words}
    find = Sources(watching.snapshot_texts()).finder(paths)
    roots = []
    for name in paths:
        if (module := find(name)) is not None:
            named = module.outline.by_name.keys() & {word.partition(".")[0] for word in words}
            roots += [f"{name}.{one}" for one in named] if named and "/" not in name else [f"{name}:*"]
    if roots:
        reach = Reach(find, roots)
        yield reach.digest()
        for path in sorted(filter(os.path.isfile, set(files_named_in(reach)))):
            yield cached_digest(path)


@functools.lru_cache(1)  # there are thousands of modules, and a stream hashes values each time that it is built
def _users_modules(imported: tuple[str, ...], project: str) -> dict[str, str]:
    """By name, the path of each of the user's modules."""
    files = {name: getattr(sys.modules.get(name), "__dict__", {}).get("__file__") for name in imported}
    return {
        name: watching.project_path(file, project)
        for name, file in files.items()
        if isinstance(file, str) and file.endswith(".py") and not watching.is_installed(file)
    }
