"""A ramp is accepted only if a step reads its attribute."""

import pytest
import torch

import ramping
from harness import config, train
from stagewise.errors import StagewiseError
from stagewise.user_state.attribute_paths import Attribute


def first_sample(data):
    samples = iter(data) if isinstance(data, torch.utils.data.IterableDataset) else map(data.__getitem__, range(2))
    next(samples)
    data.level = 7.0
    return next(samples)[0][0].item()


@pytest.mark.parametrize("kind", ["Levels", "Precomputed", "Extended", "Hoisted", "Lazy"])
def test_an_attribute_of_the_data_counts_as_read_if_setting_it_changes_the_next_sample(kind):
    data = getattr(ramping, kind)()
    assert Attribute.find(data, "level").is_read([]) == (first_sample(data) == 7)


def test_a_hyperparameter_that_the_constructor_has_copied_is_not_read():
    assert Attribute.find(ramping.Own(), "hparams.temperature").is_read([])
    assert not Attribute.find(ramping.Copied(), "hparams.temperature").is_read([])
    assert Attribute.find(ramping.Copied(), "temperature").is_read([])


@pytest.mark.slow
def test_the_layers_of_a_hugging_face_model_read_their_own_rate_and_not_that_of_its_config():
    import transformers

    sizes = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "vocab_size": 8,
    }
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    assert not Attribute.find(model, "config.attention_dropout").is_read(model.modules())
    assert Attribute.find(model, "model.layers.0.self_attn.attention_dropout").is_read(model.modules())


def test_a_data_module_returns_a_mix_without_a_loader_around_it():
    def settings(in_loader):
        data = {"_target_": "ramping.Mixing", "in_loader": in_loader}
        return config(model="ramping.Tempered", loss="torch.nn.MSELoss", data=data)

    with pytest.raises(StagewiseError, match="Return the Mix itself"):
        train(settings(True))
    assert train(settings(False)).record().state == "done"
