"""Models that are no plain Sequential, losses other than the usual two, and exact blocks."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint

import gradcost
from tests.support.chains import GENERAL, Apply, LastStep, Residual, chain, with_activation
from tests.support.dense_curvature import MODES, Definitions, assert_blocks_match, whole_blocks


def dense(blocks):
    return {name: block.dense() for name, block in blocks.items()}


def assert_same_blocks(blocks, others):
    """In order, whatever their names."""
    assert_blocks_match(blocks, dict(zip(blocks, dense(others).values(), strict=True)))


def tanh_mlp(**keywords):
    return chain(with_activation("Tanh"), **keywords)


class ByHand(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 2, 2)
        self.head = nn.ModuleDict({"a": nn.Sequential(nn.Linear(8, 4)), "b": nn.Linear(4, 3)})

    def forward(self, x):
        x = F.max_pool2d(torch.tanh(self.conv(x)), 2)
        return self.head["b"](self.head["a"](x.view(len(x), -1)).sigmoid_())


@pytest.mark.parametrize("mode", MODES)
def test_a_module_that_calls_its_children_and_functions_is_a_chain(mode):
    torch.manual_seed(0)
    model, x, y = ByHand().double(), torch.randn(4, 1, 5, 5).double(), torch.randint(3, (4,))
    layers = [model.conv, nn.Tanh(), nn.MaxPool2d(2), nn.Flatten(), model.head["a"][0]]
    flat = nn.Sequential(*layers, nn.Sigmoid(), model.head["b"])
    expected = Definitions(flat, F.cross_entropy, x, y).blocks(mode, (True, True))
    paths = {"0": "conv", "4": "head.a.0", "6": "head.b"}
    expected = {paths[name[0]] + name[1:]: matrix for name, matrix in expected.items()}
    assert_blocks_match(gradcost.hbp(model, F.cross_entropy, x, y, mode=mode), expected)


@pytest.mark.parametrize("average", [True, False])
def test_dropout_is_the_scaling_by_the_mask_that_it_drew(average):
    model, loss, x, y = tanh_mlp(samples=5)
    torch.manual_seed(1)
    mask = F.dropout(torch.ones(5, 4).double(), 0.5)
    scaled = nn.Sequential(*model[:2], Apply(lambda h: h * mask), *model[2:])
    expected = Definitions(scaled, loss, x, y).blocks("abs", (average, True))
    scaled[2] = nn.Dropout(0.5)
    torch.manual_seed(1)
    blocks = gradcost.hbp(scaled, loss, x, y, mode="abs", average_input_jacobian=average)
    assert_blocks_match(blocks, expected)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        return self.layer(self.layer(x).tanh())


def _tokens():
    layer = nn.TransformerEncoderLayer(4, 2, 4, 0.0, F.gelu, batch_first=True)
    return (3, 2), [nn.Linear(2, 4), layer]


GRAPHS = {
    "transformer": _tokens,
    "lstm": lambda: ((3, 2), [nn.Linear(2, 2), LastStep(nn.LSTM(2, 2, batch_first=True))]),
    "gru": lambda: ((3, 2), [nn.Linear(2, 2), LastStep(nn.GRU(2, 2, batch_first=True))]),
    "tied": lambda: ((3,), [nn.Linear(3, 4), Tied()]),
    "residual": GENERAL["residual"],
    "layer norm": GENERAL["layer norm"],
}


@pytest.mark.parametrize("mode", ["ggn", "hessian"])
@pytest.mark.parametrize("name", GRAPHS)
def test_exact_blocks_are_autograds_on_any_graph(name, mode):
    model, loss, x, y = chain(GRAPHS[name])
    with sdpa_kernel(SDPBackend.MATH):
        expected = whole_blocks(model.train(), loss, x, y, mode)
    assert_blocks_match(gradcost.hbp(model, loss, x, y, mode=mode, exact=True), expected)


@pytest.mark.parametrize("name", ["lstm", "tied"])
def test_what_a_recurrence_or_a_tied_weight_spans_is_one_layer(name):
    case = chain(GRAPHS[name])
    expected = Definitions(*case).blocks("hessian", (False, False))
    flags = {"average_input_jacobian": False, "average_parameter_jacobian": False}
    assert_blocks_match(gradcost.hbp(*case, mode="hessian", **flags), expected)


@pytest.mark.parametrize("mode", ["ggn", "hessian"])
def test_exact_blocks_pass_through_batch_statistics_and_leave_them_alone(mode):
    model, loss, x, y = chain(lambda: ((3,), [nn.Linear(3, 4), nn.BatchNorm1d(4)]), samples=5)
    before = copy.deepcopy(model.train().state_dict())
    blocks = gradcost.hbp(model, loss, x, y, mode=mode, exact=True)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert_blocks_match(blocks, whole_blocks(model, loss, x, y, mode))


@pytest.mark.parametrize("mode", ["clip", "abs"])
def test_a_residual_block_keeps_the_mapped_curvature_of_its_activations(mode):
    """x + φ(W x) is a chain over the pair (x, W x), with an activation on its second half."""
    model, loss, x, y = chain(
        lambda: ((3,), [nn.Linear(3, 4), Residual(nn.Linear(4, 4), nn.Softplus())])
    )
    inner = model[1].body[0]
    pair = Apply(lambda h: torch.cat([h, inner(h)], 1))
    half = Apply(lambda h: torch.cat([h[:, :4], F.softplus(h[:, 4:])], 1))
    unrolled = nn.Sequential(model[0], pair, half, Apply(lambda h: h[:, :4] + h[:, 4:]), *model[2:])
    for samples, exact in ((3, True), (1, False)):
        batch = x[:samples], y[:samples]
        expected = Definitions(unrolled, loss, *batch).blocks(mode)["0.weight"]
        found = gradcost.hbp(model, loss, *batch, mode=mode, exact=exact)["0.weight"].dense()
        torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("inplace", [True, False])
def test_hardsigmoid_has_the_second_derivative_that_torch_lacks(inplace, exact):
    model, loss, x, y = tanh_mlp()
    model[1] = Apply(lambda h: (h / 6 + 0.5).clamp(0, 1))
    expected = Definitions(model, loss, 3 * x, y).blocks("hessian", None if exact else (True, True))
    model[1] = nn.Hardsigmoid(inplace)
    assert_blocks_match(gradcost.hbp(model, loss, 3 * x, y, mode="hessian", exact=exact), expected)


def test_weight_norm_has_the_second_derivative_that_torch_gets_wrong():
    model, loss, x, y = tanh_mlp()
    weight_norm(model[2])
    name = "2.parametrizations.weight.original1"
    parameter, direction = model.get_parameter(name), torch.randn(3, 4).double()
    product = gradcost.hbp(model, loss, x, y, mode="hessian", exact=True)[name].multiply(direction)

    def gradient(step):
        parameter.data += step * direction
        (found,) = torch.autograd.grad(loss(model(x), y), parameter)
        parameter.data -= step * direction
        return found

    torch.testing.assert_close(product, (gradient(1e-5) - gradient(-1e-5)) / 2e-5)


@pytest.mark.parametrize("sparse", [False, True])
def test_an_embedding_is_a_first_layer(sparse):
    torch.manual_seed(0)
    layers = [nn.Embedding(5, 2), nn.Flatten(), nn.Tanh(), nn.Linear(6, 3)]
    case = (
        nn.Sequential(*layers).double(),
        F.cross_entropy,
        torch.randint(5, (4, 3)),
        torch.arange(4) % 3,
    )
    expected = whole_blocks(*case, "hessian")
    layers[0].sparse = sparse
    assert_blocks_match(gradcost.hbp(*case, mode="hessian", exact=True), expected)
    one = *case[:2], case[2][:1], case[3][:1]
    assert_same_blocks(gradcost.hbp(*one, mode="abs"), gradcost.hbp(*one, mode="abs", exact=True))


LOSSES = {
    "weights and an ignored class": nn.CrossEntropyLoss(
        torch.tensor([1.0, 2, 3]).double(), ignore_index=1
    ),
    "label smoothing": nn.CrossEntropyLoss(label_smoothing=0.2),
    "soft targets": lambda out, y: F.cross_entropy(out, F.one_hot(y, 3) * 0.7 + out.detach() * 0),
    "per position": lambda out, y: F.cross_entropy(
        out.unsqueeze(2).expand(-1, -1, 2), y.repeat(2, 1).T
    ),
    "binary": lambda out, y: F.binary_cross_entropy_with_logits(out, F.one_hot(y, 3).double()),
    "by hand": lambda out, y: 0.5 * (out - y[:, None]).square().sum(),
    "target first": lambda out, y: F.mse_loss(F.one_hot(y, 3).double(), out),
}


@pytest.mark.parametrize("name", LOSSES)
def test_any_loss_that_sums_over_samples_has_its_own_hessian(name):
    case = tanh_mlp(samples=5, loss=LOSSES[name])
    definitions = Definitions(*case)
    assert_blocks_match(gradcost.hbp(*case, mode="abs"), definitions.blocks("abs", (True, True)))
    assert_blocks_match(gradcost.hbp(*case, exact=True), definitions.blocks("ggn"))


@pytest.mark.parametrize(
    "linear",
    [
        F.nll_loss,
        lambda out, y: F.nll_loss(out.view(-1, 3), y, reduction="sum") / len(y),
        lambda out, y: F.kl_div(out, F.one_hot(y, 3).double(), reduction="batchmean"),
    ],
)
def test_a_final_log_softmax_and_a_loss_that_is_linear_in_it_are_cross_entropy(linear):
    model, loss, x, y = tanh_mlp()
    expected = Definitions(model, loss, x, y).blocks("ggn", (True, True))
    model.extend([nn.LogSoftmax(-1), Apply(lambda out: out.view(-1, 3))])
    assert_blocks_match(gradcost.hbp(model, linear, x, y), expected)


def test_a_checkpoint_is_never_run_again():
    def make():
        return (3, 2), [nn.Linear(2, 4), nn.Hardsigmoid(), nn.BatchNorm1d(3), _tokens()[1][1]]

    model, loss, x, y = chain(make)
    expected = gradcost.hbp(model.train(), loss, x, y, mode="hessian", exact=True)
    model.forward = partial(checkpoint, model.forward, use_reentrant=False)
    assert_same_blocks(gradcost.hbp(model, loss, x, y, mode="hessian", exact=True), expected)
    assert model[2].num_batches_tracked == 0


def test_the_samples_are_counted_by_the_input_that_has_them():
    model, loss, x, y = tanh_mlp(samples=6, loss=nn.MSELoss())
    expected, single = gradcost.hbp(model, loss, x, y), gradcost.hbp(model, loss, x[:1], y[:1])
    model[-2] = nn.Identity()
    forward = model.forward
    model.forward = lambda scale, x: forward(x * scale)
    assert_same_blocks(gradcost.hbp(model, loss, (torch.ones(3), x), y), expected)
    model.forward = lambda x: forward(x)[:2]
    wide = gradcost.hbp(model, loss, x[0], y[0, :2])
    assert wide["0.weight"].form == single["0.weight"].form == "kronecker"


def test_lazy_layers_get_their_blocks():
    model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.LazyLinear(3)).eval()
    assert len(gradcost.hbp(model, F.cross_entropy, torch.ones(2, 5), torch.arange(2))) == 6


@pytest.mark.parametrize("exact", [True, False])
def test_a_supplied_output_hessian_replaces_that_of_the_loss(exact):
    model, loss, x, y = tanh_mlp()
    each = torch.randn(3, 3, 3).double()
    each = each @ each.mT
    for given, used in ((each, each), (each.sum(0), each.mean(0)), (lambda out, y: each, each)):

        def quadratic(out, _, used=used):
            return 0.5 * (out[:, None] @ used @ out[:, :, None]).sum()

        expected = Definitions(model, quadratic, x, y).blocks(
            "ggn", None if exact else (True, True)
        )
        blocks = gradcost.hbp(model, loss, x, y, exact=exact, output_hessian=given)
        assert_blocks_match(blocks, expected)


class TwoHeads(nn.Module):
    """The second output is made from the first, and the last parameter is never used."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 2), nn.Linear(2, 2)
        self.unused = nn.Parameter(torch.ones(2))

    def forward(self, x, scale):
        hidden = self.first(x * scale)
        return {"hidden": hidden, "final": self.second(hidden.tanh())}


@pytest.mark.parametrize("mode", ["ggn", "hessian"])
def test_several_outputs_and_keyword_inputs_and_an_unused_parameter(mode):
    torch.manual_seed(0)
    model, x = TwoHeads().double(), torch.randn(4, 3).double()

    def loss(output, _):
        return (output["hidden"] * output["final"]).exp().mean()

    class Joined(TwoHeads):
        def forward(self, x):
            return torch.stack(list(super().forward(x, 2).values()))

    joined = Joined().double()
    joined.load_state_dict(model.state_dict())
    expected = whole_blocks(joined, lambda out, _: out.prod(0).exp().mean(), x, None, mode)
    blocks = gradcost.hbp(model, loss, {"x": x, "scale": 2}, mode=mode, exact=True)
    assert_blocks_match(blocks, expected)
    assert blocks["unused"].form == "zero"


def test_a_language_model_that_computes_its_own_loss_is_cut_at_its_logits():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    config = GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=7, bos_token_id=0, eos_token_id=0)
    model, tokens = GPT2LMHeadModel(config).eval(), torch.randint(7, (2, 5))
    name, vector = "transformer.wte.weight", torch.randn(7, 8)
    weight = model.get_parameter(name).detach()

    def logits(value):
        return torch.func.functional_call(model, {name: value}, (tokens,)).logits[:, :-1]

    with sdpa_kernel(SDPBackend.MATH):
        output, tangent = torch.func.jvp(logits, (weight,), (vector,))
    p = output.softmax(2)
    cotangent = p * (tangent - (p * tangent).sum(2, keepdim=True)) / 8
    (expected,) = torch.func.vjp(logits, weight)[1](cotangent)
    blocks = gradcost.hbp(model, None, {"input_ids": tokens, "labels": tokens}, exact=True)
    torch.testing.assert_close(blocks[name].multiply(vector), expected, rtol=1e-4, atol=1e-4)


def test_checkpointing_and_the_callers_modes_change_nothing():
    model, loss, x, y = tanh_mlp()
    expected = gradcost.hbp(model, loss, x, y, mode="abs")
    with torch.no_grad():
        assert_same_blocks(gradcost.hbp(model, loss, x, y, mode="abs"), expected)
    upstream = x.clone().requires_grad_()
    assert_same_blocks(gradcost.hbp(model, loss, upstream * 1, y, mode="abs"), expected)
    model[1] = Apply(lambda h: checkpoint(torch.tanh, h, use_reentrant=False))
    assert_same_blocks(gradcost.hbp(model, loss, x, y, mode="abs"), expected)
    assert upstream.grad is None


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("cast", [True, False])
def test_sixteen_bits_give_float32_blocks_near_the_true_ones(cast, exact):
    model, loss, x, y = chain(GENERAL["conv residual"])
    expected = dense(gradcost.hbp(model, loss, x, y, exact=exact))
    dtype = torch.bfloat16 if cast else torch.float32
    with torch.autocast("cpu", enabled=not cast):
        found = dense(gradcost.hbp(model.to(dtype), loss, x.to(dtype), y, exact=exact))
    for name, matrix in expected.items():
        assert found[name].dtype == torch.float32
        assert (found[name] - matrix).norm() < 0.1 * matrix.norm()
