"""Where the workflow's own files are: inside an installed package, or at the top of a checkout."""

from collections.abc import Sequence
from pathlib import Path

from stagewise.provenance.watching import project_path

PACKAGE = Path(__file__).resolve().parents[1]
ROOT = PACKAGE / "_workflow" if (PACKAGE / "_workflow").is_dir() else PACKAGE.parents[1]
SNAKEFILE = str(ROOT / "Snakefile")
PLANNED_RULES = [(ROOT / "rules" / f"{name}.smk").resolve() for name in ("check", "stages", "search", "report")]
"""The files whose rules depend on the plan."""
JOB_SCRIPT = str(ROOT / "scripts" / "job.py")
CPU_ENVIRONMENT = str(ROOT / "envs" / "cpu.yaml")
CUDA_ENVIRONMENT = str(ROOT / "envs" / "cuda.yaml")
SCRATCH = Path(".snakemake/stagewise")


def workflow_options() -> list[str]:
    """Return the options that `snakemake` needs in a folder without a Snakefile."""
    if Path("Snakefile").exists():
        return []
    return ["-s", SNAKEFILE, "--workflow-profile", str(ROOT / "profiles/default")]


def config_options(files: Sequence[Path], overrides: Sequence[str]) -> list[str]:
    """Return the options that select this config, for both `snakemake` and `stagewise`."""
    paths = [project_path(str(file)) for file in files]
    return [*(["--configfile", *paths] if files else ()), *(["--config", *overrides] if overrides else ())]
