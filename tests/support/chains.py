"""Small float64 chains of every kind of layer that the averaged recursion takes."""

import random

import torch
import torch.nn.functional as F
from torch import nn


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Residual(nn.Module):
    def __init__(self, *layers, skip=None):
        super().__init__()
        self.body, self.skip = nn.Sequential(*layers), skip or nn.Identity()

    def forward(self, x):
        y = self.body(x)
        y += self.skip(x)
        return y


class Matmul(nn.Module):
    """A weight of [in, out], as in Hugging Face's Conv1D."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs))

    def forward(self, x):
        return x @ self.weight


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


class LastStep(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)[0][:, -1]


_NAMED = (
    "CELU ELU GELU Hardshrink Hardswish Hardtanh LeakyReLU LogSigmoid Mish PReLU ReLU "
    "ReLU6 RReLU SELU SiLU Sigmoid Softplus Softshrink Softsign Tanh Tanhshrink"
)
ACTIVATIONS = {name: getattr(nn, name) for name in _NAMED.split()} | {
    "in-place ReLU": lambda: nn.ReLU(inplace=True),
    "in-place ELU": lambda: nn.ELU(inplace=True),
    "in-place SiLU": lambda: nn.SiLU(inplace=True),
    "swish by hand": lambda: Apply(lambda x: x * x.sigmoid()),
    "GELU by hand": lambda: Apply(lambda x: 0.5 * x * (1 + (0.8 * (x + 0.04 * x**3)).tanh())),
    "two in one module": lambda: Apply(lambda x: F.softplus(x).tanh()),
    "rare op": lambda: Apply(torch.atan),
    "piecewise": lambda: Apply(lambda x: torch.where(x > 0, x.sin(), x.exp() - 1)),
    "custom Function": lambda: Apply(Cube.apply),
}


def _images(*layers):
    return (2, 4, 3), [nn.Conv2d(2, 2, 1), nn.Tanh(), *layers]


def _rows(*layers):
    return (3,), [nn.Linear(3, 4), nn.Tanh(), *layers]


def _sequences(*layers):
    return (3, 2), [nn.Linear(2, 4), nn.Tanh(), *layers]


# Each gives the shape of a sample and the layers before the head. All four modes are defined.
ELEMENTWISE = {
    "conv": lambda: _images(nn.Conv2d(2, 3, 2, stride=(2, 1), padding=1)),
    "grouped dilated conv": lambda: _images(nn.Conv2d(2, 4, 2, dilation=2, groups=2, bias=False)),
    "conv, same padding": lambda: _images(nn.Conv2d(2, 1, 3, padding="same")),
    "conv, circular": lambda: _images(nn.Conv2d(2, 1, 3, padding=1, padding_mode="circular")),
    "conv, reflect": lambda: _images(nn.Conv2d(2, 1, 3, padding=1, padding_mode="reflect")),
    "transposed conv": lambda: _images(nn.ConvTranspose2d(2, 1, 2, (2, 1), 1, (1, 0))),
    "conv 1d": lambda: ((2, 7), [nn.Conv1d(2, 2, 2), nn.MaxPool1d(2), nn.Conv1d(2, 2, 2)]),
    "conv 3d": lambda: ((1, 3, 3, 3), [nn.Conv3d(1, 2, 1), nn.MaxPool3d(2, 1), nn.Conv3d(2, 1, 2)]),
    "max pool": lambda: _images(nn.MaxPool2d(3, 2, 1)),
    "adaptive max pool": lambda: _images(nn.AdaptiveMaxPool2d(2)),
    "average pool": lambda: _images(nn.AvgPool2d(2, ceil_mode=True)),
    "global average pool": lambda: _images(nn.AdaptiveAvgPool2d(1)),
    "padding": lambda: _images(nn.ConstantPad2d((1, 0, 0, -2), 0.5), nn.ReplicationPad2d(1)),
    "permute and slice": lambda: _images(Apply(lambda x: x.permute(0, 3, 1, 2)[:, 1:])),
    "upsample": lambda: _images(nn.Upsample(size=(6, 4), mode="bilinear")),
    "batch norm": lambda: _images(nn.BatchNorm2d(2)),
    "batch norm of rows": lambda: _rows(nn.BatchNorm1d(4), nn.BatchNorm1d(4, affine=False)),
    "frozen": lambda: _rows(nn.Linear(4, 4).requires_grad_(False), nn.Sigmoid()),
    "frozen first": lambda: ((3,), [nn.Linear(3, 4).requires_grad_(False), nn.Tanh()]),
    "no bias": lambda: _rows(nn.Linear(4, 2, bias=False)),
    "matmul": lambda: _rows(Matmul(4, 3)),
    "sequence": lambda: _sequences(nn.Linear(4, 3), nn.ELU(inplace=True), Matmul(3, 2)),
    "reshapes": lambda: _rows(nn.Unflatten(1, (2, 2)), nn.Linear(2, 3), nn.Flatten()),
}

# Each has a layer whose own curvature is not diagonal.
GENERAL = {
    "residual": lambda: _rows(Residual(nn.Linear(4, 3), nn.Sigmoid(), nn.Linear(3, 4))),
    "frozen residual": lambda: _rows(Residual(nn.Linear(4, 4), nn.SiLU()).requires_grad_(False)),
    "conv residual": lambda: _images(
        Residual(nn.Conv2d(2, 1, 3, 2, 1), nn.BatchNorm2d(1), nn.ELU(), nn.Conv2d(1, 2, 1),
                 skip=nn.Conv2d(2, 2, 1, 2))
    ),
    "layer norm": lambda: _rows(nn.LayerNorm(4)),
    "group norm": lambda: _images(nn.GroupNorm(1, 2)),
    "instance norm": lambda: _images(nn.InstanceNorm2d(2)),
    "softmax": lambda: _rows(nn.Softmax(1)),
    "gate": lambda: _rows(nn.GLU()),
    "computed weight": lambda: _rows(nn.utils.parametrizations.orthogonal(nn.Linear(4, 3))),
}  # fmt: skip


def chain(make, seed=0, samples=3, loss=None):
    """The model, its loss and a batch."""
    torch.manual_seed(seed)
    shape, layers = make()
    body = nn.Sequential(*layers, nn.Sigmoid(), nn.Flatten()).double().eval()
    for norm in (m for m in body.modules() if isinstance(m, nn.BatchNorm1d | nn.BatchNorm2d)):
        for tensor in (norm.running_mean, norm.running_var, *norm.parameters()):
            nn.init.uniform_(tensor, 0.5, 1.5)
    x = 2 * torch.randn(samples, *shape, dtype=torch.float64)
    model = body.append(nn.Linear(body(x).shape[1], 3).double())
    loss = loss or nn.CrossEntropyLoss()
    is_squared = isinstance(loss, nn.MSELoss)
    y = torch.randn(samples, 3).double() if is_squared else torch.randint(3, (samples,))
    return model, loss, x, y


def with_activation(name):
    return lambda: ((3,), [nn.Linear(3, 4), ACTIVATIONS[name](), nn.Linear(4, 3)])


def random_chain(seed):
    draw = random.Random(seed)

    def activation():
        return draw.choice(list(ACTIVATIONS.values()))()

    def make():
        width = draw.randint(1, 3)
        layers = [nn.Conv2d(1, width, draw.randint(1, 3), padding=1), activation()]
        layers += draw.sample([nn.MaxPool2d(2, 1), nn.AvgPool2d(2), nn.BatchNorm2d(width)], 2)
        layers += [nn.AdaptiveAvgPool2d((2, 1)), nn.Flatten()]
        width *= 2
        for _ in range(draw.randint(1, 3)):
            layer = nn.Linear(width, width := draw.randint(1, 5), bias=draw.random() < 0.7)
            layers += [layer.requires_grad_(draw.random() < 0.8), activation()]
        return (1, 4, 4), layers

    loss = draw.choice([nn.CrossEntropyLoss, nn.MSELoss])(reduction=draw.choice(["mean", "sum"]))
    return chain(make, seed, draw.randint(1, 6), loss)
