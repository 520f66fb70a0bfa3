"""Newton steps, against dense solves."""

import copy

import pytest
import torch
from torch import nn

import gradcost
from gradcost.engine.curvature.blocks.solvers import Limits, conjugate_gradients
from tests.support.chains import ELEMENTWISE, GENERAL, chain, with_activation

NEITHER = {"average_input_jacobian": False, "average_parameter_jacobian": False}
TIGHT = {"cg_tolerance": 1e-13, "cg_iterations": 300}


def wide():
    """Wide enough for the solvers that iterate before they factor."""
    return (3,), [nn.Linear(3, 260), nn.Sigmoid(), nn.Linear(260, 2), nn.Tanh()]


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().clone()


def assert_step_is_the_dense_solve(case, alpha=0.02, solver=TIGHT, **fields):
    model, loss_fn, x, y = case
    loss, blocks, expected = loss_fn(model(x), y), gradcost.hbp(*case, **fields), []
    for name, parameter in model.named_parameters():
        expected.append(parameter.detach().flatten().clone())
        if parameter.requires_grad:
            (gradient,) = torch.autograd.grad(loss, parameter, retain_graph=True)
            matrix = (1 - alpha) * blocks[name].dense()
            matrix.diagonal().add_(alpha)
            expected[-1] -= 0.3 * torch.linalg.solve(matrix, gradient.flatten())
    returned = gradcost.NewtonCG(model, loss_fn, lr=0.3, alpha=alpha, **solver, **fields).step(x, y)
    torch.testing.assert_close(flat(model), torch.cat(expected), rtol=1e-9, atol=1e-10)
    assert returned == loss and not returned.requires_grad
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("fields", [{}, NEITHER, {"exact": True}])
@pytest.mark.parametrize("sub_blocks", [1, 2])
@pytest.mark.parametrize("samples", [2, 7])
def test_small_blocks_are_solved_exactly_with_the_default_limits(samples, sub_blocks, fields):
    case = chain(with_activation("Tanh"), samples=samples)
    assert_step_is_the_dense_solve(case, solver={}, mode="abs", sub_blocks=sub_blocks, **fields)


@pytest.mark.parametrize("fields", [{}, NEITHER, {"exact": True}])
@pytest.mark.parametrize("name", ["conv", "frozen", "matmul", "sequence", "residual", "wide"])
def test_a_step_is_the_damped_solve_of_each_block(name, fields):
    make = (ELEMENTWISE | GENERAL | {"wide": wide})[name]
    assert_step_is_the_dense_solve(chain(make), mode="clip", **fields)


@pytest.mark.parametrize("samples", [3, 5])
def test_a_factored_block_is_solved_directly_when_the_iterations_run_out(samples):
    solver = {"cg_tolerance": 1e-13, "cg_iterations": 1}
    assert_step_is_the_dense_solve(
        chain(wide, samples=samples), 1e-3, solver, mode="abs", **NEITHER
    )


def test_an_alpha_of_one_is_gradient_descent():
    assert_step_is_the_dense_solve(chain(with_activation("Tanh")), alpha=1)


@pytest.mark.parametrize("fields", [NEITHER, {"exact": True}])
def test_one_undamped_step_solves_least_squares(fields):
    torch.manual_seed(0)
    model, (x, y) = (
        nn.Linear(4, 2, bias=False).double(),
        torch.randn(20, 6).double().split([4, 2], 1),
    )
    gradcost.NewtonCG(model, nn.MSELoss(), lr=1, alpha=0, **fields).step(x, y)
    torch.testing.assert_close(model.weight.T, torch.linalg.lstsq(x, y).solution)


@pytest.mark.parametrize("alpha", [0, 0.02])
@pytest.mark.parametrize("fields", [{}, NEITHER, {"exact": True}])
def test_a_zero_gradient_gives_a_zero_step(fields, alpha):
    model, _, x, _ = chain(wide)
    before = flat(model)
    gradcost.NewtonCG(model, nn.MSELoss(), alpha=alpha, **fields).step(0 * x, model(0 * x).detach())
    assert torch.equal(flat(model), before)


@pytest.mark.parametrize("fields", [{}, NEITHER, {"exact": True}])
@pytest.mark.parametrize("make", [with_activation("Tanh"), wide])
def test_every_block_steps_downhill_where_the_hessian_is_indefinite(make, fields):
    model, loss_fn, x, y = case = chain(make, loss=nn.CrossEntropyLoss(reduction="sum"))
    block = gradcost.hbp(*case, mode="hessian", **fields)["0.bias"]
    assert torch.linalg.eigvalsh(block.dense())[0] < -1e-5
    gradients = torch.autograd.grad(loss_fn(model(x), y), model.parameters())
    before = copy.deepcopy(model)
    gradcost.NewtonCG(model, loss_fn, alpha=1e-6, mode="hessian", **fields).step(x, y)
    for new, old, gradient in zip(model.parameters(), before.parameters(), gradients, strict=True):
        assert ((new - old) * gradient).sum() < 0


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_conjugate_gradients_stop_at_their_tolerance_at_any_scale(scale):
    diagonal = torch.linspace(1, 100, 200)
    times = diagonal.mul
    solution, is_final = conjugate_gradients(times, torch.full([200], scale), 0.5, Limits(0.01, 99))
    residual = (diagonal + 0.5) * (solution / scale) - 1
    assert is_final and 0.003 < residual.norm() / 200**0.5 <= 0.01
    assert not conjugate_gradients(times, diagonal, 0.5, Limits(1e-6, 3)).is_final


def test_a_batch_that_is_not_finite_changes_no_parameter():
    model, loss_fn, x, y = chain(wide)
    before = flat(model)
    for value, message in ((torch.nan, "The loss is nan"), (torch.inf, "0.weight is not finite")):
        x[0, 0] = value
        for fields in ({}, NEITHER, {"exact": True}):
            with pytest.raises(gradcost.CurvatureError, match=message):
                gradcost.NewtonCG(model, loss_fn, **fields).step(x, y)
    assert torch.equal(flat(model), before)


def test_training_lowers_the_loss_in_constant_memory_and_keeps_batch_statistics():
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 16), nn.Sigmoid(), nn.Linear(16, 4))
    x = torch.randn(64, 8)
    newton, losses, counts = gradcost.NewtonCG(model, nn.CrossEntropyLoss(), mode="abs"), [], []
    for count in range(1, 51):
        losses.append(float(newton.step(x, x[:, :4].argmax(1))))
        counts += [gradcost.memory_report()] if count in (1, 10, 50) else []
    assert losses[-1] < 0.2 * losses[0]
    assert counts[0] == counts[1] == counts[2]
    assert model[0].num_batches_tracked == 50


def test_a_factor_that_lapack_gives_up_on_is_decomposed_in_double_precision(monkeypatch):
    eigh = torch.linalg.eigh

    def only_double(matrix):
        if matrix.dtype != torch.float64:
            raise torch.linalg.LinAlgError("failed to converge")
        return eigh(matrix)

    model, loss_fn, x, y = chain(with_activation("Tanh"))
    block = gradcost.hbp(model.float(), loss_fn, x.float(), y, **NEITHER)["0.weight"]
    expected = block.solve(torch.ones(12), 0.01)
    monkeypatch.setattr(torch.linalg, "eigh", only_double)
    torch.testing.assert_close(block.solve(torch.ones(12), 0.01), expected, rtol=1e-4, atol=1e-4)


def test_a_step_is_right_where_a_layers_input_is_a_parameter():
    model, loss_fn, x, y = chain(with_activation("Tanh"))
    model.codes, forward = nn.Parameter(x.clone()), nn.Sequential(*model)
    model.forward = lambda _: forward(model.codes)
    assert_step_is_the_dense_solve((model, loss_fn, x, y), mode="abs")
