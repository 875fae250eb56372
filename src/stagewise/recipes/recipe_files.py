"""The format of recipe.zip: a project's files, and recipe.json, which says what they should give."""

import io
import json
import zipfile
import zlib
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from stagewise.errors import StagewiseError
from stagewise.provenance.made_from import Inputs
from stagewise.provenance.sources import MAX_MEGABYTES

DESCRIPTION = "recipe.json"
MAX_BYTES = 2 * MAX_MEGABYTES * 10**6

_Word = Annotated[str, Field(pattern=r"^\w[\w.+!@-]*$")]


class Recipe(BaseModel):
    """The contents of recipe.json."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    format: Literal[1] = 1
    result: _Word  # its name in the recipe's config
    is_task: bool
    digests: dict[_Word, str]  # by name, of the weights or files of the result and of all that it was built on
    data: list[Inputs]  # as each of those has recorded it
    other_inputs: list[str]  # tracked and untracked paths, and local weights
    shell_tasks: list[str] = []  # whose commands may read files that nothing records
    pins: dict[str, dict[str, Any]]  # by address
    packages: dict[_Word, _Word]  # as they go into requirements.txt
    hardware: dict[str, str | int | bool]
    hash_seed: Annotated[str, Field(pattern=r"^\d+$")]
    cores: Annotated[int, Field(ge=1)]  # that its largest job has used
    commit: str | None
    caveats: list[str]  # why the bits may differ


def packed(recipe: Recipe, files: Mapping[str, bytes]) -> bytes:
    """Uncompressed, so that it can be searched for secrets."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in sorted({**files, DESCRIPTION: json.dumps(recipe.model_dump(), indent=2).encode()}.items()):
            archive.writestr(zipfile.ZipInfo(name), text)
    return buffer.getvalue()


def unpacked(data: bytes, source: str) -> tuple[Recipe, dict[str, bytes]]:
    """Return the recipe and all its files. The caller must check their names."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_BYTES:
                raise StagewiseError(f"The recipe of {source} exceeds the limit of {MAX_BYTES // 10**6} MB.")
            files = {name: archive.read(name) for name in archive.namelist()}
        return Recipe.model_validate(json.loads(files[DESCRIPTION])), files
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, RuntimeError, EOFError):
        raise StagewiseError(f"The recipe of {source} is damaged, or from a newer Stagewise.") from None
