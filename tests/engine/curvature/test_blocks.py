"""What a block offers in each of its forms, and what it keeps alive."""

import gc

import pytest
import torch
from torch import nn

import gradcost
from benchmarks.yardstick import step_peak_bytes
from gradcost.engine.curvature.blocks import operator
from gradcost.engine.models.zoo import FACTORIES
from tests.support.chains import ELEMENTWISE, GENERAL, chain, with_activation
from tests.support.dense_curvature import MODES

EACH = {"average_parameter_jacobian": False}
FORMS = {
    "rank one": (with_activation("Tanh"), 3, {}),
    "fewer samples than inputs": (with_activation("Tanh"), 2, EACH),
    "more samples than inputs": (with_activation("Tanh"), 9, EACH),
    "transposed": (ELEMENTWISE["matmul"], 3, EACH),
    "convolution": (ELEMENTWISE["conv"], 3, EACH),
    "residual": (GENERAL["residual"], 3, {}),
    "exact": (with_activation("Tanh"), 3, {"exact": True}),
    "cut": (with_activation("Tanh"), 3, {"sub_blocks": 2}),
    "exact and cut": (with_activation("Tanh"), 3, {"exact": True, "sub_blocks": 3}),
}


def mlp(samples=32):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(50, 40), nn.Sigmoid(), nn.Linear(40, 10))
    return model, nn.CrossEntropyLoss(), torch.randn(samples, 50), torch.randint(10, (samples,))


@pytest.mark.parametrize("mode", ["abs", "hessian"])
@pytest.mark.parametrize("name", FORMS)
def test_solve_inverts_the_damped_matrix_also_where_that_is_indefinite(name, mode):
    make, samples, fields = FORMS[name]
    model, *rest = chain(make, samples=samples)
    for key, block in gradcost.hbp(model, *rest, mode=mode, **fields).items():
        g, matrix = torch.randn_like(model.get_parameter(key)), block.dense()
        for damping in (0.3, 1e-4):
            expected = torch.linalg.solve(
                matrix + damping * torch.eye(len(matrix)).double(), g.view(-1)
            )
            bound = {"rtol": 1e-9, "atol": 1e-9 * expected.abs().max()}
            torch.testing.assert_close(block.solve(g.view(-1), damping), expected, **bound)
            torch.testing.assert_close(block.solve(g, damping), expected.view_as(g), **bound)
        assert not block.solve(torch.zeros_like(g), 0).any()


def test_a_large_operator_is_solved_by_its_products_alone(monkeypatch):
    model, loss, x, y = mlp()
    block = gradcost.hbp(model.double(), loss, x.double(), y, mode="hessian", exact=True)[
        "0.weight"
    ]
    monkeypatch.setattr(operator, "_MOST_FORMED", 0)
    g = torch.randn(40, 50).double()
    solution = block.solve(g, 0.02)
    torch.testing.assert_close(block.multiply(solution) + 0.02 * solution, g, rtol=0, atol=1e-11)


@pytest.mark.parametrize("fields", [{}, EACH, {"exact": True}])
def test_a_singular_block_without_damping_is_refused(fields):
    blocks = gradcost.hbp(*chain(with_activation("Tanh"), samples=2), **fields)
    for name in ("2.weight", "5.bias"):
        with pytest.raises(gradcost.CurvatureError, match=f"{name}.* singular.* more damping"):
            blocks[name].solve(torch.rand(blocks[name].size).double())


@pytest.mark.parametrize("fields", [{}, EACH, {"exact": True}])
@pytest.mark.parametrize(("count", "rows"), [(1, 10), (3, 4), (6, 2), (10, 1), (99, 1)])
def test_sub_blocks_mask_a_linear_layers_block_by_groups_of_rows(count, rows, fields):
    case = chain(lambda: ((2,), [nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 10)]))
    whole, cut = (gradcost.hbp(*case, mode="abs", sub_blocks=k, **fields) for k in (1, count))
    for name, width in (("2.weight", 3), ("2.bias", 1)):
        group = torch.arange(10 * width) // (width * rows)
        expected = whole[name].dense() * (group[:, None] == group)
        vector = torch.randn(10 * width).double()
        torch.testing.assert_close(cut[name].dense(), expected, rtol=0, atol=0)
        torch.testing.assert_close(cut[name].multiply(vector), expected @ vector)
        assert cut[name].sub_blocks == -(-10 // rows)


def test_sub_blocks_cost_no_memory_and_leave_the_gradient():
    def reports(count):
        model, loss_fn, x, y = mlp()
        found = [gradcost.memory_report()]
        loss = loss_fn(model(x), y)
        found.append(gradcost.memory_report())
        blocks = gradcost.hbp(model, loss_fn, x, y, sub_blocks=count)
        blocks["0.weight"].solve(torch.ones(40, 50), 0.1)
        found.append(gradcost.memory_report())
        loss.backward()
        return found, [parameter.grad.tolist() for parameter in model.parameters()]

    assert reports(1) == reports(10)


def test_blocks_keep_their_factors_and_say_how_large_those_are():
    case = mlp()
    before = gradcost.memory_report().bytes
    blocks = gradcost.hbp(*case)
    assert blocks.bytes == gradcost.memory_report().bytes - before == 4 * (1600 + 50 + 100 + 40)
    assert [(b.form, b.bytes) for b in blocks.values()][:2] == [
        ("kronecker", 6600),
        ("dense", 6400),
    ]
    assert gradcost.hbp(*case, **EACH)["0.weight"].bytes == 4 * (40 * 40 + 32 * 50)
    assert gradcost.hbp(*mlp(500), **EACH)["0.weight"].bytes == 4 * (40 * 40 + 50 * 50)
    assert str(blocks).splitlines()[1].split()[:3] == ["0.weight", "kronecker", "2,000"]


@pytest.mark.parametrize("fields", [{}, {"exact": True}, {"exact": True, "mode": "abs"}])
def test_memory_is_constant_without_the_collector_and_the_model_is_untouched(fields):
    model, *rest = chain(GENERAL["residual"])
    marker = model[0].weight.grad = torch.ones(4, 3).double()
    holders = [*model.modules(), *model.parameters()]

    def state():
        return repr([vars(holder) for holder in holders]), torch.get_rng_state().tolist()

    def live_bytes():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(gc, "collect", int)
            return gradcost.memory_report().bytes

    before, start_bytes, counts = state(), gradcost.memory_report().bytes, []
    gc.disable()
    try:
        for count in range(1, 51):
            blocks = gradcost.hbp(model, *rest, **fields)
            blocks["0.weight"].multiply(marker)
            counts += [live_bytes()] if count in (1, 10, 50) else []
        del blocks
        assert live_bytes() == start_bytes
    finally:
        gc.enable()
    assert counts[0] == counts[1] == counts[2] > start_bytes
    assert state() == before
    assert [p.grad is None for p in model.parameters()].count(False) == 1
    assert model[0].weight.grad is marker and marker.eq(1).all()


@pytest.mark.parametrize("mode", MODES[1:])
def test_the_recursion_and_the_newton_step_peak_within_their_targets(mode):
    work = FACTORIES["sigmoid_mlp"]()
    case = model, loss, x, y = work["model"], work["loss"], work["inputs"], work["target"]
    plain_bytes = step_peak_bytes(
        lambda: torch.autograd.grad(loss(model(x), y), model.parameters())
    )
    assert step_peak_bytes(lambda: gradcost.hbp(*case, mode=mode)) < 1.1 * plain_bytes
    assert (
        step_peak_bytes(lambda: gradcost.NewtonCG(*case[:2], mode=mode).step(x, y))
        < 2 * plain_bytes
    )


def test_a_factored_block_outlives_its_batch_and_weights_but_an_exact_one_says_so():
    model, loss, x, y = mlp()
    factored, exact = (gradcost.hbp(model, loss, x, y, exact=e, **EACH)["0.weight"] for e in (0, 1))
    expected = factored.dense()
    with torch.no_grad():
        for tensor in (x, *model.parameters()):
            tensor.add_(1)
    assert torch.equal(factored.dense(), expected)
    with pytest.raises(gradcost.CurvatureError, match="changed in place"):
        exact.multiply(torch.ones(40, 50))
