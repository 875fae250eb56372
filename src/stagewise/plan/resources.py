"""What each kind of job asks Snakemake for."""

from dataclasses import dataclass
from typing import Any

from stagewise.config.schema import Resources

_GPU_ONLY = ("gpu_model", "gres", "constraint", "cpus_per_gpu", "slurm_partition", "slurm_extra")


@dataclass(frozen=True)
class Request:
    threads: int
    resources: dict[str, Any]


def _passed_on(resources: Resources) -> dict[str, Any]:
    return resources.model_dump(exclude={"gpus", "nodes", "processes", "threads"}, exclude_none=True)


def for_training(resources: Resources) -> Request:
    asked = _passed_on(resources)
    if resources.gpus:
        asked["gpu"] = resources.gpus
    return Request(resources.threads or resources.per_node, asked)


def for_evaluation(resources: Resources) -> Request:
    """One process, with one process's share of the node."""
    asked = _passed_on(resources)
    if resources.gpus:
        asked["gpu"] = 1
    return Request(max(1, (resources.threads or 1) // resources.per_node), asked)


def for_conversion(resources: Resources) -> Request:
    """No GPU, and nothing that would send the job to a GPU's queue."""
    dropped = _GPU_ONLY if resources.gpus else ()
    return Request(1, {key: value for key, value in _passed_on(resources).items() if key not in dropped})
