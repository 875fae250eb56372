"""A plan's jobs: each one's rule, file and inputs. Variants share a job where they share its file."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from stagewise.config.names import STAGE_SOURCE, safe_name
from stagewise.config.sweeps import variant_name
from stagewise.plan.stages import Plan, Stage
from stagewise.store.folders import SourceFolder, StageFolder, fitted_file
from stagewise.store.links import output_file
from stagewise.terminal import ERROR


@dataclass
class Job:
    kind: str
    stage: Stage
    output: Path
    needs: list[Path] = field(default_factory=list)
    waits_for: list[Path] = field(default_factory=list)  # only if it really trains
    argument: str = ""
    wanted: bool = True  # without being asked for
    rule: str = ""
    values: dict[str, str] = field(default_factory=dict)  # what the variants that share it have in common

    @property
    def general_name(self) -> str:
        """Its rule's name without a sweep; in a sweep, this stands for all variants' rules."""
        return "_".join([self.kind, *([self.argument] if self.kind == "predict" else []), self.stage.name])

    @property
    def log(self) -> Path:
        if self.kind in ("fetch", "fit"):
            return self.output.with_name(f"{self.kind}.log")
        if self.kind in ("train", "convert"):
            return StageFolder(self.stage.fingerprint).log(self.kind)
        return StageFolder(self.stage.fingerprint).log(f"{self.kind}-{self.output.parent.name[:8]}")

    def error(self) -> str | None:
        """Why its last attempt failed, if it did."""
        with suppress(OSError):
            lines = [] if self.output.exists() else self.log.read_text(errors="replace").splitlines()
            return next((line.partition(f"] {ERROR}")[2] for line in reversed(lines) if f"] {ERROR}" in line), None)
        return None


def jobs_of(plan: Plan) -> list[Job]:
    jobs: dict[Path, Job] = {}
    gates_through: dict[str, list[Path]] = {}  # by source name, the gates of a stage and of those before it
    for stages in plan.variants().values():
        gates: list[Path] = []
        for stage in stages:
            if stage.parent is None:  # the sources of a first stage are an ensemble's members
                gates = list(dict.fromkeys(gate for member in stage.sources for gate in gates_through[member]))
            for job in _jobs(stage, list(gates)):
                job.values = stage.values
                first = jobs.setdefault(job.output, job)
                if first is not job:
                    first.values = {key: value for key, value in first.values.items() if stage.values.get(key) == value}
                    first.wanted |= job.wanted
                    first.waits_for = [file for file in first.waits_for if file in job.waits_for]
                gates += [job.output] * (job.kind == "gate")
            gates_through[STAGE_SOURCE + stage.key] = list(gates)
    taken: dict[str, int] = {}
    for job in jobs.values():
        name = "_".join(filter(None, [job.general_name, safe_name(variant_name(job.values))]))
        while name in taken:
            taken[name] += 1
            name = f"{name}_{taken[name]}"
        job.rule, taken[name] = name, 1
    return list(jobs.values())


def _jobs(stage: Stage, gates: list[Path]) -> Iterator[Job]:
    settings, folder = stage.settings, StageFolder(stage.fingerprint)
    checkpoint, model, export = folder.checkpoint, folder.model, settings.export
    fetches = {
        source: Job("fetch", stage, SourceFolder(found.identity).fetched, argument=found.identity, wanted=False)
        for source, found in stage.files.items()
        if found.path is None
    }
    preparations = list(fetches.values())
    if stage.blocks and stage.fits_blocks:
        continued = [job.output for source, job in fetches.items() if source == settings.continues]
        preparations.append(Job("fit", stage, fitted_file(stage.blocks), continued, wanted=False))
    yield from preparations
    parents = [StageFolder(fingerprint).checkpoint for fingerprint in stage.built_on]
    yield Job("train", stage, checkpoint, parents, [*(job.output for job in preparations), *gates])
    yield Job("convert", stage, model, [checkpoint])
    validation = output_file(stage, "validation")
    yield Job("validate", stage, validation, [model], wanted=settings.has_split("validation"))
    if settings.require:
        yield Job("gate", stage, output_file(stage, "gate"), [validation])
    yield Job("test", stage, output_file(stage, "test"), [model], wanted=stage.last and settings.has_split("test"))
    exported = [output_file(stage, "export")] if export.converts else []
    if exported:
        yield Job("export", stage, exported[0], [checkpoint])
    if export.onnx:
        yield Job("onnx", stage, output_file(stage, "onnx"), [model])
    for split in export.predictions:
        yield Job("predict", stage, output_file(stage, f"predictions-{split}"), [model], argument=split)
    if export.publish:
        passed = [output_file(stage, "gate")] if settings.require else []
        yield Job("publish", stage, output_file(stage, "publish"), [model, *exported, *passed], wanted=False)
