"""Gives a task its fingerprint, and the folders of the results that it names."""

from pathlib import Path
from typing import Any

from stagewise.config.composing.run_values import with_placeholders, with_run_values
from stagewise.config.result_references import OUT_MARKER, Reference, with_folders
from stagewise.config.schema.settings import TaskSettings
from stagewise.config.schema.value_types import EVALUATED
from stagewise.config.stage_configs import EVALUATION
from stagewise.config.task_configs import TaskConfig
from stagewise.nested import tree_map
from stagewise.plan.fingerprints import digest
from stagewise.plan.planning_context import FolderRequest, PlannedResults, places_in
from stagewise.plan.results import key_of
from stagewise.plan.stage_planning import StagePlanner
from stagewise.plan.stages import Stage
from stagewise.plan.tasks import OUT, Task

_EXPORTED = ("export", "model.onnx", "predictions-")


def plan_task(
    config: TaskConfig, planned: PlannedResults, planner: StagePlanner, position: int, *, debug: bool
) -> Task:
    context, settings = planner.context, config.settings
    conditions = context.track_condition(settings.track, config.tree)
    stages = {
        use.reference: planner.with_evaluations(use.reference.name, planned)
        for use in config.uses
        if use.reference.name in planned.stage_configs
    }
    # A stage's fingerprint covers its weights. Its evaluations and exports also have settings of their own.
    named_files = {
        digest([planned.folder(use.reference), use.file]): identity
        for use in config.uses
        if use.reference in stages and (identity := _file_identity(stages[use.reference], use.reference, use.file))
    }
    parts = {
        "task": with_placeholders(with_folders(settings.run or config.command, planned.folder)),
        "version": settings.version,
        "track": context.tracked(settings.track, config.tree),
        "files": named_files,
    }
    for reference in dict.fromkeys(use.reference for use in config.uses if use.reference in stages and not use.file):
        for file in _derived_files(stages[reference]):  # the task's record keeps only those that it read
            conditions[f"{digest(planned.folder(reference))}/{file}"] = _file_identity(
                stages[reference], reference, file
            )
    key = key_of(planned.values, config.name)
    declared = context.stored.task_fingerprint({name: part for name, part in parts.items() if part}, settings)
    request = FolderRequest(declared, conditions, key, writer=config.name)
    fingerprint = context.stored.folder_for(request)
    out = str((context.store_path / fingerprint / OUT).absolute())

    def absolute_folder(reference: Reference) -> str:  # a command may change its directory
        return str(Path(str(planned.folder(reference))).absolute())

    def filled(value: Any) -> Any:
        value = with_run_values(with_folders(value, absolute_folder), out)
        return tree_map(lambda text: text.replace(OUT_MARKER, out) if isinstance(text, str) else text, value)

    return Task(
        name=config.name,
        values=planned.values,
        fingerprint=fingerprint,
        declared=request.fingerprint,
        position=position,
        after=planned.keys(config.references),
        conditions=conditions,
        places=places_in(config.tree),
        settings=TaskSettings.model_validate(filled(settings.model_dump())),
        command=filled(config.command),
        uses=planned.used(config.uses),
        debug=debug,
    )


def identities_of_files(stage: Stage) -> list[str]:
    """Return digests of what determines the evaluations and exports in the stage's folder."""
    return [_file_identity(stage, Reference(stage.name), file) for file in _derived_files(stage)]


def _derived_files(stage: Stage) -> list[str]:
    """List the stage's files that a task can rely on. Evaluations that use other results may run after the task."""
    requests = stage.evaluation_requests.values()
    further = [request.file_name for request in requests if EVALUATION + request.name not in stage.uses]
    predictions = [f"predictions-{split}.csv" for split in stage.settings.export.predictions]
    return [*(f"{split}.json" for split in EVALUATED), *further, *predictions, "model.onnx"]


def _file_identity(stage: Stage, reference: Reference, file: str) -> str:
    """Return a digest of what determines a file in the stage's folder besides training; empty if nothing does."""
    owner = stage.fingerprint if reference.step is None else stage.needed_steps[reference.step].fingerprint
    for split in EVALUATED:
        if file == f"{split}.json":
            return stage.evaluation(split) + stage.version_of(file, owner)
    for request in stage.evaluation_requests.values():
        if file == request.file_name:
            return stage.further_evaluation(request.name) + stage.version_of(file, stage.evaluated_fingerprint(request))
    if file.startswith(_EXPORTED):
        export = stage.settings.export.model_dump(exclude={"publish", "private"}, exclude_defaults=True)
        splits = [stage.fingerprinted.split(split) for split in stage.settings.export.predictions]
        return digest([export, *splits]) + stage.version_of(file, owner)
    return ""
