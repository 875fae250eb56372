"""What a run says about the remote's results before it starts, where they may not be what the user expects."""

import logging
from contextlib import suppress

import yaml

from stagewise.errors import some_of
from stagewise.plan.stages import Stage
from stagewise.remote.buckets import RemoteError
from stagewise.remote.catalog import Catalog
from stagewise.remote.manifests import family_of
from stagewise.report.changes import differences
from stagewise.store.links import stage_link
from stagewise.store.validity import StoredVersion
from stagewise.workflow.outdated import RunOutlook

log = logging.getLogger(__name__)

_MOST_COMPARED = 3
_NOT_FINGERPRINTED = ("stage", "resources", "checkpoint", "loggers", "vars", "export", "evaluations", "untracked")


def announce_kept(outlook: RunOutlook) -> None:
    """Name the results that stand only by `stagewise keep`, which someone else may have run."""
    for result in {result.name: result for result in outlook.plan.results}.values():
        version = StoredVersion.in_folder(outlook.store.folder(result.fingerprint))
        edits = outlook.current_inputs.own_edits(version, result.comparison) if version.kept() else []
        if edits := [*(edit for span in version.made_from.spans for edit in span.kept), *edits]:
            log.info("%s was kept despite: %s.", result.title, some_of(edits))


def announce_other_settings(catalog: Catalog, outlook: RunOutlook) -> None:
    """For a stage that is new here, say how the remote's of that name differs. Often it is only a path."""
    store, plan = outlook.store, outlook.plan
    new = [
        stage
        for stage in plan.stages
        if not (stage_link(store, plan, stage).is_symlink() or store.folder(stage.fingerprint).has_work())
        and all(store.folder(parent).has_work() for parent in stage.built_on)
    ]
    for stage in () if catalog.remote.failure else new[:_MOST_COMPARED]:
        with suppress(RemoteError, yaml.YAMLError):
            if keys := _differing_keys(catalog, plan.name, stage):
                log.warning(
                    '"%s" trains from its start, as the remote has it with a different %s. If that does not affect the '
                    "result, as with a path, stop the run and list the key in `untracked`.",
                    stage.key,
                    some_of(keys),
                )


def _differing_keys(catalog: Catalog, run: str, stage: Stage) -> list[str]:
    for entry in catalog.names(f"{run}/{stage.key}")[:1]:
        for manifest in catalog.manifests(entry.family).values():
            if manifest.folder == entry.folder and entry.family != family_of(stage):
                lines = differences(yaml.safe_load(manifest.config), stage.settings.plain())
                keys = [line.partition(": ")[0] for line in lines]
                return [key for key in keys if key.isprintable() and key.partition(".")[0] not in _NOT_FINGERPRINTED]
    return []
