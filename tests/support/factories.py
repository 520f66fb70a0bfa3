"""Python models that behave, and misbehave, in known ways."""

import ctypes
import itertools
import mmap
import os
import subprocess
import sys
import threading
import time
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence


class Acting(nn.Module):
    """A linear layer that calls `act(self, hidden)` in each forward pass."""

    def __init__(self, act):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.act, self.kept, self.steps = act, [], 0

    def forward(self, x):
        hidden = self.linear(x)
        self.steps += 1
        self.act(self, hidden)
        return hidden.sum()


def acting(act):
    return {"model": Acting(act), "inputs": torch.randn(4, 8)}


def plain():
    return acting(lambda *_: None)


def leaks_a_number():
    return acting(lambda model, hidden: model.kept.append(hidden.detach().sum()))


def leaks_a_graph():
    return acting(lambda model, hidden: model.kept.append(hidden.exp().mean()))


def leaks_by_concatenating():
    def act(model, _):
        model.kept = [torch.cat([*model.kept, torch.ones(3)])]

    return acting(act)


def leaks_numpy():
    import numpy

    return acting(lambda model, _: model.kept.append(torch.from_numpy(numpy.ones(10))))


def fills_a_cache(until):
    def act(model, _):
        if model.steps <= until:
            model.kept.append(torch.ones(100))

    return acting(act)


def replaces_a_cache():
    def act(model, _):
        model.kept = [torch.ones(100)]

    return acting(act)


def makes_cycles():
    def act(*_):
        cycle = [torch.ones(1000)]
        cycle.append(cycle)

    return acting(act)


def grows_each_step():
    return acting(lambda model, _: torch.ones(1000 * model.steps))


def numpy_inputs():
    import numpy

    table = numpy.ones((8, 8), dtype="float32")
    workload = plain()
    workload["model"].kept = [torch.from_numpy(table), torch.from_numpy(table[4:])]
    return workload | {"inputs": torch.from_numpy(numpy.ones((4, 8), dtype="float32"))}


def leaks_now_and_then(every):
    def act(model, _):
        if model.steps % every == 0:
            model.kept.append(torch.ones(1000))

    return acting(act)


def chains_a_graph():
    def act(model, hidden):
        model.level = getattr(model, "level", 0) + hidden

    return acting(act)


def keeps_arrays():
    return acting(lambda model, hidden: model.kept.append(hidden.detach().numpy().repeat(100)))


class RandomDepth(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(24))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh() if torch.rand([]) < 0.5 else x
        return x.sum()


def random_depth():
    return {"model": RandomDepth(), "inputs": torch.randn(512, 16)}


def own_optimizer():
    workload = plain()
    return workload | {"optimizer": torch.optim.Adam(workload["model"].parameters(), amsgrad=True)}


def own_step(is_named=False, extra=None):
    generator, critic, kept = nn.Linear(8, 16), nn.Linear(16, 1), []
    optimizer, noise = torch.optim.Adam(generator.parameters()), torch.randn(4, 8)

    def step():
        optimizer.zero_grad()
        scores = critic(generator(noise))
        scores.sum().backward()
        optimizer.step()
        kept.append(scores.detach().exp())

    named = {"models": {"g": generator, "d": critic}} if is_named else {}
    return {"step": step, **named, **(extra or {})}


def parses_arguments():
    import argparse

    argparse.ArgumentParser().parse_args()
    return plain()


def tries_out_a_module():
    nn.Linear(8, 1000)(torch.ones(1, 8))
    return plain()


def optimizes_inside():
    def act(*_):
        inner = torch.zeros(1000, requires_grad=True)
        inner.grad = torch.ones(1000)
        torch.optim.Adam([inner]).step()

    return acting(act)


def frees_on_a_thread():
    # So large that its address is not given out again.
    kept = [torch.empty(10**7)]
    thread = threading.Thread(target=kept.clear)
    thread.start()
    thread.join()
    return plain()


class LearnedLoss(nn.Linear):
    def forward(self, output, _):
        return super().forward(output).sum()


def learned_loss():
    model, loss = nn.Linear(2, 4, bias=False), LearnedLoss(4, 100, bias=False)
    return {"model": model, "inputs": torch.ones(1, 2), "loss": loss}


@dataclass(frozen=True)
class Batch:
    x: torch.Tensor


class TakesBatch(nn.Linear):
    def forward(self, batch):
        return super().forward(batch.x).sum()


def odd_inputs():
    """In a dataclass, and with a history."""
    return {"model": TakesBatch(8, 1), "inputs": Batch(torch.ones(4, 8, requires_grad=True).exp())}


def ignored_labels(batch_size, weighted=False, function=False):
    model = nn.Linear(6, 3)
    target = torch.arange(batch_size) % 3
    target[:2] = -100
    loss = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2.0, 5.0]) if weighted else None)
    loss = nn.functional.cross_entropy if function else loss
    return {"model": model, "inputs": torch.randn(batch_size, 6), "target": target, "loss": loss}


def padded_gpt2(batch_size):
    from gradcost.engine.models.zoo.gpt import gpt2

    workload = gpt2(batch_size, layers=1, width=8, seq_len=6, vocab=11, dropout=0.0)
    labels = workload["inputs"]["labels"] = workload["inputs"]["labels"].clone()
    labels[0, 2:] = -100
    return workload


def returns(what):
    return {
        "module": nn.Linear(1, 1),
        "no inputs": {"model": nn.Linear(1, 1)},
        "misspelt": plain() | {"targets": None},
        "no loss": {"model": nn.Linear(2, 2), "inputs": torch.ones(3, 2)},
        "frozen": plain() | {"model": plain()["model"].requires_grad_(False)},
        "eval": plain() | {"model": plain()["model"].eval()},
    }[what]


def profiles_itself():
    def act(*_):
        with torch.profiler.profile():
            pass

    return acting(act)


def raises():
    def act(*_):
        raise ValueError("the user's own fault \x00\ud800")

    return acting(act)


def exits():
    sys.exit(3)


def segfaults():
    return acting(lambda *_: ctypes.string_at(0))


def allocates(gigabytes):
    return acting(lambda *_: torch.empty(gigabytes * 10**9, dtype=torch.uint8))


def fills_the_heap():
    def act(model, _):
        while True:
            model.kept.append(torch.ones(10))
            model.kept.append(bytearray(50_000))

    return acting(act)


def fills_shared_memory():
    """Shared mappings escape the engine's own cap."""
    maps = []
    for _ in range(15):
        maps.append(mmap.mmap(-1, 10**8))
        maps[-1][:: mmap.PAGESIZE] = b"x" * len(range(0, 10**8, mmap.PAGESIZE))
    time.sleep(60)


def prints(times=1):
    print("first words \x00")
    print("filler\n" * times, "last words", file=sys.stderr)
    return plain()


def prints_environment():
    print(dict(os.environ))
    return plain()


def waits(folder):
    """Notes its own and a child's process id, and goes on once the file `go` exists."""
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"])
    print("waiting for go")
    with Path(folder, "pids").open("a") as pids:
        print(os.getpid(), child.pid, file=pids)
    deadline = time.monotonic() + 120
    while not Path(folder, "go").exists() and time.monotonic() < deadline:
        time.sleep(0.02)
    return plain()


def long_loss(count, batch_size):
    def loss(output, _):
        for _ in range(count):
            output = output.relu()
        return output.mean()

    return {"model": nn.Linear(8, 1000), "inputs": torch.randn(batch_size, 8), "loss": loss}


def notices_hooks():
    """Its gradients are wrong whenever hooks save its tensors."""

    def loss(output, _):
        if torch._C._autograd._top_saved_tensors_default_hooks(False):
            output.register_hook(lambda gradient: gradient + 1)
        return output.sin().sin().sin().sin().sin().sin().sum()

    model = nn.Sequential(OrderedDict(linear=nn.Linear(8, 64)))
    return {"model": model, "inputs": torch.zeros(4, 8), "loss": loss}


def counts_outside():
    counter = itertools.count(1)
    loss = lambda output, _: (output * next(counter)).sin().sin().sum()  # noqa: E731
    return {"model": nn.Linear(8, 8), "inputs": torch.randn(4, 8), "loss": loss}


def lazy_layers():
    model = nn.Sequential(*(layer for _ in range(9) for layer in (nn.LazyLinear(64), nn.Tanh())))
    return {"model": model, "inputs": torch.randn(512, 8), "loss": lambda output, _: output.sum()}


def kills_its_worker(file):
    while not (pid := Path(file).read_text()):
        time.sleep(0.01)
    os.kill(int(pid), 9)
    time.sleep(60)


def tells_its_gpus():
    raise SystemExit(f"GPUs [{os.environ['CUDA_VISIBLE_DEVICES']}]")


def large_acting(how):
    """Too large for an estimate to compute, with a line that may need its values."""

    def caught(hidden):
        try:
            return hidden * 2 if hidden.sum() > 0 else hidden
        except Exception:
            return hidden

    labels, mask = torch.arange(512) % 3, nn.Transformer.generate_square_subsequent_mask
    acts = {
        "item": lambda hidden: hidden[: int(hidden.argmax()) % 9 + 1],
        "mask": lambda hidden: hidden[hidden > 0],
        "nonzero": lambda hidden: hidden.nonzero().float() * hidden.sum(),
        "tolist": lambda hidden: hidden * hidden[0, :2].tolist()[0],
        "numpy": lambda hidden: hidden * float(hidden.detach().numpy()[0, 0]),
        "caught": caught,
        "compiled": lambda hidden: torch.compile(torch.sin)(hidden),
        "packed": lambda hidden: pack_padded_sequence(hidden.view(256, 2, 256), [9, 4]).data,
        "fan": lambda hidden: sum((hidden * n).sum() for n in range(2, 6)),
        "causal": lambda hidden: hidden if torch.equal(mask(512), mask(512)) else None,
        "labels": lambda hidden: hidden[labels != 0].exp() if labels.max() == 2 else None,
    }
    model = nn.Sequential(nn.Linear(256, 256))
    return {
        "model": model,
        "inputs": torch.randn(512, 256),
        "loss": lambda h, _: acts[how](h).sum(),
    }


def normed(kind):
    class Norm(nn.BatchNorm1d):
        pass

    norm = nn.InstanceNorm1d(4) if kind == "instance" else Norm(4).train(kind == "batch")
    model, loss = nn.Sequential(nn.Linear(8, 8), norm), nn.MSELoss(reduction="sum")
    return {
        "model": model,
        "inputs": torch.randn(6, 4, 8),
        "target": torch.randn(6, 4, 8),
        "loss": loss,
    }
