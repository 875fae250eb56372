import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from harness import STORE, command, config, evaluate, launch, plan, stop_at, train, write
from stagewise.store import locks
from stagewise.store.plans import mark_in_use, save_plan
from toys import Crash

TWO = config(
    stages=[{"name": "a", "steps": 6}, {"name": "b", "steps": 6, "data": {"noise": 0.2}}], checkpoint={"every_steps": 2}
)


def status():
    return json.loads(command("status", "--json"))["stages"]


def states():
    return [(stage["state"], stage["step"]) for stage in status()]


def test_each_state_shows_and_a_killed_job_is_interrupted():
    write(TWO)
    assert states() == [("waiting", None)] * 2
    assert not Path("results").exists()
    Path("trouble").write_text("on_train_batch_start 9 crash")
    with pytest.raises(Crash):
        train(TWO)
    assert states() == [("done", 6), ("interrupted", 8)]
    with locks.hold(Path("results/_store/locks", plan(TWO).stages[1].fingerprint), print):
        assert states()[1] == ("running", 8)


@pytest.mark.slow
def test_a_failed_stage_gives_its_cause_its_log_and_its_progress():
    Path("trouble").write_text("on_train_batch_start 7 bug")
    launch(config(validation={"every_steps": 3}, checkpoint={"every_steps": 3}))
    (found,) = status()
    assert (found["state"], found["step"], found["end"], found["attempts"]) == ("failed", 6, 12, 1)
    assert found["seconds_left"] == pytest.approx(6 / found["speed"])
    assert {"loss", "val_loss"} <= found["latest"].keys()
    assert found["best"]["step"] in (3, 6)
    assert "a failed: ValueError: the toy has a bug\n  Its log is results/toy/a/train.log" in command("status")


def test_a_stage_that_will_train_again_says_why():
    train(TWO)
    write(
        config(
            TWO,
            optimizer={**TWO["optimizer"], "lr": 3e-4},
            loader={"workers": 2},
            stages=[TWO["stages"][0], {**TWO["stages"][1], "optimizer": {"lr": 0.01}}],
        )
    )
    assert [stage["trains_again_because"] for stage in status()] == [
        ["optimizer.lr: 0.01 -> 3e-4"],
        ["its parent changed"],
    ]


def test_status_imports_no_torch():
    write(TWO)
    code = "import sys; from stagewise.cli.main import app; app(['status'], standalone_mode=False); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "waiting" in modules
    assert not {"torch", "numpy", "snakemake"} & set(modules)


def test_the_dag_shows_states_steps_and_changes_and_text_stays_text():
    stop_at(config(TWO, stages=[TWO["stages"][0], {**TWO["stages"][1], "version": '<b>"&'}]), 8)
    text = command("dag")
    assert 'job0["train_a<br/>done, step 6 of 6"]:::done' in text
    assert (
        "interrupted, step 8 of 12<br/>data.noise: none #8594; 0.2<br/>version: none #8594; #60;b#62;#34;#38;" in text
    )
    assert "job0 --> job3" in text
    command("dag", "-o", "dag.svg")
    assert 'version: none → <b>"&' in list(ElementTree.parse("dag.svg").getroot().itertext())


@pytest.mark.slow
def test_clean_removes_only_when_told_and_never_what_is_linked_or_in_use():
    old = train(config(TWO, seed=1))
    in_use = mark_in_use(save_plan(STORE, plan(config(TWO, seed=2))))
    busy = train(config(TWO, seed=2))
    source = train(config(seed=3))
    chosen = config(TWO, init=str(source.checkpoint), checkpoint={"every_steps": 1, "milestones": [2], "keep_last": 3})
    evaluate(chosen)
    before = sorted(Path("results").rglob("*"))
    listed = command("clean")
    assert f'{old.path}  old result of "b"' in listed
    assert sorted(Path("results").rglob("*")) == before
    command("clean", "--delete")
    assert (old.path.exists(), busy.checkpoint.exists(), source.checkpoint.exists()) == (False, True, True)
    assert sorted(path.name for path in Path("results/toy/a/checkpoints").iterdir()) == [
        "step-00000002.ckpt",
        "step-00000006.ckpt",
    ]
    assert states() == [("done", 6), ("done", 12)]
    in_use.close()
    command("clean", "--delete")
    assert not busy.path.exists()


@pytest.mark.parametrize("name", ["status", "dag"])
def test_configs_and_overrides_are_listed_as_for_snakemake(name):
    write(TWO)
    write({"stages": [{"name": "other", "steps": "${vars.n}"}]}, "more.yaml")
    shown = command(name, "--config", "seed=1", "vars={n: 77}", "--configfile", "config/config.yaml", "more.yaml")
    assert "other" in shown
    assert "77" in shown
