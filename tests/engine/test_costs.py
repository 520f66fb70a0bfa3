"""The products' operation counts, held against arithmetic on the ops that real layers call."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from gradcost.engine.ops import flops
from gradcost.engine.ops.costs import seconds_of
from gradcost.engine.techniques.checkpoint.dry_run import DryRun


class Counting(TorchDispatchMode):
    flops = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.flops += flops.flops_of(func, args, kwargs or {}, result)
        return result


def flops_of(layer, *shape):
    with Counting() as counting:
        layer(torch.randn(shape))
    return counting.flops


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize(("given", "made"), [(4, 4), (4, 6), (6, 4)])
@pytest.mark.parametrize(("kind", "positions"), [(nn.Conv2d, 4 * 4), (nn.ConvTranspose2d, 8 * 8)])
def test_a_convolution_uses_each_weight_once_a_position(kind, positions, given, made, groups):
    layer = kind(given, made, 2, stride=2, groups=groups)
    assert flops_of(layer, 3, given, 8, 8) == 2 * 3 * positions * layer.weight.numel()


@pytest.mark.parametrize("bias", [True, False])
def test_an_lstm_uses_each_weight_once_a_token(bias):
    weights = 4 * 16 * (8 + 16)
    assert flops_of(nn.LSTM(8, 16, bias=bias), 5, 32, 8) == 2 * 5 * 32 * weights


def test_a_causal_convolution_counts_the_positions_that_its_padding_adds():
    layer = nn.Conv1d(4, 4, 3, padding=2)
    assert flops_of(layer, 3, 4, 8) == 2 * 3 * 10 * layer.weight.numel()


@pytest.mark.parametrize(
    ("kind", "padding", "positions"), [(nn.Conv1d, 2, 10), (nn.ConvTranspose1d, 0, 8)]
)
def test_convolutions_of_the_same_shapes_differ_by_being_transposed(kind, padding, positions):
    """Both take [3, 4, 8] to [3, 4, 10] with a weight of [4, 4, 3]."""
    layer, x = kind(4, 4, 3, padding=padding), torch.randn(3, 4, 8, requires_grad=True)
    assert (layer(x).shape, layer.weight.shape) == ((3, 4, 10), (4, 4, 3))
    expected = 2 * 3 * positions * 4 * 4 * 3
    assert flops_of(layer, 3, 4, 8) == expected
    dry_run = DryRun(layer, [lambda: layer(x).sum()], x.device)
    with dry_run.undone():
        node = dry_run.largest_forward().nodes[0]
    tensors = [x, layer.weight, layer.bias], [layer(x)]
    assert node.seconds == seconds_of("convolution", *tensors, "cpu", flops=expected)
