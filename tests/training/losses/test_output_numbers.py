import pytest

from harness import config, evaluate, rows, train, train_on
from mix_setups import member

CHOSEN = config(
    model="ramping.Rewarded",
    loss=None,
    data=member("Indexed", 0, 16),
    loader={"shuffle": False, "micro_batch_size": 2},
)


@pytest.mark.parametrize("run", [train, pytest.param(lambda chosen: train_on(2, chosen), marks=pytest.mark.slow)])
def test_the_single_numbers_beside_the_loss_are_curves_in_training(run):
    found = rows(run(CHOSEN).path)
    assert [(row["reward"], row["kl"]) for row in found[:2]] == [(3.5, 0.25), (11.5, 0.25)]
    assert "logits" not in found[0]


def test_they_are_measured_in_validation_too():
    assert evaluate(CHOSEN)["metrics"]["reward"] == 7.5
