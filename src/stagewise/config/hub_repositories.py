"""Finds the Hub repositories that a config gives to `from_pretrained`, and puts their pinned copies in their place."""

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
# With one of these, the library looks for other files or in other places, so the download is left to it.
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
        """What names its folder in the store, and so must never change."""
        revision = f"@{self.revision}" if self.revision else ""
        return f"{_WITH_WEIGHTS if self.with_weights else _WITHOUT_WEIGHTS}{self.name}{revision}"

    @classmethod
    def at(cls, address: str) -> Self | None:
        """None for the address of anything else."""
        if not address.startswith((_WITH_WEIGHTS, _WITHOUT_WEIGHTS)):
            return None
        name, _, revision = address.partition(":")[2].partition("@")
        return cls(name, revision or None, address.startswith(_WITH_WEIGHTS))


def _is_on_hub(name: Any) -> bool:
    """A name that starts in a folder which is here is a path."""
    return isinstance(name, str) and bool(re.fullmatch(_NAME, name)) and not Path(name.partition("/")[0]).exists()


def tokenizer_repository(text: str) -> Repository | None:
    """What `export.tokenizer` names; None for a folder."""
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
    """Those of all specs within plain settings."""
    if isinstance(value, dict) and (repository := _repository_of(value)):
        yield repository
    if isinstance(value, dict | list):
        for _, item in children(value):
            yield from repositories_in(item)


PinnedFolder = Callable[[str], Path | None]
"""From an address to the folder of its files, if they have been fetched."""
_pinned_folders: list[PinnedFolder] = []  # the last is in use


@contextmanager
def using_pins(pinned_folder: PinnedFolder) -> Iterator[None]:
    """In here, specs are built from their repositories' pinned copies."""
    _pinned_folders.append(pinned_folder)
    try:
        yield
    finally:
        _pinned_folders.pop()


def with_pinned_folder(spec: Mapping[str, Any]) -> Mapping[str, Any]:
    """The spec with the folder in place of its repository, if it has both."""
    repository = _repository_of(spec) if _pinned_folders else None
    folder = _pinned_folders[-1](repository.address) if repository else None
    if folder is None:
        return spec
    arguments = {key: value for key, value in spec.items() if key not in (_NAME_ARGUMENT, "revision")}
    return {**arguments, "_args_": [str(folder), *spec.get("_args_", [])[1:]]}
