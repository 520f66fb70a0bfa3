"""Whatever is done with deferred logits, the results are those of plain autograd."""

import copy
import pickle
import random
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradcost
from benchmarks import yardstick
from gradcost import ChunkedLossError, ChunkedLossWarning

B, T, H, V = 3, 7, 5, 11


class Net(nn.Module):
    def __init__(self, bias=True, tied=False, classes=V, dtype=torch.float64):
        super().__init__()
        torch.manual_seed(0)
        self.tokens = nn.Embedding(classes, H)
        self.mix = nn.Linear(H, H)
        self.head = nn.Linear(H, classes, bias=bias)
        self.shift = nn.Parameter(torch.randn(classes))
        self.scale = nn.Parameter(torch.tensor(1.3))
        if tied:
            self.head.weight = self.tokens.weight
        self.to(dtype)

    def forward(self, x):
        return self.head(self.mix(self.tokens(x)).tanh())


X, Y = torch.randint(V, (2, B, T), generator=torch.Generator().manual_seed(1))
SOME = Y.masked_fill(X % 3 == 0, -100)
WEIGHTS = torch.linspace(0.5, 2, V, dtype=torch.float64)


def ce(z, y=SOME, **options):
    return F.cross_entropy(z.reshape(-1, z.shape[-1]), y.reshape(-1), **options)


def results(model, use, around=nullcontext(), x=X):  # noqa: B008
    model.zero_grad()
    with around:
        loss = use(model(x), model)
    (1.7 * loss).backward()
    return [loss.detach(), *(p.grad for p in model.parameters())]


def compared(use, model=None, **options):
    """Gives the block, after holding it against plain autograd."""
    model = model or Net()
    block = gradcost.chunked_loss(model, **options)
    torch.testing.assert_close(
        results(model, use, block), results(model, use), rtol=1e-11, atol=1e-13, equal_nan=True
    )
    return block


def smoothed(z):
    """As the label smoother of transformers' Trainer does it."""
    minus = -F.log_softmax(z[..., :-1, :].contiguous(), dim=-1)
    own = minus.gather(dim=-1, index=Y[:, 1:, None])
    spread = minus.sum(dim=-1, keepdim=True, dtype=torch.float64)
    return 0.9 * own.masked_fill_(X[:, 1:, None] == 0, 0).sum() + 0.1 * spread.sum() / V


CHUNKED = {
    "mean": lambda z, m: ce(z),
    "sum": lambda z, m: ce(z, reduction="sum") / 9,
    "each": lambda z, m: (ce(z, reduction="none") * torch.arange(B * T)).sum(),
    "module": lambda z, m: nn.CrossEntropyLoss(ignore_index=2)(z.flatten(0, 1), Y.flatten()),
    "keywords": lambda z, m: F.cross_entropy(input=z.view(-1, V), target=Y.view(-1)),
    "no labels": lambda z, m: ce(z, torch.full_like(Y, -100)),
    "smoothing": lambda z, m: ce(z, label_smoothing=0.2),
    "class weights": lambda z, m: ce(z, weight=WEIGHTS),
    "weights and smoothing": lambda z, m: ce(z, weight=WEIGHTS, label_smoothing=0.3),
    "shifted": lambda z, m: ce(z[..., :-1, :].contiguous(), SOME[:, 1:]),
    "classes second": lambda z, m: F.cross_entropy(z.transpose(1, 2), SOME),
    "each, classes second": lambda z, m: F.cross_entropy(z.mT, Y, reduction="none")[1].sum(),
    "time first": lambda z, m: ce(z.permute(1, 0, 2), SOME.T),
    "last token": lambda z, m: ce(z[:, -1], Y[:, -1]),
    "masked": lambda z, m: ce(z[X > 4], Y[X > 4]),
    "picked twice": lambda z, m: ce(z[[0, 0, 2]], Y[[0, 0, 2]]),
    "padded vocabulary": lambda z, m: ce(z[..., :9], Y % 9),
    "soft cap": lambda z, m: ce(torch.tanh(z / 0.7) * 0.7),
    "scale in place": lambda z, m: ce(z.mul_(2).div_(3).tanh_() * 2),
    "bias apart": lambda z, m: ce(z + m.shift),
    "bias first": lambda z, m: ce(m.shift[None] + z),
    "learned scale": lambda z, m: ce((z * m.scale.exp()).tanh() / m.scale),
    "scale by class": lambda z, m: ce(z * m.shift),
    "banned class": lambda z, m: ce(z + torch.tensor([0] * 10 + [-torch.inf]), Y % 10),
    "two losses": lambda z, m: ce(z) + ce(2 * z, X),
    "nll": lambda z, m: F.nll_loss(z.log_softmax(-1).view(-1, V), SOME.view(-1)),
    "label smoother": lambda z, m: smoothed(z),
    "preference": lambda z, m: torch.gather(z.log_softmax(2), 2, Y[..., None]).sum(1).exp().sum(),
    "detached beside": lambda z, m: ce(z) * ce(z.detach()),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", CHUNKED)
def test_the_loss_is_taken_in_chunks_and_is_the_plain_one(name):
    block = compared(CHUNKED[name], chunk_rows=4)
    assert block.losses and not block.whole_logits


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("frozen", [(), ("head",), ("mix",)])
@pytest.mark.parametrize("tied", [False, True])
def test_a_head_may_be_tied_or_frozen(tied, frozen):
    model = Net(bias=False, tied=tied)
    for name in frozen:
        getattr(model, name).requires_grad_(False)
    assert compared(CHUNKED["bias apart"], model).losses == 1


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        return z.view_as(z)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def hooked(z):
    z.register_hook(lambda gradient: 3 * gradient)
    return z


def written(z):
    earlier, row = 2 * z, z[1]
    z[..., 3] = -9.0
    row.mul_(2)
    return ce(z) + ce(earlier)


def scaled_under_a_view(z):
    view = z.view(-1, V)
    z.mul_(3)
    return ce(view)


REAL = {
    "another loss": lambda z, m: z.square().mean(),
    "soft labels": lambda z, m: F.cross_entropy(z.view(-1, V), WEIGHTS.expand(B * T, V)),
    "z-loss": lambda z, m: ce(z) + z.logsumexp(-1).square().mean(),
    "accuracy first": lambda z, m: (z.argmax(-1) == Y).sum() + ce(z),
    "custom function": lambda z, m: ce(Reversed.apply(z)),
    "hook": lambda z, m: ce(hooked(z)),
    "written": lambda z, m: written(z),
    "scaled under a view": lambda z, m: scaled_under_a_view(z),
    "reshaped in place": lambda z, m: F.cross_entropy(z.clone().transpose_(1, 2), Y),
    "classes split": lambda z, m: sum(ce(part, Y % 5) for part in z.split(6, -1)),
    "wrong axis": lambda z, m: F.cross_entropy(z, X[:, :1].expand(B, V) % T),
    "folded": lambda z, m: ce(z.view(-1, T), torch.arange(B * V) % T),
    "by token": lambda z, m: ce(z * X[..., None]),
    "with itself": lambda z, m: ce(z + z),
    "detached": lambda z, m: ce(z.detach() * m.scale),
    "detached, with a way round": lambda z, m: ce((2 * z).detach() / z.std()),
    "read": lambda z, m: ce(z) * z.tolist()[0][0][0] * z.detach().numpy().sum(),
    "copied": lambda z, m: ce(z) * pickle.loads(pickle.dumps(z.detach())).sum(),
}


@pytest.mark.parametrize("name", REAL)
def test_any_other_use_gets_the_real_logits_and_a_warning(name):
    with pytest.warns(ChunkedLossWarning, match="whole output of the module 'head'") as caught:
        compared(REAL[name])
    assert caught[0].filename == __file__


def drawn(draw, z, model):
    axis, other = draw.randrange(z.dim()), draw.randrange(z.dim())
    ops = [
        lambda: z.transpose(axis, other),
        lambda: z.narrow(axis, z.shape[axis] // 3, z.shape[axis] - z.shape[axis] // 3),
        lambda: z[::2],
        lambda: z.unsqueeze(axis),
        lambda: z.flatten(0, 1) if z.dim() > 2 else z.contiguous(),
        lambda: z.select(axis, -1) if z.dim() > 2 else -z,
        lambda: (z * model.scale).tanh() + 1,
        lambda: z.log_softmax(axis) / 2,
        lambda: z.clone().add_(0.5),
    ]
    return draw.choice(ops)()


@pytest.mark.filterwarnings("ignore::gradcost.ChunkedLossWarning")
@pytest.mark.parametrize("seed", range(60))
def test_random_programs_give_the_plain_results(seed):
    def use(z, model):
        draw, live = random.Random(seed), [z]
        for _ in range(7):
            z = draw.choice(live[-2:])
            live.append(drawn(draw, z, model))
        total = 0
        for z in live[-3:]:
            z = z.movedim(max(range(z.dim()), key=z.size), 1)
            target = torch.arange(z.numel() // z.shape[1]) % z.shape[1]
            total += F.cross_entropy(z, target.view(len(z), *z.shape[2:]))
        return total

    compared(use, Net(classes=23))


def test_backward_can_run_twice_and_can_be_differentiated():
    def derivatives(around):
        model.zero_grad()
        with around:
            loss = ce((model(X) * model.scale).tanh() + model.shift, label_smoothing=0.1)
        first = torch.autograd.grad(loss, [*model.parameters()], retain_graph=True)
        second = torch.autograd.grad(loss, [*model.parameters()], create_graph=True)
        sum(g.square().sum() for g in second).backward()
        return [*first, *second, *(p.grad for p in model.parameters())]

    model = Net(tied=True)
    torch.testing.assert_close(
        derivatives(gradcost.chunked_loss(model)), derivatives(nullcontext())
    )


@pytest.mark.parametrize(
    ("dtype", "autocast"),
    [(torch.bfloat16, None), (torch.float32, torch.bfloat16), (torch.float32, torch.float16)],
)
def test_sixteen_bits_round_no_worse_than_the_plain_step(dtype, autocast):
    classes = 4000
    x, y = torch.randint(classes, (2, 8, 64), generator=torch.Generator().manual_seed(0))

    def run(model, around):
        with torch.autocast("cpu", autocast, enabled=bool(autocast)):
            use = lambda z, m: 2.0**14 * ce(z if autocast else z.float(), y)  # noqa: E731
            return [r for r in results(model, use, around, x) if r is not None]

    exact = run(Net(classes=classes), nullcontext())
    model = Net(classes=classes, dtype=dtype)
    block = gradcost.chunked_loss(model)
    for truth, plain, own in zip(exact, run(model, nullcontext()), run(model, block), strict=True):
        assert own.dtype == plain.dtype
        assert (own - truth).norm() <= 2 * (plain - truth).norm() + 2e-3 * truth.norm()
    assert block.losses == 1


@pytest.mark.filterwarnings("ignore::gradcost.ChunkedLossWarning")
@pytest.mark.parametrize("x", [X, X[:1, :2]], ids=["weights kept", "logits kept"])
def test_logits_that_are_read_after_the_update_are_those_from_before_it(x):
    model = Net()
    expected = model(x)
    with gradcost.chunked_loss(model):
        logits = model(x)
    ce(logits, x).backward()
    model.head.weight.data.add_(1)
    torch.testing.assert_close(logits.double() + 0, expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_is_chunked_too_and_its_logits_outlive_training(mode):
    model, x = Net(), X.repeat(8, 1)
    expected, optimizer = model(x), torch.optim.SGD(model.parameters(), 1.0)
    with gradcost.chunked_loss(model) as block:
        with mode():
            logits = model(x)
            torch.testing.assert_close(ce(logits.float(), x), ce(expected.float(), x))
        assert block.losses == 1
        ce(model(X)).backward()
        optimizer.step()
    torch.testing.assert_close(logits.cumsum(0), expected.cumsum(0))


@pytest.mark.filterwarnings("ignore::gradcost.ChunkedLossWarning")
def test_logits_whose_weights_changed_unseen_are_refused():
    model = Net()
    with gradcost.chunked_loss(model):
        logits = model(X)
    nn.init.zeros_(model.head.weight)
    with pytest.raises(ChunkedLossError, match="can no longer be computed"):
        logits.argmax()


class ByHand(Net):
    def __init__(self, product):
        super().__init__()
        del self.head
        self.product = product

    def forward(self, x):
        return self.product(self.mix(self.tokens(x)), self.tokens.weight)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "product", [F.linear, lambda h, w: h @ w.T, lambda h, w: torch.matmul(h, w.t())]
)
def test_a_model_may_multiply_by_its_embedding_itself(product):
    assert compared(CHUNKED["mean"], ByHand(lambda *a: product(*a))).losses == 1


def test_it_says_so_where_it_had_no_effect():
    model = ByHand(lambda h, w: torch.einsum("bth,vh->btv", h, w))
    with pytest.warns(ChunkedLossWarning, match="had no effect"):
        compared(CHUNKED["mean"], model)
    block = gradcost.chunked_loss(nn.Conv1d(1, 1, 1))
    with pytest.warns(ChunkedLossWarning, match="no Linear layer"), block:
        pass


def test_a_head_that_is_not_found_can_be_named():
    model = nn.ModuleDict({"out": nn.Linear(H, V), "body": nn.Linear(H, H)})
    with pytest.warns(ChunkedLossWarning, match="module 'body'"), gradcost.chunked_loss(model):
        ce(model.out(model.body(torch.ones(B, T, H))))
    with gradcost.chunked_loss(model, head=model.out) as block:
        ce(model.out(model.body(torch.ones(B, T, H))))
    assert str(block) == "Losses taken in chunks: 1. Logits held whole: 0."


@pytest.mark.parametrize("options", [{"head": "head"}, {"chunk_rows": 0}, {"chunk_rows": 1.5}])
def test_unusable_arguments_are_refused_by_name(options):
    with pytest.raises(ChunkedLossError, match=f"^{next(iter(options))}: is"):
        gradcost.chunked_loss(Net(), **options)


def test_the_model_and_its_copies_are_left_as_they_were():
    model = Net()
    before = {module: [*vars(module)] for module in model.modules()}
    with gradcost.chunked_loss(model):
        copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
        assert all(type(other(X)) is torch.Tensor for other in copies)
        logits = model(X)
        assert type(logits) is not torch.Tensor
    assert {module: [*vars(module)] for module in model.modules()} == before


def test_the_step_holds_one_chunk_and_the_gradients():
    classes, rows = 20_000, 128
    model, x = Net(classes=classes, dtype=torch.float32), torch.zeros(8, 256, dtype=torch.int64)

    def step():
        with gradcost.chunked_loss(model):
            ce(model(x), x).backward()

    chunk_bytes, gradient_bytes = 4 * rows * classes, 4 * classes * (H + 2)
    assert 0 < yardstick.step_peak_bytes(step) - chunk_bytes - gradient_bytes < 300_000
