"""Finds the Hub repositories that a config passes to `from_pretrained`, and substitutes their pinned copies."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from stagewise.config.tree import TARGET
from stagewise.nested import children

_NAME_ARGUMENT = "pretrained_model_name_or_path"
_FROM_PRETRAINED = re.compile(r"transformers\.(?:\w+\.)*(?P<loader>\w+)\.from_pretrained")
_NEEDS_NO_WEIGHTS = re.compile(r"Tokenizer|Config|Processor|FeatureExtractor")
_NAME = r"(?P<name>\w[\w.-]*(?:/\w[\w.-]*)?)"
_WITH_REVISION = re.compile(rf"(?:hf://)?{_NAME}(?:@(?P<revision>.+))?")
# These arguments change which files transformers loads or from where, so it does the download itself.
_OWN_DOWNLOAD = {
    *("cache_dir", "force_download", "gguf_file", "local_files_only", "proxies", "subfolder", "token"),
    *("trust_remote_code", "use_safetensors", "variant"),
}
_WITH_WEIGHTS, _WITHOUT_WEIGHTS = "pretrained:", "pretrained-without-weights:"


@dataclass(frozen=True)
class Repository:
    """A model's repository, of which a tokenizer or a config needs only the small files."""

    name: str
    revision: str | None
    with_weights: bool

    @property
    def address(self) -> str:
        """The identifier that its folder in the store is named after. The format must never change."""
        revision = f"@{self.revision}" if self.revision else ""
        return f"{_WITH_WEIGHTS if self.with_weights else _WITHOUT_WEIGHTS}{self.name}{revision}"

    @classmethod
    def at(cls, address: str) -> Self | None:
        """Parse an `address`. Return None if it is not that of a repository."""
        if not address.startswith((_WITH_WEIGHTS, _WITHOUT_WEIGHTS)):
            return None
        name, _, revision = address.partition(":")[2].partition("@")
        return cls(name, revision or None, address.startswith(_WITH_WEIGHTS))


def _is_on_hub(name: Any) -> bool:
    """Whether `name` is a Hub id. It is a local path instead if its first component exists here."""
    return isinstance(name, str) and bool(re.fullmatch(_NAME, name)) and not Path(name.partition("/")[0]).exists()


def tokenizer_repository(text: str) -> Repository | None:
    """Return the repository that `export.tokenizer` names, or None for a local folder."""
    match = _WITH_REVISION.fullmatch(text)
    if match and (text.startswith("hf://") or _is_on_hub(match["name"])):
        return Repository(match["name"], match["revision"], with_weights=False)
    return None


def _repository_of(spec: Mapping[str, Any]) -> Repository | None:
    match = _FROM_PRETRAINED.fullmatch(str(spec.get(TARGET)))
    if match is None or any(spec.get(key) not in (None, False) for key in _OWN_DOWNLOAD):
        return None
    name = spec["_args_"][0] if spec.get("_args_") else spec.get(_NAME_ARGUMENT)
    if not _is_on_hub(name):
        return None
    return Repository(str(name), spec.get("revision"), not _NEEDS_NO_WEIGHTS.search(match["loader"]))


def repositories_in(value: Any) -> Iterator[Repository]:
    """Yield the repository of every `from_pretrained` spec in plain settings."""
    if isinstance(value, dict) and (repository := _repository_of(value)):
        yield repository
    if isinstance(value, dict | list):
        for _, item in children(value):
            yield from repositories_in(item)


PinnedFolder = Callable[[str], Path | None]
"""Maps an address to the folder of its files, or to None if they have not been fetched."""
_pinned_folders: list[PinnedFolder] = []  # the last is in use


@contextmanager
def using_pins(pinned_folder: PinnedFolder) -> Iterator[None]:
    """Context in which specs are built from the pinned copies of their repositories."""
    _pinned_folders.append(pinned_folder)
    try:
        yield
    finally:
        _pinned_folders.pop()


def with_pinned_folder(spec: Mapping[str, Any]) -> Mapping[str, Any]:
    """Replace the spec's repository with its pinned folder, if there is one."""
    repository = _repository_of(spec) if _pinned_folders else None
    folder = _pinned_folders[-1](repository.address) if repository else None
    if folder is None:
        return spec
    arguments = {key: value for key, value in spec.items() if key not in (_NAME_ARGUMENT, "revision")}
    return {**arguments, "_args_": [str(folder), *spec.get("_args_", [])[1:]]}
