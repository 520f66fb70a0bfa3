"""Training scripts that leak, and healthy ones that look as if they did.

Each is the same small loop with a few lines added. A leak's size is worked out from the shapes:
a batch has 64 samples, a hidden layer 256 floats for each, and the logits 100.
"""

import textwrap
from typing import NamedTuple

HIDDEN, LOGITS = 64 * 256 * 4, 64 * 100 * 4
GUILTY = "# guilty"
_LOOP = """\
import collections, functools, random
import numpy as np
import torch
from torch import nn

torch.manual_seed(0)
random.seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(32, 256), nn.Linear(256, 100)
        self.layers = nn.ModuleList(nn.Linear(256, 256) for _ in range({layers}))

    def forward(self, x):
        h = self.first(x).tanh()
{forward}
        return self.last(h)


model = Net()
optimizer = torch.optim.AdamW(model.parameters())
{setup}
for step in range({steps}):
    size = {size}
    x, y = torch.randn(size, 32), torch.randint(100, (size,))
    logits = model(x)
    loss = nn.functional.cross_entropy(logits, y)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
{after}
"""


class Case(NamedTuple):
    setup: str = ""
    forward: str = ""
    after: str = ""
    size: str = "64"
    layers: int = 0
    # The profile's field that has to show it, its true bytes a step if known, and its holder.
    field: str | None = None
    bytes: float | None = None
    holder: str | None = None

    def script(self, steps: int = 1000) -> str:
        return _LOOP.format(
            setup=self.setup,
            forward=textwrap.indent(self.forward, " " * 8),
            after=textwrap.indent(self.after, " " * 4),
            size=self.size,
            layers=self.layers,
            steps=steps,
        )

    @property
    def guilty_line(self) -> int:
        return next(n for n, line in enumerate(self.script().splitlines(), 1) if GUILTY in line)


_RANDOM_DEPTH = (
    "for layer in self.layers:\n    if random.random() < 0.4:\n        h = layer(h).tanh()"
)
_RANDOM_SIZE = "random.randint(16, 128)"

LEAKY = {
    "outputs in a list": Case(
        "kept = []",
        after="kept.append(logits.detach().clone())  # guilty",
        field="leak", bytes=LOGITS, holder="kept (a list)",
    ),
    "losses with their graphs": Case(
        "losses = []",
        after="losses.append(loss.clone())  # guilty",
        field="leak", bytes=4, holder="losses (a list)",
    ),
    "every second step": Case(
        "model.seen = []",
        after="if step % 2:\n    model.seen.append(logits.detach().exp())  # guilty",
        field="leak", bytes=LOGITS / 2, holder="model.seen (a list)",
    ),
    "every tenth step": Case(
        "history = {'outputs': []}",
        after="if step % 10 == 0:\n"
        "    history['outputs'].append({'p': logits.detach().exp()})  # guilty",
        field="leak", bytes=LOGITS / 10, holder='history["outputs"] (a list)',
    ),
    "a hook that keeps activations": Case(
        "seen = {}\ndef keep(module, args, output):\n"
        "    seen[len(seen)] = output.detach().abs()  # guilty\n"
        "model.first.register_forward_hook(keep)",
        field="leak", bytes=HIDDEN, holder="seen (a dict)",
    ),
    "concatenated results": Case(
        "results = torch.empty(0, 100)",
        after="results = torch.cat([results, logits.detach()])  # guilty",
        field="leak", bytes=LOGITS, holder="results (a variable)",
    ),
    "a metric with its graph": Case(
        "total = 0",
        after="spread = logits.detach().requires_grad_().exp()  # guilty\n"
        "total = total + spread.sum()",
        field="leak", bytes=2 * LOGITS, holder="the autograd graph of total",
    ),
    "a cache keyed by the step": Case(
        "@functools.cache\ndef mask(step):\n    return torch.ones(1000)  # guilty",
        after="mask(step)",
        field="leak", bytes=4000, holder="mask (a cache)",
    ),
    "outputs of random sizes, at random depth": Case(
        "kept = []", _RANDOM_DEPTH, "kept.append(logits.detach().argmax(1))  # guilty",
        _RANDOM_SIZE, 8,
        field="leak", holder="kept (a list)",
    ),
    "a reference cycle": Case(
        after="state = {'table': torch.ones(50_000)}  # guilty\nstate['self'] = state",
        field="garbage", bytes=200_000,
    ),
    "a running loss that is not detached": Case(
        "running = torch.zeros(())",
        after="running = 0.9 * running + loss  # guilty",
        field="host_leak", holder="the autograd graph of running",
    ),
    "logits as NumPy arrays": Case(
        "arrays = []",
        after="arrays.append(np.array(logits.tolist(), dtype='float32'))  # guilty",
        field="host_leak", bytes=LOGITS, holder="arrays (a list)",
    ),
    "logits as Python lists": Case(
        "rows = []",
        after="rows.extend(logits.tolist())  # guilty",
        field="host_leak", bytes=64 * 100 * (24 + 8), holder="rows (a list)",
    ),
    "the step before, kept one step late": Case(
        "kept, before = [], None",
        after="kept.append(before)\nbefore = logits.detach() + 1  # guilty",
        field="leak", bytes=LOGITS, holder="kept (a list)",
    ),
    "concatenated results of growing sequences": Case(
        "results = torch.empty(0, 100)",
        after="results = torch.cat([results, logits.detach()])  # guilty",
        size="16 + 8 * step", field="leak", holder="results (a variable)",
    ),
    "a cycle in every third step": Case(
        after="if step % 3 == 0:\n    state = [torch.ones(50_000)]  # guilty\n    state += [state]",
        field="garbage",
    ),
    "only in steps that would be timed": Case(
        "kept = []",
        after="if step % 10 == 2:\n    kept.append(logits.detach() + 1)  # guilty",
        field="leak", bytes=LOGITS / 10, holder="kept (a list)",
    ),
    "a start after ten steps": Case(
        "kept = []",
        after="if step > 10:\n    kept.append(logits.detach() + 1)  # guilty",
        field="leak", holder="kept (a list)",
    ),
}  # fmt: skip

HEALTHY = {
    "nothing added": Case(),
    "a log of numbers": Case("log = []", after="log.append({'step': step, 'loss': loss.item()})"),
    "a cache that fills in eight steps": Case(
        "cache = {}", after="cache.setdefault(step % 8, torch.ones(50_000))"
    ),
    "a cache that fills by chance": Case(
        "cache = {}", after="cache.setdefault(random.randrange(6), torch.ones(50_000))"
    ),
    "growing sequence lengths": Case(size="16 + 8 * step"),
    "growing lengths at random depth": Case(forward=_RANDOM_DEPTH, size="16 + 8 * step", layers=8),
    "growing lengths, a block for each token": Case(
        after="rows = [row.clone() for row in x]", size="16 + 8 * step"
    ),
    "growing lengths, as arrays and lists": Case(
        after="array, rows = x.numpy().copy(), x.tolist()", size="16 + 16 * step"
    ),
    "a bounded Queue": Case(
        "import queue\nrecent = queue.Queue(50)", after="recent.full() or recent.put(x)"
    ),
    "random sequence lengths": Case(size=_RANDOM_SIZE),
    "a table that grows with the longest sequence": Case(
        "table = torch.ones(0, 100)",
        after="if size > len(table):\n    table = torch.ones(size, 100)",
        size="16 + 8 * step",
    ),
    "a bounded deque": Case(
        "recent = collections.deque(maxlen=100)", after="recent.append(logits.detach().clone())"
    ),
    "a list that is kept short": Case(
        "recent = []", after="recent = [*recent[-11:], logits.detach().clone()]"
    ),
    "a list of arrays that is kept short": Case(
        "recent = []", after="recent = [*recent[-11:], logits.detach().numpy().copy()]"
    ),
    "a list that each epoch clears": Case(
        "outputs = []", after="outputs.append(loss * 1)\nif step % 8 == 7:\n    outputs.clear()"
    ),
    "random depth": Case(forward=_RANDOM_DEPTH, layers=24),
    "layers that are unfrozen one by one": Case(
        "model.layers.requires_grad_(False)",
        "for layer in self.layers:\n    h = layer(h)",
        "model.layers[min(step // 3, 11)].requires_grad_(True)",
        layers=12,
    ),
    "a copy of the best weights": Case(
        after="if step % 7 == 6:\n    best = {k: v.clone() for k, v in model.state_dict().items()}"
    ),
    "an evaluation every tenth step": Case(
        after="if step % 10 == 9:\n    with torch.no_grad():\n"
        "        score = model(torch.randn(2048, 32)).mean()"
    ),
    "an average of the weights": Case(
        "ema = torch.optim.swa_utils.AveragedModel(model)", after="ema.update_parameters(model)"
    ),
}
