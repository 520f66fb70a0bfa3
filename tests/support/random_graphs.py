"""Seeded models with skips, branches, views, in-place ops and randomness in any arrangement."""

import random

import torch
from torch import nn
from torch.nn import functional

WIDTH = 32


def _write_slice(_, a, b):
    out = a * 1
    out[:, ::2] = b[:, 1::2]
    return out


def _read_then_write(_, a, b):
    fresh = a + b
    read = fresh - a
    return fresh.sigmoid_() * read.cos()


OPS = [
    lambda layer, a, _: layer(a),
    lambda layer, a, _: layer(a).relu_(),
    lambda _, a, b: a + b,
    lambda _, a, b: a.tanh() * b,
    lambda _, a, b: (a + 1).add_(b).tanh_(),
    lambda _, a, __: functional.gelu(a),
    lambda _, a, __: functional.dropout(a, 0.3),
    lambda _, a, __: a.softmax(1),
    lambda _, a, b: torch.cat([a, b], 1)[:, ::2].sin(),
    lambda _, a, b: (a @ b.t()).tanh() @ b / len(a),
    lambda _, a, __: a.t().contiguous().t().cos(),
    lambda _, a, b: torch.where(a > 0, a, b.detach()),
    lambda _, a, __: a.sort(1)[0],
    lambda _, a, b: a * b.mean(0).sigmoid(),
    lambda _, a, __: a * torch.rand_like(a),
    _write_slice,
    _read_then_write,
]
LAYERS = [
    lambda: nn.Linear(WIDTH, WIDTH),
    lambda: nn.BatchNorm1d(WIDTH),
    lambda: nn.LayerNorm(WIDTH),
]


class RandomGraph(nn.Module):
    def __init__(self, seed, length):
        super().__init__()
        dice = random.Random(seed)
        self.first = nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList(dice.choice(LAYERS)() for _ in range(4))
        self.layers[0].requires_grad_(dice.random() < 0.7)
        self.program = []
        for place in range(1, length + 1):
            near = max(0, place - dice.choice([1, 1, 1, 2]))
            other = (
                dice.randrange(place) if dice.random() < 0.3 else max(0, place - dice.randint(1, 3))
            )
            self.program.append((dice.choice(OPS), dice.randrange(4), near, other))
        self.last_use = {v: i for i, (*_, a, b) in enumerate(self.program) for v in (a, b)}

    def forward(self, x):
        values = {0: self.first(x)}
        for index, (op, layer, a, b) in enumerate(self.program):
            values[index + 1] = op(self.layers[layer], values[a], values[b])
            for place in {a, b}:
                if self.last_use[place] == index:
                    del values[place]
        # Some loose ends reach the loss, and some are dead.
        return (
            sum(value.sin().mean() for value in list(values.values())[::-2]) + self.first.bias.sum()
        )


def random_graph(seed, length=24):
    return {"model": RandomGraph(seed, length), "inputs": torch.randn(48, WIDTH)}
