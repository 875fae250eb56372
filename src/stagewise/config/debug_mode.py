"""Debug mode: the same stages, in a few steps each."""

from stagewise.config.schema.settings import Checkpoint, Settings

STEPS = 3
BATCHES = 2


def with_debug_settings(settings: Settings) -> Settings:
    validation = settings.validation
    if validation.during_training or settings.selects or settings.checkpoint.keep_best:
        cadence = {"every_steps": 2, "every_epochs": None, "every_minutes": None, "limit_batches": BATCHES}
        validation = validation.model_copy(update=cadence)
    return settings.model_copy(
        update={
            "debug": True,
            "steps": 0 if settings.steps == 0 else STEPS,
            "until_step": None,
            "epochs": None,
            "tokens": None,
            "validation": validation,
            "checkpoint": Checkpoint(every_steps=2, keep_best=settings.checkpoint.keep_best),
            "trainer": settings.trainer.model_copy(update={"log_every_steps": 1}),
            "export": settings.export.model_copy(update={"publish": None}),
            "loggers": [],
            "skip": [],
            "recovery": None,
        }
    )
