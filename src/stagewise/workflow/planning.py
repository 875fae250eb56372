"""Makes the plan for a config, taking stored results and local checkpoints into account."""

import functools
import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from stagewise import secret_values
from stagewise.config.load import Config, load_config
from stagewise.config.names import safe_name
from stagewise.config.schema.settings import Settings, TaskSettings
from stagewise.config.schema.value_types import Split
from stagewise.config.search import Draw
from stagewise.errors import StagewiseError, did_you_mean, some_of
from stagewise.jobs.kinds import KINDS, JobKind
from stagewise.plan.choices import Choice
from stagewise.plan.planner import make_plan
from stagewise.plan.planning_context import StoredStage
from stagewise.plan.stages import Plan, Stage
from stagewise.provenance.sources import Sources
from stagewise.store import atomic, invalidation
from stagewise.store.divergence import divergence_of
from stagewise.store.folders import Store
from stagewise.store.migrations import stored_secrets
from stagewise.store.outputs import is_damaged, made_from_of, output_record
from stagewise.store.source_archives import sources_for
from stagewise.store.validity import CurrentInputs, StoredVersion
from stagewise.store.versions import VersionChooser
from stagewise.weights.side_files import restore_side_files
from stagewise.workflow.outdated import RunOutlook

log = logging.getLogger(__name__)


def read_plan(store: Store, files: Sequence[Path] = (), overrides: Sequence[str] = ()) -> Plan:
    """Return the plan for the current config, code and data, with every stage of every variant."""
    return outlook_for(store, load_config(files, overrides).without_choices()).plan


def outlook_for(
    store: Store, config: Config, *, honours_redo: bool = True, sources: Sources | None = None
) -> RunOutlook:
    """`sources` is the code as a run has read it at its start; by default, that on the disk."""
    current_inputs = CurrentInputs(store, sources or sources_for(store, config.name))
    keeping = _Store(store, current_inputs, config.name, keeps_outdated=True, honours_redo=honours_redo)
    as_kept = make_plan(config, keeping)
    plan = (
        make_plan(config, _Store(store, current_inputs, config.name, keeps_outdated=False))
        if keeping.outdated
        else as_kept
    )
    return RunOutlook(store, current_inputs, plan, as_kept, keeping.outdated, config.ask_after_minutes)


class _Store(VersionChooser):
    """Answers the planner's queries about the store."""

    @property
    def path(self) -> Path:
        return self.store.path

    def versions_of(self, stage: Stage) -> dict[str, str]:
        versions = {}
        for owner in (stage, *map(stage.at_step, stage.needed_steps)) if self.is_stored(stage.fingerprint) else ():
            for spec, output in _recorded_outputs(self.store, owner):
                if spec.has_versions and (version := self.version_of(output)):
                    versions[f"{output.parents[2].name}/{output.name}"] = version
        return versions

    def evaluation_file(self, stage: Stage, split: Split) -> Path:
        return self.store.folder(stage.fingerprint).evaluation(stage, split)

    def validation_of(self, stage: Stage) -> Mapping[str, float | None] | None:
        if not self.is_stored(stage.fingerprint):
            return None
        folder, file = self.store.folder(stage.fingerprint), self.evaluation_file(stage, "validation")
        if not (file.exists() and folder.final_checkpoint()) or is_damaged(file):
            return None
        if folder.is_built_on_replaced() or self.store.has_replaced(made_from_of(file).results):
            return None
        metrics: dict[str, float | None] = json.loads(file.read_bytes())["metrics"]
        return metrics

    def divergence_of(self, stage: Stage) -> str | None:
        if not self.is_stored(stage.fingerprint):
            return None
        return divergence_of(self.store.folder(stage.fingerprint), stage, self.current_inputs)

    def draws_of(self, choice: Choice) -> list[Draw] | None:
        file = self.store.choice_file(choice)
        try:
            return list(json.loads(file.read_bytes())["draws"]) if file.exists() else None
        except (ValueError, KeyError, TypeError):
            raise StagewiseError(f"{file} is damaged. Remove it: the next run draws those trials again.") from None

    def stages(self) -> list[StoredStage]:
        return self._stages

    @functools.cached_property
    def _stages(self) -> list[StoredStage]:
        stages = []
        for folder in self.store.all_folders():
            record = folder.record()
            if record.lineage and (fingerprinted := folder.read_fingerprinted()):
                fingerprint, is_done = folder.fingerprint, record.state == "done"
                built_on = list(record.made_from.results)
                stages.append(
                    StoredStage(fingerprint, record.lineage, is_done, built_on, fingerprinted, record.former_digests)
                )
        return stages

    def former_digests(
        self, fingerprinted: Settings, settings: Settings, lineage_of: Callable[..., str]
    ) -> tuple[Settings, dict[str, str]]:
        if not secret_values.are_in_use():
            return fingerprinted, {}
        return stored_secrets.former_digests(fingerprinted, settings, lineage_of, self._stages)

    def task_fingerprint(self, parts: dict[str, Any], settings: TaskSettings) -> str:
        tasks = self._tasks if secret_values.are_in_use() else {}
        return stored_secrets.task_fingerprint(parts, settings.model_dump(), tasks)

    @functools.cached_property
    def _tasks(self) -> Mapping[str, object]:
        return {
            folder.fingerprint: folder.stored_settings() for folder in self.store.all_folders() if folder.record().task
        }

    def locate(self, source: str) -> str | tuple[Path, list[Path]]:
        from stagewise.weights.sources.locating import open_local, remote

        if where := remote(source):
            return str(where)
        checkpoint = open_local(source)
        return checkpoint.path, checkpoint.files


def _recorded_outputs(store: Store, stage: Stage) -> Iterator[tuple[JobKind[Stage], Path]]:
    folder = store.folder(stage.fingerprint)
    for spec in KINDS.values():
        for argument in spec.arguments(stage) if spec.scope else ():
            yield spec, spec.output(folder, stage, argument)


def align_results(store: Store, plan: Plan, current_inputs: CurrentInputs | None = None) -> None:
    """Before any job runs, move invalid results aside and restore deleted files that can be recovered."""
    invalidation.set_replaced_aside(store, plan)
    restore_side_files(store, plan)
    current_inputs = current_inputs or CurrentInputs(store, sources_for(store, plan.name))
    for stage in plan.trained:
        for spec, output in _recorded_outputs(store, stage):
            if output.exists() and (cause := _why_it_is_made_again(stage, spec, output, current_inputs)):
                log.info('%s of "%s" is made again: %s.', output.name, stage.key, cause)
                atomic.remove(output)
    invalidation.remove_stale_files(store, plan)


def _why_it_is_made_again(stage: Stage, spec: JobKind[Stage], output: Path, current_inputs: CurrentInputs) -> str:
    """Return why the output must be made again, or an empty string if it is valid."""
    if (
        spec.prepares_training and current_inputs.store.folder(stage.fingerprint).has_work()
    ):  # the stage has its own copy
        return ""
    if spec.prepares_training and output_record(output) is None:
        return "what it was fitted on is not recorded"
    if is_damaged(output):
        return "it, or a file that goes with it, is damaged or missing"
    return "" if spec.has_versions else "; ".join(current_inputs.outdating(StoredVersion.of_output(output)))


def named_stage(plan: Plan, name: str) -> Stage:
    """`name` is a stage's name, or in a sweep its folder, such as seed=0/base."""
    found = [stage for stage in plan.stages if stage.key == name]
    found = found or [stage for stage in plan.stages if stage.name == safe_name(name)]
    if len({stage.fingerprint for stage in found}) > 1:
        raise StagewiseError(f'"{name}" is in several variants. Name one: {some_of(stage.key for stage in found)}.')
    if found:
        return found[0]
    if any(task.name == safe_name(name) for task in plan.tasks):
        raise StagewiseError(f'"{name}" is a task. Run it with: snakemake --cores 1 task_{safe_name(name)}')
    if any(place.name == safe_name(name.rpartition("/")[2]) for place in plan.places):
        raise StagewiseError(f'"{name}" waits for a choice among the variants. Run snakemake until that is made.')
    keys = [stage.key for stage in plan.stages]
    raise StagewiseError(f'There is no stage "{name}".{did_you_mean(name, keys) or f" There are: {some_of(keys)}."}')
