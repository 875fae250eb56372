"""Writes an archive for test_formats.py: python make_archive.py CHECKOUT PROJECT ARCHIVE

CHECKOUT is the release that runs. PROJECT is a folder with project.py and config/config.yaml, whose run is called
`stored` and has the stages `first` and `second`. A callback stops or kills `second` while the file `stop` exists.
"""

import csv
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from safetensors.torch import load_file

checkout, project, archive = (Path(name).resolve() for name in sys.argv[1:])
SECOND = Path("results/stored/second")


def snakemake():
    workflow = ["-s", checkout / "Snakefile", "--workflow-profile", checkout / "profiles/default", "--retries", "0"]
    environment = {**os.environ, "PYTHONPATH": str(checkout / "src")}
    return subprocess.run(["snakemake", "--cores", "2", *workflow], env=environment, start_new_session=True).returncode


def read(name):
    return json.loads((SECOND / name).read_text())


with tempfile.TemporaryDirectory() as scratch:
    os.chdir(shutil.copytree(project, Path(scratch, "running")))
    Path("stop").touch()
    assert snakemake() != 0
    Path("stop").unlink()
    without = shutil.ignore_patterns(".snakemake", "__pycache__", "logs", "*.log", "reports")
    stopped, stopped_at = shutil.copytree(".", Path(scratch, "stopped"), True, without), read("stage.json")["step"]
    assert snakemake() == 0
    with (SECOND / "metrics.csv").open() as file:
        rows = [{name: float(value) for name, value in row.items() if value} for row in csv.DictReader(file)]
    expected = {
        "stopped_at": stopped_at,
        "record": {key: read("stage.json")[key] for key in ("step", "reached", "ended_by")},
        "validation": read("validation.json")["metrics"],
        "rows": rows,
        "weights": {key: tensor.flatten().tolist() for key, tensor in load_file(SECOND / "model.safetensors").items()},
    }
    (stopped / "expected.json").write_text(json.dumps(expected))
    with tarfile.open(archive, "w:gz") as packed:
        for path in sorted(stopped.iterdir()):
            packed.add(path, path.name)
