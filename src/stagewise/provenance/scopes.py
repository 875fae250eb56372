"""A job's entry points into the user's code, and the files that its settings name."""

import glob
import itertools
import os
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

from stagewise import secret_values
from stagewise.provenance.data_files import PATTERN
from stagewise.provenance.definitions import LOOKS_FOR_FILE, is_dotted_name, is_file_name
from stagewise.provenance.reachability import Reach, imported_modules
from stagewise.provenance.sources import Sources, script_name
from stagewise.provenance.watching import can_be_input, is_within, project_path

_SCRIPTS = (".py", ".sh")
_SIGNALS = (".txt", ".flag", ".done", ".lock", ".log", ".marker", ".pid", ".stop", ".tmp")  # inputs only if opened
_WORD = re.compile(r"""[<>]+|"[^"\n]*"|'[^'\n]*'|[^\s;|&()<>'"`]+""")
_LONGEST_PATH = 1000


@dataclass(frozen=True)
class Scope:
    """What one job's settings say about its code and its data."""

    roots: tuple[str, ...] = ()  # in the forms that reachability.py lists
    arguments: tuple[str, ...] = ()  # the string arguments of its objects
    command: str = ""  # a shell command
    untracked: tuple[str, ...] = ()  # strings that may be paths to exclude
    other_targets: tuple[str, ...] = ()  # targets that the job may import, but that do not affect its result
    may_download: bool = True  # whether files that appear during setup are taken as its own downloads

    def untracked_paths(self) -> list[str]:
        """Return the paths to exclude: untracked values, secrets, and `track` and `init`, which are fingerprinted."""
        texts = [text for text in (*self.untracked, *secret_values.values()) if _could_be_path(text)]
        paths = {path for text in texts for path in (text, *glob.glob(os.path.expanduser(text), recursive=True))}
        return sorted({path for path in map(_as_path, paths) if path and os.path.exists(path)})

    def command_words(self, sources: Sources) -> list[str]:
        """Return the words of the command, and of the shell scripts that it names."""
        words = list(_words(self.command))
        scripts = set()
        for word in words:  # grows during the loop
            if (
                word.endswith(".sh")
                and (path := _as_path(word))
                and path not in scripts
                and (text := sources.read(path))
            ):
                scripts.add(path)
                inner = list(_words(text.decode(errors="replace")))
                # A script may call a sibling through its own path, as in "$(dirname "$0")/other.sh".
                beside = [os.path.basename(one) for one in inner if one.endswith(_SCRIPTS)]
                words += [*inner, *(os.path.join(os.path.dirname(path), name) for name in beside)]
        return words

    def reach(self, sources: Sources, by_path: Mapping[str, str] | None = None, more: Iterable[str] = ()) -> Reach:
        """`by_path` has the imported modules that an import by name would not find. `more` has additional roots."""
        words = self.command_words(sources)
        paths = [path for word in words if word.endswith(_SCRIPTS) and (path := _as_path(word))]
        scripts = {script_name(path): path for path in paths if sources.read(path) is not None}
        find = sources.finder({**scripts, **(by_path or {})})
        roots = [*self.roots, *more, *(f"{name}:main" for name in scripts)]
        for name in (word for flag, word in itertools.pairwise(words) if flag == "-m"):
            roots += [f"{name}:main", *([f"{name}.__main__:main"] if find(f"{name}.__main__") else ())]
        for text in filter(is_dotted_name, self.arguments):  # as for `pydoc.locate`
            module, _, name = text.replace(":", ".").rpartition(".")
            roots += [f"{module}.{name}"] if (found := find(module)) and name in found.outline.by_name else ()
        roots = [root for root in dict.fromkeys(roots) if root.startswith(":") or imported_modules(find, [root])]
        return Reach(find, roots, by_path or ())

    def named_data(self, sources: Sources, results: Collection[str]) -> list[str]:
        """The paths and patterns that the arguments or the command may name, whether they exist or not."""
        words = [word for word in self.command_words(sources) if not word.endswith(_SCRIPTS)]
        names = []
        for text in (*self.arguments, *words):
            path = _as_path(text)
            if path and can_be_input(path, os.getcwd()) and not is_within(path, results):
                is_pattern = glob.has_magic(text) and not os.path.lexists(path)
                if not is_pattern:
                    names.append(path)
                elif "/" in text.lstrip("/") or re.search(r"\.\w+$", text):  # so not a pattern of parameter names
                    names.append(PATTERN + path)
        return list(dict.fromkeys(names))


def files_named_in(reach: Reach) -> Iterator[str]:
    """Yield the files named by string literals in the code, as compiled code may read them unseen.

    A missing file is included only if the code checks whether it exists.
    """
    for module, definition in reach.reached.values():
        asks = not set(LOOKS_FOR_FILE).isdisjoint(definition.mentions)
        for text in definition.texts:
            if is_file_name(text) and not text.endswith((*_SCRIPTS, *_SIGNALS)):
                for path in filter(None, map(_as_path, (text, os.path.join(os.path.dirname(module.path), text)))):
                    if (asks or os.path.isfile(path)) and not os.path.isdir(path) and can_be_input(path, os.getcwd()):
                        yield path


def _could_be_path(text: str) -> bool:
    return 0 < len(text) < _LONGEST_PATH and not re.search(r"[\n\0]|://|\$\{secret:", text)


def _as_path(text: str) -> str | None:
    """Return the text as a project path; None if it cannot be one, or is as broad as `.` or `/tmp`."""
    if not _could_be_path(text):
        return None
    path = os.path.abspath(os.path.expanduser(text))
    holds_everything = any(
        is_within(folder, [path.rstrip("/")])
        for folder in (os.getcwd(), os.path.expanduser("~"), tempfile.gettempdir())
    )
    return None if holds_everything else project_path(path)


def _words(command: str) -> Iterator[str]:
    """Yield the command's words that may name an input, also relative to each folder that it changes into."""
    words = [word.strip("'\"") for word in _WORD.findall(re.sub(r"(?m)^\s*#.*", "", command))]
    folders = [word for before, word in itertools.pairwise(words) if before == "cd"]
    for before, word in zip(["", *words], words, strict=False):
        if before not in ("cd", "mkdir", "tee") and not before.endswith(">") and word not in ("cd", "mkdir", "tee"):
            for part in dict.fromkeys([word, word.partition("=")[2], *word.split()]):
                yield from (os.path.join(folder, part) for folder in ("", *folders) if part)
