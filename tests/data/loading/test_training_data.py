import pytest

import toys
from harness import OWN, config, journal, rows, train, train_through
from stagewise import StagewiseError


def test_every_worker_sees_the_right_epoch_also_after_a_resume():
    chosen = config(model="toys.Echo", loss=None, data="toys.Epochs", loader={"workers": 2})
    folder = train_through(chosen, "on_train_batch_start 6 SIGTERM")
    assert [row["loss"] for row in rows(folder.path)] == [0] * 5 + [1] * 5 + [2] * 2


def test_a_dataset_is_rebuilt_every_n_epochs():
    folder = train(config(data="toys.growing", loader={"rebuild_every_epochs": 2}))
    assert [step for *_, step in journal(folder.path, "epoch end")] == [2, 4, 8, 12]


def test_a_custom_collate_function_makes_the_batches():
    folder = train(config(model="toys.Echo", loss=None, data="toys.Epochs", loader={"collate": "toys.summed"}))
    assert rows(folder.path)[-1]["loss"] == 2 * 8


def test_a_data_modules_own_batch_size_is_used_unless_the_config_has_one(caplog):
    own = config(OWN, data={"_target_": "toys.Loaders", "batch_size": 10}, stages=[{"name": "a", "epochs": 1}])
    assert train({**own, "loader": None}).record().step == 4
    assert train(own).record().step == 5
    assert "loader.batch_size (8) replaces the DataLoader's own (10)" in caplog.text


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("dataset", [toys.Points, toys.Stream])
def test_less_data_than_one_step_is_an_error(dataset, workers):
    with pytest.raises(StagewiseError, match="5 samples, which is less than one step of 8"):
        train(config(data={"_target_": f"toys.{dataset.__name__}", "count": 5}, loader={"workers": workers}))
