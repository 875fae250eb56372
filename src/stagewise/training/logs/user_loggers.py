"""The user's loggers, to which a curriculum is one run across its stages and restarts."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger

from stagewise.config.instantiate import build
from stagewise.config.schema.sections import BUILT_IN_LOGGERS
from stagewise.config.tree import TARGET
from stagewise.errors import ConfigError
from stagewise.launch.signals import Interrupted
from stagewise.plan.stages import Stage
from stagewise.store import atomic
from stagewise.store.folders import StageFolder
from stagewise.store.links import logger_folder
from stagewise.store.metrics_table import read_rows


def sent_until(stage: Stage) -> int:
    """The step up to which the run's loggers are known to have all rows."""
    file = logger_folder(stage) / "sent"
    return int(file.read_text()) if file.exists() else 0


def build_loggers(stage: Stage, first_step: int = 0, evaluation: str = "") -> list[Logger]:
    """An evaluation may run beside the next stage, so it does not write into W&B's run, but into one in its group."""
    folder, title = logger_folder(stage), "/".join(filter(None, [stage.run, stage.variant]))
    suffix = f"-{stage.name}-{evaluation}" if evaluation else ""
    own_arguments: dict[str, dict[str, Any]] = {
        BUILT_IN_LOGGERS["tensorboard"]: {
            "name": "tensorboard",
            "version": suffix.lstrip("-"),
            "default_hp_metric": False,
            # What an earlier attempt logged from here on is dropped, as it is logged again.
            **({} if evaluation else {"purge_step": min(first_step, sent_until(stage)) + 1}),
        },
        BUILT_IN_LOGGERS["wandb"]: {
            "project": stage.run,
            "name": title + suffix,
            "group": title,
            "id": stage.curriculum + suffix[:40],
        },
    }
    loggers = []
    for index, spec in enumerate(stage.settings.loggers):
        folder.mkdir(parents=True, exist_ok=True)
        offered = (
            {"save_dir": str(folder), "version": stage.curriculum}
            if spec[TARGET] not in own_arguments
            else {"save_dir": str(folder)}
        )
        logger = build({**own_arguments.get(spec[TARGET], {}), **spec}, offered=offered)
        if not isinstance(logger, Logger):
            raise ConfigError(f"{stage.where('loggers', index)} is a {type(logger).__name__}, no Lightning logger.")
        loggers.append(logger)
    return loggers


class UserLoggers:
    def __init__(self, stage: Stage, loggers: Sequence[Logger]) -> None:
        self.stage, self.loggers = stage, loggers

    def begin(self, step: int, earlier: Sequence[bytes]) -> None:
        """Send the config, and the rows that the run lacks, such as those of a stage which another run trained."""
        if not self.loggers:
            return
        sent = sent_until(self.stage)
        for logger in self.loggers:
            logger.log_hyperparams({self.stage.name: self.stage.settings.plain()})
        tables = [*map(zlib.decompress, earlier), StageFolder(self.stage.fingerprint).metrics.read_bytes()]
        for table in tables if sent < step else ():
            for row in read_rows(table):
                if sent < int(row["step"]) <= step:
                    self.send(int(row.pop("step")), {name: float(value) for name, value in row.items()})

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
            atomic.write_text(logger_folder(self.stage) / "sent", str(step))


@contextmanager
def closing_loggers(loggers: Sequence[Logger]) -> Iterator[None]:
    """Tells them how the job ended, in the words that Lightning uses."""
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
            if isinstance(logger, WandbLogger) and logger._experiment is not None:
                logger._experiment.finish(exit_code=int(status == "failed"))
