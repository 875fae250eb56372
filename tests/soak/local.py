"""Runs the workflow again and again on this machine, and kills its jobs at random moments."""

import random
import signal
import time
from collections import Counter
from contextlib import suppress

import psutil

from harness import elsewhere, write
from running import PATIENCE, make_project, started
from soak import subject

STEPS = 20
_KILLED_SHARE = 0.9  # of the jobs that start
_SNAKEMAKE_SHARE = 0.03  # of the kills


def _jobs(run):
    """By process, the kind and the stage of each job that is running."""
    jobs = {}
    with suppress(psutil.Error):
        for process in psutil.Process(run.process.pid).children(recursive=True):
            words = process.cmdline()
            if kind := next((word for word in words if word.startswith("--kind=")), None):
                jobs[process] = kind.removeprefix("--kind="), "".join(words[words.index(kind) + 2 :][:1])
    return jobs


def _undisturbed():
    """The outcome, and how long each job takes."""
    began, seconds = {}, {}
    make_project(subject.settings(STEPS, 1))
    with started() as run:
        while run.process.poll() is None:
            for job in _jobs(run).values():
                seconds[job] = time.monotonic() - began.setdefault(job, time.monotonic())
            time.sleep(0.01)
        run.wait()
    return subject.outcome(), seconds


def _ranks(job):
    """The stand-ins of a training job's ranks. They are children of its fork, and so not of the job's command."""
    found = []
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        with suppress(psutil.Error):
            if (
                "stagewise.launch.worker_main" in words
                and words[-1] == job[1]
                and process.cwd() == psutil.Process().cwd()
            ):
                found.append(process)
    return found


def _strike(run, process, job, draw, kills):
    if draw.random() < _SNAKEMAKE_SHARE:
        run.signal_all(signal.SIGKILL)
        kills["snakemake", "with all its jobs"] += 1
        return
    ranks = _ranks(job) if job[0] == "train" and draw.random() < 0.6 else []
    with suppress(psutil.NoSuchProcess):
        victim = draw.choice(ranks) if ranks else process
        if victim.status() != psutil.STATUS_ZOMBIE:
            victim.kill()
            kills["rank" if ranks else job[0], job[1]] += 1


def _disturbed(seconds, draw, kills, wanted):
    """Start the same command until it succeeds, each time on one process or on two."""
    while True:
        write(subject.settings(STEPS, draw.choice([1, 1, 2])))
        before, due, deadline = kills.total(), {}, time.monotonic() + PATIENCE
        with started("--retries", "1000", "--keep-going") as run:
            while run.process.poll() is None:
                assert time.monotonic() < deadline, run.output
                for process, job in _jobs(run).items():
                    if process not in due:
                        is_spared = draw.random() > _KILLED_SHARE or kills.total() >= wanted
                        due[process] = None if is_spared else time.monotonic() + draw.uniform(0, seconds.get(job, 1))
                    if due[process] and time.monotonic() > due[process]:
                        due[process] = None
                        _strike(run, process, job, draw, kills)
                time.sleep(0.01)
        if run.process.returncode == 0:
            return
        assert kills.total() > before, f"The run has failed without a kill:\n{run.output}"


def soak(wanted, seed):
    draw, kills, rounds = random.Random(seed), Counter(), 0
    with elsewhere("undisturbed"):
        expected, seconds = _undisturbed()
    while kills.total() < wanted:
        rounds += 1
        with elsewhere(f"round-{rounds}"):
            make_project(subject.settings(STEPS, 1))
            _disturbed(seconds, draw, kills, wanted)
            subject.compare(subject.outcome(), expected)
        print(f"Run {rounds} has the bits of the undisturbed one; {kills.total()} kills so far.", flush=True)
    return kills
