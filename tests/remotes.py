"""Machines that share a remote. The remote is read as its design page describes it, without the library."""

import hashlib
import json
import re
from contextlib import contextmanager
from pathlib import Path

import pytest

from editing import LINE, edit, forget_project_modules, plain_run, write_line_project
from harness import command, config, elsewhere, write

PLAIN = config(checkpoint={"every_steps": 2})
TWO = config(LINE, stages=[{"name": "a", "steps": 3}, {"name": "b", "steps": 3}])


@contextmanager
def clone(name, *edits):
    with elsewhere(name), pytest.MonkeyPatch.context() as patches:
        patches.syspath_prepend(Path.cwd())
        if not Path("line.py").exists():
            write_line_project()
        for change in edits:
            edit(*change)
        try:
            yield
        finally:
            forget_project_modules()


GAIN = ("line.py", "GAIN = 1.0", "GAIN = 2.0")
SLOPE = ("points/training", "1 2\n2 4", "1 3\n2 6")


def shared(settings):
    plain_run(settings)
    command("push")


def with_remote(settings, remote):
    return config(settings, remote=str(getattr(remote, "address", remote)))


def pulled(settings, *names):
    write(settings)
    return command("pull", *names)


def manifests(remote):
    if hasattr(remote, "keys"):
        return [json.loads(text) for key in remote.keys("manifests/") if (text := remote.read(key))]
    return [json.loads(path.read_bytes()) for path in sorted(remote.glob("manifests/*/*.json"))]


def steps_in(remote):
    """For each manifest, the steps of its checkpoints."""
    found = (re.findall(r"checkpoints/step-(\d+)", " ".join(one["files"])) for one in manifests(remote))
    return [sorted(set(map(int, steps))) for steps in found]


def has_step(remote, step):
    return any(step in steps for steps in steps_in(remote))


def rewrite_manifests(remote, change):
    """As anyone can who may write to the remote."""
    for path in list(remote.glob("manifests/*/*.json")):
        manifest = json.loads(path.read_bytes())
        change(manifest)
        path.unlink()
        text = json.dumps(manifest).encode()
        path.with_name(f"{hashlib.sha256(text).hexdigest()}.json").write_bytes(text)
