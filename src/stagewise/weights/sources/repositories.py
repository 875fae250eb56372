"""Downloads the files of a Hub repository that `from_pretrained` reads."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from stagewise.config.hub_repositories import Repository
from stagewise.errors import StagewiseError
from stagewise.store import atomic
from stagewise.store.folders import SourceFolder, Store
from stagewise.weights.sources.locating import HubFile

# Configs, vocabularies and chat templates
_SMALL_FILES = (".codes", ".jinja", ".json", ".model", ".spm", ".tiktoken", ".tokenizer", ".txt", ".vocab")
_TEMPLATE_FOLDER = "additional_chat_templates"
# Only the first pattern that matches is used, as repositories often hold their weights in several formats.
_WEIGHTS = ("model.safetensors", "model*.safetensors", "pytorch_model*.bin", "adapter_model.*")


def download_repository(repository: Repository, store: Store) -> dict[str, Any]:
    """Download the commit that the repository is pinned to, or else the newest. Returns the pin."""
    import huggingface_hub

    folder = store.source(repository.address)
    # A model and its tokenizer must come from the same commit, whichever is fetched first.
    other = store.source(dataclasses.replace(repository, with_weights=not repository.with_weights).address)
    revision = folder.pin().get("commit") or other.pin().get("commit") or repository.revision
    where = HubFile(repository.name, repository.revision, None)
    with explaining_hub_errors(where):
        names = _needed(_listed(repository.name, revision), repository.with_weights)
        if not names:
            raise StagewiseError(f"{where} holds no files that from_pretrained reads.")
        for name in names:
            file = Path(huggingface_hub.hf_hub_download(repository.name, name, revision=revision))
            revision = file.parents[name.count("/")].name
            atomic.hard_link(file.resolve(), folder.files / name)
    return {"source": str(where), "repository": repository.name, "commit": revision, "files": names}


def _listed(repository: str, revision: str | None) -> list[str]:
    """List the repository's files or, when offline, its files in the Hub's cache."""
    import huggingface_hub

    try:
        return huggingface_hub.list_repo_files(repository, revision=revision)
    except Exception as error:
        if getattr(error, "response", None) is not None:
            raise
        for name in ("config.json", "tokenizer_config.json"):
            if isinstance(file := huggingface_hub.try_to_load_from_cache(repository, name, revision=revision), str):
                snapshot = Path(file).parent
                return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]
        raise


def _needed(listed: list[str], with_weights: bool) -> list[str]:
    names = sorted(name for name in listed if name.rpartition("/")[0] in ("", _TEMPLATE_FOLDER))
    small = [name for name in names if name.endswith(_SMALL_FILES) and not name.endswith(".index.json")]
    if not with_weights:
        return small
    for pattern in _WEIGHTS:
        if weights := [name for name in names if fnmatchcase(name, pattern)]:
            return [*small, *weights, *(name for name in names if fnmatchcase(name, f"{pattern}.index.json"))]
    return small


def pin_of_folder(folder: str) -> dict[str, Any]:
    """Return the pin if the folder is the store's copy of a repository, or else an empty dict."""
    source = SourceFolder(Path(folder).parent)
    return source.pin() if source.files == Path(folder) else {}


@contextmanager
def explaining_hub_errors(where: HubFile) -> Iterator[None]:
    from huggingface_hub import errors

    causes: list[tuple[Any, str]] = [
        (
            errors.GatedRepoError,
            f"{where.repo} is gated. Accept its terms on its page, then log in with `hf auth login` or set HF_TOKEN",
        ),
        (errors.RevisionNotFoundError, f'{where.repo} has no revision "{where.revision}"'),
        (
            errors.RepositoryNotFoundError,
            f"the Hub has no repository {where.repo}, or it is private and needs `hf auth login`",
        ),
        (
            (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled),
            "it is not in the cache, and the Hub cannot be reached or HF_HUB_OFFLINE is set",
        ),
        (errors.EntryNotFoundError, f"{where.repo} has no file {where.file}"),
    ]
    try:
        yield
    except StagewiseError:
        raise
    except Exception as error:
        cause = next((text for kind, text in causes if isinstance(error, kind)), str(error).strip().split("\n")[0])
        local = f" No local file {where.repo}/{where.file} exists either." if where.file and not where.revision else ""
        raise StagewiseError(f"{where} could not be fetched: {cause.rstrip('.')}.{local}") from None
