"""Where the workflow's own files are: inside an installed package, or at the top of a checkout."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
ROOT = PACKAGE / "_workflow" if (PACKAGE / "_workflow").is_dir() else PACKAGE.parents[1]
SNAKEFILE = str(ROOT / "Snakefile")
JOB_SCRIPT = str(ROOT / "scripts" / "job.py")
CPU_ENVIRONMENT = str(ROOT / "envs" / "cpu.yaml")
CUDA_ENVIRONMENT = str(ROOT / "envs" / "cuda.yaml")
