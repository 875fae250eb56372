"""What each kind of job asks Snakemake for."""

import math
import re
from dataclasses import dataclass
from typing import Any

from stagewise.config.schema.ranges import Bounds
from stagewise.config.schema.settings import Resources

_GPU_ONLY = ("gpu_model", "gres", "constraint", "cpus_per_gpu", "slurm_partition", "slurm_extra", "qos")
_EXCLUSIVE = re.compile(r"--exclusive(=\w+)?(?!\S)")


@dataclass(frozen=True)
class ResourceRequest:
    """A rule's `threads` and `resources`."""

    threads: int
    resources: dict[str, Any]
    gpus: int = 0  # that the job needs if it runs on one machine


def _passed_on(resources: Resources) -> dict[str, Any]:
    with_one_limit = resources.model_copy(update={"runtime": resources.max_runtime})
    return with_one_limit.model_dump(exclude={"gpus", "nodes", "processes", "threads"}, exclude_none=True)


def _with_gpus(resources: Resources, count: int) -> dict[str, Any]:
    """Ask for `count` GPUs on each node, as a gres: the form that every site's Slurm takes."""
    asked = _passed_on(resources)
    if resources.gpus:
        model = asked.pop("gpu_model", None)
        asked["gres"] = f"gpu:{model}:{count}" if model else f"gpu:{count}"
    return asked


def for_training(resources: Resources) -> ResourceRequest:
    """With a range, this is the request of the stage's first job."""
    asked, nodes = _with_gpus(resources, resources.gpus), resources.min_nodes
    if nodes > 1 or resources.has_range:
        # An MPI job is allowed to call srun itself. The Slurm plugin would read `tasks` as tasks per GPU, and refuses
        # a single one; the supervisor sets that number for a range.
        least = [f"--time-min={resources.runtime.min}"] if isinstance(resources.runtime, Bounds) else []
        extra = " ".join(["--ntasks-per-node=1", *least, str(asked.get("slurm_extra", ""))]).strip()
        asked.update(mpi="srun", nodes=nodes, tasks=max(2, nodes), tasks_per_gpu=0, slurm_extra=extra)
    return ResourceRequest(resources.threads or resources.per_node, asked, resources.gpus * nodes)


def for_task(resources: Resources) -> ResourceRequest:
    return ResourceRequest(resources.threads or 1, _with_gpus(resources, resources.gpus), resources.gpus)


def _for_one_process(asked: dict[str, Any], resources: Resources) -> dict[str, Any]:
    scaled = dict(asked)
    if resources.mem_mb:
        scaled["mem_mb"] = math.ceil(resources.mem_mb / resources.per_node)
    if extra := _EXCLUSIVE.sub("", str(scaled.pop("slurm_extra", ""))).strip():
        scaled["slurm_extra"] = extra
    return scaled


def for_evaluation(resources: Resources) -> ResourceRequest:
    """Request one process, with its part of the node's threads and memory."""
    threads = max(1, (resources.threads or 1) // resources.per_node)
    return ResourceRequest(threads, _for_one_process(_with_gpus(resources, 1), resources), min(1, resources.gpus))


def for_divided_evaluation(resources: Resources) -> ResourceRequest:
    """Request what training has at its smallest. An evaluation cannot resume, and so needs all of its time."""
    return for_training(resources.model_copy(update={"nodes": resources.min_nodes, "runtime": resources.max_runtime}))


def for_conversion(resources: Resources) -> ResourceRequest:
    """Request no GPU, and nothing that would send the job to a GPU queue."""
    dropped = _GPU_ONLY if resources.gpus else ()
    asked = {key: value for key, value in _passed_on(resources).items() if key not in dropped}
    return ResourceRequest(1, _for_one_process(asked, resources))
