"""Where the workflow's own files are: inside an installed package, or at the top of a checkout."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
ROOT = PACKAGE / "_workflow" if (PACKAGE / "_workflow").is_dir() else PACKAGE.parents[1]
SNAKEFILE = str(ROOT / "Snakefile")
JOB_SCRIPT = str(ROOT / "scripts" / "job.py")
CPU_ENVIRONMENT = str(ROOT / "envs" / "cpu.yaml")
CUDA_ENVIRONMENT = str(ROOT / "envs" / "cuda.yaml")
SCRATCH = Path(".snakemake/stagewise")


def workflow_options() -> list[str]:
    """What `snakemake` needs to be told in a folder without a Snakefile."""
    if Path("Snakefile").exists():
        return []
    return ["-s", SNAKEFILE, "--workflow-profile", str(ROOT / "profiles/default")]
