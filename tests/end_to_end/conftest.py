import shutil
from contextlib import chdir

import pytest

from running import make_project, snakemake
from setups import TWO_STAGES
from stagewise.store import locks


@pytest.fixture
def finished(tmp_path_factory, worker_id, project):
    """A copy of a project that has run to its end, in a folder with an awkward name. Returns that run's output."""
    base = tmp_path_factory.getbasetemp()
    original = (base if worker_id == "master" else base.parent) / "a b's $(x) & größe"
    with locks.hold(original.parent / "finished.lock", lambda holder: None):
        if not (original / "output").exists():
            original.mkdir(exist_ok=True)
            with chdir(original):
                make_project(TWO_STAGES)
                (original / "output").write_text(snakemake().output)
    shutil.copytree(original, project, symlinks=True, dirs_exist_ok=True)
    return (original / "output").read_text()
