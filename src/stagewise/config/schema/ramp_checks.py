"""Checks a stage's ramps and mixture weights, as far as the config alone can show a mistake."""

import math
from typing import Any

from stagewise.config.ramps import BATCH_SIZE, MIXTURE_WEIGHTS, Ramp, kind_of, ramps_of
from stagewise.config.schema.consistency import micro_batch_problem
from stagewise.config.schema.settings import Settings
from stagewise.config.tree import TARGET, Node
from stagewise.errors import did_you_mean, some_of
from stagewise.nested import children

MIX = "stagewise.Mix"
_EXAMPLES = (BATCH_SIZE, "optimizer.lr", "data.weights.<name>", "losses.<name>.weight")
_ENDING = "To end an inherited ramp, write it as null in this stage."


def check_ramps(settings: Settings, tree: Node, start: int, end: int | None) -> None:
    """`start` and `end` bound the stage's steps."""
    for key, points in settings.ramps.items():
        node, kind = tree.nearest("ramps", key), kind_of(key)
        if kind is None:
            raise node.error(
                f"cannot be ramped.{did_you_mean(key, _EXAMPLES[:2])} A ramp's key is {', '.join(_EXAMPLES)}, another "
                "setting of the optimizer, or an attribute under model, objective, data, batch_transforms or "
                "loader.collate."
            )
        if problem := _missing_section(settings, key):
            raise node.error(f"{problem} (In the stage at {tree.location}.) {_ENDING}")
        is_rate = kind == "optimizer" and key.endswith(".lr")
        if (kind == "mixture weight" or is_rate) and min(points.values()) < 0:
            raise node.error(f"has the value {min(points.values())}, but cannot be negative. Write 0 or more.")
        if kind == "batch size":
            _check_batch_sizes(settings, node, Ramp(key, points), start, end)
        if kind == "loss weight" or key.startswith("objective."):
            _check_score(settings, node, Ramp(key, points), start, end)
        if is_rate and ".groups." not in key:
            _check_groups(settings, key, node)
    _check_mixture(settings, tree, start, end)


def check_inherited_ramps(settings: Settings, tree: Node, own: Node | None, parent: Settings) -> None:
    """Raise if the stage means to change a setting, but a ramp of its parent runs on. `own` is its own `ramps`."""
    named = {str(key): node for key, node in own.children()} if own else {}
    running = [key for key in settings.ramps if key in parent.ramps and key not in named]
    for key, node in named.items():
        if node.value is None and key not in parent.ramps and (hint := did_you_mean(key, running, cutoff=0.8)):
            raise node.error(f"ends no ramp.{hint}")
    for key in running:
        if settings.value_at(key) not in (None, parent.value_at(key)):
            raise tree.nearest(*key.split(".")).error(
                f"would have no effect, as the ramp at {tree.nearest('ramps', key).location} runs on. "
                f"To end that, give this stage ramps: {{{key}: null}}."
            )


def _missing_section(settings: Settings, key: str) -> str | None:
    section, _, rest = key.partition(".")
    if section == "losses" and (name := rest.removesuffix(".weight")) not in settings.losses:
        return f'names the loss "{name}", which `losses` does not have.{did_you_mean(name, settings.losses)}'
    if section == "optimizer" and settings.optimizers:
        return f"needs the name of an optimizer, as in optimizers.{next(iter(settings.optimizers))}.{key}."
    has_own_optimizers = not (settings.optimizer or settings.optimizers)
    if (
        section == "optimizers"
        and not has_own_optimizers
        and (name := rest.partition(".")[0]) not in settings.optimizers
    ):
        return f'names "{name}", which `optimizers` does not have.{did_you_mean(name, settings.optimizers)}'
    if section in ("data", "objective", "batch_transforms") and not getattr(settings, section):
        return f"needs the section `{section}`."
    if key.startswith("loader.collate.") and not settings.loader.collate:
        return "needs loader.collate."
    return None


def _check_batch_sizes(settings: Settings, node: Node, ramp: Ramp, start: int, end: int | None) -> None:
    for step in ramp.steps_within(start, end):
        size = ramp.at(step)
        if size < 1 or size % 1:
            raise node.error(f"has the value {size:g}. Write a whole number from 1.")
        if problem := micro_batch_problem(int(size), settings.loader.micro_batch_size, settings.resources.world_size):
            raise node.error(f"at step {step} {problem}")


def _check_score(settings: Settings, node: Node, ramp: Ramp, start: int, end: int | None) -> None:
    is_scored = not settings.score or any(name.removeprefix("val_") == "loss" for name in settings.score)
    if settings.needs_score and is_scored and len(set(map(ramp.at, ramp.steps_within(start, end)))) > 1:
        example = f"loss_{next(iter(settings.losses))}: min" if settings.losses else "accuracy: max"
        raise node.error(
            "changes what `loss` means, so the stage cannot rank its validations by it. Score a term or a metric "
            f"instead, as in score: {{{example}}}."
        )


def _check_groups(settings: Settings, key: str, node: Node) -> None:
    optimizer = key.removesuffix(".lr")
    for number, group in enumerate(settings.value_at(f"{optimizer}.groups") or ()):
        if "lr" in group and (own := f"{optimizer}.groups.{number}.lr") not in settings.ramps:
            raise node.error(
                f"would not apply to {some_of(group['keys'])}, whose group has its own lr. Add a ramp for {own}; "
                f"to hold that rate, write it as {{0: {group['lr']}}}."
            )


def _check_mixture(settings: Settings, tree: Node, start: int, end: int | None) -> None:
    spec = settings.split("training") or {}
    datasets, written = spec.get("datasets"), spec.get("weights")
    if spec.get(TARGET) != MIX or not all(_is_written_out(value) for value in (datasets, written)):
        return
    training = ((settings.data or {}).get("splits") or {}).get("training") or {}
    node = tree.nearest("data", *(("splits", "training") if "weights" in training else ()), "weights")
    names = [str(name) for name, member in children(datasets) if member is not None]
    gone = [str(name) for name, member in children(datasets) if member is None]
    weights = {}
    for name, weight in children(written):
        if weight is None or str(name) in gone:
            continue
        if str(name) not in names:
            raise node.nearest(name).error(
                f"is for no dataset.{did_you_mean(name, names)} There are: {some_of(names)}."
            )
        if type(weight) not in (int, float) or not 0 <= weight < math.inf:
            raise node.nearest(name).error(f"is {weight!r}. Write a number that is 0 or more.")
        weights[str(name)] = Ramp("", {0: weight})
    if lacking := [name for name in names if name not in weights]:
        raise node.error(f"has no weight for {some_of(lacking)}. Give each dataset one, also if it has a ramp.")
    for key, ramp in ramps_of(settings.ramps, "mixture weight").items():
        node, name = tree.nearest("ramps", key), key.removeprefix(MIXTURE_WEIGHTS)
        if name not in names:
            raise node.error(
                f'names "{name}", which the Mix of the stage at {tree.location} does not have.'
                f"{did_you_mean(name, names)} Write the ramp in the stage that adds the dataset. {_ENDING}"
            )
        weights[name] = ramp
    for step in sorted({step for ramp in weights.values() for step in ramp.steps_within(start, end)} or {start}):
        if not any(ramp.at(step) for ramp in weights.values()):
            raise node.error(f"leaves all weights at 0 at step {step}. Give at least one dataset a weight above 0.")


def _is_written_out(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, dict) and TARGET not in value)
