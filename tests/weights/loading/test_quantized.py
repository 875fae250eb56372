import pytest
import safetensors.torch
import torch
from torch import nn

from stagewise import StagewiseError, convert, load_weights, read_weights

WEIGHT = torch.linspace(-0.106, 0.106, 16).view(4, 4)
FP8 = (WEIGHT / 0.106 * 448).to(torch.float8_e4m3fn)
INT8 = (WEIGHT / 0.106 * 127).round().to(torch.int8)


def model():
    return nn.ModuleDict({"first": nn.Linear(4, 4), "second": nn.Linear(4, 4)})


def save(first):
    state = {name: value for name, value in model().state_dict().items() if name != "first.weight"}
    safetensors.torch.save_file({**state, **{f"first.{name}": value for name, value in first.items()}}, "a.safetensors")
    return "a.safetensors"


@pytest.mark.parametrize("options", [{}, {"strict": False}, {"ignore": ["*scale*", "*SCB", "*absmax"]}], ids=str)
@pytest.mark.parametrize(
    "first",
    [
        {"weight": FP8, "weight_scale": torch.tensor(0.106 / 448)},
        {"weight": FP8, "weight_scale_inv": torch.ones(1, 1)},
        {"weight": FP8, "scale_weight": torch.ones(())},
        {"weight": FP8, "scale": torch.ones(1).to(torch.float8_e8m0fnu)},
        {"weight": INT8, "SCB": torch.ones(4)},
        {"weight": torch.ones(8, 1, dtype=torch.uint8), "weight.absmax": torch.ones(1)},
        {"qweight": torch.ones(1, 4, dtype=torch.int32), "scales": torch.ones(1, 4)},
    ],
    ids=" ".join,
)
def test_quantized_weights_do_not_go_into_a_float_model(first, options):
    with pytest.raises(StagewiseError, match=r"is quantized: first\.q?weight .* dequantize"):
        load_weights(model(), save(first), **options)


def test_narrow_weights_load_without_a_scale_or_into_a_model_that_applies_it():
    load_weights(plain := model(), save({"weight": WEIGHT.to(torch.float8_e4m3fn)}))
    assert plain["first"].weight.max().item() == pytest.approx(0.106, rel=0.05)
    scaled = model()
    scaled["first"].register_buffer("weight_scale", torch.ones(()))
    load_weights(scaled, save({"weight": FP8, "weight_scale": torch.tensor(0.106 / 448)}))
    assert (scaled["first"].weight * scaled["first"].weight_scale).max().item() == pytest.approx(0.106)


def test_a_conversion_copies_quantized_weights_but_does_not_widen_them():
    source = save({"weight": FP8, "weight_scale": torch.tensor(0.106 / 448)})
    convert(source, "b.safetensors")
    assert read_weights("b.safetensors")["first.weight"].dtype == torch.float8_e4m3fn
    with pytest.raises(StagewiseError, match="a.safetensors is quantized"):
        convert(source, "c.safetensors", dtype="float32")


def test_scales_in_an_entry_of_their_own_are_found():
    state = {**model().state_dict(), "first.weight": INT8}
    torch.save({"model": state, "scales": {"first.weight": torch.tensor(0.106 / 127)}}, "a.pt")
    with pytest.raises(StagewiseError, match="quantized.* scales.first.weight"):
        load_weights(model(), "a.pt")
