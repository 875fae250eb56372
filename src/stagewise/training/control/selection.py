"""Scores each validation, knows the best, and asks the monitors whether the stage goes on."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from stagewise.config.instantiate import build_callable
from stagewise.config.schema.settings import Settings
from stagewise.errors import StagewiseError, did_you_mean
from stagewise.training.control.monitors import History, ValidationResult
from stagewise.training.parallel.process_group import ProcessGroup

_PREFIXES = ("val_", "val/", "validation/", "validation_")


class Selection(Callback):
    """A callback only to see the training loss."""

    def __init__(self, settings: Settings, process_group: ProcessGroup, saved: Mapping[str, Any]) -> None:
        self.settings, self.process_group = settings, process_group
        self.monitors = [build_callable(spec) for spec in settings.monitors]
        self.validations = [ValidationResult(**entry) for entry in saved.get("validations", ())]
        self.ended_by: str | None = saved.get("ended_by")
        self.extended_to: int | None = saved.get("extended_to")
        self.seconds: float = saved.get("seconds", 0)  # of training
        totals = saved.get("loss_totals") or [0.0]
        self.loss_total: Any = (
            totals[process_group.rank] if len(totals) == process_group.size else sum(totals) / len(totals)
        )
        self.loss_steps: int = saved.get("loss_steps", 0)

    def dump(self) -> dict[str, Any]:
        return {
            "validations": [dataclasses.asdict(validation) for validation in self.validations],
            "ended_by": self.ended_by,
            "extended_to": self.extended_to,
            "seconds": self.seconds,
            "loss_totals": self.process_group.gather(float(self.loss_total)),
            "loss_steps": self.loss_steps,
        }

    @property
    def is_needed(self) -> bool:
        return bool(self.settings.selects or self.settings.checkpoint.keep_best)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, Tensor):  # Lightning has divided it by the accumulation
            self.loss_total = self.loss_total + loss.detach().double().mean()
            self.loss_steps += not trainer.fit_loop._should_accumulate()

    def note(self, step: int, logged: Mapping[str, Tensor]) -> None:
        shares = self.process_group.gather(
            ({name: float(value) for name, value in logged.items()}, float(self.loss_total))
        )
        metrics = shares[0][0]
        loss = sum(total for _, total in shares) / len(shares) / self.loss_steps if self.loss_steps else None
        self.loss_total, self.loss_steps = 0.0, 0
        terms = {name: term.signed_weight for name, term in sorted(self.settings.score.items())} or {"loss": -1.0}
        found = {name: self._logged_as(name, metrics) for name in terms}
        if all(found.values()):
            score = sum(weight * metrics[str(found[name])] for name, weight in terms.items())
            kept = {name: value for name, value in metrics.items() if name.startswith("val") or name in found.values()}
            self.validations.append(ValidationResult(step, -math.inf if math.isnan(score) else score, kept, loss))

    def _logged_as(self, name: str, metrics: Mapping[str, float]) -> str | None:
        names = [prefix + name for prefix in _PREFIXES] + [name] * bool(self.settings.score)
        found = next((name for name in names if name in metrics), None)
        if found is None and (self.is_needed or self.settings.score):
            hint = did_you_mean(names[0], metrics) or f" There are: {', '.join(metrics)}."
            raise StagewiseError(f'The score needs "{name}", which validation does not log.{hint} Set `score`.')
        return found

    def ranked(self, after: int = -1) -> list[ValidationResult]:
        """The best first, and of equals the earliest."""
        return sorted((entry for entry in self.validations if entry.step > after), key=lambda entry: -entry.score)

    def steps_to_keep(self, start: int) -> list[int]:
        count = max(self.settings.checkpoint.keep_best, self.settings.select == "best")
        return [entry.step for entry in self.ranked(start)[:count]] if count else []

    def consult(self, step: int, start: int, at_end: bool) -> None:
        """Sets `ended_by` or `extended_to`. A reason to end wins."""
        if not self.monitors:
            return
        history = History(tuple(self.validations), step - start, at_end)
        answers = [monitor(history) for monitor in self.monitors]
        if wrong := [answer for answer in answers if not (answer is None or type(answer) in (str, int))]:
            raise StagewiseError(f"A monitor returned {wrong[0]!r}. It must be a reason to end, steps to add, or None.")
        reasons = [answer for answer in answers if isinstance(answer, str) and answer]
        added = max((answer for answer in answers if isinstance(answer, int)), default=0)
        if reasons and history.steps >= self.settings.stopping.min_steps:
            self.ended_by = reasons[0]
        elif at_end and added > 0 and not self.settings.debug:
            self.extended_to = step + added
