"""Starts a stage's processes, copies their output to its log, and ends all of them if one fails."""

import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO

from stagewise.terminal import ERROR
from stagewise.training.stopping import INTERRUPTED

_POLL_SECONDS = 0.05
GRACE_SECONDS = 10
"""How long the other processes get, after one has failed, to say what they know."""

_ERROR_LINE = re.compile(rf"\[[^\]]*\] {ERROR}(.*)")
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass(frozen=True)
class Command:
    label: str
    arguments: Sequence[str]
    environment: dict[str, str]


@dataclass(frozen=True)
class Outcome:
    interrupted: bool = False
    error: str | None = None


@contextmanager
def reserved_port() -> Iterator[int]:
    """A port that no other job can be given, and that the first rank can still listen on."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        yield holder.getsockname()[1]


def local_ranks(arguments: Sequence[str], count: int, threads: int, port: int) -> list[Command]:
    common = {
        **dict.fromkeys(_THREAD_VARIABLES, str(max(1, threads // count))),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "NODE_RANK": "0",
        # The order of a set of strings would otherwise differ from one attempt to the next.
        "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0"),
    }
    command = [sys.executable, "-P", "-u", "-m", "stagewise.training.rank", *arguments]
    return [
        Command(
            f"Rank {rank}" if count > 1 else "The trainer",
            command,
            {**common, "RANK": str(rank), "LOCAL_RANK": str(rank)},
        )
        for rank in range(count)
    ]


class Processes:
    def __init__(self, commands: Sequence[Command], lock: int, write: Callable[[str], None]) -> None:
        """The processes inherit `lock`, so that it is held for as long as any of them lives."""
        self.commands, self.write = commands, write
        self.errors: list[str] = []
        self.running = [
            subprocess.Popen(
                command.arguments,
                env={**os.environ, **command.environment},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[lock],
            )
            for command in commands
        ]
        self.readers = [threading.Thread(target=self._copy, args=[p.stdout], daemon=True) for p in self.running]
        for reader in self.readers:
            reader.start()

    def _copy(self, output: IO[bytes]) -> None:
        with output:
            for raw in output:
                line = raw.decode(errors="replace")
                if match := _ERROR_LINE.match(line):
                    self.errors.append(match[1])
                self.write(line)

    def ask_to_stop(self) -> None:
        for process in self.running:
            process.terminate()

    def wait(self) -> Outcome:
        failed_at = None
        while any([process.poll() is None for process in self.running]):  # noqa: C419 (poll them all)
            if failed_at is None and any(process.returncode not in (None, 0, INTERRUPTED) for process in self.running):
                failed_at = time.monotonic()
            if failed_at is not None and time.monotonic() - failed_at > GRACE_SECONDS:
                break
            time.sleep(_POLL_SECONDS)
        statuses = [process.returncode for process in self.running]
        for process, reader in zip(self.running, self.readers, strict=True):
            process.kill()
            process.wait()
            with suppress(OSError):
                process.stdin.close()  # type: ignore[union-attr]
            reader.join(1)  # orphaned loader workers may hold the pipe open for a while
        return self._outcome(statuses)

    def _outcome(self, statuses: list[int | None]) -> Outcome:
        if any(status in (INTERRUPTED, -signal.SIGTERM, -signal.SIGINT) for status in statuses):
            return Outcome(interrupted=True)
        # A process that was killed comes first: the others' errors only say that it went away.
        for command, status in zip(self.commands, statuses, strict=True):
            if status is not None and status < 0:
                hint = " The system does that when memory runs out." if status == -signal.SIGKILL else ""
                return Outcome(error=f"{command.label} was killed by {signal.Signals(-status).name}.{hint}")
        for command, status in zip(self.commands, statuses, strict=True):
            if status:
                return Outcome(error=self.errors[0] if self.errors else f"{command.label} exited with status {status}.")
        return Outcome()
