"""Downloads what a plan lacks: results, the checkpoints to resume from, and conversions, evaluations and exports."""

import json
import logging
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from stagewise.checkpoints import retention
from stagewise.file_digests import text_digest
from stagewise.jobs.graph import Job
from stagewise.jobs.kinds import addresses_of, pins_of
from stagewise.plan.results import ComparisonContext
from stagewise.plan.stages import Plan, Stage
from stagewise.plan.tasks import FILES, Task
from stagewise.provenance.data_files import LOG_SUFFIXES, covers
from stagewise.provenance.made_from import Kept, MadeFrom
from stagewise.remote.catalog import Catalog
from stagewise.remote.contents import local_progress, needs_history, outputs_used_by
from stagewise.remote.file_transfers import DamagedFile, download
from stagewise.remote.manifests import RESULT, Manifest, family_of, fingerprint_of, has_same_pins
from stagewise.remote.placeholders import (
    best_first,
    is_same_work,
    predates_forcing,
    take_decisions,
    went_on_after_keep,
    write_placeholder,
)
from stagewise.store import atomic, locks
from stagewise.store.folders import FROZEN_WEIGHTS, PROBE, SYNTHETIC_PROBE, StageFolder
from stagewise.store.metrics_table import hidden_copy
from stagewise.store.outputs import is_damaged, record_file
from stagewise.store.records import has_same_lineage
from stagewise.store.task_folders import TaskFolder
from stagewise.store.validity import CurrentInputs, StoredVersion
from stagewise.store.versions import agrees
from stagewise.terminal import size_text

log = logging.getLogger(__name__)

_VERSION = re.compile(r"-\d+(?=/)")


class Taker:
    """Works from the catalog's cached manifests. Its methods return whether they have downloaded anything."""

    def __init__(self, catalog: Catalog, current_inputs: CurrentInputs, plans: Sequence[Plan]) -> None:
        self.catalog = catalog
        self.store = catalog.store
        self.current_inputs = current_inputs
        self.plans = plans

    def _offers(self, folder: StageFolder, result: Stage | Task) -> list[Manifest]:
        """Return the manifests that may hold the folder's work, best first. The placeholder's own leads."""
        record, pins = folder.record(), pins_of(self.store, result)
        offers = [
            one
            for one in self.catalog.cached(family_of(result)).values()
            if fingerprint_of(one.folder) == fingerprint_of(folder.fingerprint)
            and not (one.withholds_files or predates_forcing(folder, one))
            and not self.store.has_replaced(one.record.made_from.results)
            and has_same_pins(one.pins, pins)
            and (
                is_same_work(self.store, one.record.made_from, record.made_from)
                if folder.has_work()
                else not went_on_after_keep(one)
            )
        ]
        ranked = best_first(offers, self.plans[0].name, Counter())
        return sorted(ranked, key=lambda one: not (one.is_done and one.record.weights == record.weights))

    def _is_current(self, made_from: MadeFrom, kept: Sequence[Kept], context: ComparisonContext) -> bool:
        if not made_from.spans or not agrees(made_from.conditions, context.conditions):
            return False
        last = made_from.spans[-1]
        valid_for = [last, *(one for one in kept if one.instead_of == last.identity)]
        return not all(self.current_inputs.edits(inputs, context) for inputs in valid_for)

    def further(self, result: Stage | Task, *, is_planned: bool = True) -> list[Manifest]:
        """Return the manifests that are valid for the result, and ahead of it. An outdated one is not `is_planned`."""
        folder, progress = self.store.folder(result.fingerprint), local_progress(self.store, result)
        if progress.is_done or (isinstance(result, Stage) and result.diverged):
            return []
        version = StoredVersion.in_folder(folder)

        def is_valid(one: Manifest) -> bool:
            made_from = one.record.made_from
            if isinstance(result, Task) and one.outputs_read:
                here = outputs_used_by(self.store, self.plans, result)
                if not all(digest and here.get(name) == digest for name, digest in one.outputs_read.items()):
                    return False
            is_as_planned = version.has_work and made_from.spans[-1:] == version.made_from.spans[-1:]
            if is_planned and is_as_planned and agrees(made_from.conditions, result.conditions):
                return True
            return self._is_current(made_from, version.decisions(), result.comparison)

        ahead = (one for one in self._offers(folder, result) if one.progress > progress)
        return [one for one in ahead if self._choices(one, result) and is_valid(one) and not self._lacks_side_file(one)]

    def _lacks_side_file(self, manifest: Manifest) -> bool:
        """Whether a task must run here for a file that it wrote outside its folder, other than a log or a cache."""
        if not (absent := [path for path in manifest.side_files if not os.path.exists(path)]):  # noqa: PTH110
            return False
        others = {one.fingerprint for plan in self.plans for one in plan.results} - {manifest.folder}
        read = {name for one in others for span in self.store.folder(one).made_from.spans for name in span.data}
        caches = {path for span in manifest.record.made_from.spans for path in span.written}
        return any(
            not (path in caches or path.endswith(LOG_SUFFIXES))
            or path in read
            or any(covers(one, path) for one in read)
            for path in absent
        )

    def _choices(self, manifest: Manifest, result: Stage | Task) -> list[list[str]]:
        """Return the sets of files with which the result could be used or resumed, best first."""
        own, checkpoints = manifest.own_files, manifest.checkpoints
        if manifest.is_done:
            choices = (
                [[name for name in own if name != FROZEN_WEIGHTS]] if isinstance(result, Task) or RESULT in own else []
            )
        elif isinstance(result, Stage) and needs_history(result):
            choices = [[*own, *(name for files in checkpoints.values() for name in files)]] if checkpoints else []
        else:
            here = local_progress(self.store, result).step
            choices = [[*own, *files] for step, files in reversed(checkpoints.items()) if step > here]
        return [names for names in choices if not any(self.catalog.is_damaged(manifest.files[name]) for name in names)]

    def take_result(self, result: Stage | Task, offers: Sequence[Manifest]) -> bool:
        """Take the first of the offers that is whole."""
        folder = self.store.folder(result.fingerprint)
        for manifest in offers:
            for names in self._choices(manifest, result):
                with self._skipping_damage(result), locks.hold_if_free(folder.lock):
                    if local_progress(self.store, result) >= manifest.progress:  # another run has taken it
                        return True
                    with self._downloaded(result.key, manifest, names) as incoming:
                        self._install(folder, result, manifest, incoming, names)
                    self._announce(result, manifest, names)
                    return True
        return False

    @contextmanager
    def _skipping_damage(self, result: Stage | Task) -> Iterator[None]:
        try:
            yield
        except locks.Taken:  # a job here is working on it
            pass
        except DamagedFile as error:
            self.catalog.note_damage(error.blob)
            log.warning('On the remote, %s, so that copy of "%s" is not used.', error, result.key)

    @contextmanager
    def _downloaded(self, label: str, manifest: Manifest, names: Sequence[str]) -> Iterator[Path]:
        """Yield a folder with the checked files. After a kill, those that had arrived are not downloaded again."""
        files = {name: manifest.files[name] for name in names}
        parent = self.catalog.remote.state / "incoming" / manifest.folder
        incoming = parent / text_digest(repr(sorted((name, blob.key) for name, blob in files.items())))[:16]
        with locks.hold(self.store.lock(f"incoming-{manifest.folder}"), lambda holder: None):
            for path in [*parent.glob("*"), *incoming.rglob(".*.partial")]:
                if path != incoming:
                    atomic.remove(path)
            with atomic.writing(incoming):
                incoming.mkdir(parents=True, exist_ok=True)
            download(self.catalog.remote, label, incoming, files)
            yield incoming
            shutil.rmtree(parent)

    def _announce(self, result: Stage | Task, manifest: Manifest, names: Sequence[str]) -> None:
        size = size_text(sum(manifest.files[name].size for name in names))
        step = local_progress(self.store, result).step
        what = "is taken" if manifest.is_done else f"goes on from step {step}, which is taken"
        log.info("%s %s from the remote (%s).", result.title, what, size)

    def _install(
        self, folder: StageFolder, result: Stage | Task, manifest: Manifest, incoming: Path, names: Sequence[str]
    ) -> None:
        """Until the last line the folder is a placeholder, so a kill leaves nothing that counts."""
        decisions = StoredVersion.in_folder(folder).decisions()
        if _has_other_work(folder, manifest):
            log.info("The remote is ahead. What %s held is now in %s.", folder.path, folder.set_aside())
        write_placeholder(folder, manifest)
        take_decisions(folder, [*decisions, *manifest.kept])
        self.take_pins(result, manifest)
        if isinstance(result, Task):
            _install_task(folder, manifest, incoming)
            _move(incoming, folder.path, [name for name in names if not name.startswith(f"{FILES}/")])
        else:
            folder.write_config(result)  # `stagewise.load` builds what this file names, so it is not the sender's
            for path in (folder.path / PROBE, folder.path / "checks", hidden_copy(folder.metrics)):
                atomic.remove(path)
            _move(incoming, folder.path, names)
            _add_second_names(folder)
        folder.placeholder_mark.unlink()

    def take_pins(self, result: Stage | Task, manifest: Manifest) -> None:
        """Make this store download the versions that the sender has used."""
        for address in addresses_of(result):
            source = self.store.source(address)
            if address in manifest.pins and not source.pin():
                atomic.write_text(source.pin_file, json.dumps(manifest.pins[address], indent=2) + "\n")

    def take_steps_to_reuse(self, stage: Stage) -> bool:
        """For a stage that has not begun, take the checkpoints of one that trained the same first steps."""
        own = self.store.folder(stage.fingerprint)
        if own.has_work() or own.record().forced or stage.diverged:
            return False
        settings = stage.settings
        end = settings.until_step or (
            None if stage.start is None or not settings.steps else stage.start + settings.steps
        )
        limit = stage.stops_at if stage.stops_at is not None else None if settings.monitors else end
        fingerprints = {fingerprint_of(one.folder) for one in self.catalog.cached(family_of(stage)).values()}
        others = [self.store.folder(path.name) for name in fingerprints for path in self.store.path.glob(f"{name}*")]
        has_taken = False
        for other in sorted(filter(lambda one: self._trained_alike(one, stage), others), key=_step_of, reverse=True):
            found = self._checkpoints_of(other, stage, limit)
            is_whole_stage = other.fingerprint == stage.whole_stage
            for step in sorted(found)[-1:] if is_whole_stage and not needs_history(stage) else found:
                has_taken |= self._take_checkpoint(other, stage, step, found[step])
            if found and not other.record().length_was_read and other.record().ramps == settings.ramps:
                break  # no shorter one has more to give
        return has_taken

    def _trained_alike(self, other: StageFolder, stage: Stage) -> bool:
        if other.fingerprint == stage.fingerprint or not has_same_lineage(other.record(), stage):
            return False
        version = StoredVersion.in_folder(other)
        return other.fingerprint == stage.whole_stage or not self.current_inputs.outdating(version, stage.comparison)

    def _checkpoints_of(self, other: StageFolder, stage: Stage, limit: int | None) -> dict[int, Manifest]:
        """By step, a manifest with that checkpoint of the folder's work."""
        record, found = other.record(), {}
        for one in reversed(self._offers(other, stage)):
            if (one.record.weights, one.record.rollbacks) == (record.weights, record.rollbacks):
                steps = [*one.checkpoints, *([one.record.step or 0] if RESULT in one.files else ())]
                found.update({step: one for step in steps if limit is None or step <= limit})
        return found

    def _take_checkpoint(self, other: StageFolder, stage: Stage, step: int, manifest: Manifest) -> bool:
        is_result = step not in manifest.checkpoints
        if other.checkpoint_at(step).exists() or (is_result and other.checkpoint.exists()):
            return False
        beside = [name for name in manifest.own_files if name != RESULT and not (other.path / name).exists()]
        names = [*beside, *([RESULT] if is_result else manifest.checkpoints[step])]
        if any(self.catalog.is_damaged(manifest.files[name]) for name in names):
            return False
        with self._skipping_damage(stage), locks.hold_if_free(other.lock):
            with self._downloaded(stage.key, manifest, names) as incoming:
                _move(incoming, other.path, names)
            self.take_pins(stage, manifest)
            _add_second_names(other)
            log.info('The checkpoint of step %d, which "%s" may start from, is taken from the remote.', step, stage.key)
            return True
        return False

    def take_output(self, job: Job, *, even_outdated: bool = False) -> bool:
        """Take a missing conversion, evaluation or export, if it was made from the same weights, code and data."""
        if not job.spec.scope or job.spec.prepares_training or (job.output.exists() and not is_damaged(job.output)):
            return False
        name, *parts = job.output.relative_to(self.store.path).parts
        folder, wanted = self.store.folder(name), "/".join(parts)  # an evaluation of a step is in that step's folder
        if folder.placeholder_mark.exists() or not folder.final_checkpoint():
            return False
        weights = folder.record().weights
        for manifest in (one for one in self._offers(folder, job.owner) if one.record.weights == weights):
            for path, output in manifest.outputs.items():
                names, made_from = manifest.files_of_output(path), output.record.made_from
                if _VERSION.sub("", path) != _VERSION.sub("", wanted) or self.store.has_replaced(made_from.results):
                    continue
                if any(name not in manifest.files or self.catalog.is_damaged(manifest.files[name]) for name in names):
                    continue
                if even_outdated or self._is_current(made_from, output.kept, ComparisonContext()):
                    with self._skipping_damage(job.owner), self._downloaded(job.rule, manifest, names) as incoming:
                        # The sender's suffix is best, as the fingerprint of a task that reads the file depends on it.
                        target = job.output if (folder.path / path).parent.exists() else folder.path / path
                        _install_output(target, manifest, path, incoming)
                        return True
        return False


def _step_of(folder: StageFolder) -> int:
    return folder.record().reached or folder.record().step or 0


def _has_other_work(folder: StageFolder, manifest: Manifest) -> bool:
    """Whether the folder holds a checkpoint or a result that is not part of the manifest."""
    known = {blob.checksum for blob in manifest.files.values()}
    found = {**retention.trailers(folder.checkpoints), **retention.trailers(folder.path, RESULT)}
    if not folder.placeholder_mark.exists() and folder.record().state == "done":
        return bool(folder.record().task) or folder.record().weights != manifest.record.weights
    return any(trailer.checksum not in known for trailer in found.values())


def _move(source: Path, target: Path, names: Iterable[str]) -> None:
    """Move files into place, in their order. A sharded checkpoint's folder moves as a whole."""
    for name in dict.fromkeys(
        "/".join(name.split("/")[:2]) if name.startswith("checkpoints/") else name for name in names
    ):
        with atomic.writing(target / name):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            if (target / name).is_dir() or (source / name).is_dir():
                atomic.remove(target / name)
            (source / name).replace(target / name)
            atomic.sync((target / name).parent)


def _add_second_names(folder: StageFolder) -> None:
    folder.restore_result_names()
    if folder.metrics.exists() and not hidden_copy(folder.metrics).exists():
        with atomic.replacing(hidden_copy(folder.metrics)) as temporary:
            shutil.copyfile(folder.metrics, temporary)
    if folder.placeholder_mark.exists() and (folder.path / PROBE).exists():
        atomic.hard_link(folder.path / PROBE, folder.path / SYNTHETIC_PROBE)


def _install_task(folder: StageFolder, manifest: Manifest, incoming: Path) -> None:
    paths, root = TaskFolder(folder), incoming / FILES
    out = paths.out(manifest.record.attempts)
    with atomic.writing(out):
        for name in (".", *manifest.empty_folders):
            (root / name).mkdir(parents=True, exist_ok=True)
        for name, target in manifest.links.items():
            link, levels = root / name, name.count("/")
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to("../" * levels + target)
        names = [path.relative_to(root).as_posix() for path in sorted(root.rglob("*")) if path.is_file()]
        atomic.remove(out)
        root.rename(out)
    atomic.write_text(paths.listing, json.dumps(names))
    atomic.symlink(paths.files, out)
    paths.write_marker()


def _install_output(target: Path, manifest: Manifest, path: str, incoming: Path) -> None:
    """The record comes first, as an output without one is taken to be from an earlier release."""
    output, parent = manifest.outputs[path], PurePosixPath(path).parent
    atomic.remove(target)
    atomic.write_text(record_file(target), output.record.model_dump_json(indent=2) + "\n")
    if output.kept:
        StoredVersion.of_output(target).save_kept(output.kept)
    names = [PurePosixPath(name).relative_to(parent).parts[0] for name in manifest.files_of_output(path)]
    _move(incoming / parent, target.parent, names)
