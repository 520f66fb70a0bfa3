"""Models that are hard on data parallelism, and loops that a rank of the user's own would run."""

import os
import signal
import threading
import warnings
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional

import gradcost
from benchmarks import yardstick

WIDTH, VOCABULARY, LAYERS = 32, 50, 3


class Language(nn.Module):
    """Its head is its embedding. `rare` only runs for a batch that has the token 0."""

    def __init__(self, has_spare=False, has_rare=False, act=None):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(block() for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight
        self.spare = nn.Linear(3, 3) if has_spare else None
        self.rare = nn.Linear(WIDTH, WIDTH) if has_rare else None
        self.act = act

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        for layer in self.layers:
            hidden = hidden + layer(hidden)
        if self.rare is not None and (tokens == 0).any():
            hidden = self.rare(hidden)
        if self.act is not None and distributed.is_initialized():
            hidden = self.act(hidden)
        return self.head(hidden)


def block():
    return nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.Tanh(), nn.Linear(4 * WIDTH, WIDTH))


def loss_of(logits, labels):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def language(batch_size=5, length=16, **options):
    """Sample n has 3n labels fewer than the first, and only the last has the token 0."""
    tokens, labels = torch.randint(1, VOCABULARY, (2, batch_size, length))
    tokens[-1, 0] = 0
    labels[torch.arange(length) < 3 * torch.arange(batch_size)[:, None]] = -100
    return {"model": Language(**options), "inputs": tokens, "target": labels, "loss": loss_of}


def lazy_with_norm(batch_size=5):
    """The lazy layer draws its weights after a dropout."""
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.LazyLinear(4))
    inputs, target = torch.randn(batch_size, 8), torch.randint(4, (batch_size,))
    return {"model": model, "inputs": inputs, "target": target, "loss": nn.CrossEntropyLoss()}


def misbehaving(how, folder):
    def act(hidden):
        if distributed.get_backend() == "fake":
            return hidden
        (Path(folder) / str(os.getpid())).touch()
        if distributed.get_rank() == 0:
            return hidden
        if how == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        if how == "hangs":
            # On one line, so that whoever has seen the file finds the rank on that line.
            Path(f"{folder}.hung").touch() or threading.Event().wait()
        if how == "fills":
            torch.empty(2**50)
        return hidden * 1.001

    return language(act=act)


def with_late_frees(**options):
    """As if gloo's thread were always the last to let go of what was gathered."""
    from gradcost.engine.measure.recorder.changes import Changes

    def free(self, address, time_ns, place, free=Changes.free):
        block = self.ledger.live.get(address)
        span = block and block.call and block.call.parent
        is_gathered = span and span.name.partition(" ")[0] == "FSDP::all_gather"
        # gloo's own copy is freed while the collective is under way.
        is_held = is_gathered and place.phase != "communication"
        if is_held and block.function == "aten::empty" and block not in self.freed_unseen:
            Path(os.environ["TMPDIR"], "hidden").touch()
        else:
            free(self, address, time_ns, place)

    folder = options.pop("folder")
    if distributed.is_initialized() and distributed.get_backend() == "gloo":
        os.environ["TMPDIR"], Changes.free = folder, free
    return language(**options)


def sharded():
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (distributed.get_world_size(),))
    return gradcost.shard(Language().double(), mesh=mesh)


def own_batch(size):
    generator = torch.Generator().manual_seed(size + distributed.get_rank())
    return torch.randint(VOCABULARY, (2, size, 16), generator=generator)


def trained(model, sizes):
    """The weights afterwards, and the step peak of the last step."""
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def passes():
        loss_of(model(tokens), labels).backward()

    for size in sizes:
        tokens, labels = own_batch(size)
        peak_bytes = yardstick.step_peak_bytes(passes)
        optimizer.step()
        optimizer.zero_grad()
    return [p.full_tensor().tolist() for p in model.parameters()], peak_bytes


def planned_loop():
    """A plain step comes before planning and after it, and a planned one at the end."""
    model, (tokens, labels) = sharded(), own_batch(64)
    trained(model, [8])
    plan = gradcost.plan_checkpoints(
        model, lambda: loss_of(model(tokens), labels), step_budget="80%"
    )
    _, plain_bytes = trained(model, [64])
    with plan:
        weights, peak_bytes = trained(model, [64])
    return weights == trained(sharded(), [8, 64, 64])[0], peak_bytes / plain_bytes


def automatic_loop():
    """Only the second rank meets a larger batch, and plans again while the first waits."""
    sizes = [48, 48 + 16 * distributed.get_rank(), 48]
    model, (expected, plain_bytes) = sharded(), trained(sharded(), sizes)
    with warnings.catch_warnings(), gradcost.auto_checkpoint(model, policy="blocks"):
        warnings.simplefilter("error", gradcost.BudgetWarning)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for size in sizes:
            tokens, labels = own_batch(size)
            loss_of(model(tokens), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
        weights = [p.full_tensor().tolist() for p in model.parameters()]
        _, peak_bytes = trained(model, [48])
    return weights == expected, peak_bytes / plain_bytes


def budgeted_loop():
    sizes = [48, 48 + 8 * distributed.get_rank(), 48]
    model, (expected, _) = sharded(), trained(sharded(), sizes)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with gradcost.auto_checkpoint(model, step_budget="90%") as auto:
        for size in sizes:
            tokens, labels = own_batch(size)
            loss_of(model(tokens), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
    return [p.full_tensor().tolist() for p in model.parameters()] == expected, auto.plannings


def watched_loop():
    model, (tokens, labels) = sharded(), own_batch(4)
    optimizer = torch.optim.Adam(model.parameters())
    with gradcost.watch(steps=4) as watch:
        for _ in range(5):
            loss_of(model(tokens), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
    return watch.profile.model_dump_json()


def by_snippet(snippet):
    """The weights after one step on this rank's half of four samples."""
    torch.manual_seed(0)
    model, tokens, _, _ = language(4).values()
    share = tokens.chunk(2)[distributed.get_rank()]
    names = {"model": model, "batch": (share, share)}
    names["compute_loss"] = lambda x, y: loss_of(names["model"](x), y)
    joined = 'torch.distributed.init_process_group("gloo")'
    assert joined in snippet
    exec(snippet.replace(joined, ""), names)
    names["train_step"](share, share)
    return [getattr(p, "full_tensor", p.detach)().tolist() for p in model.parameters()]
