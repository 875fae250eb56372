"""Records that a stage has diverged, so that a search ranks it last and does not train it again."""

from stagewise import secret_values
from stagewise.plan.job_scopes import training_scope
from stagewise.plan.stages import Stage
from stagewise.provenance.made_from import Span
from stagewise.store.folders import StageFolder
from stagewise.store.recording import start_recorder
from stagewise.store.records import Divergence
from stagewise.store.validity import CurrentInputs


def record_divergence(folder: StageFolder, stage: Stage) -> None:
    """Record the notice that a training process has left, if any. The job's journal must still be open."""
    if not folder.divergence_notice.exists():
        return
    recorder = start_recorder(folder.store, stage, folder.checkpoint, training_scope(stage))
    span = Span(**dict(recorder.inputs(is_last=True)))
    if not folder.has_work():  # so that a run with other code or data takes another folder
        folder.note(spans=[span])
    error = secret_values.hide(folder.divergence_notice.read_text(encoding="utf-8"))
    folder.update(diverged=Divergence(error=error, span=span, conditions=stage.conditions))
    folder.divergence_notice.unlink()


def divergence_of(folder: StageFolder, stage: Stage, current_inputs: CurrentInputs) -> str | None:
    """Return the error, if the stage has diverged with the current code, data and settings."""
    found = folder.record().diverged
    if found is None or found.conditions != stage.conditions or folder.is_built_on_replaced():
        return None
    return None if current_inputs.edits(found.span, stage.comparison) else found.error
