"""What the Snakefile and its rules call. Nothing here imports torch or the user's code."""

from stagewise.workflow.files import SNAKEFILE
from stagewise.workflow.user_rules import result_file

__all__ = ["SNAKEFILE", "result_file"]
