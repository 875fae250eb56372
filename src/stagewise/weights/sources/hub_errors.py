"""Turns the Hub library's exceptions into errors with a remedy."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from stagewise.errors import StagewiseError
from stagewise.weights.sources.locating import HubFile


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
