"""`make gpu-report`: the tests of exactness and a GPT's speed, within 8 minutes.

Each result joins report.md as it comes. A part that fails or runs out of time leaves the others standing.
"""

import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

CHECKOUT = Path(__file__).parents[1]
FOLDER = Path(os.environ.get("OUT") or "results/_gpu-report").absolute()
IS_EMULATED = "CUDA_EMULATOR" in os.environ
# The limits keep the time on a GPU short. The emulator shares the CPU with other work, so there they only end a hang.
SECONDS, SECONDS_FOR_TESTS = (1800, 900) if IS_EMULATED else (450, 170)
TESTS = [f"tests/gpu/test_{name}.py" for name in ("exactness", "determinism", "waits", "devices")]
_OUTCOME = re.compile(r"\b(PASSED|FAILED|ERROR|SKIPPED) tests/gpu/(.*\S)")


def report(line: str = "") -> None:
    print(line, flush=True)
    with (FOLDER / "report.md").open("a", encoding="utf-8") as file:
        print(line, file=file)


def run(arguments: list[str], folder: Path | str, seconds: float, take_line: Callable[[str], None]) -> str | None:
    """Run a Python module. Returns how it has failed, if it has. All that it prints goes into output.log."""
    environment = {**os.environ, "HF_HUB_OFFLINE": "1"}
    environment["PYTHONPATH"] = os.pathsep.join([str(CHECKOUT), os.environ.get("PYTHONPATH", "")])
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with (
        subprocess.Popen([sys.executable, "-u", "-m", *arguments], cwd=folder, env=environment, **options) as process,
        (FOLDER / "output.log").open("a", encoding="utf-8", buffering=1) as log,
    ):

        def kill() -> None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        (timer := threading.Timer(seconds, kill)).start()
        try:
            for line in process.stdout:
                log.write(line)
                take_line(line.rstrip())
            status = process.wait()
        finally:
            timer.cancel()
            kill()
    return {0: None, -signal.SIGKILL: "ran out of time"}.get(status, "failed; see output.log")


def run_tests() -> bool:
    def take_line(line: str) -> None:
        if line.startswith("[gw") and (found := _OUTCOME.search(line)):
            report(f"- {found[1].lower()}: `{found[2]}`")

    workers = 1 if IS_EMULATED else min(8, max(1, len(os.sched_getaffinity(0)) // 2))
    chosen = ["-k", "step and schedule and not epoch"] if IS_EMULATED else []
    report("## Tests\n")
    # Without --basetemp, pytest ends by deleting the folders of its earlier runs, which can take minutes.
    with tempfile.TemporaryDirectory(prefix="gpu-report-", ignore_cleanup_errors=True) as folder:
        options = ["-v", "-m", "gpu", f"-n{workers}", f"--basetemp={folder}/tests", *chosen]
        problem = run(["pytest", *options, *TESTS], CHECKOUT, SECONDS_FOR_TESTS, take_line)
    report(f"\nThe tests {problem or 'passed'}.\n")
    return problem is None


def run_benchmarks(ends_at: float) -> bool:
    report(f"## {'A tiny GPT' if IS_EMULATED else 'A GPT of 124M parameters'} in bf16\n")
    report("| What | Beside | Median (range) | Ours, theirs | Target |\n|---|---|---|---|---|")
    problems = []
    for flags in ([], ["--compile"], ["--fastest"], ["--compile", "--fastest"]):
        if IS_EMULATED and "--compile" in flags:
            continue
        with tempfile.TemporaryDirectory(prefix=".bench-", dir=CHECKOUT) as folder:
            seconds = ends_at - time.monotonic()
            problem = run(
                ["benchmarks.gpt", *flags], folder, seconds, lambda line: line.startswith("| ") and report(line)
            )
        if problem:
            problems.append(problem)
            report(f"| `benchmarks.gpt {' '.join(flags)}` {problem} | | | | |")
    return not problems


def main() -> int:
    began = time.monotonic()
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name in ("report.md", "output.log"):
        (FOLDER / name).unlink(missing_ok=True)
    report(f"# {torch.cuda.device_count()} x {torch.cuda.get_device_name()}\n")
    report(f"torch {torch.__version__}, Python {platform.python_version()}.\n")
    if IS_EMULATED:
        report(
            "The emulator shows only that the report runs. Its speeds say nothing of a GPU, and it cannot compile.\n"
        )
    is_good = [run_tests(), run_benchmarks(began + SECONDS)]
    report(f"\nThat took {time.monotonic() - began:.0f} seconds.")
    print(f"It is in {FOLDER / 'report.md'}.")
    return 0 if all(is_good) else 1


if __name__ == "__main__":
    sys.exit(main())
