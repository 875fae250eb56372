"""The `stagewise` command. Snakemake runs the workflow; this does the rest."""

from pathlib import Path
from typing import Annotated

import typer

from stagewise.errors import StagewiseError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Train a PyTorch model in stages. Run `snakemake` to train; this command does the rest."""


@app.command()
def init(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="Where to write the project.")],
) -> None:
    """Write a small project that runs as it is."""
    from stagewise.cli.projects import write_project

    try:
        typer.echo(write_project(directory))
    except StagewiseError as error:
        typer.echo(error, err=True)
        raise typer.Exit(1) from None
