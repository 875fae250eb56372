"""`stagewise reproduce`: writes the project of a result, and trains it to compare the bits."""

import glob
import json
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator
from contextlib import chdir
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

from stagewise import secret_values
from stagewise.cli.projects import workflow_files
from stagewise.config.load import DEFAULT_FILE, load_config
from stagewise.config.remote_address import is_bucket, problem_with
from stagewise.errors import StagewiseError, printable, some_of
from stagewise.plan.tasks import FILES
from stagewise.provenance.data_files import CACHED, MISSING, DataFiles, OwnFiles, path_of
from stagewise.provenance.edits import CurrentData, edits_of_data
from stagewise.recipes.recipe_files import DESCRIPTION, MAX_BYTES, Recipe, unpacked
from stagewise.recipes.writing import RecipeWriter
from stagewise.remote.catalog import MANIFESTS, NAMES, Catalog
from stagewise.remote.connection import Remote
from stagewise.remote.file_transfers import download
from stagewise.remote.manifests import FOLDER_NAME, is_inner_path
from stagewise.runtime import hash_seeds
from stagewise.store import atomic
from stagewise.store.folders import RECIPE, Store, result_folders
from stagewise.store.records import record_in
from stagewise.workflow.planning import outlook_for, read_plan

_REQUIREMENTS = "requirements.txt"
_MOST_LISTED = 50


def recipe_for(result: str) -> tuple[Recipe, dict[str, bytes]]:
    """`result` is a stage's or a task's folder, its recipe.zip, or <remote>/results/<run>/<name>."""
    path = Path(result).expanduser()
    is_on_remote = is_bucket(result) or (
        f"/{NAMES}/" in result and (Path(result.rpartition(f"/{NAMES}/")[0]).expanduser() / MANIFESTS).is_dir()
    )
    return unpacked(_from_remote(result.rstrip("/")) if is_on_remote else _from_disk(path), result)


def _from_disk(path: Path) -> bytes:
    if not path.exists():
        raise StagewiseError(f"There is no {path}. Name a result, such as results/<name>/<stage>.")
    real = path.resolve()
    is_of_task = real.is_dir() and (real.parent / FILES).is_symlink() and (real.parent / FILES).resolve() == real
    folder = real.parent if is_of_task or real.is_file() else real
    file = real if real.is_file() and real.suffix == ".zip" else folder / RECIPE
    if file.exists():
        if file.stat().st_size > MAX_BYTES:
            raise StagewiseError(f"{file} exceeds the limit of {MAX_BYTES // 10**6} MB.")
        return file.read_bytes()
    if record_in(folder).state != "done":
        raise StagewiseError(f"{path} is no finished stage or task.")
    if (Store().folder(folder.name).placeholder_mark).exists():
        raise StagewiseError(f"The files of {path} are on the remote. Name it there, or run: stagewise pull")
    if DEFAULT_FILE.exists():  # a result of an earlier release
        outlook = outlook_for(Store(), load_config())
        for found in outlook.as_kept.results:
            if Store().folder(found.fingerprint).path.resolve() == folder and not getattr(found, "whole_stage", None):
                return RecipeWriter(Store(), outlook.as_kept, outlook.current_inputs.sources).recipe_of(found)
    raise StagewiseError(
        f"{path} has no {RECIPE}. For a step such as base@4000, name its stage. For a result of an earlier release, "
        "run snakemake with its config once, which writes the recipe and trains nothing."
    )


def _from_remote(result: str) -> bytes:
    address, _, name = result.rpartition(f"/{NAMES}/")
    if not address or problem_with(address) or not is_inner_path(name):
        raise StagewiseError(f"{result} is no result on a remote. Write s3://bucket/prefix/{NAMES}/<name>/<stage>.")
    above, _, wanted = name.rpartition("/")
    name, wanted = (above, wanted) if re.fullmatch(FOLDER_NAME, wanted) else (name, "")
    if "@" in name.rpartition("/")[2]:
        raise StagewiseError(f"{name} is a step of a stage. Name that stage, or one that starts from the step.")
    with TemporaryDirectory() as scratch:
        remote = Remote(Store(Path(scratch)), address if is_bucket(address) else str(Path(address).expanduser()))
        remote.connect(writes=False)
        catalog = Catalog(remote)
        entries = [one for one in catalog.names(name) if one.name == name and wanted in ("", one.folder)]
        for entry in entries:
            found = [one for one in catalog.manifests(entry.family).values() if one.folder == entry.folder]
            found = [one for one in found if RECIPE in one.files and one.files[RECIPE].size <= MAX_BYTES]
            if found:
                if others := {one.folder for one in entries} - {entry.folder}:
                    print(f"This is {entry.folder}, which was used last. For another, add /{some_of(sorted(others))}.")
                manifest = max(found, key=lambda one: (one.store_id == entry.store_id, one.sent_at))
                download(remote, name, Path(scratch), {RECIPE: manifest.files[RECIPE]})
                return Path(scratch, RECIPE).read_bytes()
        known = sorted({entry.name for entry in catalog.names(name.partition("/")[0]) or catalog.names()})
    raise StagewiseError(f"{address} has no finished result {name}. Its names are: {some_of(known, 20) or 'none'}.")


def write_project(recipe: Recipe, files: dict[str, bytes], directory: Path) -> Iterator[str]:
    """Write the project, unless the folder holds it already. Yield what the user needs to know. Nothing is run."""
    own = {name: text.encode() for name, text in workflow_files().items()}
    own[_REQUIREMENTS] = _requirements(recipe).encode()
    pinned = [pin.get("files") for pin in recipe.pins.values()]
    names = [
        *files,
        *(name for listed in pinned for name in (listed if isinstance(listed, list) and listed else [None])),
    ]
    if wrong := [
        name for name in names if not is_inner_path(name) or str(name).startswith((".git/", "results/_store/"))
    ]:
        raise StagewiseError(f"The recipe names {wrong[0]!r}, which is outside its project. Nothing was written.")
    description = directory / DESCRIPTION
    if description.is_file() and description.read_bytes() == files[DESCRIPTION]:
        yield f"{directory} holds the project of {recipe.result} already."
    elif directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise StagewiseError(f"{directory} is not empty. Nothing was written; choose another folder.")
    else:
        with atomic.writing(directory):
            for address, pin in recipe.pins.items():
                atomic.write_text(Store(directory / Store().root).source(address).pin_file, json.dumps(pin, indent=2))
            for name, text in sorted({**files, **own}.items(), key=lambda item: item[0] == DESCRIPTION):
                (directory / name).parent.mkdir(parents=True, exist_ok=True)
                (directory / name).write_bytes(text)
                if text.startswith(b"#!") or name.endswith(".sh"):
                    (directory / name).chmod(0o755)
        yield f"Wrote the project of {recipe.result} to {directory}: its config, its code and {_REQUIREMENTS}."
    for line in _notes(recipe, files[str(DEFAULT_FILE)].decode(errors="replace") if str(DEFAULT_FILE) in files else ""):
        yield printable(line)


def _requirements(recipe: Recipe) -> str:
    """Stagewise and Python are only named, as neither is installed from a package index."""
    packages = {name: version.partition("+")[0] for name, version in recipe.packages.items()}
    lines = [f"# {name} {packages.pop(name)}" for name in ("python", "stagewise") if name in packages]
    return "".join(f"{line}\n" for line in (*lines, *(f"{name}=={version}" for name, version in packages.items())))


def _data_names(recipe: Recipe) -> list[str]:
    read = (name for one in recipe.data for name, digest in one.data.items() if digest != MISSING)
    return list(dict.fromkeys([*(path_of(name) for name in read if not name.startswith(CACHED)), *recipe.other_inputs]))


def _notes(recipe: Recipe, config: str) -> Iterator[str]:
    data = [name for name in _data_names(recipe) if name != "."]
    yield "It needs this data, at these paths:" if data else "It has recorded no data files."
    yield from (f"  {name}" for name in data[:_MOST_LISTED])
    if len(data) > _MOST_LISTED:
        yield f"  and {len(data) - _MOST_LISTED} more, which {DESCRIPTION} lists"
    if recipe.shell_tasks:
        yield f"Read the shell commands of {some_of(recipe.shell_tasks)} for further files, which are not recorded."
    for address, pin in recipe.pins.items():
        yield f"It downloads {pin.get('source', address)}, at {pin.get('commit') or pin.get('sha256')}."
    if secrets := sorted({match["name"] for match in secret_values.REFERENCE.finditer(config)}):
        yield f"It reads these variables: {', '.join(secrets)}."
    if recipe.hardware:
        yield f"It was made with: {', '.join(f'{name} {value}' for name, value in recipe.hardware.items())}."
    if differences := list(_package_differences(recipe)):
        yield f"The bits may differ, as other packages are installed here: {some_of(differences)}."
    yield from (f"The bits may differ, as {caveat}" for caveat in recipe.caveats)


def _package_differences(recipe: Recipe) -> Iterator[str]:
    for name, version in recipe.packages.items():
        try:
            here = sys.version.split()[0] if name == "python" else metadata.version(name)
        except metadata.PackageNotFoundError:
            continue  # a library may have imported it only because it was there
        if here != version:
            yield f"{name} {here} for {version}"


def how_to_run(result: str, directory: Path) -> str:
    command = shlex.join(["stagewise", "reproduce", secret_values.public_urls(result), str(directory), "--run"])
    return f"Nothing was run. If you trust its code, this trains it and compares the bits:\n\n  {command}"


def run_and_compare(recipe: Recipe, directory: Path) -> tuple[list[str], bool]:
    """Compute the result in the project. Return a line for each stage and task, and whether all bits are the same."""
    with chdir(directory):
        missing = [name for name in _data_names(recipe) if not _exists(name)]
        _refuse_other_data(recipe, directory)
        rule = f"{'task' if recipe.is_task else 'train'}_{recipe.result}"
        command = [sys.executable, "-P", "-m", "snakemake", rule, "--cores", str(recipe.cores)]
        if subprocess.run(command, env={**os.environ, hash_seeds.VARIABLE: recipe.hash_seed}).returncode:
            cause = f" It lacks {some_of(missing)}. Put that there, and run the same command again." if missing else ""
            raise StagewiseError(f"The run in {directory} has failed, so nothing was compared.{cause}")
        found = {one.name: Store().folder(one.fingerprint).record().weights for one in read_plan(Store()).results}
    width = max(map(len, recipe.digests), default=0)
    same = {name: found.get(name) == digest for name, digest in recipe.digests.items()}
    lines = [f"{name:{width}}  {'the same bits' if is_same else 'DIFFERENT'}" for name, is_same in same.items()]
    is_exact = same.get(recipe.result, False) and all(same.values())
    return [*lines, *([f"The project lacks {some_of(missing)}."] if missing and not is_exact else ())], is_exact


def _exists(name: str) -> bool:
    return Path(name).exists() or any(glob.iglob(name, recursive=True))  # noqa: PTH207 (it may be absolute)


def _refuse_other_data(recipe: Recipe, directory: Path) -> None:
    """Raise for data that is there but differs. What is absent may only have been named, as by a default argument."""
    current, problems = CurrentData(DataFiles(OwnFiles({}), result_folders(Store()))), []
    if any(folder.has_work() for folder in Store().all_folders()):  # the code may have added files of its own
        return
    for inputs in recipe.data:
        names = [name for name, digest in inputs.data.items() if digest != MISSING and not name.startswith(CACHED)]
        present = {name: inputs.data[name] for name in names if path_of(name) != "." and _exists(path_of(name))}
        recorded = inputs.model_copy(update={"data": present})
        problems += edits_of_data(recorded, current.version_of(recorded))
    if problems:
        raise StagewiseError(
            f"The data in {directory} is not the result's: {some_of(dict.fromkeys(problems))}. Put that there, and run "
            "the same command again. To train on other data, run snakemake there."
        )
