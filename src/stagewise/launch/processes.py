"""Starts a stage's processes, copies their output to its log, and ends all of them if one fails."""

import math
import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import IO, Self

from stagewise.launch.commands import GRACE_SECONDS, Command
from stagewise.store.locks import Descriptors
from stagewise.terminal import ERROR
from stagewise.training.control.interruptions import INTERRUPTED, OUT_OF_TIME, RESTART_REQUESTED

_POLL_SECONDS = 0.02
_ERROR_LINE = re.compile(rf"\[[^\]]*\] {ERROR}(.*)")
_NOISE = "find_unused_parameters=True was specified"  # printed by C++, which no warning filter reaches
_LOST_PEER = re.compile(r"Connection (closed|reset)|Broken pipe|NCCL|gloo|DistNetworkError")


@dataclass(frozen=True)
class Outcome:
    """How an attempt ended. With no field set, it finished."""

    interrupted: bool = False
    error: str | None = None
    out_of_time: bool = False  # a kind of interruption
    was_asked_to_stop: bool = False


def real_causes_first(errors: Iterable[str]) -> list[str]:
    return sorted(errors, key=lambda error: bool(_LOST_PEER.search(error)))


class ChildProcesses:
    """The processes of one job on one machine."""

    def __init__(self, commands: Sequence[Command], write: Callable[[str], None]) -> None:
        self.commands = commands
        self.write = write
        self.running: list[subprocess.Popen[bytes]] = []
        self.readers: list[threading.Thread] = []
        self.was_asked_to_stop = False
        self.errors: list[str] = []  # the causes that the processes have printed

    @classmethod
    def start(cls, commands: Sequence[Command], lock: Descriptors, write: Callable[[str], None]) -> Self:
        """Start the commands. They inherit `lock`, so it is held while any of them is alive."""
        processes = cls(commands, write)
        for command in commands:
            process = subprocess.Popen(
                command.arguments,
                env={**os.environ, **command.environment},
                stdin=subprocess.PIPE,  # closes when this process dies, which tells the child
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=lock,
            )
            reader = threading.Thread(target=processes._copy, args=[process.stdout], daemon=True)
            reader.start()
            processes.running.append(process)
            processes.readers.append(reader)
        return processes

    def _copy(self, output: IO[bytes]) -> None:
        with output:
            for raw in output:
                line = raw.decode(errors="replace")
                if match := _ERROR_LINE.match(line):
                    self.errors.append(match[1])
                if _NOISE not in line:
                    self.write(line)

    def ask_to_stop(self) -> None:
        """Let each process finish its step, save and exit."""
        self.was_asked_to_stop = True
        for command, process in zip(self.commands, self.running, strict=True):
            if command.arguments[0] == "srun":  # SIGTERM would make srun kill its tasks
                _close_input(process)
            else:
                process.terminate()

    def abort(self) -> None:
        """End processes that may hang. On this signal, srun kills its tasks."""
        for process in self.running:
            process.terminate()

    def wait(self, meanwhile: Callable[[], None] = lambda: time.sleep(_POLL_SECONDS)) -> Outcome:
        """Wait for all processes. Once one has failed, kill the rest after a grace period."""
        give_up_at = math.inf
        statuses = [process.poll() for process in self.running]
        while None in statuses and time.monotonic() <= give_up_at:
            if any(status not in (None, 0, INTERRUPTED, OUT_OF_TIME) for status in statuses):
                give_up_at = min(give_up_at, time.monotonic() + GRACE_SECONDS)
            meanwhile()
            statuses = [process.poll() for process in self.running]
        for process, reader in zip(self.running, self.readers, strict=True):
            process.kill()
            process.wait()
            _close_input(process)
            reader.join(1)  # orphaned loader workers may hold the pipe open for a while
        return replace(self._outcome(statuses), was_asked_to_stop=self.was_asked_to_stop)

    def _outcome(self, statuses: list[int | None]) -> Outcome:
        if RESTART_REQUESTED in statuses:
            return Outcome(interrupted=True)
        causes = real_causes_first(self.errors)
        stopped = any(status in (INTERRUPTED, OUT_OF_TIME, -signal.SIGTERM, -signal.SIGINT) for status in statuses)
        if stopped and all(map(_LOST_PEER.search, causes)):
            return Outcome(interrupted=True, out_of_time=OUT_OF_TIME in statuses)
        # A process that was killed comes first: the others' errors only say that it went away.
        for command, status in zip(self.commands, statuses, strict=True):
            if status is not None and status < 0 and not stopped:
                hint = " This often means that memory ran out." if status == -signal.SIGKILL else ""
                return Outcome(error=f"{command.label} was killed by {signal.Signals(-status).name}.{hint}")
        for command, status in zip(self.commands, statuses, strict=True):
            if status:
                return Outcome(error=causes[0] if causes else f"{command.label} exited with status {status}.")
        return Outcome()


def _close_input(process: subprocess.Popen[bytes]) -> None:
    assert process.stdin is not None
    with suppress(OSError):
        process.stdin.close()
