import argparse
import shutil
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import yaml
from omegaconf import OmegaConf

import gadgets
import toys
from harness import OWN, bits, command, config, elsewhere, load, result, rows, scheduler, train, uninterrupted, write
from setups import setup
from stagewise import StagewiseError


def go_on(*words):
    output = command("continue", *words)
    return output, Path("config/continue.yaml").read_text()


def test_the_file_alone_carries_on_optimizer_schedule_best_score_and_curves():
    chosen = setup("step schedule", stages=[{"name": "a", "steps": 3}, {"name": "b", "steps": 4}], ema={"decay": 0.5})
    with elsewhere("before"):
        before = train(chosen)
        shutil.copy(before.checkpoint, "../a.ckpt")
        best = before.record().best
    shutil.rmtree("before")
    output, text = go_on("a.ckpt", "--steps", 5)
    assert "  torch.optim.AdamW\n  torch.optim.lr_scheduler.CosineAnnealingLR\n" in output
    assert "  toys.Net\n" in output
    folder = train(text)
    assert result(folder.path) == uninterrupted({**chosen, "stages": [{"name": "a", "steps": 12}]})
    assert best["step"] in [entry["step"] for entry in load(folder.path)["stagewise"]["selection"]["validations"]]


def test_overrides_apply_and_the_batch_size_stays_on_other_hardware():
    folder = train(config(loader={"micro_batch_size": 4}, version="1e3", model={"_target_": "toys.Net", "width": 8}))
    written = yaml.safe_load(
        go_on(folder.checkpoint, "--epochs", 1, "--set", "data.noise=0.3", "--set", "resources.processes=4")[1]
    )
    assert (written["data"]["noise"], written["loader"], written["version"]) == (0.3, {"batch_size": 8}, "1e3")
    assert "exists" in command("continue", folder.checkpoint, "--steps", 1, ok=False)
    assert "either --steps or --epochs" in command("continue", folder.checkpoint, ok=False)
    assert "not a known key" in command(
        "continue", folder.checkpoint, "--steps", 1, "--set", "modle=1", "-o", "b.yaml", ok=False
    )
    assert not Path("b.yaml").exists()


def script(steps, model, optimizer, schedule):
    points = toys.Points()
    for _ in range(steps):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(points.inputs), points.targets).backward()
        optimizer.step()
        schedule.step()


SCRIPTED = config(
    model="gadgets.Linear",
    data={"_target_": "toys.Points", "noise": 0},
    loader={"batch_size": 40},
    scheduler=scheduler("StepLR", step_size=2),
)


@pytest.fixture
def scripted():
    model = gadgets.Linear()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    script(3, model, optimizer, schedule)
    states = {"model_state": model, "optimizer_state": optimizer, "scheduler_state": schedule}
    torch.save(
        {**{key: part.state_dict() for key, part in states.items()}, "epoch": 2, "args": argparse.Namespace()}, "a.pt"
    )
    return model, optimizer, schedule


def test_a_scripts_checkpoint_goes_on_as_the_script_would(scripted):
    assert "--configfile" in command("continue", "a.pt", "--steps", 3, ok=False)
    write(SCRIPTED, "base.yaml")
    folder = train(go_on("a.pt", "--steps", 3, "--configfile", "base.yaml")[1])
    script(3, *scripted)
    torch.testing.assert_close(load(folder.path)["state_dict"]["model.weight"], scripted[0].weight, atol=1e-6, rtol=0)
    assert [row["step"] for row in rows(folder.path)] == [4, 5, 6]


def test_a_schedule_that_the_script_has_not_saved_goes_on_by_the_step_or_is_refused(scripted):
    torch.save({"model_state": scripted[0].state_dict(), "optimizer_state": scripted[1].state_dict()}, "a.pt")
    settings = config(SCRIPTED, **{"continue": "a.pt"}, stages=[{"name": "a", "steps": 3}])
    assert [row["lr"] for row in rows(train(settings).path)] == pytest.approx([1e-3, 1e-4, 1e-4])
    other = scheduler("StepLR", step_size=2, gamma=0.5)
    with pytest.raises(StagewiseError, match="StepLR does not give its rate at step 3"):
        train(config(settings, scheduler=other))
    advised = [{"name": "a", "steps": 0}, {"name": "b", "steps": 3, "scheduler": other}]
    folder = train(config(settings, scheduler=None, stages=advised))
    assert [row["lr"] for row in rows(folder.path)] == pytest.approx([0.01, 0.01, 0.005])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"optimizer": {"_target_": "torch.optim.SGD", "lr": 0.1}}, "SGD.*betas.*lacks dampening"),
        ({"frozen": ["bias"]}, r"groups .*\[2\].*config.*\[1\]"),
        ({"scheduler": scheduler("CosineAnnealingLR", T_max=3)}, "CosineAnnealingLR.*T_max"),
        ({"model": {"_target_": "gadgets.Linear", "out_features": 5}}, r"shape: .*weight.*\[5"),
    ],
)
def test_a_mismatch_names_what_differs(scripted, change, message):
    with pytest.raises(StagewiseError, match=message):
        train(config(SCRIPTED, **{"continue": "a.pt"}, **change))


@pytest.mark.filterwarnings("ignore")
def test_a_plain_lightning_checkpoint_goes_on_with_its_optimizer():
    trainer = pl.Trainer(max_steps=4, logger=False, enable_checkpointing=False, limit_val_batches=0, accelerator="cpu")
    trainer.fit(toys.Algorithm(OmegaConf.create({"lr": 0.01})), torch.utils.data.DataLoader(toys.Points(), 8))
    trainer.save_checkpoint("a.ckpt")
    unchanged = load(train(config(OWN, **{"continue": "a.ckpt"}, stages=[{"name": "a", "steps": 0}])).path)
    assert bits(unchanged["optimizer_states"][0]["state"]) == bits(trainer.optimizers[0].state_dict()["state"])
    folder = train(config(OWN, **{"continue": "a.ckpt"}, stages=[{"name": "a", "until_step": 6}]))
    assert [(row["step"], row["lr"]) for row in rows(folder.path)] == [
        (5, pytest.approx(0.00625)),
        (6, pytest.approx(0.0075)),
    ]
