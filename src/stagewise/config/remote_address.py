"""The config's `remote`: a bucket with a prefix, or a folder."""

import os
import re
from pathlib import Path

from stagewise.config.tree import Node

SCHEMES = ("s3", "gs", "az")

_BUCKET = re.compile(rf"({'|'.join(SCHEMES)})://[A-Za-z0-9][\w.-]*(/[^/?#]+)*")


def is_bucket(address: str) -> bool:
    return "://" in address


def problem_with(address: str) -> str | None:
    """Say what is wrong with an address, as a predicate."""
    if "${secret:" in address or (is_bucket(address) and re.search(r"://[^/]*@|\?", address)):
        return "holds credentials. Remove them: they are read from the provider's usual variables and files."
    if re.match(r"[a-z][a-z0-9]+:/", address, re.IGNORECASE) and (
        not _BUCKET.fullmatch(address) or {".", ".."} & set(address.split("/"))
    ):
        return f'is "{address}". Write s3://bucket/prefix, gs://bucket/prefix, az://container/prefix, or a folder.'
    return None


def checked_address(node: Node) -> str | None:
    """Return the address without a closing slash. A folder's is absolute."""
    if node.value in (None, ""):
        return None
    if not isinstance(node.value, str):
        raise node.error("should be an address such as s3://bucket/project, or a folder.")
    address = node.value.strip().rstrip("/") or "/"
    if problem := problem_with(address):
        raise node.error(problem)
    if is_bucket(address):
        return address
    folder = Path(os.path.abspath(Path(address).expanduser()))  # noqa: PTH100 (a link may lead elsewhere on a node)
    if folder.resolve().is_relative_to(Path("results").resolve()) or Path.cwd().is_relative_to(folder.resolve()):
        raise node.error(f"is {folder}, which overlaps with results/. Name a folder of its own, on another disk.")
    return str(folder)
