"""The command line that rules give to the scripts."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from stagewise import hash_seeds
from stagewise.plan.stages import Plan, Stage
from stagewise.store.plans import load_plan
from stagewise.terminal import reporting_failure, start_logging
from stagewise.weights.sources.stage_inputs import hash_seed_of


@dataclass(frozen=True)
class Job:
    plan_file: Path
    plan: Plan
    stage_name: str
    argument: str
    threads: int
    slurm_job: str | None

    @property
    def stage(self) -> Stage:
        return self.plan.stage(self.stage_name)

    def take_stages_hash_seed(self) -> None:
        """This may start the script again, so it comes before the script's slow imports."""
        hash_seeds.restart_with(hash_seed_of(self.stage))


@contextmanager
def job(label: str = "") -> Iterator[Job]:
    parser = argparse.ArgumentParser()
    parser.add_argument("plan", type=Path)
    parser.add_argument("stage", nargs="?", default="")
    parser.add_argument("argument", nargs="?", default="")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--slurm-job")
    arguments = parser.parse_args()
    start_logging(arguments.stage or label)
    sys.path.insert(0, str(Path.cwd()))
    with reporting_failure():
        plan = load_plan(arguments.plan)
        yield Job(arguments.plan, plan, arguments.stage, arguments.argument, arguments.threads, arguments.slurm_job)
