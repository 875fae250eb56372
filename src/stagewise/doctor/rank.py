"""One rank of the test job."""

import json
import os
import socket
import sys
from pathlib import Path

from stagewise.doctor import findings
from stagewise.errors import StagewiseError, some_of
from stagewise.launch import commands
from stagewise.launch.signals import when_parent_dies
from stagewise.plan.stages import Stage
from stagewise.provenance.packages import core_packages
from stagewise.store import atomic, locks
from stagewise.store.plans import load_plan


def _try_environment(trial: findings.Trial) -> None:
    from stagewise.jobs.check import check_plan

    expected, found = json.loads(atomic.wait_until_visible(trial.packages).read_bytes()), core_packages()
    if others := [f"{name} {found.get(name)}, not {one}" for name, one in expected.items() if found.get(name) != one]:
        raise StagewiseError(f"It has {some_of(others)}.")
    sys.path.insert(0, str(Path.cwd()))
    check_plan(trial.store, load_plan(trial.plan_file))


def _try_locks(trial: findings.Trial, rank: int) -> None:
    with locks.hold(trial.store.lock(f"rank-{rank}"), lambda holder: None):
        if not locks.is_held(trial.lock):
            raise StagewiseError("This node does not see a lock that the submitting machine holds.")


def _try_gpu() -> None:
    import torch

    from stagewise.runtime import devices

    ones = torch.ones(8, 8, device=devices.choose(int(os.environ["LOCAL_WORLD_SIZE"]), int(os.environ["LOCAL_RANK"])))
    (ones @ ones).sum().item()


def _try_all_reduce(stage: Stage, *, on_gpus: bool) -> None:
    import torch

    from stagewise.training.parallel.process_group import ProcessGroup

    trainer = stage.settings.trainer.model_copy(update={"accelerator": "auto" if on_gpus else "cpu"})
    group = ProcessGroup.join(stage.with_settings(trainer=trainer).settings)
    counts = torch.ones(1 << 18, device=group.accelerator)
    torch.distributed.all_reduce(counts)
    if not (counts == group.size).all():
        raise StagewiseError("The sum over the processes is wrong.")
    group.leave()


def main() -> None:
    plan, name = sys.argv[1:]
    when_parent_dies(lambda: os._exit(1))
    trial, rank = findings.Trial(Path(plan)), int(os.environ["RANK"])
    who = f"rank {rank} on {os.environ.get('SLURMD_NODENAME', socket.gethostname())}"
    with trial.trying(findings.PROJECT, who):
        stage = load_plan(atomic.wait_until_visible(trial.plan_file)).stage(name)
        stage = stage.on_nodes(commands.nodes_of_launch(stage.settings.resources.per_node))
    with trial.trying(findings.LOCKS, who):
        _try_locks(trial, rank)
    with trial.trying(findings.ENVIRONMENT, who):
        _try_environment(trial)
    has_gpu = False
    if stage.settings.uses_gpus:
        with trial.trying(findings.GPUS, who):
            _try_gpu()
            has_gpu = True
    if stage.settings.resources.world_size > 1:
        with trial.trying(findings.COLLECTIVES, who):
            _try_all_reduce(stage, on_gpus=has_gpu)
