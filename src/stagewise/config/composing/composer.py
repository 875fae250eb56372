"""Gets Hydra's answers: from the cache, or from a child process, which keeps the user's imports out of this one."""

import hashlib
import importlib.util
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from stagewise import hash_seeds, secret_values
from stagewise.config.composing.inputs import are_unchanged
from stagewise.config.composing.messages import Answer, Request

_CACHE = Path(".snakemake/stagewise/composed")
_VERSION = 2  # of what the cache holds


class Composer:
    """Close it to end its processes."""

    def __init__(self) -> None:
        self.answers: dict[Request, Answer] = {}
        self.processes: dict[tuple[str, ...], subprocess.Popen[str]] = {}  # by what each has imported

    def answer(self, request: Request) -> Answer:
        if request not in self.answers:
            self.answers[request] = _cached(request) or self._compose(request)
        return self.answers[request]

    def _compose(self, request: Request) -> Answer:
        if importlib.util.find_spec("hydra") is None:
            return Answer(failure="Hydra is not installed. In your clone, run: pip install '.[hydra]'")
        if request.imports not in self.processes:
            self.processes[request.imports] = _start_hydra()
        process = self.processes[request.imports]
        assert process.stdin is not None
        assert process.stdout is not None
        with suppress(BrokenPipeError):
            print(request.model_dump_json(), file=process.stdin, flush=True)
        line = process.stdout.readline()
        if not line:
            return Answer(failure=f"The process that runs Hydra has ended with status {process.wait()}.")
        answer = Answer.model_validate_json(line)
        if answer.inputs and secret_values.public_urls(line) == line:
            with suppress(OSError):  # as in a project that may only be read
                _CACHE.mkdir(parents=True, exist_ok=True)
                _cache_file(request).write_text(line, encoding="utf-8")
        return answer

    def close(self) -> None:
        for process in self.processes.values():
            process.kill()
            with suppress(BrokenPipeError):
                process.communicate()


def _start_hydra() -> "subprocess.Popen[str]":
    return subprocess.Popen(
        [sys.executable, "-P", "-X", "utf8", "-m", "stagewise.config.composing.hydra_main"],
        env={**os.environ, hash_seeds.VARIABLE: "0"},  # a resolver may go through a set
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        encoding="utf-8",
    )


def _cache_file(request: Request) -> Path:
    asked = f"{_VERSION} {Path.cwd()} {sys.executable} {request.model_dump_json()}"
    return _CACHE / f"{hashlib.sha256(asked.encode()).hexdigest()[:16]}.json"


def _cached(request: Request) -> Answer | None:
    try:
        answer = Answer.model_validate_json(_cache_file(request).read_bytes())
    except (OSError, ValueError):  # it is missing, or half written
        return None
    return answer if answer.inputs and are_unchanged(answer.inputs) else None
