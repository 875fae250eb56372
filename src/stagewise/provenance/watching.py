"""Imports a job's user code from the run's snapshot, and logs which files and modules the job reads.

Each process appends to its own file in the job's journal. Forked processes inherit the hooks, and any other Python that
the job starts loads this file through startup/sitecustomize.py, so it may import only the standard library. It avoids
pathlib because the audit hook runs at every `open`.
"""

from __future__ import annotations

import contextvars
import fnmatch
import functools
import glob
import hashlib
import importlib
import io
import json
import linecache
import os
import re
import sys
import sysconfig
import threading
import time
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from types import CodeType, FrameType, ModuleType
from typing import Any

VARIABLE = "STAGEWISE_WATCH"
"""Holds the arguments of `Watch`, for the processes that a job starts."""
ONE_BY_ONE = 256
"""How many files with one suffix are logged individually. Beyond that, a pattern covers their folder."""
MOST_ORDERED = 1000
"""Up to so many written files, the journal shows what was read between them."""

_SIBLINGS = 4
_HERE = os.path.dirname(os.path.abspath(__file__))
_STARTUP = os.path.join(_HERE, "startup")
_LIBRARIES = (sysconfig.get_path("stdlib") + "/", os.path.dirname(_HERE) + "/", "<frozen")
_SYSTEM = (
    *(f"/{name}/" for name in ("proc", "sys", "dev", "etc", "run", "bin", "sbin", "lib", "lib64", "var/cache")),
    *(f"/usr/{name}" for name in ("lib", "bin/", "sbin/", "include/", "local/lib", "local/bin/", "local/cuda")),
    *(f"/usr/share/{name}/" for name in ("fonts", "zoneinfo", "locale", "ca-certificates", "mime")),
    *(
        f"{prefix}/{name}/"
        for prefix in {sys.prefix, sys.base_prefix} - {"/usr"}
        for name in ("lib", "bin", "share", "include", "ssl", "etc")
    ),
    os.path.expanduser("~/."),  # settings, credentials and caches
)
_DISKS = ("/dev/shm/", "/run/media/")
_NO_INPUT = ("/.cache/", "/.git/", "/.snakemake/", "/__pycache__/", ".egg-info/", ".dist-info/", "/torchinductor_")
_CACHE_VARIABLES = (
    *("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "TORCHINDUCTOR_CACHE_DIR"),
    *("TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "MPLCONFIGDIR", "NUMBA_CACHE_DIR"),
)
_SAVERS = ("/numpy/", "/pandas/", "/joblib/", "/pyarrow/", "/h5py/", "/safetensors/", "/torch/serialization")
_DOWNLOADERS = re.compile(r".*download.*|fetch_.*|urlretrieve|extractall")  # the names of libraries' functions
_WRITES = os.O_WRONLY | os.O_CREAT | os.O_TRUNC  # not "r+", in which NumPy maps files that it only reads

ADAPTED = {
    *("cv2", "datasets.data_files", "datasets.fingerprint", "h5py", "pandas.io.parquet"),
    *("pyarrow.csv", "pyarrow.parquet", "safetensors.numpy", "safetensors.torch", "torch.serialization"),
}
"""The modules that library_hooks.py patches on import. Each is removed once it is patched."""
_is_unwatched = contextvars.ContextVar("is_unwatched", default=False)
_is_validating = contextvars.ContextVar("is_validating", default=False)
_watches: list[Watch] = []  # the last is in use


def is_installed(file: str) -> bool:
    """Whether the file is Python's, an installed package's or Stagewise's own."""
    return "/site-packages/" in file or "/dist-packages/" in file or file.startswith(_LIBRARIES)


def project_path(path: str, project: str | None = None) -> str:
    """Relative for a path in the project, so that the project can move. Links are not followed."""
    path, project = os.path.abspath(path), project or os.getcwd()
    return "." if path == project else path.removeprefix(project.rstrip("/") + "/")


def is_within(path: str, folders: Iterable[str]) -> bool:
    return any(f"{path}/".startswith(f"{folder}/") for folder in folders)


def can_be_input(path: str, project: str) -> bool:
    """Whether a `project_path` can be data, and is not in an installed package, the system or a cache."""
    caches = (project_path(os.environ[name], project) for name in _CACHE_VARIABLES if os.environ.get(name))
    return not (
        is_installed(f"{path}/")
        or (f"{path}/".startswith(_SYSTEM) and not path.startswith(_DISKS))
        or any(part in f"/{path}/" for part in _NO_INPUT)
        or is_within(path, caches)
    )


@contextmanager
def validating() -> Iterator[None]:
    """Context in which reads, also by workers started in it, are attributed to validation and not training."""
    token = _is_validating.set(True)
    try:
        yield
    finally:
        _is_validating.reset(token)


@contextmanager
def unwatched() -> Iterator[None]:
    """Context in which file accesses are not logged, for Stagewise's own."""
    token = _is_unwatched.set(True)
    try:
        yield
    finally:
        _is_unwatched.reset(token)


def snapshot_texts() -> dict[str, bytes]:
    """Return the snapshot's sources by path; empty outside a watched job."""
    return _watches[-1].texts if _watches else {}


def stamp_of(path: str) -> str | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return f"{status.st_size} {status.st_mtime_ns}"


def note(kind: str, name: Any) -> None:
    """Log an access that the audit hook cannot see. `journals.Journal` handles each `kind`."""
    if _watches and kind == "root":
        _watches[-1].write("root", name)
    elif _watches and kind in ("own", "held"):
        _watches[-1].write(kind, name)
    elif _watches:
        _watches[-1].note_path(kind, name, None)


class Watch:
    """Logs one process's accesses. `journal`, `results` and `snapshot` (a zip file) are absolute paths."""

    def __init__(self, project: str, journal: str, results: list[str], snapshot: str | None) -> None:
        self.project = project
        self.journal = journal
        self.results = [project_path(folder, project) for folder in results]
        self.texts = read_archive(snapshot) if snapshot else {}
        self.packages = {folder for path in self.texts for folder in _folders_above(path)}
        self.seen: set[tuple[Any, ...]] = set()
        self.by_kind: dict[tuple[str, bool], list[str]] = {}  # the files read, by (suffix, is validating)
        self.folders: dict[tuple[str, bool], list[str]] = {}  # by the same key, folders that a pattern covers
        self.at_top: set[tuple[str, str, bool]] = set()  # folders that a pattern covers without their subfolders
        self.starts: dict[tuple[str, bool], tuple[str, ...]] = {}  # the path prefixes of `folders`
        self.written: list[str] = []  # the first files that it wrote
        self.recalled: set[str] = set()  # the first files that it read where no data is

    def write(self, *fields: Any) -> None:
        if fields not in self.seen:
            self.seen.add(fields)
            path = os.path.join(self.journal, f"{os.uname().nodename}-{os.getpid()}.jsonl")
            with unwatched(), suppress(OSError), open(path, "a", encoding="utf-8") as file:  # the job may have ended
                file.write(json.dumps([*fields, time.time_ns()]) + "\n")

    def note_path(self, kind: str, path: Any, caller: FrameType | None) -> None:
        if kind == "read" and isinstance(path, str | os.PathLike) and self._has_covered_prefix(os.fspath(path)):
            return
        if not (isinstance(path, int) or _is_unwatched.get()):
            with unwatched(), suppress(OSError, TypeError, ValueError):  # the call itself reports a bad path
                self._note_path(kind, project_path(os.fsdecode(path), self.project), caller)

    def _has_covered_prefix(self, path: str) -> bool:
        """Whether a pattern already covers the path. A fast path for datasets that open one file per sample."""
        starts = self.starts.get((path[path.rfind(".") :], _is_validating.get())) if type(path) is str else None
        return starts is not None and path.startswith(starts) and ".." not in path

    def _note_path(self, kind: str, path: str, caller: FrameType | None) -> None:
        group = (os.path.splitext(path)[1], _is_validating.get())
        if kind == "read" and self._has_pattern(path, group):
            return
        if is_within(path, self.results):
            if kind == "read" and path.endswith((".json", ".csv", ".onnx")):
                self.write("result", os.path.basename(path))
            if "/_store/" not in path:
                self._note_cache(kind, path, caller)
        elif not can_be_input(path, self.project):
            if "/.cache/" in f"/{path}":
                self._note_cache(kind, path, caller)
        elif kind == "write":
            self._note_write("write", path)
        elif kind != "read":
            if _is_asked_by_user(caller):
                self.write(kind, path, group[1])
        elif group[0] not in (".py", ".pyc") or _is_read_as_text(caller):
            self._note_read(path, group)

    def _note_cache(self, kind: str, path: str, caller: FrameType | None) -> None:
        """Such a file is no data, but the user's code may keep a cache of the data there."""
        is_wanted = kind == "write" or (kind == "read" and len(self.recalled) < ONE_BY_ONE)
        if is_wanted and _is_saved_or_loaded_by_user(caller or sys._getframe()):  # noqa: SLF001
            if kind == "write":
                self._note_write("cache", path)
            else:
                self.recalled.add(path)
                self.write("recalled", path, _is_validating.get())

    def _note_write(self, kind: str, path: str) -> None:
        if (kind, path) not in self.seen and len(self.written) < MOST_ORDERED:
            self.written.append(path)
        self.write(kind, path)
        if len(self.written) < MOST_ORDERED:
            self.write("stack", path, _running_definitions())

    def _note_order(self, path: str) -> None:
        """Log which of the written files a read may have gone into. One that is still empty has yet to be filled."""
        if 0 < len(self.written) < MOST_ORDERED and ("between", path, len(self.written)) not in self.seen:
            self.write("between", path, len(self.written))
            if (self._stamp(self.written[-1]) or "").startswith("0 "):
                self.write("filling", self.written[-1], path)

    def _stamp(self, path: str) -> str | None:
        return stamp_of(os.path.join(self.project, path))

    def _note_read(self, path: str, group: tuple[str, bool]) -> None:
        fields = ("read", path, group[1], self._stamp(path))
        is_new = fields not in self.seen
        if is_new and os.path.isdir(os.path.join(self.project, path)):
            return
        self.write(*fields)
        self._note_order(path)
        if not is_new:
            return
        files = self.by_kind.setdefault(group, [])
        files += [path] if fields[-1] else []
        if len(files) >= ONE_BY_ONE:
            self._collapse_into_pattern(files, group)

    def _collapse_into_pattern(self, files: list[str], group: tuple[str, bool]) -> None:
        """Log a pattern for the deepest folder with a third of `files`, or for its parent once siblings have one."""
        counts = Counter(folder for file in files for folder in _folders_above(file))
        common = [one for one, count in counts.items() if 3 * count >= len(files) and os.path.dirname(one) != "/"]
        folder, taken = max(common or [os.path.dirname(files[-1])], key=len), self.folders.setdefault(group, [])
        above = os.path.dirname(folder)
        if above.strip("/") and sum(os.path.dirname(one) == above for one in taken) >= _SIBLINGS:
            folder = above
        if folder.strip("/"):
            self.write("pattern", os.path.join(glob.escape(folder), "**", f"*{glob.escape(group[0])}"), group[1])
            starts = (f"{folder}/", f"./{folder}/", f"{os.path.join(self.project, folder)}/")
            self.starts[group] = (*self.starts.get(group, ()), *starts)
            taken.append(folder)
        else:  # the files are in the project's folder itself, or in /
            self.write("pattern", os.path.join(folder, f"*{glob.escape(group[0])}"), group[1])
            self.at_top.add((folder, *group))
        self.by_kind[group] = [file for file in files if not self._has_pattern(file, group)]

    def _has_pattern(self, path: str, group: tuple[str, bool]) -> bool:
        return (os.path.dirname(path), *group) in self.at_top or is_within(path, self.folders.get(group, ()))

    def source_of(self, name: str, file: str) -> bytes:
        """Return a module's source from the snapshot, or else from disk, saving a copy in the journal."""
        path = project_path(file, self.project)
        source = self.texts.get(path)
        if source is None:
            with unwatched():
                with open(file, "rb") as opened:
                    source = self.texts[path] = opened.read()
                with suppress(FileNotFoundError), open(kept_source(self.journal, path), "wb") as kept:
                    kept.write(source)
        self.write("module", name, path)
        with suppress(SyntaxError, ValueError):  # compiling reports that
            linecache.cache[file] = (len(source), None, decode_source(source).splitlines(keepends=True), file)
        return source

    def find_spec(self, name: str, folders: Iterable[str] | None, target: Any = None) -> ModuleSpec | None:
        """Find a module that was removed or renamed after the snapshot. This is the last finder on `sys.meta_path`."""
        for folder in folders or sys.path:
            stem = os.path.join(os.path.abspath(folder), name.rpartition(".")[2])
            key = project_path(stem, self.project)
            for ending in ("/__init__.py", ".py"):
                if key + ending in self.texts:
                    return spec_from_file_location(name, stem + ending)
            if key in self.packages:
                spec = ModuleSpec(name, None, is_package=True)
                spec.submodule_search_locations = [stem]
                return spec
        return None


def matches(path: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(path, pattern.replace("**/", "*"))


def kept_source(journal: str, path: str) -> str:
    return os.path.join(journal, hashlib.sha256(os.fsencode(path)).hexdigest()[:16] + ".source")


def read_archive(path: str | io.BytesIO) -> dict[str, bytes]:
    """A snapshot's texts by path. The archive holds those from outside the project under `_outside`."""
    with zipfile.ZipFile(path) as archive:
        return {name.removeprefix("_outside"): archive.read(name) for name in archive.namelist()}


def _folders_above(path: str) -> Iterator[str]:
    while (folder := os.path.dirname(path)) not in (path, "/", ""):
        yield (path := folder)
        if "/" not in folder:
            return


def _files_on_stack(frame: FrameType | None) -> Iterator[str]:
    while frame:
        yield frame.f_code.co_filename
        frame = frame.f_back


def _frames_called_by_stagewise(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield the stack, from the innermost frame up to where Stagewise has called other code."""
    while frame and ((file := frame.f_code.co_filename).startswith(_HERE) or not file.startswith(_LIBRARIES[1])):
        yield frame
        frame = frame.f_back


def _running_definitions() -> tuple[str, ...]:
    """Return the user's definitions on the stack, as roots, from the innermost. Empty for a library's download."""
    frames = list(_frames_called_by_stagewise(sys._getframe()))  # noqa: SLF001
    if (main := threading.main_thread().ident or 0) != threading.get_ident():  # which has handed out the work
        frames += _frames_called_by_stagewise(sys._current_frames().get(main))  # noqa: SLF001
    roots: list[str] = []
    for frame in frames:
        code, variables = frame.f_code, frame.f_globals
        if not is_installed(code.co_filename):
            module = getattr(variables.get("__spec__"), "name", None) or variables.get("__name__")
            name = getattr(code, "co_qualname", code.co_name).partition(".")[0]  # a task may run an older Python
            how = "main" if variables.get("__name__") == "__main__" else "import"
            roots.append(f"{module}:{how}" if name == "<module>" else f"{module}.{name}")
        elif not roots and _DOWNLOADERS.fullmatch(code.co_name):
            break
    return tuple(roots)


def _is_asked_by_user(caller: FrameType | None) -> bool:
    """Whether the user's code caused the access, and not an import, `glob`, `shutil` or Stagewise."""
    for file in _files_on_stack(caller):
        if "importlib" in file or file.endswith(("/glob.py", "/shutil.py")) or file.startswith(_LIBRARIES[1]):
            return False
        if not is_installed(file):
            return True
    return caller is None


def _is_saved_or_loaded_by_user(caller: FrameType | None) -> bool:
    """Whether the user's code has chosen the file, and not an import or a library that keeps its own cache."""
    for file in _files_on_stack(caller):
        is_helper = file.startswith(_LIBRARIES) and "importlib" not in file and "-packages/" not in file
        if not (is_helper or file.startswith(_LIBRARIES[1]) or any(name in file for name in _SAVERS)):
            return not is_installed(file)
    return False


def _is_read_as_text(caller: FrameType | None) -> bool:
    """Whether the user's code is reading a .py file, as for `exec`, and not a traceback or a library."""
    helpers = ("pathlib", "runpy", "pkgutil")
    file = next((file for file in _files_on_stack(caller) if not any(name in file for name in helpers)), "")
    return not is_installed(file)


def _on_open(watch: Watch, arguments: tuple[Any, ...], caller: FrameType | None) -> None:
    if arguments[1] is None and caller and caller.f_code.co_filename.endswith("/shutil.py"):
        return  # `rmtree` opens folders relative to a descriptor
    watch.note_path("write" if arguments[2] & _WRITES else "read", arguments[0], caller)


def _on_removal(watch: Watch, arguments: tuple[Any, ...], caller: FrameType | None) -> None:
    if arguments[1] in (None, -1):  # otherwise the path is relative to a descriptor
        watch.note_path("write", arguments[0], caller)


def _on_command(position: int, watch: Watch, arguments: tuple[Any, ...], caller: FrameType | None) -> None:
    """Log the files on a subprocess's command line, since its reads cannot be seen."""
    command = arguments[position]
    if _is_unwatched.get() or not _is_asked_by_user(caller):
        return
    texts = [os.fsdecode(one) for one in (command if isinstance(command, list | tuple) else [command])]
    words = [word for text in texts for word in (text, *re.split(r"""[\s;|&()<'"=]+""", re.sub(r">+\s*\S+", "", text)))]
    folder = os.fsdecode(arguments[2]) if position and arguments[2] else ""
    for path in (os.path.join(folder, word) for word in words if "\0" not in word and not word.endswith(".py")):
        if os.path.isfile(path):
            watch.note_path("argument", path, caller)


def _on_listing(watch: Watch, arguments: tuple[Any, ...], caller: FrameType | None) -> None:
    if not (caller and caller.f_code.co_name == "_scandir"):  # that is pathlib's glob
        watch.note_path("listing", arguments[0] or ".", caller)


def _on_glob(watch: Watch, arguments: tuple[Any, ...], caller: FrameType | None) -> None:
    pattern, _, root, _ = arguments
    while caller and caller.f_code.co_filename.endswith("/glob.py"):
        caller = caller.f_back
    watch.note_path("pattern", os.path.join(os.fsdecode(root or ""), os.fsdecode(pattern)), caller)


def _on_path_glob(deep: str, watch: Watch, arguments: tuple[Any, ...], caller: FrameType | None) -> None:
    watch.note_path("pattern", os.path.join(arguments[0], f"{deep}{arguments[1]}"), caller)


_EVENTS: dict[str, Callable[[Watch, tuple[Any, ...], FrameType | None], None]] = {
    "open": _on_open,
    "os.listdir": _on_listing,
    "os.scandir": _on_listing,
    "glob.glob/2": _on_glob,
    "pathlib.Path.glob": functools.partial(_on_path_glob, ""),
    "pathlib.Path.rglob": functools.partial(_on_path_glob, "**/"),
    "subprocess.Popen": functools.partial(_on_command, 1),
    "os.system": functools.partial(_on_command, 0),
    "os.remove": _on_removal,
    "os.rename": lambda watch, arguments, caller: watch.note_path("write", arguments[1], caller),
    "sqlite3.connect": lambda watch, arguments, caller: watch.note_path("read", arguments[0], caller),
    "pickle.find_class": lambda watch, arguments, caller: watch.write("root", ".".join(map(str, arguments))),
}


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _EVENTS and _watches:
        _EVENTS[event](_watches[-1], arguments, sys._getframe().f_back)  # noqa: SLF001


@functools.cache
def _install_hooks() -> None:
    """Install the import and audit hooks. They cannot be removed, but do nothing while no job is watched."""
    get_code, exec_module = SourceFileLoader.get_code, SourceFileLoader.exec_module

    def code_from_snapshot(loader: SourceFileLoader, name: str) -> CodeType | None:
        file = os.path.abspath(loader.path)
        if not _watches or not can_be_input(project_path(file, _watches[-1].project), _watches[-1].project):
            linecache.cache.pop(file, None)  # which may hold the lines of an earlier job's snapshot
            return get_code(loader, name)
        # Bypass .pyc files, which miss an edit that keeps the file's size and mtime second.
        return compile(_watches[-1].source_of(name, file), file, "exec", dont_inherit=True)

    def execute_and_adapt(loader: SourceFileLoader, module: ModuleType) -> None:
        exec_module(loader, module)
        _adapt(module.__name__)

    def executor(loader: SourceFileLoader) -> Callable[[ModuleType], None]:
        """A property, so that other imports get no extra frame in their tracebacks."""
        return (execute_and_adapt if loader.name in ADAPTED else exec_module).__get__(loader)  # type: ignore[no-any-return]

    SourceFileLoader.get_code = code_from_snapshot  # type: ignore[method-assign, assignment]
    SourceFileLoader.exec_module = property(executor)  # type: ignore[method-assign, assignment]
    sys.addaudithook(_audit)


def _adapt(name: str) -> None:
    ADAPTED.discard(name)
    with suppress(ImportError):  # in an environment without Stagewise
        importlib.import_module("stagewise.provenance.library_hooks").adapt(sys.modules[name])


def start(watch: Watch) -> None:
    _install_hooks()
    for name in ADAPTED & sys.modules.keys():
        _adapt(name)
    _watches.append(watch)
    sys.meta_path.append(watch)


@contextmanager
def watching(journal: str, results: list[str], snapshot: str | None) -> Iterator[None]:
    """Context in which this process and its subprocesses are watched."""
    arguments: list[Any] = [os.getcwd(), journal, results, snapshot]
    watch = Watch(*arguments)
    before = {name: os.environ.get(name) for name in (VARIABLE, "PYTHONPATH")}
    os.environ[VARIABLE] = json.dumps(arguments)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_STARTUP, before["PYTHONPATH"]]))
    start(watch)
    try:
        yield
    finally:
        _watches.remove(watch)
        sys.meta_path.remove(watch)
        for name, value in before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})


def watch_this_program() -> None:
    """Watch a Python that a job started. If its script was edited since the snapshot, restart from the snapshot."""
    watch = Watch(*json.loads(os.environ[VARIABLE]))
    start(watch)
    script = sys.argv[0]
    if script == "-m":
        watch.write("root", f"{sys.orig_argv[-len(sys.argv)].removeprefix('-m')}:main")
    elif script.endswith(".py") and can_be_input(project_path(script, watch.project), watch.project):
        with suppress(OSError), unwatched():
            source = watch.source_of("__main__", os.path.abspath(script))
            if not os.path.exists(script) or source != _text_on_disk(script):
                options = sys.orig_argv[1 : -len(sys.argv)]
                program = f"import sys; sys.modules[{__name__!r}].run_script()"
                os.execv(sys.executable, [sys.executable, *options, "-c", program, *sys.argv])


def _text_on_disk(file: str) -> bytes:
    return SourceFileLoader("", file).get_data(file)


def run_script() -> None:
    """Run the snapshot's text of the script that the first argument names, as Python would run the file."""
    del sys.argv[0]
    file = os.path.abspath(sys.argv[0])
    sys.path[:1] = [os.path.dirname(file), *filter(None, sys.path[:1])]
    variables = vars(sys.modules["__main__"])
    variables["__file__"] = file
    exec(compile(_watches[-1].source_of("__main__", file), file, "exec", dont_inherit=True), variables)
