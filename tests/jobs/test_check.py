import pytest

from harness import OWN, STORE, config, plan, scheduler
from stagewise import StagewiseError
from stagewise.jobs.check import check_plan


def check(last):
    check_plan(STORE, plan(config(stages=[{"name": "a", "steps": 1}, {"name": "b", "steps": 1, **last}])))


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ({"model": {"_target_": "toys.Nett"}}, r'model._target_ is wrong: .*Did you mean "Net"'),
        ({"data": {"_target_": "absent.Data"}}, r"data._target_ is wrong: .*No module named 'absent'"),
        ({"model": {"widht": 3}}, r'model.widht is not an argument of toys.Net. Did you mean "width"'),
        ({"model": {"norm": "no"}}, r"model.norm is the text .* Write true or false"),
        ({"optimizer": {"momentum": 0.9}}, r"optimizer.momentum is not an argument"),
        ({"data": {"splits": {"test": {"size": 3}}}}, r"data.splits.test.size is not an argument"),
        ({"scheduler": scheduler("StepLR")}, r'scheduler lacks "step_size"'),
        ({"scheduler": scheduler("ReduceLROnPlateau")}, r"scheduler needs a metric to watch"),
        ({"callbacks": [{"_target_": "toys.Journal", "x": 1}]}, r"callbacks\[0\].x is not an argument"),
        ({"optimizer": {"_target_": "torch.optim.SGD"}}, r"optimizer._target_ is SGD.*handoff: weights"),
    ],
)
def test_a_mistake_in_the_last_stage_is_found_before_anything_trains(last, message):
    with pytest.raises(StagewiseError, match=rf"config/config.yaml:\d+: stages\[1\].{message}"):
        check(last)


def test_a_section_that_a_users_module_would_ignore_is_refused():
    with pytest.raises(StagewiseError, match="optimizer would have no effect: Algorithm is a LightningModule"):
        check({"model": OWN["model"], "loss": None})


def test_validating_on_the_training_data_gets_a_warning(caplog):
    check({"data": {"_target_": "toys.Epochs"}})
    assert "takes no `split` argument, so the validation split is the training data" in caplog.text
