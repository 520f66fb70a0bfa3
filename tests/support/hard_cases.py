"""Blocks that checkpointing tends to get wrong, each in a stack of its kind."""

import random
from collections import Counter, deque

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

WIDTH = 32


class Block(nn.Module):
    """`act(block, x)` is its forward pass. It has a linear layer, and whatever else it is given."""

    def __init__(self, act, **parts):
        super().__init__()
        self.linear, self.act = nn.Linear(WIDTH, WIDTH), act
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.act(self, x)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        square = x * x
        ctx.save_for_backward(square)
        return square * x

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] * gradient


def through(layer):
    return lambda: Block(lambda b, x: b.layer(b.linear(x)).tanh(), layer=layer())


def acting(act, **makers):
    return lambda: Block(act, **{name: make() for name, make in makers.items()})


def slice_writes(block, x):
    y = torch.empty_like(x)
    y[:, :16] = block.linear(x)[:, :16].sin()
    y[:, 16:] = x[:, 16:] * 2
    y[::2].mul_(0.5)
    return y.tanh()


def autocast(block, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        y = block.linear(block.linear(x).tanh())
    return y.float().sin() @ block.linear.weight


def own_generator(block, x):
    noise = torch.randn(x.shape, generator=block.generator).to(x.device)
    return (block.linear(x) * noise).tanh()


def branch(block, x):
    y = block.linear(x)
    return y.sin() * y if y.sum() > 0 else functional.dropout(y.tanh() + x).cos()


def mask_indexing(block, x):
    y = block.linear(x)
    out = x.clone()
    out[y > 0] = y[y > 0].sin()
    return out.tanh()


def tolist(block, x):
    y = block.linear(x).tanh()
    return y[:, y[0].argsort().tolist()].sin()


def numpy(block, x):
    y = block.linear(x).tanh()
    return (y * torch.from_numpy(y.detach().cpu().numpy() * 2 + 1).to(x.device)).sin()


def recurrent(kind):
    layer = lambda: kind(WIDTH, WIDTH, num_layers=2, dropout=0.2)  # noqa: E731
    return acting(lambda b, x: b.rnn(b.linear(x).view(4, -1, WIDTH))[0].flatten(0, 1), rnn=layer)


def written_after_saving(block, x):
    y = block.linear(x).tanh()
    y.data.clamp_(-0.3, 0.3)
    return y.sin()


def written_by_numpy(block, x):
    y = block.linear(x) + 1
    before = y + x
    y.detach().numpy()[::2] *= 3
    return y.sin() * before.tanh()


class RawKernel(torch.autograd.Function):
    """Stands for a Triton kernel: it writes through pointers, which no dispatcher sees."""

    @staticmethod
    def forward(ctx, x):
        out = torch.empty_like(x)
        with torch._C._DisableTorchDispatch():
            torch.mul(x, 2, out=out)
        return out

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


class RawKernelInPlace(RawKernel):
    @staticmethod
    def forward(ctx, x):
        with torch._C._DisableTorchDispatch():
            x.data.mul_(2)
        return x


def running_buffer(block, x):
    y = block.linear(x) + block.norm.running_mean
    block.norm.running_mean.add_(y.detach().mean(0), alpha=0.1)
    return y.sin()


def moving_average(block, x):
    if block.code.device != x.device:  # An attribute does not move with its module.
        block.code = block.code.to(x.device)
    block.code.data.mul_(0.9).add_(x.detach().mean(0), alpha=0.1)
    return (block.linear(x) - block.code).sin().cos()


def rebound_data(block, x):
    block.code.data = 0.9 * block.code.data + 0.1 * x.detach().mean(0)
    return (block.linear(x) - block.code).sin().cos()


def large_dropout(block, x):
    wide = block.linear(x).repeat(1, 8).t()
    return functional.dropout(wide, 0.3).t().reshape(len(x), 8, -1).sin().mean(1)


def counted(block, x):
    block.calls["forward"] += 1
    block.recent.append(block.calls["forward"])
    return (block.linear(x) * sum(block.recent) / 3).sin()


class Labelled(torch.Tensor):
    """A subclass that leaves dispatch alone, as those of torchvision and MONAI do."""


def frozen_vector():
    return nn.Parameter(torch.zeros(WIDTH), requires_grad=False)


def shaped_like(block, x):
    y = block.linear(x)
    noise = torch.rand_like(y) + torch.randn_like(y.t()).t() + torch.full_like(y, 0.5)
    noise = noise + y.new_zeros(y.shape) + torch.zeros_like(y) + y.new_empty(y.shape).copy_(x)
    return (y * noise + y.new_ones(WIDTH) + y.new_full(y.shape, 2.0) * torch.ones_like(y)).sin()


def carried_over(block, x):
    y = block.linear(x).sin() + getattr(block, "last", 0)
    block.last = y.detach() * 0.5
    return y.tanh()


def resized(block, x):
    doubled = x.new_empty(0)
    torch.mul(x.detach(), 2, out=doubled)
    same = x.new_empty(0).set_(block.linear.weight.untyped_storage()).view(WIDTH, WIDTH)
    return (block.linear(x) + doubled @ same).sin()


def complex_numbers(block, x):
    spectrum = torch.fft.fft(block.linear(x))
    return torch.view_as_real(spectrum * spectrum.conj().roll(1, 1)).sum(-1).tanh()


def sparse(block, x):
    neighbours = torch.eye(len(x), device=x.device).roll(1, 0).to_sparse()
    return torch.sparse.mm(neighbours, block.linear(x).tanh()).sin()


def gradient_inside(block, x):
    y = block.linear(x.sin())
    (slope,) = torch.autograd.grad(y.tanh().sum(), y, create_graph=True)
    return y * slope


def attention(block, x):
    heads = block.linear(x).view(2, 2, -1, WIDTH)
    mixed = functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
    return functional.layer_norm(x + mixed.reshape(x.shape), [WIDTH])


def images(layer, layout=torch.contiguous_format):
    def act(block, x):
        y = block.linear(x).view(4, 8, -1, 8).contiguous(memory_format=layout)
        return block.layer(y).reshape(x.shape).sin()

    return acting(act, layer=layer)


def tied():
    return Block(lambda b, x: functional.linear(b.linear(x).tanh(), b.linear.weight.t()))


CASES = {
    "dropout": through(nn.Dropout),
    "batch norm": through(lambda: nn.BatchNorm1d(WIDTH)),
    "spectral norm": through(lambda: parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH))),
    "in place on the input": acting(lambda b, x: b.linear(x.relu_()).sin()),
    "dropout in place on the input": acting(
        lambda b, x: b.linear(functional.dropout(x, inplace=True)).sin()
    ),
    "slice writes": acting(slice_writes),
    "tied weights": tied,
    "rrelu": through(nn.RReLU),
    "autocast": acting(autocast),
    "custom function": acting(lambda b, x: Cube.apply(b.linear(x).tanh())),
    "lstm": recurrent(nn.LSTM),
    "gru": recurrent(nn.GRU),
    "lstm and dropout": lambda: nn.Sequential(recurrent(nn.LSTM)(), through(nn.Dropout)()),
    "own generator": acting(own_generator, generator=lambda: torch.Generator().manual_seed(5)),
    "branch": acting(branch),
    "mask indexing": acting(mask_indexing),
    "tolist": acting(tolist),
    "numpy": acting(numpy),
    "python's random": acting(lambda b, x: (b.linear(x) * random.random()).sin()),
    "own python generator": acting(
        lambda b, x: (b.linear(x) * b.dice.random()).sin(), dice=lambda: random.Random(3)
    ),
    "written after saving": acting(written_after_saving),
    "running buffer": acting(running_buffer, norm=lambda: nn.BatchNorm1d(WIDTH)),
    "large dropout": acting(large_dropout),
    "counted": acting(counted, calls=Counter, recent=lambda: deque(maxlen=2)),
    "subclass": acting(lambda b, x: b.linear(x.as_subclass(Labelled)).sin().cos()),
    "shaped like": acting(shaped_like),
    "read before a write": acting(lambda b, x: ((y := b.linear(x)) + x).sin() * y.mul_(2).cos()),
    "carried over": acting(carried_over),
    "resized": acting(resized),
    "complex": acting(complex_numbers),
    "sparse": acting(sparse),
    "attention": acting(attention),
    "reshaped in place": acting(lambda b, x: ((y := b.linear(x)) + 1).sin() * y.t_().t().cos()),
    "instance norm": images(lambda: nn.InstanceNorm2d(8, affine=True, track_running_stats=True)),
    "channels last": images(lambda: nn.BatchNorm2d(8), torch.channels_last),
    "bare batch norm": images(lambda: nn.BatchNorm2d(8, affine=False, track_running_stats=False)),
    "strided batch norm": acting(
        lambda b, x: b.norm(b.linear(x).t().contiguous().t()).sin(),
        norm=lambda: nn.BatchNorm1d(WIDTH),
    ),
    "max pool": images(lambda: nn.MaxPool2d(3, 1, 1)),
    "own checkpoint": acting(
        lambda b, x: checkpoint(lambda y: b.linear(y).sin(), x.cos(), use_reentrant=False)
    ),
    "raw kernel": acting(lambda b, x: RawKernel.apply(b.linear(x)).sin()),
    "gradient inside": acting(gradient_inside),
}
# These change a weight, so they cannot run again as whole blocks.
SELF_CHANGING = {
    "moving average": acting(moving_average, code=frozen_vector),
    "moving attribute": acting(moving_average, code=lambda: torch.zeros(WIDTH)),
    "rebound data": acting(rebound_data, code=frozen_vector),
}
CASES |= SELF_CHANGING
# These are right only under a plan that has surveyed them.
UNSEEN_WRITES = {
    "written by numpy": acting(written_by_numpy),
    "raw kernel in place": acting(lambda b, x: RawKernelInPlace.apply(b.linear(x)).sin()),
}


def stack(name, blocks=5, batch_size=64):
    make = {**CASES, **UNSEEN_WRITES}[name]
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), *(make() for _ in range(blocks)))
    for norm in model.modules():
        if isinstance(norm, nn.modules.batchnorm._BatchNorm) and norm.affine:
            nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
    x, y = torch.randn(2, batch_size, WIDTH)
    return {"model": model, "inputs": x, "target": y, "loss": nn.MSELoss()}
