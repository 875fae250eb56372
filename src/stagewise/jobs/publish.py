"""Uploads a stage's model to the Hugging Face Hub."""

import json
import logging
import re
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from stagewise.errors import StagewiseError
from stagewise.jobs.kinds import KINDS
from stagewise.store import atomic
from stagewise.store.job_context import JobContext
from stagewise.store.outputs import verified_output, verify_side_files

log = logging.getLogger(__name__)

# Files that an earlier upload may have left, and that a loader would mistake for part of this one.
_MODEL_FILES = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|blocks\.json")


def publish_stage(job: JobContext) -> None:
    stage, settings, folder = job.stage, job.stage.settings.export, job.folder
    assert settings.publish is not None
    files = _files_to_upload(job)
    api = HfApi()
    try:
        api.create_repo(settings.publish, private=settings.private, exist_ok=True)
        stale = [
            name for name in api.list_repo_files(settings.publish) if _MODEL_FILES.fullmatch(name) and name not in files
        ]
        commit = api.create_commit(
            settings.publish,
            [*(CommitOperationAdd(name, file) for name, file in files.items()), *map(CommitOperationDelete, stale)],
            commit_message=f"Stage {stage.name} at step {folder.record().step}",
        )
    except Exception as error:
        cause = " ".join(str(error).split())
        raise StagewiseError(
            f"{settings.publish} could not be published: {cause} It needs a token with write access: `hf auth login`."
        ) from None
    record = {"repo": settings.publish, "commit": commit.oid, "files": list(files)}
    atomic.write_text(job.output, json.dumps(record, indent=2) + "\n")
    log.info("Published %s.", commit.commit_url)


def _files_to_upload(job: JobContext) -> dict[str, Path]:
    """Return files by name: the export if any, else the Hugging Face folder, else the weights and fitted blocks."""
    folder = job.folder
    if job.stage.settings.export.converts:
        return _files_in(verified_output(KINDS["export"].output(folder, job.stage, "")))
    if folder.hugging_face.is_dir():
        verify_side_files(folder.model, folder.hugging_face.name)
        return _files_in(folder.hugging_face)
    return {file.name: file for file in (verified_output(folder.model), folder.blocks) if file.exists()}


def _files_in(folder: Path) -> dict[str, Path]:
    return {file.relative_to(folder).as_posix(): file for file in sorted(folder.rglob("[!.]*")) if file.is_file()}
