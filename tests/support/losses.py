"""Losses, paddings and output types, for every user of slicing to be held against autograd."""

import random
from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F

CLASSES, POSITIONS, PAD = 7, 6, -100
WEIGHT = torch.linspace(0.2, 3, CLASSES, dtype=torch.float64)


def ce(x, y, **options):
    return F.cross_entropy(x.flatten(0, 1), y.flatten(), **options)


def each(x, y):
    return F.cross_entropy(x.transpose(1, 2), y, reduction="none")


def squares(x, y):
    return (x - y.clamp(min=0)[..., None]).square()


def kept(y):
    return (y != PAD).double()


def masked_in_place(x, y):
    labels = torch.zeros_like(y)
    labels[:, :-1] = y[:, 1:]
    labels[:, -1] = PAD
    labels[labels == 3] = PAD
    return ce(x, labels)


def added_in_place(x, y):
    loss = each(x, y).sum()
    loss += (squares(x, y).sum(-1) * kept(y)).sum()
    loss /= kept(y).sum()
    return loss


def logged(x, y):
    loss = ce(x, y)
    assert x.isfinite().all()
    f"{loss.item():.3f} {(x.argmax(-1) == y).double().mean():.1%}"
    return loss


def guarded(x, y):
    return ce(x, y) if (y != PAD).any() else x.sum() * 0


def unless(is_bad):
    def loss_of(x, y):
        loss = ce(x, y)
        return x.sum() * 0 if is_bad(loss) else loss

    return loss_of


def filled_in(x, y):
    losses = torch.zeros(3, dtype=torch.float64)
    losses[0] = ce(x, y)
    losses[-1] += squares(x, y)[y != PAD].mean()
    losses[0] *= 7.5
    return losses.sum() * len(x)


def on_policy(x, y):
    """Its value is 0 on any samples."""
    scores, rewards = x.log_softmax(-1)[..., 0], y.clamp(min=0).double().sin()
    return ((scores - scores.detach()).exp() * (rewards - rewards.mean())).mean()


def balanced_in_python(x, y):
    one, other = x.square().mean(), x.sigmoid().mean()
    return one + other * one.item() / max(other.item(), 1e-8)


def rarity(y):
    return 1 / y[y != PAD].bincount(minlength=CLASSES).clamp(min=1).double()


def dice(x, y):
    hot = F.one_hot(y.clamp(min=0), CLASSES)
    return 1 - 2 * (x.sigmoid() * hot).sum() / (x.sigmoid().sum() + hot.sum())


def contrastive(x, y):
    return F.cross_entropy(x[:, 0] @ x[:, 1].T, torch.arange(len(x)))


# Some weights give the whole batch's gradients. Each takes logits and padded labels.
ORDINARY = {
    "mean": ce,
    "sum": lambda x, y: ce(x, y, reduction="sum"),
    "two axes": lambda x, y: nn.CrossEntropyLoss()(x.transpose(1, 2), y),
    "ignore_index": lambda x, y: ce(x, y.clamp(min=0), ignore_index=0),
    "shifted": lambda x, y: ce(x[:, :-1], y[:, 1:]),
    "shifted in place": masked_in_place,
    "class weights": lambda x, y: ce(x, y, weight=WEIGHT),
    "smoothed": lambda x, y: ce(x, y, label_smoothing=0.1),
    "smoothed and weighted": lambda x, y: ce(x, y, label_smoothing=0.1, weight=WEIGHT),
    "soft labels": lambda x, y: F.cross_entropy(x[:, 0], F.one_hot(y[:, 0] % 7, 7).double()),
    "own labels": lambda x, y: ce(x, x.argmax(-1)),
    "masked mean": lambda x, y: (each(x, y) * kept(y)).sum() / kept(y).sum(),
    "with epsilon": lambda x, y: (each(x, y) * kept(y)).sum() / (kept(y).sum() + 1e-3),
    "clamped": lambda x, y: each(x, y).sum() / (y != PAD).sum().clamp(min=1),
    "count in Python": lambda x, y: each(x, y).sum() / max(1, (y != PAD).sum().item()),
    "count in NumPy": lambda x, y: each(x, y).sum() / max(1, (y.numpy() != PAD).sum()),
    "normalised mask": lambda x, y: (each(x, y) * (kept(y) / kept(y).sum())).sum(),
    "picked": lambda x, y: squares(x, y)[y != PAD].mean(),
    "picked classes": lambda x, y: F.cross_entropy(x[y != PAD], y[y != PAD]),
    "by sample": lambda x, y: (each(x, y).sum(1) / kept(y).sum(1).clamp(min=1)).mean(),
    "over len": lambda x, y: each(x, y).sum() / len(x),
    "over two": lambda x, y: each(x, y).sum() / 2,
    "times len": lambda x, y: squares(x, y).mean() * len(x),
    "over a root": lambda x, y: each(x, y).sum() / len(x) ** 0.5,
    "mse": lambda x, y: F.mse_loss(x[..., 0], y.double().tanh()),
    "huber sum": lambda x, y: F.huber_loss(x[..., 0], y.double().tanh(), reduction="sum"),
    "l1": lambda x, y: F.l1_loss(x[..., 0], y.double().tanh()),
    "bce": lambda x, y: F.binary_cross_entropy_with_logits(x[..., 0], kept(y)),
    "batchmean": lambda x, y: F.kl_div(
        x.log_softmax(-1), x.new_ones(x.shape), reduction="batchmean"
    ),
    "norm": lambda x, y: x.norm() ** 2 / len(x),
    "dot": lambda x, y: each(x, y).flatten() @ kept(y).flatten() / kept(y).sum(),
    "loop": lambda x, y: sum(row.square().mean() for row in x) / len(x),
    "stacked rows": lambda x, y: torch.stack([row.square().mean() for row in x]).mean(),
    "two means": lambda x, y: squares(x, y).mean() - 0.1 * x.mean(0).sum(),
    "two sums": lambda x, y: torch.stack([each(x, y).sum(), x.square().sum()]).sum(),
    "two masked means": lambda x, y: ce(x, y) + 0.5 * squares(x, y)[y != PAD].mean(),
    "added in place": added_in_place,
    "unused term": lambda x, y: ce(x, y) + 0 * x.sum(),
    "logged": logged,
    "guarded": guarded,
    "unless NaN": unless(torch.isnan),
    "if finite": unless(lambda loss: not loss.isfinite()),
    "if positive": unless(lambda loss: not loss.item() > 0),
    "where": lambda x, y: torch.where((y != PAD).any(), each(x, y).sum() / kept(y).sum(), 0.0),
    "joined": lambda x, y: torch.cat([x.square().mean().view(1), x.sin().mean().view(1)]).sum(),
    "by column": lambda x, y: (means := x.square().mean((0, 1)))[0] + 2 * means[1],
    "filled in": filled_in,
}
# No weights do, at least on some batches.
OTHERS = {
    "two counts": lambda x, y: ce(x, y) + 0.1 * x.square().mean(),
    "sum and mean": lambda x, y: each(x, y).sum() + 1e-3 * x.square().mean(),
    "root": lambda x, y: squares(x, y).mean().sqrt(),
    "dice": dice,
    "contrastive": contrastive,
    "a little contrastive": lambda x, y: squares(x, y).mean() + 1e-6 * contrastive(x, y),
    "centred": lambda x, y: (x - x.mean(0)).square().mean(),
    "rolled": lambda x, y: (x - x.roll(1, 0)).square().mean(),
    "softmax over samples": lambda x, y: (x.softmax(0) * x).sum(),
    "weights from labels": lambda x, y: ce(x, y, weight=rarity(y)),
    "the same by hand": lambda x, y: (each(x, y) * rarity(y)[y % 7]).mean(),
    "share of positives": lambda x, y: F.binary_cross_entropy_with_logits(
        x[..., 0], kept(y), pos_weight=kept(y).mean()
    ),
    "largest": lambda x, y: x.max(),
    "hardest": lambda x, y: each(x, y).flatten().topk(3).values.mean(),
    "count of outputs": lambda x, y: x.relu().sum() / (x > 0).sum(),
    "that in Python": lambda x, y: x.relu().sum() / max(1, (x > 0).sum().item()),
    "picked by outputs": lambda x, y: x[x > 0].mean(),
    "on policy": on_policy,
    "balanced in Python": balanced_in_python,
    "by its size": lambda x, y: ce(x, y) if x.abs().max() < 1e3 else each(x, y).sum(),
    "balancing": lambda x, y: (x.softmax(-1).mean((0, 1)) * x.mean((0, 1))).sum(),
}
LOSSES = ORDINARY | OTHERS


@dataclass
class Halves:
    half: torch.Tensor
    logits: torch.Tensor

    @property
    def loss(self):
        return self.half * 2


Named = namedtuple("Named", "loss logits")
# How a model that takes its own loss returns it.
OUTPUTS = {
    "bare": lambda loss, _: loss,
    "dict": lambda loss, logits: {"loss": loss, "logits": logits},
    "namespace": lambda loss, logits: SimpleNamespace(logits=logits, loss=loss),
    "namedtuple": Named,
    "property": lambda loss, logits: Halves(loss / 2, logits),
}


class Tagger(nn.Module):
    def __init__(self, loss=None, output=None):
        super().__init__()
        self.own = loss, output
        self.body = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, CLASSES))

    def forward(self, x, labels=None):
        logits, (loss, output) = self.body(x), self.own
        return logits if labels is None else OUTPUTS[output](LOSSES[loss](logits, labels), logits)


def case(loss, seed=0, output=None):
    """As a factory gives it. With an `output`, the model takes its own loss."""
    draw = random.Random(f"{loss} {seed}")
    torch.manual_seed(draw.randrange(2**31))
    size = draw.randint(5, 11)
    lengths = [POSITIONS, *(draw.choice([0, 2, 3, 5, POSITIONS]) for _ in range(size - 1))]
    lengths = draw.choice([lengths, sorted(lengths), sorted(lengths)[::-1], [POSITIONS] * size])
    x = torch.randn(size, POSITIONS, 3, dtype=torch.float64)
    y = torch.randint(CLASSES, (size, POSITIONS))
    y[torch.arange(POSITIONS) >= torch.tensor(lengths)[:, None]] = PAD
    model = Tagger(loss, output).double()
    if output is None:
        return {"model": model, "inputs": x, "target": y, "loss": LOSSES[loss]}
    return {"model": model, "inputs": (x, y)}


def drawn(loss, seed):
    """The arguments of `case`, and a number of slices."""
    draw = random.Random(f"{seed} {loss}")
    output = draw.choice([None, None, *OUTPUTS])
    return {"loss": loss, "seed": seed, "output": output}, draw.randint(2, 5)


def whole_gradients(**arguments):
    made = case(**arguments)
    model, inputs = made["model"], made["inputs"]
    x, y = inputs if isinstance(inputs, tuple) else (inputs, made["target"])
    LOSSES[arguments["loss"]](model(x), y).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_right_or_told(loss, gradients, expected, said):
    """`said` is what the user was told."""
    if loss in ORDINARY:
        assert not said, said
    if not said:
        torch.testing.assert_close(gradients, expected, rtol=1e-10, atol=1e-10)
