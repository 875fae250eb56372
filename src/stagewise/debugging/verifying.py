"""`stagewise verify`: trains a few steps of each stage in several ways, and compares them."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from stagewise.config.load import Config, load_config
from stagewise.config.ramps import BATCH_SIZE
from stagewise.config.schema.settings import Checkpoint, Resources, Settings
from stagewise.config.stage_configs import StageConfig
from stagewise.config.task_configs import TaskConfig
from stagewise.debugging.trials import FailedTrial, Trials, TrialStep
from stagewise.jobs.check import check_plan
from stagewise.jobs.kinds import KINDS
from stagewise.plan.stages import Plan, Stage
from stagewise.provenance.sources import Sources
from stagewise.runtime import devices
from stagewise.store import atomic
from stagewise.store.folders import Store
from stagewise.store.task_folders import is_finished
from stagewise.store.validity import CurrentInputs, StoredVersion
from stagewise.training.checks.traces import Difference, first_difference
from stagewise.training.parallel.gradient_sums import choose_gradient_sum
from stagewise.workflow.files import SCRATCH
from stagewise.workflow.planning import named_stage, outlook_for

_STEPS_ON_TWO_PROCESSES = 3
_ROUNDING = 1e-4
_ROUNDING_IN_16_BITS = 5e-2


@dataclass(frozen=True)
class Comparison:
    """One line of the command's output."""

    text: str
    is_fault: bool = False


def verify(name: str | None, files: Sequence[Path], overrides: Sequence[str], steps: int) -> Iterator[Comparison]:
    """Try the named stage, or else each stage of the first variant."""
    config = _shortened(load_config(files, [*overrides, "debug=true"]).without_choices(), steps)
    SCRATCH.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="verify-", dir=SCRATCH, ignore_cleanup_errors=True) as scratch:
        store = Store(SCRATCH / Path(scratch).name)
        plan = outlook_for(store, config).plan
        stages = [named_stage(plan, name)] if name else next(iter(plan.variants().values()))
        _link_real_inputs(Store(), store, plan)
        trials = Trials(store, plan)
        trials.in_forks("check", [partial(check_plan, store, plan)])
        for stage in stages:
            yield Comparison(f"{stage.key}:")
            if stage.settings.steps == 0:
                yield Comparison("  It has no steps.")
                continue
            trials.prepare(stage)
            for finding in _findings(trials, stage, steps):
                yield replace(finding, text=f"  {finding.text}")


def _shortened(config: Config, steps: int) -> Config:
    def shortened(result: StageConfig | TaskConfig) -> StageConfig | TaskConfig:
        if isinstance(result, TaskConfig):
            return result
        return replace(result, settings=_on_one_process(result.settings, steps if result.settings.steps else 0))

    variants = [replace(variant, results=list(map(shortened, variant.results))) for variant in config.variants]
    return replace(config, variants=variants)


def _on_one_process(settings: Settings, steps: int) -> Settings:
    """Return settings for one process, with its part of the batch and threads, on the CPU if there is no GPU."""
    resources, loader = settings.resources, settings.loader
    threads = min(max(1, (resources.threads or 1) // resources.per_node), os.cpu_count() or 1)
    batch_size = loader.batch_size and loader.batch_size // resources.world_size
    ramps = dict(settings.ramps)
    if BATCH_SIZE in ramps:
        ramps[BATCH_SIZE] = {step: max(1, size // resources.world_size) for step, size in ramps[BATCH_SIZE].items()}
    return settings.model_copy(
        update={
            "steps": steps,
            "ramps": ramps,
            "resources": Resources(gpus=min(1, resources.gpus, devices.count()), threads=threads),
            "loader": loader.model_copy(update={"batch_size": batch_size}),
            "checkpoint": Checkpoint(keep_best=settings.checkpoint.keep_best),
            "trainer": settings.trainer.model_copy(update={"profiler": None}),
        }
    )


def _link_real_inputs(real: Store, scratch: Store, plan: Plan) -> None:
    """Link the finished tasks and downloads of real runs, which trials only read."""
    current_inputs = CurrentInputs(real, Sources())
    for task in plan.tasks:
        version = StoredVersion.in_folder(real.folder(task.fingerprint))
        if is_finished(real, task) and not current_inputs.outdating(version, task.comparison):
            atomic.symlink(scratch.folder(task.fingerprint).path, real.folder(task.fingerprint).path)
    for address in {address for stage in plan.stages for address in KINDS["fetch"].arguments(stage)}:
        if real.source(address).fetched.exists():
            atomic.symlink(scratch.source(address).path, real.source(address).path)


def _findings(trials: Trials, stage: Stage, steps: int) -> Iterator[Comparison]:
    straight = trials.trace(stage, "straight")
    yield from (Comparison(line.partition("] ")[2]) for line in trials.output().splitlines() if "] Warning: " in line)
    stops = sorted({max(1, steps // 4), steps * 3 // 4})
    title = f"With a restart after step {' and '.join(map(str, stops))} of {steps}"
    try:
        difference = first_difference(straight, trials.trace(stage, "restarts", stops))
    except FailedTrial as failure:
        yield Comparison(f"{title}: FAILS. {failure.cause}", is_fault=True)
        return
    yield _verdict(title, difference)
    if difference and difference.step <= stops[0]:
        yield Comparison("That is before any restart, so training is not deterministic. Other checks are skipped.")
        return
    first = straight[0][0]
    yield _with_other_workers(trials, stage, straight, workers=0 if first.workers else 2)
    yield _on_two_processes(trials, stage, first)


def _verdict(title: str, difference: Difference | None, same: str = "the same bits") -> Comparison:
    if difference is None:
        return Comparison(f"{title}: {same}.")
    text = f"{title}: DIFFERS at step {difference.step}, first in {difference.arose_in}: {difference.detail}."
    return Comparison(text, is_fault=True)


def _with_other_workers(trials: Trials, stage: Stage, straight: list[list[TrialStep]], workers: int) -> Comparison:
    title = f"With {workers} workers in place of {straight[0][0].workers}"
    loader = stage.settings.loader.model_copy(update={"workers": workers})
    try:
        return _verdict(title, first_difference(straight, trials.trace(stage.with_settings(loader=loader), "workers")))
    except FailedTrial as failure:
        return Comparison(f"{title}: FAILS. {failure.cause}", is_fault=True)


def _on_two_processes(trials: Trials, stage: Stage, first: TrialStep) -> Comparison:
    """Compare two processes with one that takes the same micro-batches."""
    title, settings = "On two processes", stage.settings
    if settings.resources.gpus and devices.count() < 2:
        return Comparison(f"{title}: not tried, as there is one GPU.")
    batch_size, micro_batch_size = first.batch_size, first.micro_batch_size
    if batch_size // micro_batch_size % 2:
        batch_size *= 2
    loader = settings.loader.model_copy(update={"batch_size": batch_size, "micro_batch_size": micro_batch_size})
    ramps = {key: points for key, points in settings.ramps.items() if key != BATCH_SIZE}
    alone = stage.with_settings(loader=loader, ramps=ramps, steps=_STEPS_ON_TWO_PROCESSES)
    try:
        expected = trials.trace(alone, "one-process")
    except FailedTrial as failure:
        return Comparison(f"{title}: not tried, as one process cannot take both of their batches. {failure.cause}")
    resources = Resources(gpus=2 * settings.resources.gpus, processes=2, threads=settings.resources.threads)
    try:
        found = trials.trace(alone.with_settings(resources=resources), "two-processes")
    except FailedTrial as failure:
        return Comparison(f"{title}: FAILS. {failure.cause}", is_fault=True)
    accelerator = "cuda" if settings.uses_gpus else "cpu"
    if choose_gradient_sum(settings.trainer, accelerator, None) == "ordered":
        return _verdict(title, first_difference(expected, found), "the same batches, and the same bits")
    is_rough = "16" in settings.trainer.precision or settings.trainer.matmul_precision != "highest"
    difference = first_difference(expected, found, _ROUNDING_IN_16_BITS if is_rough else _ROUNDING)
    return _verdict(title, difference, "the same batches, and the same first step up to rounding")
