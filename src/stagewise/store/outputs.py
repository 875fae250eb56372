"""The record beside each file that a rule derives from a stage: a conversion, a fit, an evaluation or an export."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from stagewise.errors import StagewiseError
from stagewise.file_digests import cached_digests, file_digest
from stagewise.provenance.made_from import MadeFrom
from stagewise.store import atomic
from stagewise.store.migrations import format_1
from stagewise.store.records import REVISION


class OutputRecord(BaseModel):
    """The contents of `.<output>.record`."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    files: dict[str, str] = {}  # the digest of each file that the rule wrote, by its path from the record's folder
    made_from: MadeFrom = MadeFrom()
    revision: int = 0  # of the release that wrote it


def record_file(output: Path) -> Path:
    return output.with_name(f".{output.name}.record")


def output_record(output: Path) -> OutputRecord | None:
    """Return the output's record; None if the rule has not started, or ran in a release without such records."""
    try:
        return OutputRecord.model_validate_json(record_file(output).read_bytes())
    except (OSError, ValueError):
        return None


def made_from_of(output: Path) -> MadeFrom:
    record = output_record(output)
    return record.made_from if record else MadeFrom(results=format_1.results_read_by(output))


def save_output_record(output: Path, made_from: MadeFrom, written: Iterable[Path] = ()) -> None:
    """`written` lists the files and folders that the rule wrote, and is empty before it runs."""
    files = [file for made in written for file in (made, *sorted(made.rglob("*"))) if file.is_file()]
    digests = cached_digests(output.parent, [file.relative_to(output.parent).as_posix() for file in files])
    atomic.write_text(
        record_file(output),
        OutputRecord(files=digests, made_from=made_from, revision=REVISION).model_dump_json(indent=2) + "\n",
    )


def is_damaged(output: Path) -> bool:
    """Whether a file of the output is missing or changed. Only files with a new timestamp are rehashed."""
    record = output_record(output)
    try:
        return record is not None and cached_digests(output.parent, record.files) != record.files
    except OSError:
        return True


def verified_output(output: Path) -> Path:
    """Verify the output's checksums by reading all of it, and return it. Call this before using it as an input."""
    real = output.resolve()
    verify_side_files(real, real.name)
    return output


def verify_side_files(output: Path, name: str) -> None:
    """Verify the checksums of the file or folder `name`, which the output's rule has written."""
    record = output_record(output) if output.name else None
    for path, digest in record.files.items() if record else ():
        file = output.parent / path
        if f"{path}/".startswith(f"{name}/") and not _has_digest(file, digest):
            _mark_for_the_next_run(file)
            raise StagewiseError(
                f"{file} is damaged: it does not match its checksum. The next run of snakemake makes it again."
            )


def _has_digest(file: Path, digest: str) -> bool:
    return file.is_file() and file_digest(file) == digest


def _mark_for_the_next_run(file: Path) -> None:
    """Touch the file. Disk corruption changes no timestamp, so `is_damaged` would keep trusting its cache."""
    with suppress(OSError):
        os.utime(file)
