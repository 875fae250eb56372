"""What hooks have done in one stage carries over a `full` hand-off, as it would within one stock Trainer."""

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from harness import bits, config, load, stop_at, train
from stagewise.errors import StagewiseError

CUT = [{"name": "a", "steps": 7}, {"name": "b", "steps": 8}]


def loader():
    inputs = torch.randn(40, 4, generator=torch.Generator().manual_seed(1))
    return DataLoader(TensorDataset(inputs, (inputs[:, 0] > 0).long()), batch_size=8)


class Base(pl.LightningModule):
    def __init__(self, note=""):
        super().__init__()
        torch.manual_seed(3)
        self.body, self.head = nn.Linear(4, 6), nn.Linear(6, 2)

    def training_step(self, batch, _):
        return nn.functional.cross_entropy(self.head(self.body(batch[0]).tanh()), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)


class Thawing(Base):
    def __init__(self, note=""):
        super().__init__()
        self.body.requires_grad_(False)

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.body.requires_grad_(True)


class Finetuning(pl.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.body)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.body, optimizer)


class Finetuned(Base):
    def configure_callbacks(self):
        return [Finetuning()]

    def configure_optimizers(self):
        return torch.optim.SGD([one for one in self.parameters() if one.requires_grad], 0.1, momentum=0.9)


class Anchored(Base):
    anchor = None

    def on_fit_start(self):
        if self.anchor is None:
            self.anchor = self.head.weight.detach().clone()

    def on_train_batch_end(self, *_):
        self.head.weight.data.lerp_(self.anchor, 0.1)


class Lookahead(pl.Callback):
    def __init__(self):
        self.slow = None

    def on_fit_start(self, trainer, module):
        if self.slow is None:
            self.slow = module.head.weight.detach().clone()

    def on_train_batch_end(self, trainer, module, *_):
        module.head.weight.data.lerp_(self.slow.lerp_(module.head.weight.data, 0.1), 0.1)


class Damped(Base):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.head.weight.register_hook(lambda gradient: gradient / 10)


class Swapping(Base):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.trainer.optimizers = [torch.optim.Adagrad(self.parameters())]


def settings(module, stages, callback=None):
    callbacks = [{"_target_": f"{__name__}.{callback.__name__}"}] if callback else []
    model = {"_target_": f"{__name__}.{module.__name__}"}
    sections = {"model": model, "data": f"{__name__}.loader", "callbacks": [*callbacks, "toys.Saboteur"]}
    return {"name": "toy", **sections, "stages": stages}


def stock(module, callback=None):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    model = module()
    pl.Trainer(max_steps=15, accelerator="cpu", callbacks=[callback()] if callback else [], **quiet).fit(
        model, loader()
    )
    return bits(model.state_dict())


def weights(folder):
    return bits(load(folder.path)["state_dict"])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("module", "callback", "change"),
    [
        (Thawing, None, {}),
        (Thawing, None, {"model": {"note": "unused"}}),
        (Finetuned, None, {}),
        (Anchored, None, {}),
        (Base, Lookahead, {"model": {"note": "unused"}}),
    ],
)
def test_two_stages_equal_one_stock_run_also_through_a_stop(module, callback, change):
    chosen = settings(module, [CUT[0], {**CUT[1], **change}], callback)
    stop_at(chosen, 11)
    assert weights(train(chosen)) == stock(module, callback)


@pytest.mark.filterwarnings("ignore")
def test_a_gradient_hook_from_training_stops_a_handoff_and_a_longer_stage_trains_from_its_start():
    with pytest.raises(StagewiseError, match="head.weight's gradient hook.* handoff: weights"):
        train(settings(Damped, CUT))
    assert weights(train(settings(Damped, [{"name": "a", "steps": 15}]))) == stock(Damped)


def test_an_optimizer_that_a_hook_has_replaced_is_named():
    with pytest.raises(StagewiseError, match="SGD .* hook .* Adagrad"):
        train(settings(Swapping, CUT))


def test_only_the_weights_that_zero_sets_start_a_new_average():
    stages = [CUT[0], {"name": "b", "steps": 0, "zero": {"keys": "head.bias"}}]
    parent = load(train(config(ema={"decay": 0.5}, stages=stages[:1])).path)["ema_state_dict"]
    assert parent["head.bias"].any()
    found = load(train(config(ema={"decay": 0.5}, stages=stages)).path)["ema_state_dict"]
    assert bits(found) == bits({**parent, "head.bias": torch.zeros(3)})


@pytest.mark.slow
def test_a_new_adapter_is_trained_on_the_average_that_its_parent_exports():
    adapter = {"_target_": "peft.LoraConfig", "r": 2, "target_modules": ["head"]}
    parent = load(train(config(ema={"decay": 0.5}, stages=CUT[:1])).path)["ema_state_dict"]
    found = load(train(config(ema={"decay": 0.5}, stages=[CUT[0], {**CUT[1], "adapter": adapter}])).path)
    assert torch.equal(found["state_dict"]["model.head.base_layer.weight"], parent["head.weight"])
