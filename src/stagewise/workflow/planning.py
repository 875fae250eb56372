"""The plan for a config, in the light of the results and checkpoints on this machine."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from stagewise.config.load import Config, load_config
from stagewise.jobs.kinds import KINDS
from stagewise.plan.planner import make_plan
from stagewise.plan.stages import Plan
from stagewise.plan.untracked_values import StoredStage
from stagewise.store import atomic, invalidation
from stagewise.store.folders import Store
from stagewise.store.outputs import is_damaged
from stagewise.weights.side_files import restore_side_files

log = logging.getLogger(__name__)


def read_plan(store: Store, files: Sequence[Path] = (), overrides: Sequence[str] = ()) -> Plan:
    return plan_in(store, load_config(files, overrides))


def plan_in(store: Store, config: Config) -> Plan:
    def relied_on(fingerprint: str) -> dict[str, str]:
        return store.folder(fingerprint).relied_on()

    return make_plan(
        config, relied_on, _locate, partial(_stored_stages, store), partial(_stored_tasks, store), store.path
    )


def align_results(store: Store, plan: Plan) -> None:
    """Before any job runs, move aside what no longer counts, and put back what was only deleted."""
    invalidation.set_outdated_aside(store, plan)
    restore_side_files(store, plan)
    _remove_damaged_outputs(store, plan)
    invalidation.remove_stale_files(store, plan)


def _remove_damaged_outputs(store: Store, plan: Plan) -> None:
    """Their rules make them again."""
    for stage in plan.trained:
        folder = store.folder(stage.fingerprint)
        for spec in KINDS.values():
            for argument in spec.arguments(stage) if spec.has_record else ():
                output = spec.output(folder, stage, argument)
                if output.exists() and is_damaged(output):
                    log.info("%s, or a file that goes with it, is damaged or missing. It is made again.", output)
                    atomic.remove(output)


def _stored_stages(store: Store) -> list[StoredStage]:
    stages = []
    for folder in store.all_folders():
        record = folder.record()
        if record.lineage and (counted := folder.read_counted()):
            is_done = record.state == "done"
            stages.append(
                StoredStage(
                    folder.fingerprint, record.lineage, is_done, list(record.built_on), counted, record.former_digests
                )
            )
    return stages


def _stored_tasks(store: Store) -> dict[str, object]:
    return {folder.fingerprint: folder.stored_settings() for folder in store.all_folders() if folder.record().task}


def _locate(source: str) -> str | tuple[Path, list[Path]]:
    """The address of a remote source; of a local one, its checkpoint and that checkpoint's files."""
    from stagewise.weights.sources.locating import open_local, remote

    if where := remote(source):
        return str(where)
    checkpoint = open_local(source)
    return checkpoint.path, checkpoint.files
