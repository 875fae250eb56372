"""Runs a task's `shell` command, using the snapshot's version of its .sh scripts. Each reference is one shell word.

The values reach bash as environment variables, so it never reads them as code.
"""

import os
import re
import signal
import subprocess
import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from stagewise import secret_values
from stagewise.errors import StagewiseError, how_to_continue, some_of
from stagewise.provenance.watching import unwatched
from stagewise.store import atomic


def run_command(pieces: Sequence[str]) -> None:
    """Run a command whose `pieces` alternate between the user's text and the values of references."""
    pieces = [secret_values.reveal(piece) for piece in pieces]
    script = pieces[0]
    variables = {}
    for number, (value, text) in enumerate(zip(pieces[1::2], pieces[2::2], strict=True)):
        name = f"STAGEWISE_VALUE_{number}"
        variables[name] = value
        word = f'${{{name}+"${name}"}}'  # one word, both between double quotes and outside any
        script += f"'{word}'" if _ends_in_single_quotes(script) else word
        script += text
    # `python` is the one that runs Stagewise, even if its environment is not activated.
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    status = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", script],
        env={**os.environ, **variables, "PATH": search_path},
        stdin=subprocess.DEVNULL,
    ).returncode
    if status < 0:
        raise StagewiseError(f"The command was killed by {signal.Signals(-status).name}.")
    if status:
        raise StagewiseError(f"The command exited with status {status}.")


def _ends_in_single_quotes(script: str) -> bool:
    opened = ""  # a quote, or the # of a comment
    is_escaped = False
    for position, char in enumerate(script):
        if is_escaped:
            is_escaped = False
        elif opened == "#":
            opened = "" if char == "\n" else opened
        elif char == "\\" and opened != "'":
            is_escaped = True
        elif opened:
            opened = "" if char == opened else opened
        elif char in "'\"" or (char == "#" and not script[position - 1 : position].strip()):
            opened = char
    return opened == "'"


@contextmanager
def scripts_of_snapshot(pieces: Sequence[str], scripts: Mapping[str, bytes]) -> Iterator[list[str]]:
    """Yield the command's pieces. If a script was edited since the snapshot, they point to hidden snapshot copies."""
    if not _edited(scripts):
        yield list(pieces)
        if edited := _edited(scripts):  # a shell reads a script as it goes
            raise StagewiseError(f"{some_of(edited)} changed while the task ran. To run it again, {how_to_continue()}.")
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
