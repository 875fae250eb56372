"""Runs a task's `shell`, in which whatever a reference gives stays one word of text.

The values reach bash as environment variables, so it never reads them as code.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from stagewise import secret_values
from stagewise.errors import StagewiseError


def run_command(pieces: Sequence[str]) -> None:
    """`pieces` are the user's text and the values, in turn."""
    pieces = [secret_values.reveal(piece) for piece in pieces]
    script = pieces[0]
    variables = {}
    for number, (value, text) in enumerate(zip(pieces[1::2], pieces[2::2], strict=True)):
        name = f"STAGEWISE_VALUE_{number}"
        variables[name] = value
        word = f'${{{name}+"${name}"}}'  # one word, both between double quotes and outside any
        script += f"'{word}'" if _ends_in_single_quotes(script) else word
        script += text
    # `python` is the one that runs Stagewise, also where its environment was not activated.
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
