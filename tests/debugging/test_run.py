import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import stagewise
from harness import STORE, config, plan, result, run_all, train, uninterrupted, write
from running import BIN, ENVIRONMENT, PATIENCE, make_project, snakemake
from setups import TWO_STAGES
from stagewise import StagewiseError

EDITED = """
import toys

class Net(toys.Net):
    def forward(self, inputs):
        {line}
        return super().forward(inputs)
"""


def process_state():
    return (
        dict(os.environ),
        list(sys.path),
        torch.get_num_threads(),
        torch.is_grad_enabled(),
        torch.get_rng_state().tolist(),
        signal.getsignal(signal.SIGINT),
        signal.getsignal(signal.SIGTERM),
    )


@pytest.mark.slow
def test_two_stages_train_in_one_process_which_stays_as_it_was():
    settings = {**TWO_STAGES, "resources": {"threads": 2}}
    write(settings)
    with torch.no_grad():
        before = process_state()
        folders = [stagewise.run(stage["name"]) for stage in settings["stages"]]
        assert process_state() == before
    assert folders == [Path("results/toy", stage["name"]) for stage in settings["stages"]]
    assert "Finished at step" in (folders[1] / "train.log").read_text()
    assert (folders[1] / "model.safetensors").exists()
    assert stagewise.run(folders[1].name) == folders[1]
    assert [rule for rule in run_all(settings) if rule.startswith(("train", "convert"))] == []


def test_a_config_file_and_overrides_are_those_of_snakemake_also_in_a_thread():
    write(config(), "other.yaml")
    thread = threading.Thread(target=stagewise.run, args=["a", "other.yaml", {"optimizer": {"lr": 1e-5}, "seed": 3}])
    thread.start()
    thread.join()
    expected = uninterrupted(config(seed=3, optimizer={"_target_": "torch.optim.AdamW", "lr": 1e-5}))
    assert result("results/toy/a") == expected
    assert stagewise.run("a", Path("other.yaml"), ["seed=3", "optimizer={lr: 1e-5}"]) == Path("results/toy/a")
    assert result("results/toy/a") == expected


@pytest.mark.parametrize(
    ("settings", "stage", "message"),
    [
        (config(optimiser={}), "a", 'Did you mean "optimizer"'),
        (config(model={"_target_": "toys.Net", "widht": 3}), "a", 'Did you mean "width"'),
        (config(), "b", 'no stage "b"'),
        (config(sweep={"seed": [0, 1]}), "a", "Name one: seed=0/a, seed=1/a"),
        (config(tasks={"t": {"shell": "true"}}), "t", "is a task"),
    ],
)
def test_a_mistake_is_an_exception(settings, stage, message):
    write(settings)
    with pytest.raises(StagewiseError, match=message):
        stagewise.run(stage)


@pytest.mark.slow
def test_a_bug_leads_with_the_users_frames_and_its_mend_is_seen_by_the_next_call(monkeypatch):
    monkeypatch.delitem(sys.modules, "edited", raising=False)
    write(config(model="edited.Net"))
    write(EDITED.format(line="1 / 0"), "edited.py")
    with pytest.raises(StagewiseError, match=r'\ATraceback.*\n  File ".*edited.py", line 6') as raised:
        stagewise.run("a")
    assert isinstance(raised.value.__cause__, ZeroDivisionError)
    assert STORE.folder(plan(config(model="edited.Net")).stages[0].fingerprint).record().state == "failed"
    write(EDITED.format(line="raise SystemExit(3)"), "edited.py")
    with pytest.raises(StagewiseError, match="has called exit"):
        stagewise.run("a")
    write(EDITED.format(line=""), "edited.py")
    assert result(stagewise.run("a")) == uninterrupted(config())


def test_ctrl_c_saves_and_the_next_call_goes_on():
    write(config())
    Path("trouble").write_text("on_train_batch_start 4 SIGINT")
    with pytest.raises(StagewiseError, match="interrupted"):
        stagewise.run("a")
    folder = stagewise.run("a")
    assert "Resuming at step 5" in (folder / "train.log").read_text()
    assert result(folder) == uninterrupted(config(), train)


@pytest.mark.slow
def test_the_command_gives_a_prompt_and_the_bits_of_a_job_after_snakemake_has_made_the_rest():
    settings = {**TWO_STAGES, "model": "edited.Net", "data": {"_target_": "toys.Points", "splits": {"test": None}}}
    make_project(settings)
    first, second = (stage["name"] for stage in settings["stages"])
    is_asked = "__import__('os').environ.pop('ASK', '') == __import__('sys').argv[1]"
    write(EDITED.format(line=f"if self.training and {is_asked}: breakpoint()"), "edited.py")
    done = subprocess.run(
        [BIN / "stagewise", "run", second],
        input="p 'shape', tuple(inputs.shape)\nc\n",
        env={**ENVIRONMENT, "ASK": "run"},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stderr
    assert "(Pdb) ('shape', (4, 4))" in done.stdout
    assert f"Snakemake runs first: train_{first}" in done.stderr
    assert "Warning" not in done.stderr
    in_foreground = result(f"results/toy/{second}")
    assert snakemake("-n", f"convert_{second}").jobs == set()
    snakemake(f"train_{second}", "--forcerun", f"train_{second}")
    assert result(f"results/toy/{second}") == in_foreground


@pytest.mark.slow
def test_a_notebook_trains_and_outlives_a_mistake():
    import nbclient
    import nbformat

    make_project(config())
    cells = [
        "import stagewise\nstagewise.run('a', overrides={'sead': 1})",
        "folder = stagewise.run('a')\nprint(type(stagewise.load(folder)).__name__)",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    nbclient.execute(notebook, allow_errors=True, timeout=PATIENCE)
    assert notebook.cells[0].outputs[-1].ename == "ConfigError"
    shown = "".join(output.text for output in notebook.cells[1].outputs)
    assert "[a] Finished at step 12." in shown
    assert "Net\n" in shown
    assert result("results/toy/a") == uninterrupted(config())
