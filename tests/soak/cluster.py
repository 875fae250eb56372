"""Runs the workflow on the sandbox's Slurm, and disturbs it whenever it has made some progress."""

import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import psutil

from harness import STORE, elsewhere, write
from running import Run, make_project, snakemake
from sandbox import SLURM, ask, kill_processes_on, preempt, set_up, stopped
from soak import subject
from stagewise.store.attempts import attempts_at

STEPS = 40
_SECONDS_OF_A_STEP = 0.3
_SECONDS_WITHOUT_PROGRESS = 900


def _processes_with(word):
    """Those of this run. The sandbox shows no process from outside it."""
    found = []
    for process in psutil.process_iter(["cmdline"]):
        with suppress(psutil.Error):
            if word in (process.info["cmdline"] or []) and process.cwd() == os.fspath(Path.cwd()):
                found.append(process)
    return found


def _rows_written():
    return sum(file.stat().st_size for file in Path("results/_store").glob("*/metrics.csv"))


def _changes_of_size():
    by_stage = ([one.nodes for one in attempts_at(folder) if one.nodes and one.step] for folder in STORE.all_folders())
    return sum(before != after for sizes in by_stage for before, after in pairwise(sizes))


class Disturbances:
    """Each returns whether it has struck."""

    def __init__(self, draw):
        self.draw = draw
        self.processes = 2
        self.has_range = True
        self.run = self.start()

    def start(self):
        write(subject.settings(STEPS, self.processes, has_range=self.has_range))
        return Run(*SLURM, "--retries", "100", "--slurm-status-attempts", "1")

    def _kill(self, word):
        if victims := _processes_with(word):
            with suppress(psutil.NoSuchProcess):
                self.draw.choice(victims).kill()
                return True
        return False

    def killed_rank(self):
        return self._kill("stagewise.launch.worker_main")

    def killed_trainer(self):
        return self._kill("--kind=train")

    def killed_snakemake(self):
        self.run.signal_all(signal.SIGKILL)
        self.run.process.wait()
        self.run = self.start()
        return True

    def other_process_count(self):
        """Ctrl-C cancels the jobs, and the next command submits them in their new shape."""
        self.run.signal_all(signal.SIGINT)
        self.run.process.wait()
        self.processes = self.draw.choice([count for count in (1, 2, 4) if count != self.processes])
        self.has_range = self.processes < 4
        self.run = self.start()
        return True

    def node_taken(self):
        """For a while, so that a stage with a range shrinks and then grows."""
        options = ["--partition=urgent", f"--nodelist={self.draw.choice(['n1', 'n2'])}", "--exclusive"]
        ask("sbatch", *options, "--output=/dev/null", "--chdir=/", f"--wrap=sleep {self.draw.randint(20, 40)}")
        return True

    def killed_node(self):
        kill_processes_on(self.draw.choice(["n1", "n2"]))
        return True

    def preemption(self):
        preempt()
        return True

    def accounting_outage(self):
        with stopped("slurmdbd"):
            time.sleep(self.draw.uniform(3, 10))
        return True

    def controller_outage(self):
        with stopped("slurmctld"):
            time.sleep(self.draw.uniform(3, 10))
        return True


KINDS = [name for name in vars(Disturbances) if not name.startswith("_") and name != "start"]


def _disturbed(draw, counts, wanted):
    """Every kind strikes once, in a random order, before any strikes again."""
    set_up(subject.settings(STEPS, 2))
    Path("slow").write_text(str(_SECONDS_OF_A_STEP))
    disturbances, waiting = Disturbances(draw), []
    written, progressed = 0, time.monotonic()
    try:
        while disturbances.run.process.poll() is None:
            assert time.monotonic() - progressed < _SECONDS_WITHOUT_PROGRESS, disturbances.run.output
            time.sleep(draw.uniform(0.5, 3))
            if counts.total() >= wanted:
                Path("slow").unlink(missing_ok=True)
            elif _rows_written() != written:
                waiting = waiting or draw.sample(KINDS, len(KINDS))
                if getattr(disturbances, waiting[-1])():
                    print(time.strftime("%H:%M:%S"), waiting[-1], flush=True)
                    counts[waiting.pop().replace("_", " "), ""] += 1
                written, progressed = _rows_written(), time.monotonic()
        disturbances.run.wait()
    finally:
        disturbances.run.signal_all()


def soak(wanted, seed):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Started with `&`, Snakemake too would ignore Ctrl-C.
    draw, counts, rounds = random.Random(seed), Counter(), 0
    with elsewhere("undisturbed"):
        make_project(subject.settings(STEPS, 1))
        snakemake()
        expected = subject.outcome()
    while counts.total() < wanted:
        rounds += 1
        with elsewhere(f"round-{rounds}"):
            _disturbed(draw, counts, wanted)
            subject.compare(subject.outcome(), expected)
            changes = _changes_of_size()
        print(f"Run {rounds} has the bits of the undisturbed one, after {changes} changes of size.", flush=True)
    return counts
