"""The replaced kernels give what PyTorch's own give. They replace the CPU's here, which has the same operators."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves

from stagewise.training import kernels


@contextmanager
def replaced_kernels():
    library = kernels.replace_kernels.__wrapped__("CPU")
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        library._destroy()


def with_gradients(compute, inputs):
    torch.manual_seed(1)
    outputs = [leaf for leaf in tree_leaves(compute()) if torch.is_tensor(leaf) and leaf.is_floating_point()]
    return outputs, torch.autograd.grad(sum(output.square().sum() for output in outputs), inputs)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("weight", [None, torch.linspace(1, 2, 5)])
def test_the_cross_entropy_of_pictures(reduction, weight):
    logits, labels = torch.randn(2, 5, 3, 4, requires_grad=True), torch.randint(-1, 5, (2, 3, 4))

    def compute():
        return functional.cross_entropy(logits, labels, weight, ignore_index=-1, reduction=reduction)

    with replaced_kernels():
        found = with_gradients(compute, logits)
    assert found[0][0].grad_fn.name().startswith("NllLoss") == (reduction == "none")
    torch.testing.assert_close(found, with_gradients(compute, logits))


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [(nn.LSTM, {"proj_size": 2}), (nn.LSTM, {"bidirectional": True}), (nn.GRU, {"bias": False}), (nn.RNN, {})],
)
def test_a_recurrent_network_with_dropout_runs_layer_by_layer(kind, options, is_packed):
    network, inputs = kind(3, 4, 3, dropout=0.5, **options).double(), torch.randn(5, 2, 3).double()
    inputs = pack_padded_sequence(inputs, [5, 3]) if is_packed else inputs
    with replaced_kernels(), mock.patch.object(functional, "dropout", wraps=functional.dropout) as dropout:
        found = with_gradients(lambda: network(inputs), list(network.parameters()))
    assert dropout.call_count == 2
    torch.testing.assert_close(found, with_gradients(lambda: network(inputs), list(network.parameters())))
