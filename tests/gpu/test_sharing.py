"""Local jobs share the machine's GPUs."""

import os
import re
from itertools import combinations
from pathlib import Path

import pytest

from gpu_setups import TAGGER, on_gpus
from harness import config, elsewhere, launch
from running import ENVIRONMENT, make_project, snakemake, started
from stagewise.runtime import local_gpus

pytestmark = pytest.mark.gpu


def sweep(folder, at_once):
    callback = {"_target_": "on_gpu.Occupying", "folder": str(folder), "at_once": at_once}
    data = {"_target_": "on_gpu.Sentences", "splits": {"validation": None, "test": None}}
    return config(TAGGER, data=data, callbacks=[callback], sweep={"seed": [0, 1]})


def test_two_runs_give_each_job_a_gpu_of_its_own(monkeypatch):
    on_gpus(2, TAGGER)
    monkeypatch.setitem(ENVIRONMENT, local_gpus.VISIBLE, ",".join(gpu.name for gpu in local_gpus.visible()[:2]))
    monkeypatch.delitem(ENVIRONMENT, "STAGEWISE_FORK_SERVER", raising=False)
    (folder := Path("used").absolute()).mkdir()
    for name in ("first", "second"):
        with elsewhere(name):
            make_project(sweep(folder, at_once=2))
    with (
        elsewhere("first"),
        started("--cores", "4", "--verbose") as first,
        elsewhere("../second"),
        started("--cores", "4") as second,
    ):
        first.wait()
        second.wait()
    assert re.search("Provided resources: local_gpus=.*2", first.output)
    jobs = [file.read_text().split() for file in folder.iterdir()]
    together = [(one[0], other[0]) for one, other in combinations(jobs, 2) if one[1] < other[2] and other[1] < one[2]]
    assert len(jobs) == 4
    assert together
    assert all(one != other for one, other in together)


def test_a_task_gets_one_of_the_visible_gpus(monkeypatch):
    last = local_gpus.visible()[-1].name
    monkeypatch.setitem(ENVIRONMENT, local_gpus.VISIBLE, last)
    task = {"shell": "echo $CUDA_VISIBLE_DEVICES > ${out}/seen", "resources": {"gpus": 1}}
    make_project(config(TAGGER, tasks={"look": task}))
    assert "local_gpus=1" in snakemake("task_look", "--verbose").output
    assert Path("results/toy/look/seen").read_text().split() == [last]


@pytest.mark.skipif("CUDA_EMULATOR" not in os.environ, reason="no real GPU is sure to be idle")
def test_a_stage_on_the_cpu_points_to_an_idle_gpu():
    assert "resources: {gpus: 1}" in launch(config(TAGGER, resources=None)).train_log.read_text()
    on_purpose = config(TAGGER, resources=None, seed=1, trainer={"accelerator": "cpu"})
    assert "gpus" not in launch(on_purpose).train_log.read_text()
