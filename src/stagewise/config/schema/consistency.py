"""Checks the settings that must agree with each other."""

from stagewise.config.names import STAGE_SOURCE
from stagewise.config.result_references import uses_in
from stagewise.config.schema.ranges import Bounds
from stagewise.config.schema.settings import Settings
from stagewise.config.tree import TARGET, Node

TARGET_BLOCK = "target"


def check_consistency(settings: Settings, tree: Node, *, has_parent: bool) -> None:
    """Raise a ConfigError for the first conflict."""
    loader = settings.loader
    _check_node_range(settings, tree)
    if loader.batch_size:
        problem = micro_batch_problem(loader.batch_size, loader.micro_batch_size, settings.resources.world_size)
        if problem:
            raise tree.nearest("loader", "batch_size").error(f"{problem} (In the stage at {tree.location}.)")
    if loader.whole_batch_loss and not (settings.loss or settings.losses):
        raise tree.nearest("loader", "whole_batch_loss").error(
            "needs a loss or losses section, to which it gives the model's outputs. Write whole_batch_loss: null."
        )
    if settings.trainer.gradient_clip_algorithm != "norm" and settings.trainer.gradient_clip_val is None:
        raise tree.nearest("trainer", "gradient_clip_algorithm").error("needs a gradient_clip_val.")
    _check_objectives(settings, tree)
    _check_data(settings, tree)
    _check_evaluations(settings, tree)
    _check_start(settings, tree, has_parent=has_parent)
    refuse_tracked_results(settings.track, tree)


def _check_objectives(settings: Settings, tree: Node) -> None:
    for section in ("loss", "losses"):
        if settings.objective and getattr(settings, section):
            raise tree.nearest("objective").error(
                f"cannot be combined with {section}, as it computes the loss itself. Remove one."
            )
    for one, several in (("loss", "losses"), ("optimizer", "optimizers"), ("scheduler", "optimizers")):
        if getattr(settings, one) and getattr(settings, several):
            raise tree.nearest(one).error(f"cannot be combined with {several}. Write {one}: null, or {several}: null.")
    if sum(scope.keys is None for scope in settings.optimizers.values()) > 1:
        raise tree.nearest("optimizers").error("has several entries without keys. Only one can take the rest.")
    if settings.stopping.min_steps and not settings.monitors:
        raise tree.nearest("stopping", "min_steps").error("applies only to monitors, but there are none.")


def _check_data(settings: Settings, tree: Node) -> None:
    if settings.tokens and (settings.blocks or (settings.split("training") or {}).get(TARGET) == "stagewise.Table"):
        raise tree.nearest("tokens").error("needs batches with `input_ids`, and a table has none. Use steps or epochs.")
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
            raise tree.nearest("export", "predictions").error(f"names the {split} split, which does not exist.")
    for key in ("blocks", "holdout"):
        if settings.data is None and settings.model_dump(include={key}, exclude_defaults=True):
            raise tree.nearest(key).error("needs a data section.")
    if TARGET_BLOCK in settings.blocks and settings.blocks[TARGET_BLOCK].columns:
        raise tree.nearest("blocks", TARGET_BLOCK, "columns").error(
            "has no effect: the dataset says what the target is."
        )


def _check_evaluations(settings: Settings, tree: Node) -> None:
    for name, evaluation in settings.evaluations.items():
        node, split = tree.nearest("evaluations", name), evaluation.split
        if "splits" in evaluation.data:
            raise node.nearest("data", "splits").error(
                "has no effect, as `data` here describes a single split. Use `split`."
            )
        if not settings.for_evaluation(name).has_split(split):
            raise node.error(f"has no data, as there is no {split} split. Give it a `data` with a {TARGET}.")


def _check_start(settings: Settings, tree: Node, *, has_parent: bool) -> None:
    if settings.continues and (has_parent or settings.continues.startswith(STAGE_SOURCE)):
        raise tree.nearest("continue").error("is for a first stage; a later one continues the stage before it.")
    if settings.average and settings.continues:
        raise tree.nearest("average").error("conflicts with continue: both set the weights. Keep one of them.")
    if settings.average and settings.handoff == "full":
        raise tree.nearest("handoff").error("is full, but an average starts with a fresh optimizer. Remove it.")


def check_skips(settings: Settings, tree: Node, earliest_start: int, end: int | None) -> None:
    for index, skip in enumerate(settings.skip):
        if problem := skip_problem(skip.at, earliest_start, None if settings.monitors else end):
            raise tree.nearest("skip", index, "at").error(problem)


def skip_problem(at: int, start: int, end: int | None = None) -> str | None:
    if at < start:
        return f"is {at}, which is before the stage's start at step {start}. Steps count from the start of the run."
    if end is not None and at >= end:
        return f"is {at}, but the stage ends at step {end}, so nothing would be skipped. Remove it."
    return None


def refuse_tracked_results(patterns: list[str], tree: Node) -> None:
    if any(uses_in(patterns)):
        raise tree.nearest("track").error("lists a result, which is tracked wherever it is used. Remove it here.")


def _check_node_range(settings: Settings, tree: Node) -> None:
    if not isinstance(settings.resources.nodes, Bounds):
        return
    node, size = tree.nearest("resources", "nodes"), settings.loader.micro_batch_size
    if not (size and settings.batch_size):
        raise node.error(
            "is a range, which needs loader.batch_size and loader.micro_batch_size. With them, a step has the same "
            "micro-batches on any number of nodes."
        )
    if not settings.node_counts:
        raise node.error(
            f"has no count whose processes, {settings.resources.per_node} on each node, can share a step's "
            f"micro-batches of {size} equally. Change the range or loader.batch_size."
        )


def micro_batch_problem(batch_size: int, micro_batch_size: int | None, processes: int) -> str | None:
    """Return a message with the nearest valid sizes if `batch_size` does not divide evenly, or else None."""
    unit = (micro_batch_size or 1) * processes
    if batch_size % unit == 0:
        return None
    factors = [f"micro_batch_size {micro_batch_size}"] if micro_batch_size else []
    if processes > 1:
        factors.append(f"{processes} processes")
    lower = batch_size // unit * unit
    remedy = "Use a batch_size of " + " or ".join(str(size) for size in (lower, lower + unit) if size)
    if micro_batch_size and batch_size % processes == 0:
        remedy += f", or a micro_batch_size of {smaller_micro_batch(batch_size // processes, micro_batch_size)}"
    return f"is {batch_size}, which is not a multiple of {' x '.join(factors)}. {remedy}."


def smaller_micro_batch(per_process: int, than: int) -> int:
    """Return the largest divisor of `per_process` below `than`, or 1."""
    largest = min(than - 1, per_process, 2**20)  # 2**20 bounds the search for an absurd batch size
    return next((size for size in range(largest, 1, -1) if per_process % size == 0), 1)
