"""Checks a model that a stage has rebuilt: at a hand-off, for `continue`, or as a step such as `base@4000`."""

import dataclasses
from collections.abc import Callable

from stagewise.checkpoints.state_dicts import result_weights
from stagewise.errors import StagewiseError, some_of
from stagewise.store.folders import PROBE
from stagewise.store.validity import CurrentInputs
from stagewise.training.checks import probe
from stagewise.training.lightning.internals import overridden_anywhere
from stagewise.training.state.attempt_context import AttemptContext
from stagewise.user_state.tracker import is_mode


def check_of_rebuilt_model(context: AttemptContext) -> Callable[[], None]:
    """Return the check, to run once all is restored. All ranks call this, before the start point is released."""
    recorded = context.process_group.from_rank(0, lambda: _probe_to_compare(context))
    if recorded is None:
        return lambda: None
    start, settings = context.start_point, context.stage.settings
    has_separate_result = start.saved.exports_ema or "current_model_state" in start.checkpoint
    weights, unsaved = result_weights(start.checkpoint) if has_separate_result else {}, start.saved.unsaved_attributes

    def check() -> None:
        difference = None
        if settings.is_sharded or context.process_group.rank == 0:
            with context.process_group.as_single_process():
                difference = probe.difference_from_training(context.module, recorded, settings.trainer, weights)
        if difference := context.process_group.from_rank(0, lambda: difference):
            raise StagewiseError(_message(context, difference, unsaved))

    return check


def _message(context: AttemptContext, difference: str, unsaved: list[str]) -> str:
    stage, found = context.stage, f"on samples that its training recorded, {difference}."
    if stage.settings.continues:
        return (
            f"{stage.where('continue')} names a stage whose model is not the one that the code builds now: {found} "
            "Undo the change to the code; or, to continue with different code on purpose, write handoff: weights, or "
            "name the stage in `init`."
        )
    state = some_of(unsaved, 4) or "state within a library or outside the process"
    cause = f"It keeps state that no checkpoint holds: {state}. Keep that in numbers or tensors, and train again"
    if stage.stops_at is not None and context.start_point.is_resume:
        return f"The model of {stage.name} is not the one that was trained up to that step: {found} {cause}."
    return (
        f'The model that "{stage.name}" takes over is not the one that "{stage.parent_name}" trained: {found} '
        f"{cause}; or, to take only its weights, write handoff: weights."
    )


def _probe_to_compare(context: AttemptContext) -> probe.Probe | None:
    """Return the probe to compare with. None if the checkpoint is not a result, or the config changes the model."""
    start, stage = context.start_point, context.stage
    if start.path is None:
        return None
    if start.is_resume:
        return _probe_of_step(context) if start.step == stage.stops_at else None
    if start.kind != "full" or _may_differ(context):
        return None
    for folder in start.path.resolve().parents[:3]:  # the checkpoint's second name is in checkpoints/
        if (recorded := probe.Probe.load(folder / PROBE)) and recorded.step == start.checkpoint["global_step"]:
            return recorded
    return None


def _probe_of_step(context: AttemptContext) -> probe.Probe | None:
    """Return the probe with the whole stage's outputs at that step, if the step was a milestone or its end."""
    folder, step = context.folder, context.start_point.step
    recorded, answers = probe.Probe.load(folder.path / PROBE), probe.Probe.load(folder.probe_at(step))
    if recorded and answers:
        return dataclasses.replace(answers, calls=recorded.calls)
    return recorded if recorded and recorded.step == step else None


def _may_differ(context: AttemptContext) -> bool:
    """Whether the model may legitimately differ, because of the config or of code such as a start hook."""
    start, stage = context.start_point, context.stage
    is_other_precision = start.saved.config["trainer"].get("precision") != stage.settings.trainer.precision
    saved_weights = start.checkpoint["state_dict"]
    is_widened = any(  # a 16-bit weight is upcast once it is trained
        getattr(saved_weights.get(name), "dtype", weight.dtype) != weight.dtype
        for name, weight in context.module.named_parameters()
    )
    if is_other_precision or is_widened or start.changes("model", "adapter", "blocks") or context.initializes_weights:
        return True
    if stage.settings.continues:
        return False
    store, saved = context.folder.store, start.saved
    spans = store.folder(str(stage.parent)).made_from.spans
    is_edited = bool(spans and CurrentInputs.of_job(store, stage).code_edits(spans[-1].code))
    is_set_at_start = any(not is_mode(name) for attributes in saved.start_attributes.values() for name in attributes)
    is_set_up_differently = start.changes("data", "seed") and overridden_anywhere(context.trainer, "setup")
    has_other_counters = saved.length_was_read or start.step != start.checkpoint["global_step"]
    return is_edited or start.changes("callbacks") or is_set_at_start or is_set_up_differently or has_other_counters
