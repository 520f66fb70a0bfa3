"""Graphs in which per-sample gradients are easy to get wrong, for `chains.chain`."""

import torch
from torch import nn

from tests.support.chains import Apply, LastStep, Matmul, Residual


class Twice(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(self.layer(x).tanh())


class With(nn.Module):
    """A function of the input and a bare parameter."""

    def __init__(self, shape, function):
        super().__init__()
        self.bare, self.function = nn.Parameter(torch.randn(shape)), function

    def forward(self, x):
        return self.function(x, self.bare)


def swap():
    return Apply(lambda x: x.transpose(0, 1))


def perceptron():
    layers = [
        nn.Linear(2, 3),
        nn.Sigmoid(),
        Matmul(3, 2),
        nn.Tanh(),
        nn.Softplus(),
        nn.Linear(2, 3),
    ]
    return (2,), [*layers, nn.Linear(3, 2).requires_grad_(False), nn.ELU(), nn.Linear(2, 2)]


def _sequence(*layers):
    """As many positions as there are samples, and as many features."""
    return (3, 2), [nn.Linear(2, 3), *layers]


BY_RULES = {
    "tied": lambda: ((3,), [Twice(nn.Linear(3, 3))]),
    "tied convolution": lambda: ((2, 4), [Twice(nn.Conv1d(2, 2, 3, padding=1))]),
    "time first": lambda: _sequence(swap(), nn.Linear(3, 3), nn.Tanh(), nn.LayerNorm(3), swap()),
    "batch folded into rows": lambda: _sequence(
        Apply(lambda x: x.reshape(-1, 1, 3)), nn.Conv1d(1, 2, 2), Apply(lambda x: x.view(-1, 12))
    ),
    "positions": lambda: _sequence(With((3, 3), torch.add), With((3, 1), lambda x, p: x * p.exp())),
    "class token": lambda: _sequence(
        With((1, 1, 3), lambda x, p: torch.cat([p.expand(len(x), -1, -1), x], 1)), nn.Linear(3, 1)
    ),
    "scalar": lambda: _sequence(With((), lambda x, p: torch.sub(x, p, alpha=2).tanh() * p)),
    "lstm": lambda: _sequence(LastStep(nn.LSTM(3, 2, batch_first=True))),
    "rms norm": lambda: _sequence(nn.RMSNorm(3)),
    "weight norm": lambda: _sequence(nn.utils.parametrizations.weight_norm(nn.Linear(3, 2))),
    "attention": lambda: _sequence(nn.TransformerEncoderLayer(3, 1, 2, 0.0, batch_first=True)),
    "in place on a view": lambda: _sequence(nn.ReLU(inplace=True), Residual(nn.Linear(3, 3))),
    "slices": lambda: _sequence(Apply(lambda x: x[:, 1:, ::2].sum(1) * x[:, -1, :2])),
    "dilated 3d": lambda: (
        (1, 3, 4, 3), [nn.Conv3d(1, 2, 1), nn.Tanh(), nn.Conv3d(2, 1, 2, (1, 2, 1), 1, (1, 1, 2))]
    ),
    "grouped transposed": lambda: ((4, 3), [nn.ConvTranspose1d(4, 2, 3, 2, 1, 1, 2, dilation=2)]),
    "transposed 3d": lambda: ((1, 2, 2, 1), [nn.ConvTranspose3d(1, 2, 2, 2, output_padding=1)]),
    "replicate": lambda: _sequence(nn.Conv1d(3, 2, 3, 1, 1, padding_mode="replicate")),
}  # fmt: skip

GENERAL = {
    "bilinear": lambda: _sequence(With((2, 3, 3), lambda x, p: torch.bilinear(x, x, p))),
    "bare matrix": lambda: _sequence(With((2, 3), lambda x, p: (p @ x.mT).tanh() / p.sum())),
}
