"""Lets a task's command run the snapshot's text of its .sh scripts, which a shell would read from the disk."""

import os
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from stagewise.errors import StagewiseError, carry_on, some_of
from stagewise.provenance.watching import unwatched
from stagewise.store import atomic


@contextmanager
def scripts_of_snapshot(pieces: Sequence[str], scripts: Mapping[str, bytes]) -> Iterator[list[str]]:
    """Yields the command's pieces. If a script was edited, they name hidden copies, which lie beside the scripts."""
    if not _edited(scripts):
        yield list(pieces)
        if edited := _edited(scripts):  # a shell reads a script as it goes
            raise StagewiseError(f"{some_of(edited)} changed while the task ran. To run it anew, {carry_on()}.")
        return
    prefix = f".{uuid.uuid4().hex[:8]}-"
    names = "|".join(re.escape(Path(path).name) for path in scripts)

    def naming_copies(text: str) -> str:
        return re.sub(rf"(?<![\w.-])(?=(?:{names})(?![\w.-]))", prefix, text)

    copies = {Path(path).with_name(prefix + Path(path).name): text for path, text in scripts.items()}
    try:
        for copy, text in copies.items():
            with unwatched(), atomic.writing(copy):
                copy.write_bytes(os.fsencode(naming_copies(os.fsdecode(text))))
                copy.chmod(0o700)
        yield [naming_copies(piece) for piece in pieces]
    finally:
        with unwatched():
            for copy in copies:
                copy.unlink(missing_ok=True)


def _edited(scripts: Mapping[str, bytes]) -> list[str]:
    with unwatched():
        return [path for path, text in scripts.items() if not Path(path).exists() or Path(path).read_bytes() != text]
