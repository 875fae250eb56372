"""The user's loggers. They see an unbranched sequence of stages as one run, across stages and restarts."""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger

from stagewise import secret_values
from stagewise.checkpoints.codec import encode_hyperparameters
from stagewise.config.instantiate import build
from stagewise.config.schema.sections import BUILT_IN_LOGGERS
from stagewise.config.tree import TARGET
from stagewise.errors import ConfigError
from stagewise.patches import of_lightning
from stagewise.plan.stages import Stage
from stagewise.store import atomic
from stagewise.store.folders import StageFolder, Store
from stagewise.store.links import logger_folder
from stagewise.store.metrics_table import read_rows
from stagewise.training.control.interruptions import Interrupted
from stagewise.training.lightning.internals import started_wandb_run
from stagewise.training.lightning.pytorch_lightning_classes import adopt, under_new_name


def _sent_until(store: Store, stage: Stage) -> int:
    """Return the step up to which the run's loggers are known to have all rows."""
    file = logger_folder(store, stage) / "sent"
    return int(file.read_text()) if file.exists() else 0


def _built_in_defaults(store: Store, stage: Stage, first_step: int, evaluation: str) -> dict[str, dict[str, Any]]:
    """Return the arguments, by target, that make TensorBoard and W&B show a sequence of stages as one run.

    An evaluation may run concurrently with the next stage, so it writes to a separate run in the same group.
    """
    group = f"{stage.run}/{stage.variant}" if stage.variant else stage.run
    title = f"{group}/{stage.branch}" if stage.branch else group
    suffix = f"-{stage.name}-{evaluation}" if evaluation else ""
    tensorboard: dict[str, Any] = {"name": "tensorboard", "version": suffix.lstrip("-"), "default_hp_metric": False}
    if not evaluation:  # what an earlier attempt logged from here on is dropped, as it is logged again
        tensorboard["purge_step"] = min(first_step, _sent_until(store, stage)) + 1
    wandb = {"project": stage.run, "name": title + suffix, "group": group, "id": stage.curriculum + suffix[:40]}
    return {BUILT_IN_LOGGERS["tensorboard"]: tensorboard, BUILT_IN_LOGGERS["wandb"]: wandb}


def build_loggers(store: Store, stage: Stage, first_step: int = 0, evaluation: str = "") -> list[Logger]:
    """Build the config's loggers: for training from `first_step`, or for the evaluation of a split."""
    folder, defaults = logger_folder(store, stage), _built_in_defaults(store, stage, first_step, evaluation)
    loggers = []
    for index, spec in enumerate(stage.settings.loggers):
        folder.mkdir(parents=True, exist_ok=True)
        target, offered = under_new_name(spec[TARGET]), {"save_dir": str(folder)}
        if target not in defaults:
            offered["version"] = stage.curriculum
        logger = adopt(build({**defaults.get(target, {}), **spec}, offered=offered))
        if evaluation and isinstance(logger, CSVLogger):  # which would erase the rows of training
            logger = adopt(build({**spec, "version": f"{logger.version}-{stage.name}-{evaluation}"}, offered=offered))
        if not isinstance(logger, Logger):
            raise ConfigError(f"{stage.where('loggers', index)} is a {type(logger).__name__}, not a Lightning logger.")
        if secret_values.are_in_use():
            of_lightning.wrap_log_hyperparams(logger, _log_without_secrets)
        loggers.append(logger)
    return loggers


def _log_without_secrets(log_hyperparams: Callable[..., None], params: Any, *args: Any, **kwargs: Any) -> None:
    """Log hyperparameters without secrets, as a module may log whatever its constructor was given."""
    plain, _ = encode_hyperparameters(params if isinstance(params, Mapping) else vars(params))
    log_hyperparams(plain, *args, **kwargs)


class UserLoggers:
    """Sends a stage's rows to the config's loggers, and records the last step that was sent."""

    def __init__(self, folder: StageFolder, stage: Stage, loggers: Sequence[Logger]) -> None:
        self.folder = folder
        self.stage = stage
        self.loggers = loggers

    def catch_up(self, step: int, earlier: Callable[[], list[bytes]]) -> None:
        """Send the config, and the rows that the run lacks, such as those of a stage which another run trained."""
        if not self.loggers:
            return
        for logger in self.loggers:
            logger.log_hyperparams({self.stage.name: self.stage.settings.plain()})
        sent = _sent_until(self.folder.store, self.stage)
        # A CSVLogger starts its file anew in each process.
        has_until = [(logger, 0 if isinstance(logger, CSVLogger) else sent) for logger in self.loggers]
        if all(last >= step for _, last in has_until):
            return
        for table in [*map(zlib.decompress, earlier()), self.folder.metrics.read_bytes()]:
            for row in read_rows(table):
                row_step = int(row.pop("step"))
                for logger, last in has_until:
                    if last < row_step <= step:
                        logger.log_metrics({name: float(value) for name, value in row.items()}, row_step)

    def send(self, step: int, row: Mapping[str, float]) -> None:
        for logger in self.loggers:
            logger.log_metrics(dict(row), step)

    def flush(self) -> None:
        for logger in self.loggers:
            logger.save()
            if isinstance(logger, TensorBoardLogger):
                logger.experiment.flush()

    def note_sent(self, step: int) -> None:
        if self.loggers:
            atomic.write_text(logger_folder(self.folder.store, self.stage) / "sent", str(step))


@contextmanager
def closing_loggers(loggers: Sequence[Logger]) -> Iterator[None]:
    """Context that, on exit, finalizes the loggers with the status that Lightning would use."""
    status = "failed"
    try:
        yield
        status = "success"
    except Interrupted:
        status = "finished"
        raise
    finally:
        for logger in loggers:
            logger.finalize(status)
            if (run := started_wandb_run(logger)) is not None:
                run.finish(exit_code=1 if status == "failed" else 0)
