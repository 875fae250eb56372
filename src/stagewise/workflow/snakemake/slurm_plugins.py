"""Patches Snakemake's Slurm plugins."""

import os
import shlex
import subprocess
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

_SLURM_CONF = "SLURM_CONF"


def accept_any_gpu_model() -> None:
    """Allow hyphens in a gres. The plugin rejects them, but many sites have them in GPU names."""
    import snakemake_executor_plugin_slurm as plugin

    usual = plugin.set_gres_string

    def gres_option(job: Any) -> Any:
        gres = str(job.resources.get("gres") or "")
        return f" --gres={shlex.quote(gres)}" if "-" in gres else usual(job)

    plugin.set_gres_string = gres_option


def extend_sbatch(more_options: Callable[[Any, str], list[str]]) -> None:
    """Add to each sbatch command what `more_options` returns for its job and for the command so far."""
    import snakemake_executor_plugin_slurm as plugin
    from snakemake_executor_plugin_slurm.submit_string import get_submit_command

    def command(job: Any, *args: Any, **kwargs: Any) -> str:
        usual = get_submit_command(job, *args, **kwargs)
        return f"{usual} {shlex.join(more_options(job, usual + plugin.set_gres_string(job)))}"

    plugin.get_submit_command = command


def keep_slurm_conf_in_steps() -> None:
    """Inside a job, pass SLURM_CONF on to the job step. The plugin drops it, but srun needs it to find the cluster."""
    if _SLURM_CONF not in os.environ:
        return
    import snakemake_executor_plugin_slurm_jobstep as plugin

    def start(command: str, *, env: dict[str, str], **options: Any) -> Any:
        return subprocess.Popen(command, env={**env, _SLURM_CONF: os.environ[_SLURM_CONF]}, **options)

    plugin.subprocess = SimpleNamespace(**{**vars(subprocess), "Popen": start})
