"""The `stagewise` command. Snakemake runs the workflow; this does the rest. Each command imports what it needs."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from stagewise import secret_values
from stagewise.errors import StagewiseError
from stagewise.runtime import hash_seeds
from stagewise.runtime.imports import importing_libraries
from stagewise.terminal import start_logging

app = typer.Typer(rich_markup_mode=None, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

SourceArgument = Annotated[str, typer.Argument(help="A file, a folder, a URL or hf://org/repo[@revision][/file].")]
Key = Annotated[str | None, typer.Option(help="The entry that holds the weights, such as ema_state_dict.")]
ConfigFile = Annotated[list[Path] | None, typer.Option("--configfile", help="Use this instead of config/config.yaml.")]
Overrides = Annotated[list[str] | None, typer.Option("--config", metavar="KEY=VALUE", help="As for snakemake.")]
Names = Annotated[list[str] | None, typer.Argument(metavar="[NAME...]", help="Stages, tasks or rules. Default: all.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


class _WithLists(TyperCommand):
    """Takes `--configfile a b` and `--config a=1 b=2`, as Snakemake does."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words: list[str] = []
        for word in args:
            if len(words) > 1 and words[-2] in ("--configfile", "--config") and not word.startswith("-"):
                words.append(words[-2])
            words.append(word)
        return super().parse_args(ctx, words)


@contextmanager
def _command() -> Iterator[None]:
    """Context in which a command logs to the terminal, and a StagewiseError exits without a traceback."""
    start_logging("stagewise")
    try:
        yield
    except StagewiseError as error:
        typer.echo(secret_values.hide(str(error)), err=True)
        raise typer.Exit(1) from None


def _is_own_process(command: str) -> bool:
    """Whether this process was started as this command, and so may re-exec itself. Not so for an in-process call."""
    return sys.argv[1:2] == [command]


@app.callback()
def main() -> None:
    """Train a PyTorch model in stages. Run `snakemake` to train; this command does the rest."""


@app.command()
def init(
    directory: Annotated[Path | None, typer.Argument(metavar="DIR", help="Where to write the project.")] = None,
    from_hydra: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="A Hydra project, or its folder of configs, to start from.")
    ] = None,
) -> None:
    """Write a small project that runs as it is, or a first config for a Hydra project."""
    from stagewise.cli.hydra_import import import_project
    from stagewise.cli.projects import write_project

    with _command():
        if from_hydra:
            typer.echo(import_project(from_hydra, directory))
        elif directory:
            typer.echo(write_project(directory))
        else:
            raise typer.BadParameter("Name the folder to write the project to.", param_hint="DIR")


@app.command(cls=_WithLists)
def run(
    stage: Annotated[str, typer.Argument(help="Its name; in a sweep, such as seed=0/base.")],
    configfile: ConfigFile = None,
    config: Overrides = None,
) -> None:
    """Train one stage in this process, where breakpoint() works. Snakemake first builds its inputs."""
    from stagewise.debugging.foreground import run_stage_here

    with _command():
        typer.echo(run_stage_here(stage, configfile or [], config or [], may_restart=_is_own_process("run")))


@app.command(cls=_WithLists)
def verify(
    stage: Annotated[str | None, typer.Argument(help="Default: each stage.")] = None,
    steps: Annotated[int, typer.Option(min=2, help="How many steps of a stage to try.")] = 12,
    configfile: ConfigFile = None,
    config: Overrides = None,
) -> None:
    """Test whether restarts, workers or processes change what your code trains. No result is touched."""
    if _is_own_process("verify"):
        hash_seeds.restart_with(hash_seeds.default())
    with importing_libraries():
        from stagewise.debugging import verifying

    has_fault = False
    with _command():
        for finding in verifying.verify(stage, configfile or [], config or [], steps):
            typer.echo(finding.text)
            has_fault |= finding.is_fault
    raise typer.Exit(1 if has_fault else 0)


@app.command(cls=_WithLists)
def doctor(
    stage: Annotated[str | None, typer.Argument(help="Default: the one that needs the most resources.")] = None,
    profile: Annotated[str | None, typer.Option(help="As for snakemake, such as slurm. Default: this machine.")] = None,
    configfile: ConfigFile = None,
    config: Overrides = None,
) -> None:
    """Test a cluster before the first real run, with one short job that has a stage's resources. Trains nothing."""
    from stagewise.doctor.command import examine

    with _command():
        verdicts = examine(stage, profile, configfile or [], config or [])
    for verdict in verdicts:
        typer.echo(str(verdict))
    raise typer.Exit(1 if any(verdict.problem for verdict in verdicts) else 0)


@app.command(cls=_WithLists)
def status(
    as_json: AsJson = False,
    watch: Annotated[bool, typer.Option("--watch", help="Update every 2 seconds, until Ctrl-C.")] = False,
    configfile: ConfigFile = None,
    config: Overrides = None,
) -> None:
    """Show the state of each stage, and why any will train again."""
    from stagewise.cli.status_table import show_status

    with _command():
        show_status(configfile or [], config or [], as_json=as_json, watch=watch)


@app.command(cls=_WithLists)
def keep(names: Names = None, configfile: ConfigFile = None, config: Overrides = None) -> None:
    """Accept outdated results for the current code and data. Unfinished stages resume from their checkpoints."""
    from stagewise.config.load import load_config
    from stagewise.store.folders import Store
    from stagewise.workflow import decisions
    from stagewise.workflow.planning import outlook_for

    with _command():
        outlook = outlook_for(Store(), load_config(configfile or [], config or []), honours_redo=False)
        typer.echo("\n".join(decisions.keep(outlook, names or [])))


@app.command(cls=_WithLists)
def redo(names: Names = None, configfile: ConfigFile = None, config: Overrides = None) -> None:
    """Make the next run recompute outdated results. The old ones are reused if you undo the edit."""
    from stagewise.config.load import load_config
    from stagewise.store.folders import Store
    from stagewise.workflow import decisions
    from stagewise.workflow.planning import outlook_for

    with _command():
        loaded = load_config(configfile or [], config or [])
        if names:
            decisions.stop_keeping(outlook_for(Store(), loaded), names)
        typer.echo("\n".join(decisions.redo(outlook_for(Store(), loaded), names or [])))


@app.command(cls=_WithLists)
def dag(
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .svg or .mmd file. Default: Mermaid text.")
    ] = None,
    configfile: ConfigFile = None,
    config: Overrides = None,
) -> None:
    """Draw the jobs, coloured by state."""
    from stagewise.cli.status_table import status_of
    from stagewise.config.load import load_config
    from stagewise.report import dag, dag_picture
    from stagewise.store import atomic
    from stagewise.store.folders import Store
    from stagewise.workflow.planning import outlook_for

    with _command():
        if output and output.suffix not in (".svg", ".mmd"):
            raise StagewiseError(f"{output} ends in neither .svg nor .mmd (Mermaid).")
        run_status = status_of(outlook_for(Store(), load_config(configfile or [], config or [])))
        if output:
            atomic.write_text(
                output, dag_picture.svg(run_status) if output.suffix == ".svg" else dag.mermaid(run_status)
            )
        else:
            typer.echo(dag.mermaid(run_status), nl=False)


@app.command()
def inspect(
    source: SourceArgument,
    key: Key = None,
    tensors: Annotated[bool, typer.Option("--tensors", help="List every tensor.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show what a checkpoint holds. No code from it runs."""
    from stagewise.cli.inspecting import describe

    with _command():
        typer.echo(describe(source, key, every_tensor=tensors, as_json=as_json))


@app.command()
def diff(a: SourceArgument, b: SourceArgument, key_a: Key = None, key_b: Key = None) -> None:
    """Show how the weights of two checkpoints differ."""
    from stagewise.cli.comparing import compare

    with _command():
        for line in compare(a, b, key_a, key_b):
            typer.echo(line)


@app.command()
def convert(
    source: SourceArgument,
    out: Annotated[Path, typer.Argument(help="A .safetensors file, or a new folder.")],
    key: Key = None,
    dtype: Annotated[str | None, typer.Option(help="float16, bfloat16, float32 or float64.")] = None,
    submodule: Annotated[str | None, typer.Option(help="Write only this part of the model.")] = None,
    shard_mb: Annotated[float | None, typer.Option(min=0, help="Write shards of this size, with an index.")] = None,
) -> None:
    """Write any checkpoint's weights as safetensors."""
    from stagewise.weights import conversion

    with _command():
        count = conversion.convert(source, out, key=key, dtype=dtype, submodule=submodule, shard_mb=shard_mb)
        typer.echo(f"Wrote {count} tensors to {out}.")


@app.command("continue")
def continue_(
    checkpoint: SourceArgument,
    steps: Annotated[int | None, typer.Option(min=1, help="How many more steps.")] = None,
    epochs: Annotated[int | None, typer.Option(min=1, help="How many more epochs.")] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Such as data.size=32.")
    ] = None,
    configfile: Annotated[Path | None, typer.Option(help="The config, for a checkpoint that holds none.")] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The config to write.")] = Path("config/continue.yaml"),
) -> None:
    """Write a config that continues training from a checkpoint. Nothing is imported or run."""
    from stagewise.cli.continuing import set_up

    with _command():
        typer.echo(set_up(checkpoint, {"steps": steps, "epochs": epochs}, overrides or [], configfile, output))


@app.command()
def predict(
    model: Annotated[Path, typer.Argument(help="A stage's folder, or its model.safetensors or model.onnx.")],
    inputs: Annotated[Path, typer.Argument(metavar="INPUT", help="A CSV, Parquet, .npy or .safetensors file.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A CSV file. Default: the terminal.")] = None,
) -> None:
    """Predict with a stage's model, in the original labels and units."""
    with _command():
        if output and output.resolve() == inputs.resolve():
            raise StagewiseError(f"{output} is the input. Choose another name.")
        from stagewise.store.records import hash_seed_in

        if _is_own_process("predict"):
            hash_seeds.restart_with(hash_seed_in(model if model.is_dir() else model.parent))
        from stagewise.evaluation.predictions import predict_file, write_table
        from stagewise.store import atomic

        sys.path.insert(0, str(Path.cwd()))
        if output is None:
            write_table(predict_file(model, inputs), sys.stdout)
            return
        with atomic.replacing(output) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
            count = write_table(predict_file(model, inputs), file)
        typer.echo(f"Wrote {count} predictions to {output}.")


@app.command(cls=_WithLists)
def push(configfile: ConfigFile = None, config: Overrides = None) -> None:
    """Send the config's results and checkpoints to its remote. A run does that by itself."""
    from stagewise.cli import remote_commands

    with _command():
        typer.echo(remote_commands.push(configfile or [], config or []))


@app.command(cls=_WithLists)
def pull(names: Names = None, configfile: ConfigFile = None, config: Overrides = None) -> None:
    """Take results and checkpoints from the config's remote, and compute nothing. Needs only read access."""
    from stagewise.cli import remote_commands

    with _command():
        for line in remote_commands.pull(names or [], configfile or [], config or []):
            typer.echo(line)


@app.command()
def reproduce(
    result: Annotated[str, typer.Argument(help="A stage's or a task's folder, or <remote>/results/<name>/<stage>.")],
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="Where to write the project.")],
    run: Annotated[bool, typer.Option("--run", help="Run the result's code there, and compare the bits.")] = False,
) -> None:
    """Write a project with a result's config, code and package versions, and list the data that it needs."""
    from stagewise.cli import reproducing

    with _command():
        recipe, files = reproducing.recipe_for(result)
        for line in reproducing.write_project(recipe, files, directory):
            typer.echo(line)
        if not run:
            typer.echo(reproducing.how_to_run(result, directory))
            return
        lines, is_same = reproducing.run_and_compare(recipe, directory)
        typer.echo("\n".join(lines))
    raise typer.Exit(0 if is_same else 1)


@app.command()
def clean(
    delete: Annotated[bool, typer.Option("--delete", help="Remove what is listed.")] = False,
    remote: Annotated[bool, typer.Option("--remote", help="Clean the remote, and nothing here.")] = False,
) -> None:
    """List old results and resume checkpoints that are no longer needed, with their sizes."""
    from stagewise.cli.cleaning_up import clean_up

    with _command():
        for line in clean_up(delete=delete, on_remote=remote):
            typer.echo(line)
