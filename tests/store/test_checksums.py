"""Whatever has a checksum is verified where it is read, and a derived file that fails is made again."""

import json
from pathlib import Path

import pytest

import stagewise
from harness import STORE, command, config, elsewhere, plan, run_all, run_job, stop_at, train, train_on
from stagewise import StagewiseError
from stagewise.store.outputs import record_file
from stagewise.workflow.planning import align_results


def flip_a_bit(path, position=0.5):
    data = bytearray(Path(path).read_bytes())
    data[int(len(data) * position)] ^= 0x40
    Path(path).write_bytes(data)


def flip_a_weight(path, folder):
    """Within the bytes of a tensor, where no reader notices."""
    weight = stagewise.load(folder).head.weight.detach().numpy().tobytes()
    data = Path(path).read_bytes()
    flip_a_bit(path, (data.index(weight) + 3.5) / len(data))


def run_again(settings):
    align_results(STORE, plan(settings))
    return run_all(settings)


@pytest.mark.parametrize("name", ["checkpoint.ckpt", "model.safetensors"])
def test_a_damaged_file_is_refused_by_convert_and_by_init(name):
    run_all(config())
    path = Path("results/toy/a", name).absolute()
    flip_a_weight(path, path.parent)
    assert "checksum" in command("convert", path, "out.safetensors", ok=False)
    with elsewhere("other"), pytest.raises(StagewiseError, match="checksum"):
        train(config(init=str(path)))


@pytest.mark.slow
def test_a_damaged_share_is_refused():
    Path("trouble").write_text("on_train_batch_start 3 SIGTERM")
    (shares,) = train_on(2, config(), strategy="fsdp").checkpoints.iterdir()
    command("convert", shares, "sound.safetensors")
    flip_a_bit(next(shares.glob("__1_*")), 0.01)
    assert "checksum" in command("convert", shares, "out.safetensors", ok=False)


def test_a_damaged_checkpoint_of_an_unfinished_stage_is_refused():
    (path,) = stop_at(config(), 3).checkpoints.iterdir()
    flip_a_bit(path, 0.6)
    command("convert", path, "out.safetensors", ok=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "rule"),
    [("model.safetensors", "convert_a"), ("test.json", "test_a"), ("export/model.safetensors", "export_a")],
)
def test_a_damaged_derived_file_is_made_again(name, rule):
    chosen = config(export={"dtype": "float16"})
    run_all(chosen)
    path = Path("results/toy/a", name)
    before = path.read_bytes()
    assert run_again(chosen) == []
    flip_a_bit(path, 0.9)
    assert run_again(chosen) == [rule]
    assert path.read_bytes() == before


@pytest.mark.slow
def test_damaged_blocks_come_back_from_the_checkpoint():
    Path("t.csv").write_text("x,y\n" + "".join(f"{n},{n % 2}\n" for n in range(20)))
    data = {"_target_": "stagewise.Table", "path": "t.csv", "target": "y", "splits": {"test": None}}
    blocks = {"target": {"steps": "stagewise.Labels"}}
    run_all(chosen := config(data=data, blocks=blocks, model="torch.nn.Linear", holdout={"validation": 0.2}))
    before = Path("results/toy/a/blocks.json").read_bytes()
    flip_a_bit("results/toy/a/blocks.json")
    assert run_again(chosen) == []
    assert Path("results/toy/a/blocks.json").read_bytes() == before


@pytest.mark.slow
def test_an_evaluation_refuses_weights_that_were_damaged_after_the_run_began():
    run_all(config())
    flip_a_bit("results/toy/a/model.safetensors", 0.9)
    with pytest.raises(StagewiseError, match="checksum"):
        run_job("test", plan(config()).stages[0])


@pytest.mark.slow
def test_a_derived_file_from_before_its_checksum_was_recorded_stands():
    run_all(config())
    record_file(Path("results/toy/a/model.safetensors")).unlink()
    assert run_again(config()) == []


@pytest.mark.slow
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("")])
def test_a_task_runs_again_if_any_of_its_files_is_damaged(damage):
    chosen = config(tasks={"t": {"shell": "for n in $(seq 1000 2100); do echo $n > ${out}/$n; done"}})
    run_job("task", plan(chosen).tasks[0])
    files = STORE.folder(plan(chosen).tasks[0].fingerprint).path / "files"
    (files / "added-by-a-reader").touch()
    assert json.loads(command("status", "--json"))["tasks"][0]["state"] == "done"
    damage(files / "2099")
    assert json.loads(command("status", "--json"))["tasks"][0]["state"] == "waiting"
    run_job("task", plan(chosen).tasks[0])
    assert (files / "2099").read_text() == "2099\n"
