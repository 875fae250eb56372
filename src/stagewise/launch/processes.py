"""Starts a stage's processes, copies their output to its log, and ends all of them if one fails."""

import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

from stagewise.launch.commands import GRACE_SECONDS, Command
from stagewise.launch.signals import INTERRUPTED, OUT_OF_TIME
from stagewise.terminal import ERROR

_POLL_SECONDS = 0.05
_ERROR_LINE = re.compile(rf"\[[^\]]*\] {ERROR}(.*)")
_NOISE = "find_unused_parameters=True was specified"  # printed by C++, which no warning filter reaches
_LOST_PEER = re.compile(r"Connection (closed|reset)|Broken pipe|NCCL|gloo|DistNetworkError")


@dataclass(frozen=True)
class Outcome:
    interrupted: bool = False
    error: str | None = None
    out_of_time: bool = False  # a kind of interruption


class ChildProcesses:
    def __init__(self, commands: Sequence[Command], lock: int | None, write: Callable[[str], None]) -> None:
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
                pass_fds=[] if lock is None else [lock],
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
                if _NOISE not in line:
                    self.write(line)

    def ask_to_stop(self) -> None:
        for process in self.running:
            if process.args[0] == "srun":  # type: ignore[index]
                process.stdin.close()  # type: ignore[union-attr]  # SIGTERM would make srun kill its tasks
            else:
                process.terminate()

    def wait(self) -> Outcome:
        failed_at = None
        while any([process.poll() is None for process in self.running]):  # noqa: C419 (poll them all)
            if failed_at is None and any(
                process.returncode not in (None, 0, INTERRUPTED, OUT_OF_TIME) for process in self.running
            ):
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
        causes = sorted(self.errors, key=lambda error: bool(_LOST_PEER.search(error)))
        stopped = any(status in (INTERRUPTED, OUT_OF_TIME, -signal.SIGTERM, -signal.SIGINT) for status in statuses)
        if stopped and all(map(_LOST_PEER.search, causes)):
            return Outcome(interrupted=True, out_of_time=OUT_OF_TIME in statuses)
        # A process that was killed comes first: the others' errors only say that it went away.
        for command, status in zip(self.commands, statuses, strict=True):
            if status is not None and status < 0 and not stopped:
                hint = " The system does that when memory runs out." if status == -signal.SIGKILL else ""
                return Outcome(error=f"{command.label} was killed by {signal.Signals(-status).name}.{hint}")
        for command, status in zip(self.commands, statuses, strict=True):
            if status:
                return Outcome(error=causes[0] if causes else f"{command.label} exited with status {status}.")
        return Outcome()
