"""Mends two things that Snakemake's Slurm plugins do to a job's request and to its environment."""

import os
import shlex
import subprocess
from types import SimpleNamespace
from typing import Any

_SLURM_CONF = "SLURM_CONF"


def accept_any_gpu_model() -> None:
    """The plugin refuses a hyphen in a gres, which many sites have in their GPUs' names."""
    import snakemake_executor_plugin_slurm as plugin

    usual = plugin.set_gres_string

    def gres_option(job: Any) -> Any:
        gres = str(job.resources.get("gres") or "")
        return f" --gres={shlex.quote(gres)}" if "-" in gres else usual(job)

    plugin.set_gres_string = gres_option


def keep_slurm_conf_in_steps() -> None:
    """In a job. The plugin starts the job's step without the variable that tells srun where its cluster is."""
    if _SLURM_CONF not in os.environ:
        return
    import snakemake_executor_plugin_slurm_jobstep as plugin

    def start(command: str, *, env: dict[str, str], **options: Any) -> Any:
        return subprocess.Popen(command, env={**env, _SLURM_CONF: os.environ[_SLURM_CONF]}, **options)

    plugin.subprocess = SimpleNamespace(**{**vars(subprocess), "Popen": start})
