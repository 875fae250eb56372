"""The table of job kinds. The graph, the rules, their resources and the links to their outputs all follow from it.

A new kind of rule takes one entry here, and the function that the entry names.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from stagewise.config.hub_repositories import repositories_in, tokenizer_repository
from stagewise.config.schema.settings import Resources
from stagewise.config.schema.value_types import SPLITS, Split, as_split
from stagewise.config.stage_configs import EVALUATION
from stagewise.plan.job_scopes import conversion_scope, evaluation_scope, fit_scope
from stagewise.plan.resources import (
    ResourceRequest,
    for_conversion,
    for_divided_evaluation,
    for_evaluation,
    for_task,
    for_training,
)
from stagewise.plan.stages import Stage
from stagewise.plan.tasks import Task
from stagewise.provenance.scopes import Scope
from stagewise.store.folders import StageFolder, Store
from stagewise.store.task_folders import TaskFolder, rule_output_of

Owner = TypeVar("Owner", Stage, Task)
"""What a job belongs to."""
Output = Callable[[StageFolder, Stage, str], Path]
"""Maps a stage's folder, the stage and a job's argument to the file that the job writes."""
Inputs = Callable[[StageFolder, Stage, str], list[Path]]
"""Maps a stage's folder, the stage and a job's argument to the files that the job reads."""

_CONVERSION_KEYS = ("dtype", "submodule", "shard_mb", "tokenizer")


def one_job_if(condition: Callable[[Owner], object]) -> Callable[[Owner], Sequence[str]]:
    """Return `arguments` for a kind with one job, without an argument, in each stage that meets the condition."""
    return lambda stage: [""] if condition(stage) else []


def outputs_of(*kinds: str) -> Inputs:
    """Return `inputs` that are the outputs of the same stage's jobs of these kinds, if it has any."""

    def inputs(folder: StageFolder, stage: Stage, _: str) -> list[Path]:
        specs = [KINDS[kind] for kind in kinds]
        return [spec.output(folder, stage, argument) for spec in specs for argument in spec.arguments(stage)]

    return inputs


@dataclass(frozen=True)
class JobKind(Generic[Owner]):
    """How one kind of job is planned and run. Its rules are named <kind>_<stage>."""

    summary: str  # the rules' docstring
    function: str  # "module:name"; it takes a JobContext or a TaskContext, and only the job imports it
    output: Callable[[StageFolder, Owner, str], Path]
    inputs: Callable[[StageFolder, Owner, str], list[Path]] = lambda folder, stage, argument: []
    arguments: Callable[[Owner], Sequence[str]] = lambda stage: [""]  # a stage has one job for each
    argument_names_rule: bool = False  # <kind>_<argument>_<stage>
    is_target: Callable[[Owner], bool] = lambda stage: True  # whether a plain run asks for the output
    only_for_finalists: Callable[[Owner, str], bool] = lambda stage, argument: False  # in a search
    resources: Callable[[Resources], ResourceRequest] | None = None  # None runs it on the submitting machine
    measures: Callable[[Stage, str], Split] | None = None  # the split; under fsdp, such a job has several processes
    retries: int | None = None  # None leaves it to the profile
    runs_user_code: bool = False  # and so needs the stage's hash seed
    makes_result: bool = False  # trains a stage or runs a task, and so owns the folder's lock and record
    prepares_training: bool = False
    holds_back_later_stages: bool = False
    writes_own_log: bool = False
    output_is_folder: bool = False
    # With a scope, its output gets a record of what it was made from, and of its files' checksums.
    scope: Callable[[Stage, str], Scope] | None = None
    has_versions: bool = False  # keeps an output per version of code and data, instead of replacing it
    side_files: Callable[[StageFolder], list[Path]] = lambda folder: []  # written next to its output
    linked_arguments: Sequence[str] = ()  # the outputs for these get a link in the stage's folder, under their name
    link_pattern: str | None = None  # if set, all outputs get a link, and stale links that match are removed
    report_label: str | None = None  # in `snakemake --report`

    @property
    def is_local(self) -> bool:
        return self.resources is None

    def is_divided(self, owner: Stage | Task, argument: str) -> bool:
        return isinstance(owner, Stage) and bool(
            self.measures and owner.settings.divides(self.measures(owner, argument))
        )

    def request(self, owner: Stage | Task, argument: str) -> ResourceRequest:
        resources = for_divided_evaluation if self.is_divided(owner, argument) else self.resources
        return resources(owner.settings.resources) if resources else ResourceRequest(threads=1, resources={})

    def gpus_for(self, owner: Stage | Task, argument: str) -> int:
        """How many of a machine's GPUs the job uses, if it runs outside a cluster."""
        stays_on_cpu = isinstance(owner, Stage) and not owner.settings.uses_gpus
        return 0 if stays_on_cpu else self.request(owner, argument).gpus


def _remote_sources(stage: Stage) -> list[str]:
    weights = [located.identity for located in stage.files.values() if located.path is None]
    return list(dict.fromkeys([*weights, *stage.repositories, *_tokenizer_repository(stage)]))


def _tokenizer_repository(stage: Stage) -> list[str]:
    tokenizer = stage.settings.export.tokenizer
    repository = tokenizer_repository(tokenizer) if tokenizer else None
    return [repository.address] if repository else []


def _fetched(folder: StageFolder, addresses: list[str]) -> list[Path]:
    return [folder.store.source(address).fetched for address in addresses]


def _used_results(folder: StageFolder, stage: Stage, *purposes: str) -> list[Path]:
    """Return the outputs that the stage references with `${result:...}` for these purposes."""
    outputs = [rule_output_of(folder.store, used) for purpose in purposes for used in stage.uses.get(purpose, ())]
    return list(dict.fromkeys(outputs))


def _inputs_of_fit(folder: StageFolder, stage: Stage, _: str) -> list[Path]:
    inputs = [*_used_results(folder, stage, "fit"), *_fetched(folder, stage.repositories)]
    located = stage.files.get(stage.settings.continues or "")
    if located and located.path is None:  # the checkpoint of `continue` may contain fitted blocks
        inputs.append(folder.store.source(located.identity).fetched)
    return inputs


def _inputs_of_training(folder: StageFolder, stage: Stage, _: str) -> list[Path]:
    checkpoints = [folder.store.folder(fingerprint).checkpoint for fingerprint in stage.starts_from]
    return [*checkpoints, *_used_results(folder, stage, "training")]


def _inputs_of_conversion(folder: StageFolder, stage: Stage, _: str) -> list[Path]:
    return [folder.checkpoint, *_fetched(folder, _tokenizer_repository(stage)), *_used_results(folder, stage, "export")]


def _model_and_split_inputs(split: str | None = None) -> Inputs:
    """Return `inputs` for a kind that rebuilds the model and reads `split`, or else the split in its argument."""

    def inputs(folder: StageFolder, stage: Stage, argument: str) -> list[Path]:
        used = _used_results(folder, stage, "training", "validation", split or argument)
        return [folder.model, *used, *_fetched(folder, stage.repositories)]

    return inputs


def _inputs_of_evaluation(folder: StageFolder, stage: Stage, label: str) -> list[Path]:
    request = stage.evaluation_requests[label]
    model = folder.store.folder(stage.evaluated_fingerprint(request)).model
    used = _used_results(folder, stage, "training", EVALUATION + request.name)
    return [model, *used, *_fetched(folder, stage.repositories)]


def _scope_of_evaluation(stage: Stage, label: str) -> Scope:
    name = stage.evaluation_requests[label].name
    return evaluation_scope(stage, stage.settings.evaluations[name].split, name=name)


def _is_final_evaluation(stage: Stage, label: str) -> bool:
    """Whether it is a test, or uses other results, which a dropped variant may lack."""
    name = stage.evaluation_requests[label].name
    return stage.settings.evaluations[name].split == "test" or EVALUATION + name in stage.uses


def _always(stage: Stage, argument: str) -> bool:
    return True


def _gate_file(folder: StageFolder, stage: Stage, argument: str) -> Path:
    validation = folder.evaluation(stage, "validation").parent.name
    return folder.output("gate", [validation, stage.settings.require], "gate.json")


def _predictions_file(folder: StageFolder, stage: Stage, split: str) -> Path:
    name = f"predictions-{split}.csv"
    return folder.output(
        f"predictions-{split}", stage.fingerprinted.split(as_split(split)), name, stage.version_of(name)
    )


def _by_export_settings(label: str, file_name: str, *keys: str) -> Output:
    """Return `output` for a file that depends on these keys of `export`."""

    def output(folder: StageFolder, stage: Stage, argument: str) -> Path:
        settings = stage.settings.export.model_dump(include=set(keys), exclude_defaults=True)
        return folder.output(label, settings, file_name, stage.version_of(file_name))

    return output


def _fetching(sources: Callable[[Owner], Sequence[str]]) -> JobKind[Owner]:
    return JobKind(
        summary="Download weights or a tokenizer, and pin them.",
        function="stagewise.weights.sources.fetching:fetch_source",
        output=lambda folder, owner, source: folder.store.source(source).fetched,
        arguments=sources,
        is_target=lambda owner: False,
        prepares_training=True,
    )


# A kind comes after those whose outputs it reads. Kinds' names are part of rules' names, and so are public.
KINDS: dict[str, JobKind[Stage]] = {
    "fetch": _fetching(_remote_sources),
    "fit": JobKind(
        summary="Fit the data blocks on the training split.",
        function="stagewise.jobs.fit:fit_blocks",
        scope=lambda stage, _: fit_scope(stage),
        output=lambda folder, stage, _: folder.store.fitted_file(str(stage.blocks)),
        inputs=_inputs_of_fit,
        arguments=one_job_if(lambda stage: stage.fits_blocks),
        is_target=lambda stage: False,
        resources=for_conversion,
        runs_user_code=True,
        prepares_training=True,
    ),
    "train": JobKind(
        summary="Train a stage, or resume it from its newest checkpoint.",
        function="stagewise.launch.training_job:run_training_job",
        output=lambda folder, stage, _: folder.checkpoint,
        inputs=_inputs_of_training,
        resources=for_training,
        makes_result=True,
        writes_own_log=True,
    ),
    "convert": JobKind(
        summary="Write a stage's weights as safetensors.",
        function="stagewise.evaluation.stage_exports:convert_stage",
        scope=lambda stage, _: conversion_scope(stage),
        side_files=lambda folder: [folder.hugging_face, folder.adapter],
        output=lambda folder, stage, _: folder.model,
        inputs=_inputs_of_conversion,
        is_target=lambda stage: stage.stops_at is None,
        resources=for_conversion,
        runs_user_code=True,
    ),
    "validate": JobKind(
        summary="Measure a stage's weights on the whole validation split.",
        function="stagewise.evaluation.measuring:measure_validation",
        scope=lambda stage, _: evaluation_scope(stage, "validation"),
        measures=lambda stage, _: "validation",
        has_versions=True,
        output=lambda folder, stage, _: folder.evaluation(stage, "validation"),
        inputs=_model_and_split_inputs("validation"),
        is_target=lambda stage: stage.stops_at is None and stage.settings.has_split("validation"),
        resources=for_evaluation,
        runs_user_code=True,
        linked_arguments=[""],
        report_label="validation",
    ),
    "gate": JobKind(
        summary="Block later stages unless validation meets `require`.",
        function="stagewise.jobs.gate:check_gate",
        output=_gate_file,
        only_for_finalists=_always,
        inputs=outputs_of("validate"),
        arguments=one_job_if(lambda stage: stage.settings.require),
        retries=0,
        holds_back_later_stages=True,
    ),
    "test": JobKind(
        summary="Measure a stage's weights on the whole test split.",
        function="stagewise.evaluation.measuring:measure_test",
        scope=lambda stage, _: evaluation_scope(stage, "test"),
        measures=lambda stage, _: "test",
        has_versions=True,
        output=lambda folder, stage, _: folder.evaluation(stage, "test"),
        inputs=_model_and_split_inputs("test"),
        is_target=lambda stage: stage.last and stage.settings.has_split("test"),
        only_for_finalists=_always,
        resources=for_evaluation,
        runs_user_code=True,
        linked_arguments=[""],
        report_label="test",
    ),
    "evaluate": JobKind(
        summary="Measure a stage's weights for an entry of `evaluations`.",
        function="stagewise.evaluation.measuring:measure_further",
        scope=_scope_of_evaluation,
        measures=lambda stage, label: stage.settings.evaluations[stage.evaluation_requests[label].name].split,
        has_versions=True,
        output=lambda folder, stage, label: folder.further_evaluation(stage, stage.evaluation_requests[label]),
        inputs=_inputs_of_evaluation,
        arguments=lambda stage: list(stage.evaluation_requests),
        only_for_finalists=_is_final_evaluation,
        argument_names_rule=True,
        resources=for_evaluation,
        runs_user_code=True,
        link_pattern=f"{EVALUATION}*.json",
    ),
    "export": JobKind(
        summary="Export the weights in a different dtype, in shards, or for one submodule.",
        function="stagewise.evaluation.stage_exports:export_stage",
        scope=lambda stage, _: conversion_scope(stage),
        output=_by_export_settings("export", "export", *_CONVERSION_KEYS),
        inputs=_inputs_of_conversion,
        arguments=one_job_if(lambda stage: stage.settings.export.converts),
        only_for_finalists=_always,
        resources=for_conversion,
        runs_user_code=True,
        output_is_folder=True,
        linked_arguments=[""],
    ),
    "onnx": JobKind(
        summary="Export to ONNX, and check onnxruntime's output against PyTorch's.",
        function="stagewise.evaluation.onnx_export:export_onnx",
        scope=lambda stage, _: evaluation_scope(stage, "test", predicts=True),
        has_versions=True,
        output=_by_export_settings("onnx", "model.onnx", "optimize", "opset"),
        inputs=_model_and_split_inputs("test"),
        arguments=one_job_if(lambda stage: stage.settings.export.onnx),
        only_for_finalists=_always,
        resources=for_conversion,
        runs_user_code=True,
        linked_arguments=[""],
    ),
    "predict": JobKind(
        summary="Write the model's predictions for a split.",
        function="stagewise.evaluation.predictions:predict_split",
        scope=lambda stage, split: evaluation_scope(stage, as_split(split), predicts=True),
        has_versions=True,
        output=_predictions_file,
        inputs=_model_and_split_inputs(),
        arguments=lambda stage: stage.settings.export.predictions,
        only_for_finalists=_always,
        argument_names_rule=True,
        resources=for_evaluation,
        runs_user_code=True,
        linked_arguments=SPLITS,
    ),
    "publish": JobKind(
        summary="Upload the model to the Hugging Face Hub. It runs only when it is named.",
        function="stagewise.jobs.publish:publish_stage",
        output=_by_export_settings("publish", "publish.json", "publish", *_CONVERSION_KEYS),
        inputs=outputs_of("convert", "export", "gate"),
        arguments=one_job_if(lambda stage: stage.settings.export.publish and stage.reaches_end and not stage.diverged),
        is_target=lambda stage: False,
    ),
}


def _repositories_of_task(task: Task) -> list[str]:
    return list(dict.fromkeys(repository.address for repository in repositories_in(task.settings.run)))


TASK_KINDS: dict[str, JobKind[Task]] = {
    "fetch": _fetching(_repositories_of_task),
    "task": JobKind(
        summary="Run a function or a command of the config's `tasks`.",
        function="stagewise.jobs.task:run_task",
        output=lambda folder, task, _: TaskFolder(folder).marker,
        inputs=lambda folder, task, _: list(dict.fromkeys(rule_output_of(folder.store, used) for used in task.uses)),
        resources=for_task,
        runs_user_code=True,
        makes_result=True,
    ),
    "gate": JobKind(
        summary="Block whatever depends on a task unless its metrics meet `require`.",
        function="stagewise.jobs.gate:check_task_gate",
        output=lambda folder, task, _: folder.output("gate", [task.settings.require, task.debug], "gate.json"),
        inputs=lambda folder, task, _: [TaskFolder(folder).marker],
        arguments=one_job_if(lambda task: task.settings.require),
        retries=0,
        holds_back_later_stages=True,
    ),
}

WHOLE_RUN = {
    "check": "stagewise.jobs.check:check_plan",
    "choose": "stagewise.jobs.choosing:make_choice",
    "report": "stagewise.report.page:write_report",
}
"""The jobs that belong to no stage or task. Each function takes the store and the plan, and a choice its rule too."""


def kinds_of(owner: Stage | Task) -> Mapping[str, JobKind[Any]]:
    return TASK_KINDS if isinstance(owner, Task) else KINDS


def addresses_of(owner: Stage | Task) -> list[str]:
    """The downloads that the stage or task uses."""
    return list(kinds_of(owner)["fetch"].arguments(owner))


def pins_of(store: Store, owner: Stage | Task) -> dict[str, dict[str, Any]]:
    return {address: pin for address in addresses_of(owner) if (pin := store.source(address).pin())}
