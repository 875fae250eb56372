"""Records what a Hydra composition reads, and detects later changes to it."""

import hashlib
import inspect
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from stagewise.config.composing.hydra_protocol import CompositionInputs

_LARGEST_READ = 2**20  # a larger file is compared by size and mtime
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_SYSTEM = ("/dev", "/proc", "/sys")
_STARTS_A_PROGRAM = ("subprocess.Popen", "os.system", "os.posix_spawn")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _file_state(name: str) -> str:
    path = Path(name)
    try:
        if not path.is_file():
            return "no file" if path.exists() else "missing"
        status = path.stat()
        if status.st_size > _LARGEST_READ:
            return f"{status.st_size} {status.st_mtime_ns}"
        return _digest(path.read_bytes())
    except OSError:
        return "unreadable"


def _listing_state(name: str) -> str:
    try:
        return _digest(repr(sorted(path.name for path in Path(name).iterdir())).encode())
    except OSError:
        return "unreadable"


def _variable_state(name: str) -> str:
    """A digest, as the value may be a secret."""
    return _digest(repr(os.environ.get(name)).encode())


def are_unchanged(inputs: CompositionInputs) -> bool:
    checks: list[tuple[dict[str, str], Callable[[str], str]]] = [
        (inputs.variables, _variable_state),
        (inputs.files, _file_state),
        (inputs.listings, _listing_state),
    ]
    return all(state_of(name) == state for states, state_of in checks for name, state in states.items())


class InputRecorder:
    """Records the files, folders and environment variables that this process reads. It cannot be stopped."""

    def __init__(self) -> None:
        self.environment = dict(os.environ)  # before the user's modules add to it
        self.files: set[str] = set()
        self.listings: set[str] = set()
        self.variables: set[str] = set()
        self.has_started_program = False
        self.is_composing = False  # listings and subprocesses during imports do not affect the config

    def start(self) -> None:
        """Install the hooks. `open` has an audit event, but `os.stat` and `os.environ` need wrappers."""
        stat, get_variable = os.stat, type(os.environ).__getitem__

        def noting_stat(path: Any, **options: Any) -> os.stat_result:
            if self.is_composing:
                _note_path(self.files, path)
            return stat(path, **options)

        def noting_get(environment: Any, name: Any) -> Any:
            if self.is_composing or _is_asked_by_user():
                self.variables.add(os.fsdecode(name))
            return get_variable(environment, name)

        os.stat = noting_stat
        type(os.environ).__getitem__ = noting_get  # type: ignore[method-assign]
        sys.addaudithook(self._note_event)

    def _note_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
            _note_path(self.files, arguments[0])
        elif self.is_composing and event in ("os.listdir", "os.scandir") and not _is_looking_for_module():
            _note_path(self.listings, arguments[0] or ".")
        elif self.is_composing and event in _STARTS_A_PROGRAM:
            self.has_started_program = True

    def inputs(self, libraries: list[str]) -> CompositionInputs | None:
        """Return the inputs, including the files in `libraries`, or None if a resolver started a subprocess."""
        if self.has_started_program:
            return None
        for module in list(sys.modules.values()):
            _note_path(self.files, getattr(module, "__dict__", {}).get("__file__"))
        return CompositionInputs(
            files={name: _file_state(name) for name in sorted({*self.files, *libraries})},
            listings={name: _listing_state(name) for name in sorted(self.listings)},
            variables={name: _digest(repr(self.environment.get(name)).encode()) for name in sorted(self.variables)},
        )


def _calling_files() -> Iterator[str]:
    """Return the file names on the call stack, innermost first, without this one."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return (file for file in files if file != __file__)


def _is_looking_for_module() -> bool:
    return "importlib" in next(_calling_files(), "")


def _is_asked_by_user() -> bool:
    """Whether the caller is user code. Libraries read every variable on import, so any change would miss the cache."""
    asking = next((file for file in _calling_files() if not file.startswith("<frozen")), "")
    return not asking.startswith(_LIBRARIES)


def _note_path(noted: set[str], path: Any) -> None:
    if isinstance(path, str | bytes | os.PathLike):
        name = str(Path(os.fsdecode(path)).absolute())
        is_library = name.startswith(_LIBRARIES) and not name.endswith(".yaml")
        if not (is_library or name.startswith(_SYSTEM) or "__pycache__" in name):
            noted.add(name)
