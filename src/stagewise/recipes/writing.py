"""Writes recipe.zip into the folder of each finished stage and task."""

import functools
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

from stagewise.config.config_writing import yaml_text
from stagewise.config.load import DEFAULT_FILE
from stagewise.errors import some_of
from stagewise.jobs.kinds import pins_of
from stagewise.plan.job_scopes import main_scope, targets_in, task_scope
from stagewise.plan.stages import Plan, Stage
from stagewise.plan.tasks import Task
from stagewise.provenance.edits import edits_of_code, finder_for
from stagewise.provenance.made_from import Inputs, MadeFrom, Span
from stagewise.provenance.reachability import Module, imported_modules
from stagewise.provenance.scopes import Scope
from stagewise.provenance.sources import NOTEBOOK, Sources
from stagewise.recipes.configs import OUTPUTS, ConfigWriter, ResultGraph, threads_used
from stagewise.recipes.recipe_files import Recipe, packed
from stagewise.store import atomic
from stagewise.store.folders import RECIPE, Store
from stagewise.store.source_archives import read_archive

log = logging.getLogger(__name__)

_NOTEBOOK_MODULE = "notebook_definitions"


class RecipeWriter:
    """`sources` is the code that the plan was made for."""

    def __init__(self, store: Store, plan: Plan, sources: Sources) -> None:
        self.store = store
        self.plan = plan
        self.sources = sources

    @functools.cached_property
    def _graph(self) -> ResultGraph:
        return ResultGraph(self.plan)

    def write_all(self) -> None:
        for result in self.plan.results:
            self.write(result)

    def write(self, result: Stage | Task) -> None:
        """Do nothing if it is unfinished, has its recipe, or is a step such as `base@4000`."""
        folder = self.store.folder(result.fingerprint)
        if (folder.path / RECIPE).exists() or getattr(result, "whole_stage", None):
            return
        if folder.record().state == "done" and not folder.placeholder_mark.exists():
            try:
                data = self.recipe_of(result)
                with atomic.replacing(folder.path / RECIPE) as temporary:
                    temporary.write_bytes(data)
            except Exception as error:  # the result itself is sound, so the run goes on
                log.warning('The recipe of "%s" is not written: %s', result.key, error)

    def recipe_of(self, result: Stage | Task) -> bytes:
        results = self._graph.used_by(result)
        writer = ConfigWriter(self.store, results)
        used = self._graph.used_by(result, only_for_training=True)
        records = {writer.names[one.fingerprint]: self.store.folder(one.fingerprint).record() for one in used}
        spans = {name: record.made_from.spans[-1] for name, record in records.items() if record.made_from.spans}
        last = spans.get(writer.names[result.fingerprint], Span())
        files, edits = self._code(results, spans)
        config = yaml_text(writer.config(self.plan.name)).replace("__main__.", f"{_NOTEBOOK_MODULE}.")
        files[str(DEFAULT_FILE)] = config.encode()
        if any(getattr(one, "has_hydra_folder", False) for one in results):
            files[f"{OUTPUTS}/.gitkeep"] = b""
        stages = [one for one in used if isinstance(one, Stage)]
        inputs = [found.path for one in stages for found in one.files.values() if found.path and not found.is_result]
        inputs += writer.other_results
        untracked = {path for one in stages for path in main_scope(one).untracked_paths()}
        untracked -= set(Scope().untracked_paths())  # the secrets
        inputs += [path for path in sorted(untracked) if not Path(path).is_relative_to(self.store.root)]
        recipe = Recipe(
            result=writer.names[result.fingerprint],
            is_task=isinstance(result, Task),
            digests={name: record.weights for name, record in records.items() if record.weights},
            data=[
                Inputs(data=one.data, files=one.files, untracked=one.untracked) for one in spans.values() if one.data
            ],
            other_inputs=list(dict.fromkeys([*inputs, *(name for one in used for name in one.settings.track)])),
            shell_tasks=[writer.names[one.fingerprint] for one in used if isinstance(one, Task) and one.command],
            pins={address: pin for one in results for address, pin in pins_of(self.store, one).items()},
            packages={name: version for span in spans.values() for name, version in span.packages.items() if version},
            hardware=last.hardware,
            hash_seed=next((record.hash_seed for record in records.values() if record.hash_seed), "0"),
            cores=max(self._cores(one) for one in used),
            commit=last.commit,
            caveats=[*edits, *(one for name in records for one in _caveats(name, records[name].made_from, last))],
        )
        return packed(recipe, files)

    def _cores(self, result: Stage | Task) -> int:
        resources = result.settings.resources
        return (threads_used(self.store, result) or resources.threads or 1) * resources.world_size

    def _code(self, results: list[Stage | Task], spans: dict[str, Span]) -> tuple[dict[str, bytes], list[str]]:
        """Return the project's source files, and a caveat for each result that was made with other code."""
        modules = self._current_modules(results, spans)
        if caveats := self._edits(modules, spans):  # the user has kept a result
            stored = modules | self._stored_modules(spans)
            if len(fewer := self._edits(stored, spans)) <= len(caveats):
                modules, caveats = stored, fewer
        return {_path_in_project(module): module.source for module in modules.values()}, caveats

    def _stored_modules(self, spans: dict[str, Span]) -> dict[str, Module]:
        modules: dict[str, Module] = {}
        for span in spans.values():
            texts, files = self._read(span.code.archive), span.code.modules.items()
            modules |= {name: Module(name, file.path, texts[file.path]) for name, file in files if file.path in texts}
        return modules

    def _current_modules(self, results: list[Stage | Task], spans: dict[str, Span]) -> dict[str, Module]:
        targets = {target for one in results for target in targets_in(one.settings.model_dump(exclude={"loggers"}))}
        modules = imported_modules(self.sources.finder({}), targets)
        for task in (one for one in results if isinstance(one, Task)):
            reach = task_scope(task).reach(self.sources)
            modules |= {**reach.modules, **imported_modules(reach.find, reach.modules)}
        for span in spans.values():
            find = finder_for(span.code, self.sources, self._read)
            modules |= {name: module for name in span.code.modules if (module := find(name))}
            modules |= imported_modules(find, span.code.modules)
        return modules

    def _read(self, name: str | None) -> Mapping[str, bytes]:
        return read_archive(self.store, name)

    def _edits(self, modules: dict[str, Module], spans: dict[str, Span]) -> list[str]:
        sources = Sources({module.path: module.source for module in modules.values()})
        edits = {name: edits_of_code(span.code, sources, self._read) for name, span in spans.items()}
        return [f"{name} was made with other code: {some_of(found)}." for name, found in edits.items() if found]


def _path_in_project(module: Module) -> str:
    """A module from outside the project goes where an import of its name finds it."""
    if module.path == NOTEBOOK:
        return f"{_NOTEBOOK_MODULE}.py"
    path = PurePosixPath(module.path)
    if not path.is_absolute():
        return module.path
    if "/" in module.name:
        return path.name
    return module.name.replace(".", "/") + ("/__init__.py" if path.name == "__init__.py" else ".py")


def _caveats(name: str, made_from: MadeFrom, last: Span) -> Iterator[str]:
    for span in made_from.spans:
        if span.kept:
            yield f"{name} went on from step {span.from_step} after an edit: {some_of(span.kept)}."
    if changes := {
        change
        for span in made_from.spans
        for change in last.differences_from(span)
        if not change.startswith("processes ")
    }:
        yield f"{name} was made, at least in part, with other packages or hardware: {some_of(sorted(changes))}."
    for reason in (*made_from.inexact, *filter(None, [made_from.nondeterministic])):
        yield f"{name} is not exact: {reason}"
