"""What has no curvature, or would not fit, is refused by name and with a way out."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

import gradcost
from benchmarks.yardstick import step_peak_bytes
from gradcost import CurvatureError, SpecError
from tests.support.chains import Apply, LastStep, chain, with_activation


def around(layer, shape=(3,)):
    return chain(lambda: (shape, [nn.Linear(3, 4), layer]), samples=4)


def refused(match, *case, **fields):
    with pytest.raises(CurvatureError, match=match):
        for block in gradcost.hbp(*case, **fields).values():
            block.multiply(torch.ones(block.size))


def has_no_recursion(cause, way_out, *case):
    """It is refused where it was asked for, and gives way to exact blocks where it was not."""
    for asking in ({"exact": False}, {"average_parameter_jacobian": False}, {"fallback": False}):
        refused(f"{cause}.*{way_out}", *case, **asking)
    chosen, exact = gradcost.hbp(*case), gradcost.hbp(*case, exact=True)
    assert chosen.method == "exact" and re.search(cause, chosen.reason)
    assert chosen.reason in str(chosen)
    for name, block in chosen.items():
        torch.testing.assert_close(block.dense(), exact[name].dense())


def test_layers_that_couple_the_samples_have_no_averaged_recursion():
    model, *rest = around(nn.BatchNorm1d(4))
    has_no_recursion(r"1 \(BatchNorm1d\) normalises", "eval mode", model.train(), *rest)
    centred = around(Apply(lambda x: x - x.mean(0)))
    has_no_recursion(r"1 \(Apply\) mixes the samples", "exact blocks", *centred)
    recurrent = around(LastStep(nn.LSTM(4, 2)), (2, 3))
    has_no_recursion(r"1.layer \(LSTM\) mixes", "batch_first", *recurrent)


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("mode", ["clip", "abs"])
@pytest.mark.parametrize("layer", [nn.LayerNorm(4), nn.Softmax(1), nn.GLU()], ids=str)
def test_clip_and_abs_need_elementwise_curvature(layer, mode, exact):
    message = rf"Mode {mode} is not defined through 1 \({type(layer).__name__}\).* ggn or hessian"
    refused(message, *around(layer), mode=mode, exact=exact)


def test_a_product_of_two_activations_has_no_mode_abs():
    refused("in its op Mul", *around(Apply(lambda x: x[:, :2] * x[:, 2:])), mode="abs", exact=True)


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    @once_differentiable
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


class SavesItsSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.cos())
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


@pytest.mark.parametrize("function", [Opaque, SavesItsSlope])
def test_a_function_whose_backward_hides_its_curvature_is_never_taken_for_flat(function):
    case = around(Apply(function.apply))
    for exact in (True, False):
        refused(
            f"in its op {function.__name__}, has a backward", *case, mode="hessian", exact=exact
        )
    expected = gradcost.hbp(*around(Apply(torch.sin)))["0.bias"].dense()
    torch.testing.assert_close(gradcost.hbp(*case)["0.bias"].dense(), expected)


def test_an_op_without_a_second_derivative_is_named():
    model = nn.Sequential(nn.EmbeddingBag(5, 3))
    tokens = torch.zeros(2, 2, dtype=torch.int64)
    refused(
        "cannot differentiate.*embedding_bag", model, F.cross_entropy, tokens, tokens[0], exact=True
    )


def test_reentrant_checkpointing_and_gradient_hooks_are_refused():
    hidden = Apply(lambda x: checkpoint(torch.tanh, x, use_reentrant=True))
    refused(r"1 \(Apply\) uses reentrant", *around(hidden))
    model, *rest = around(nn.Tanh())
    model[0].weight.register_hook(lambda gradient: gradient.clamp(-1, 1))
    refused("0.weight has a gradient hook", model, *rest, exact=True)


def test_losses_that_have_no_hessian_for_each_output_are_refused():
    model, loss, x, y = around(nn.Tanh())
    has_no_recursion(
        "no sum over the samples",
        "output_hessian",
        model,
        lambda out, _: out.square().mean().sqrt(),
        x,
        y,
    )
    refused(r"one number, but gave \(4,\)", model, nn.CrossEntropyLoss(reduction="none"), x, y)

    def penalised(output, target):
        return loss(output, target) + model[0].bias.square().sum()

    refused("depends on 0.bias other than through", model, penalised, x, y)
    whole, bare = (
        gradcost.hbp(model, f, x, y, mode="hessian", exact=True) for f in (penalised, loss)
    )
    torch.testing.assert_close(
        whole["0.bias"].dense() - bare["0.bias"].dense(), 2 * torch.eye(4).double()
    )
    refused("no trainable parameter", model.requires_grad_(False), loss, x, y)


def test_two_outputs_are_no_chain():
    model, _, x, y = around(nn.Tanh())
    model.append(Apply(lambda out: (out, out.tanh())))
    has_no_recursion(
        "reads 2 outputs", "exact blocks", model, lambda outs, _: (outs[0] * outs[1]).sum(), x, y
    )


def test_a_matrix_that_would_not_fit_is_refused_before_it_is_allocated():
    layers = [nn.Conv2d(1, 16, 1), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    case = (
        nn.Sequential(*layers),
        F.cross_entropy,
        torch.randn(1, 1, 256, 256),
        torch.zeros(1).long(),
    )
    message = r"0 \(Conv2d\) puts out 1,048,576 numbers .*\(4,398.05 GB\).* Use exact blocks"
    assert step_peak_bytes(lambda: refused(message, *case, average_input_jacobian=False)) < 10**7
    exact, averaged = (gradcost.hbp(*case, exact=exact)["0.bias"] for exact in (True, False))
    torch.testing.assert_close(averaged.dense(), exact.dense())
    block = gradcost.hbp(nn.Linear(2000, 500), F.mse_loss, torch.ones(1, 2000), torch.ones(1, 500))
    with pytest.raises(CurvatureError, match=r"weight is a matrix of 1,000,000 × .* Use multiply"):
        block["weight"].dense()


def test_bad_arguments_name_their_fault():
    case = model, loss, x, y = chain(with_activation("Tanh"))
    with pytest.raises(SpecError, match=r"mode: unknown value 'zero'.* ggn, hessian, clip, abs"):
        gradcost.hbp(*case, mode="zero")
    with pytest.raises(SpecError, match="sub_blocks"):
        gradcost.hbp(*case, sub_blocks=0)
    with pytest.raises(SpecError, match="alpha"):
        gradcost.NewtonCG(model, loss, alpha=2)
    with pytest.raises(
        SpecError, match="alpha: should be auto or a number from 0 to 1, but is 'a'"
    ):
        gradcost.NewtonCG(model, loss, alpha="a")
    with pytest.raises(SpecError, match="Did you mean 'exact'"):
        gradcost.NewtonCG(model, loss, exakt=True)
    refused(r"should have the shape \(3, 3\)", *case, output_hessian=torch.eye(4))
    refused("not symmetric", *case, output_hessian=torch.ones(3, 3).triu())
    blocks = gradcost.hbp(model, loss, x, y)
    with pytest.raises(KeyError, match=r"Did you mean '0\.weight'"):
        blocks["0.weights"]
    with pytest.raises(CurvatureError, match=r"shape \(4, 3\) or \(12,\), but got \(3, 4\)"):
        blocks["0.weight"].multiply(torch.ones(3, 4))


def test_a_loss_whose_backward_hides_its_curvature_is_refused():
    model, _, x, y = around(nn.Tanh())
    refused(
        "SavesItsSlope, has a backward", model, lambda out, _: SavesItsSlope.apply(out).sum(), x, y
    )


def test_complex_numbers_and_an_inner_log_softmax_are_not_mistaken():
    refused(
        "complex numbers", *around(Apply(lambda h: torch.fft.fft(h).abs())), mode="abs", exact=True
    )
    model, _, x, _ = around(nn.LogSoftmax(1))
    model.requires_grad_(False)[0].requires_grad_()
    refused("computes its own loss", model.append(Apply(lambda out: out.square().sum())), None, x)
