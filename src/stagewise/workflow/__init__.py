"""What the Snakefile and its rules call. Nothing here imports torch or the user's code."""

from stagewise.workflow.files import SNAKEFILE

__all__ = ["SNAKEFILE"]
