"""Checks that `continue` of a stage's result has rebuilt the model that was trained, as `stagewise.load` does."""

from collections.abc import Callable

from stagewise.checkpoints.state_dicts import result_weights
from stagewise.data.seeds import generators_restored
from stagewise.errors import StagewiseError
from stagewise.store.folders import PROBE
from stagewise.training.model import probe
from stagewise.training.state.parts import StateContext


def check_of_continued_model(context: StateContext) -> Callable[[], None]:
    """Call this while the start point holds its checkpoint, and the result once all state is restored."""
    recorded, settings = _probe_to_answer(context), context.stage.settings
    if recorded is None:
        return lambda: None
    weights = result_weights(context.start_point.checkpoint) if context.start_point.saved.exports_ema else {}

    def check() -> None:
        with (
            generators_restored(),
            context.process_group.as_single_process(),
            probe.with_weights(context.module, weights),
        ):
            difference = probe.difference_from_training(context.module, recorded, settings.trainer)
        if difference:
            raise StagewiseError(
                f"{context.stage.where('continue')} names a stage whose model is not the one that the code builds now: "
                f"on samples that its training recorded, {difference}. Undo the change to the code; or, to go on with "
                "other code on purpose, write handoff: weights, or name the stage in `init`."
            )

    return check


def _probe_to_answer(context: StateContext) -> probe.Probe | None:
    """None where the config itself asks for another model, or the checkpoint is no result."""
    start, settings = context.start_point, context.stage.settings
    if not settings.continues or start.kind != "full" or start.path is None:
        return None
    is_same_precision = start.saved.config["trainer"].get("precision") == settings.trainer.precision
    is_other_model = start.changes("model", "adapter", "blocks") or settings.init or settings.zero
    if is_other_model or not is_same_precision or settings.is_sharded:
        return None
    for folder in start.path.resolve().parents[:2]:  # its second name lies in checkpoints/
        if (recorded := probe.Probe.load(folder / PROBE)) and recorded.step == start.step:
            return recorded
    return None
