"""What a user's own rules can call, after `include: SNAKEFILE`."""

from typing import TYPE_CHECKING

from stagewise.errors import StagewiseError

if TYPE_CHECKING:
    from stagewise.workflow.result_files import ResultFiles

_included: list["ResultFiles"] = []  # holds the files of the most recently included Snakefile


def register_files(files: "ResultFiles") -> None:
    _included[:] = [files]


def result_file(name: str, file: str = "model.safetensors") -> str:
    """Return a file of a stage or task, for the input of a rule. In a sweep, `name` is like "seed=0/base".

    The rule waits for the job that makes the file, and runs again whenever a config edit changes the file.
    """
    from stagewise.workflow.snakemake.run import without_traceback  # only a Snakefile imports Snakemake

    with without_traceback():
        if not _included:
            raise StagewiseError("result_file works only below the line `include: SNAKEFILE`.")
        return _included[-1].link_for(name, file)
