"""Checks the settings that must agree with each other."""

from stagewise.config.names import STAGE_SOURCE, safe_name
from stagewise.config.schema.batch_sizes import micro_batch_problem
from stagewise.config.schema.settings import Settings
from stagewise.config.tree import Node
from stagewise.errors import did_you_mean

TARGET_BLOCK = "target"


def check_consistency(settings: Settings, tree: Node, earlier: list[str]) -> None:
    """Raise a ConfigError for the first conflict. `earlier` holds the names of the stages before."""
    loader = settings.loader
    if loader.batch_size:
        problem = micro_batch_problem(loader.batch_size, loader.micro_batch_size, settings.resources.world_size)
        if problem:
            raise tree.nearest("loader", "batch_size").error(f"{problem} (In the stage at {tree.location}.)")
    if settings.trainer.gradient_clip_algorithm != "norm" and settings.trainer.gradient_clip_val is None:
        raise tree.nearest("trainer", "gradient_clip_algorithm").error("needs a gradient_clip_val.")
    _check_objectives(settings, tree)
    _check_data(settings, tree)
    _check_sources(settings, tree, earlier)


def _check_objectives(settings: Settings, tree: Node) -> None:
    for one, several in (("loss", "losses"), ("optimizer", "optimizers"), ("scheduler", "optimizers")):
        if getattr(settings, one) and getattr(settings, several):
            raise tree.nearest(one).error(f"stands beside {several}. Write {one}: null, or {several}: null.")
    if sum(scope.keys is None for scope in settings.optimizers.values()) > 1:
        raise tree.nearest("optimizers").error("has several entries without keys. Only one can take the rest.")
    if settings.stopping.min_steps and not settings.monitors:
        raise tree.nearest("stopping", "min_steps").error("bounds monitors, but there are none.")


def _check_data(settings: Settings, tree: Node) -> None:
    if not settings.has_split("validation"):
        if settings.validation.during_training:
            raise tree.nearest("validation").error(
                "asks for validation during training, but there is no validation split. Write validation: null."
            )
        needs = {
            "require": settings.require,
            "monitors": settings.monitors,
            "select": settings.select == "best",
            "checkpoint": settings.checkpoint.keep_best,
        }
        keys = [key for key, is_set in needs.items() if is_set]
        if keys:
            raise tree.nearest(keys[0]).error("needs a validation split. To set one aside: holdout: {validation: 0.1}.")
    for split in settings.export.predictions:
        if not settings.has_split(split):
            raise tree.nearest("export", "predictions").error(f"names the {split} split, which there is none of.")
    for key in ("blocks", "holdout"):
        if settings.data is None and settings.model_dump(include={key}, exclude_defaults=True):
            raise tree.nearest(key).error("needs a data section.")
    if TARGET_BLOCK in settings.blocks and settings.blocks[TARGET_BLOCK].columns:
        raise tree.nearest("blocks", TARGET_BLOCK, "columns").error(
            "has no effect: the dataset says what the target is."
        )


def _check_sources(settings: Settings, tree: Node, earlier: list[str]) -> None:
    for index, init in enumerate(settings.init):
        wanted = safe_name(init.source.removeprefix(STAGE_SOURCE))
        if init.source.startswith(STAGE_SOURCE) and wanted not in earlier:
            raise tree.nearest("init", index, "from").error(
                f'names "{wanted}", which is no earlier stage.{did_you_mean(wanted, earlier)}'
            )
    if settings.continues and (earlier or settings.continues.startswith(STAGE_SOURCE)):
        raise tree.nearest("continue").error("is for a first stage; a later one continues the stage before it.")
