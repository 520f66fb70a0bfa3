"""Quantities against brute-force autograd, on every kind of layer, graph and loss."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradcost
from tests.support import chains
from tests.support.brute_quantities import (
    FIRST_ORDER,
    GAUSS_NEWTON,
    HESSIAN,
    assert_match,
    brute_force,
)
from tests.support.chains import Apply, LastStep, chain
from tests.support.dense_curvature import whole_blocks
from tests.support.sample_graphs import BY_RULES, GENERAL, perceptron

MODELS = chains.ELEMENTWISE | chains.GENERAL | BY_RULES | GENERAL


@pytest.mark.parametrize("name", MODELS)
def test_gradients_and_gauss_newton_diagonals_are_autograds(name):
    case = chain(MODELS[name])
    results = gradcost.quantities(*case, FIRST_ORDER + GAUSS_NEWTON)
    assert_match(results, brute_force(*case))
    if name in BY_RULES | GENERAL:
        assert ("general" in results.paths.values()) == (name in GENERAL)
        assert results.slice_size == (1 if name in GENERAL else 3)
    assert all(parameter.grad is None for parameter in case[0].parameters())


@pytest.mark.parametrize(
    "name", ["perceptron", "conv 1d", "residual", "layer norm", "tied", "time first", "gate"]
)
def test_hessian_diagonals_are_autograds(name):
    case = chain((MODELS | {"perceptron": perceptron})[name], samples=2)
    if name == "perceptron":
        del case[0][-2]
    expected = brute_force(*case, with_hessian=True)
    assert_match(gradcost.quantities(*case, list(expected)), expected)
    assert_match(gradcost.quantities(*case, "diag_hessian"), {HESSIAN[0]: expected[HESSIAN[0]]})


@pytest.mark.parametrize("seed", range(12))
def test_random_chains_match_brute_force(seed):
    case = chains.random_chain(seed)
    assert_match(gradcost.quantities(*case, FIRST_ORDER + GAUSS_NEWTON), brute_force(*case))


def test_each_parameter_says_which_path_it_took():
    layers = [nn.Conv1d(2, 2, 1), nn.LayerNorm(3), nn.RMSNorm(3), nn.Linear(3, 2)]
    model, *rest = chain(lambda: ((2, 3), layers))
    model.spare = nn.Parameter(torch.ones(2).double())
    results = gradcost.quantities(model, *rest, ["variance", "kflr"])
    weights = [results.paths[f"{index}.weight"] for index in range(4)]
    assert weights == ["convolution", "norm", "broadcast", "linear"]
    assert results.paths["spare"] == "unused" and not results["variance"]["spare"].any()
    assert set(results.skipped) == {"spare", "1.weight", "1.bias", "2.weight"}
    assert set(results["kflr"]) == set(results.paths) - set(results.skipped)


WEIGHTS = torch.tensor([1.0, 2, 3]).double()
LOSSES = {
    "sum": nn.CrossEntropyLoss(reduction="sum"),
    "weights and an ignored class": nn.CrossEntropyLoss(WEIGHTS, ignore_index=1),
    "label smoothing": nn.CrossEntropyLoss(WEIGHTS, ignore_index=0, label_smoothing=0.2),
    "divided by hand": lambda out, y: F.cross_entropy(out, y, reduction="sum") / len(y),
    "soft targets": lambda out, y: F.cross_entropy(out, F.one_hot(y, 3).double() * 0.7 + 0.1),
    "squared error": nn.MSELoss(),
    "summed squared error": nn.MSELoss(reduction="sum"),
    "binary": lambda out, y: F.binary_cross_entropy_with_logits(
        out, F.one_hot(y, 3).double(), pos_weight=WEIGHTS
    ),
}


@pytest.mark.parametrize("name", LOSSES)
def test_each_loss_gives_the_same_whole_and_one_sample_at_a_time(name):
    for make in (chains.with_activation("Tanh"), GENERAL["bare matrix"]):
        case = model, loss, x, y = chain(make, seed=1, samples=5, loss=LOSSES[name])
        results = gradcost.quantities(*case, [*FIRST_ORDER, *GAUSS_NEWTON])
        assert_match(results, brute_force(*case))
        torch.testing.assert_close(results.loss, loss(model(x), y).detach())


@pytest.mark.parametrize("flat", [True, False])
def test_cross_entropy_per_position_with_ignored_labels(flat):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(5, 3, padding_idx=0), nn.Tanh(), nn.Linear(3, 5)).double()
    x, y = torch.randint(5, (2, 3, 4))
    y[0, 1:] = y[2] = -100

    def loss(out, y):
        out, y = out[:, :-1], y[:, :-1]
        return F.cross_entropy(*((out.flatten(0, 1), y.flatten()) if flat else (out.mT, y)))

    results = gradcost.quantities(model, loss, x, y, FIRST_ORDER + GAUSS_NEWTON)
    assert_match(results, brute_force(model, loss, x, y))
    assert (results.slice_size, results.backward_passes) == (3, 1 + 3 * 4)


def test_first_order_quantities_take_any_loss_that_sums_over_samples():
    for make in (chains.with_activation("Tanh"), GENERAL["bilinear"]):
        case = chain(make, loss=lambda out, y: (out - y[:, None]).abs().pow(3).mean())
        expected = brute_force(*case)
        assert_match(gradcost.quantities(*case, FIRST_ORDER), {n: expected[n] for n in FIRST_ORDER})


@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss(), nn.MSELoss()], ids=str)
def test_the_square_root_gives_the_gauss_newton_blocks(loss):
    case = chain(chains.ELEMENTWISE["conv 1d"], loss=loss)
    roots = gradcost.quantities(*case, "sqrt_ggn")["sqrt_ggn"]
    for name, block in whole_blocks(*case, "ggn").items():
        assert roots[name].shape == (3, 3, *case[0].get_parameter(name).shape)
        rows = roots[name].reshape(9, -1)
        torch.testing.assert_close(rows.T @ rows, block, rtol=1e-9, atol=1e-13)


@pytest.mark.parametrize("name", ["transposed conv", "dilated 3d", "matmul", "conv, circular"])
def test_kronecker_factors_follow_their_definitions(name):
    model, loss, x, y = case = chain(MODELS[name])
    index, layer = next((i, m) for i, m in list(enumerate(model))[2:] if hasattr(m, "weight"))
    inputs = model[:index](x).detach()
    factors = gradcost.quantities(*case, "kflr")["kflr"][f"{index}.weight"]
    outer, inner = factors[::-1] if name == "matmul" else factors
    moved = torch.autograd.functional.jacobian(
        lambda w: torch.func.functional_call(layer, {"weight": w}, (inputs,))[:, 0], layer.weight
    )
    axis = -layer.weight.dim() + (name in ("matmul", "transposed conv"))
    patches = moved.select(axis, 0).reshape(-1, len(inner))
    torch.testing.assert_close(inner, patches.T @ patches / 3)
    shift = Apply(lambda h: (h.movedim(1, -1) + shift.bias).movedim(-1, 1))
    shift.bias = nn.Parameter(torch.zeros(len(outer)).double())
    model.insert(index + 1, shift)
    torch.testing.assert_close(outer, whole_blocks(model, loss, x, y, "ggn")[f"{index + 1}.bias"])


@pytest.mark.parametrize("name", ["weights and an ignored class", "squared error", "binary"])
def test_monte_carlo_quantities_converge_to_the_exact_ones(name):
    case = chain(chains.with_activation("Tanh"), seed=1, samples=40, loss=LOSSES[name])
    errors = []
    for draws in (2, 400):
        found = gradcost.quantities(
            *case, ["diag_ggn", "diag_ggn_mc", "kflr", "kfac"], mc_samples=draws
        )
        pairs = [(found["diag_ggn_mc"]["0.weight"], found["diag_ggn"]["0.weight"])]
        pairs += [(found["kfac"]["0.bias"][0], found["kflr"]["0.bias"][0])]
        errors.append(max((ours - exact).norm() / exact.norm() for ours, exact in pairs))
    assert 0 < errors[1] < 0.03 and errors[1] < errors[0]


@pytest.mark.parametrize("make", [perceptron, chains.ELEMENTWISE["conv"]])
def test_float32_variance_of_near_identical_samples_keeps_its_digits(make):
    model, loss, x, y = chain(make, samples=16)
    x, y = (x[:1] + 3e-3 * x).float(), y[:1].expand(16)
    expected = gradcost.quantities(model.float(), loss, x, y, "batch_grad")
    found = gradcost.quantities(model.float(), loss, x, y, "variance")["variance"]
    for name, rows in expected["batch_grad"].items():
        exact = rows.double().var(0, correction=0)
        assert found[name].min() >= 0 and (found[name] - exact).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize("name", ["conv", "bilinear"])
def test_with_dropout_all_quantities_see_one_mask(name):
    model, *rest = chain(MODELS[name], samples=4)
    model.insert(1, nn.Dropout(0.5)).train()
    found = gradcost.quantities(model, *rest, ["batch_grad", "variance", "sqrt_ggn", "diag_ggn"])
    each, roots = found["batch_grad"]["0.weight"], found["sqrt_ggn"]["0.weight"]
    torch.testing.assert_close(found["variance"]["0.weight"], each.var(0, correction=0))
    torch.testing.assert_close(found["diag_ggn"]["0.weight"], roots.square().sum((0, 1)))
    # A sample's gradient lies in the span of its own columns, and not of those under another mask.
    for gradient, columns in zip(each.flatten(1), roots.flatten(2).unbind(1), strict=True):
        within = columns.T @ torch.linalg.pinv(columns.T, rtol=1e-9) @ gradient
        torch.testing.assert_close(within, gradient)


def test_a_causal_language_model_with_tied_weights_takes_the_rules():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_embd": 4, "n_head": 2, "vocab_size": 5, "n_positions": 3}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval().double()
    tokens = torch.randint(5, (3, 3))
    logits = copy.deepcopy(model)
    logits.register_forward_hook(lambda _, __, output: output.logits[:, :-1].mT)
    expected = brute_force(logits, F.cross_entropy, tokens, tokens[:, 1:])
    batch = {"input_ids": tokens, "labels": tokens}
    results = gradcost.quantities(model, None, batch, None, list(expected))
    assert results.slice_size == 3 and results.paths["transformer.wte.weight"] == "embedding+linear"
    # Its own loss is in float32.
    torch.testing.assert_close(dict(results), expected, rtol=1e-4, atol=1e-6)


def test_the_diagonal_of_a_resnet_18_is_autograds_on_spread_entries():
    def block(inputs, outputs):
        stride = outputs // inputs
        body = [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)]
        body += [
            nn.ReLU(True),
            nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
            nn.BatchNorm2d(outputs),
        ]
        skip = nn.Sequential(nn.Conv2d(inputs, outputs, 1, 2, bias=False), nn.BatchNorm2d(outputs))
        return nn.Sequential(
            chains.Residual(*body, skip=skip if stride == 2 else None), nn.ReLU(True)
        )

    torch.manual_seed(0)
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = [
        nn.Conv2d(3, 64, 7, 2, 3, bias=False),
        nn.BatchNorm2d(64),
        nn.ReLU(True),
        nn.MaxPool2d(3, 2, 1),
    ]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 4)]
    model = nn.Sequential(*stem, *map(block, widths, widths[1:]), *head).eval()
    x, y = torch.randn(2, 3, 64, 64), torch.arange(2)
    found = gradcost.quantities(model, F.cross_entropy, x, y, "diag_ggn")["diag_ggn"]
    names, output = list(found)[::6][:10], model(x)
    parameters, p = (
        [model.get_parameter(name) for name in names],
        output.detach().double().softmax(1),
    )
    indices = [found[name].argmax() for name in names]
    rows = [torch.autograd.grad(entry, parameters, retain_graph=True) for entry in output.flatten()]
    for place, (name, index) in enumerate(zip(names, indices, strict=True)):
        t = torch.stack([row[place].flatten()[index] for row in rows]).view(2, 4).double()
        expected = (p * (t - (p * t).sum(1, keepdim=True)).square()).sum() / 2
        torch.testing.assert_close(
            found[name].flatten()[index], expected.float(), rtol=1e-5, atol=0
        )


def test_what_is_undefined_or_hopeless_is_refused():
    def refused(match, model, loss, x, y, name="variance"):
        with pytest.raises(gradcost.CurvatureError, match=match):
            gradcost.quantities(model, loss, x, y, name)

    def around(layer, shape=(3,)):
        return chain(lambda: (shape, [nn.Linear(3, 4), layer]), samples=4)

    model, loss, x, y = around(nn.BatchNorm1d(4))
    refused(r"1 \(BatchNorm1d\) normalises .* eval mode", model.train(), loss, x, y)
    for couple in (lambda h: h - h.mean(0), lambda h: h.softmax(0), lambda h: h.roll(1, 0)):
        refused(r"\(Apply\).* couples the samples", *around(Apply(couple)))
    refused("couples the samples", *around(LastStep(nn.LSTM(4, 2)), (2, 3)))
    refused("The loss couples", model.eval(), lambda out, _: out.square().mean().sqrt(), x, y)
    refused("kflr needs the loss's Hessian", model, lambda out, _: out.cosh().sum(), x, y, "kflr")
    refused(
        "output has the shape", nn.Sequential(model, Apply(torch.t)), lambda o, _: o.sum(), x, y
    )
    wide = nn.Linear(1, 2000), lambda o, y: F.cross_entropy(o.mT, y), torch.ones(1, 600, 1)
    tokens = torch.zeros(1, 600).long()
    refused("1,199,400 backward passes .* diag_ggn_mc", *wide, tokens, "diag_ggn")
    big = nn.Linear(2000, 2000), F.mse_loss, *torch.ones(2, 500, 2000)
    refused("largest result is sqrt_ggn", *big, "sqrt_ggn")
    with pytest.raises(gradcost.SpecError, match=r"names\[1\]: .* Did you mean 'kfac'"):
        gradcost.quantities(model, loss, x, y, ["grad", "kfacc"])


def test_a_fused_lstm_takes_the_general_path_to_the_same_results():
    model, loss, x, y = chain(BY_RULES["lstm"])
    expected = dict(gradcost.quantities(model, loss, x, y, ["variance", "diag_ggn"]))
    results = gradcost.quantities(model.float(), loss, x.float(), y, list(expected))
    assert (
        results.paths["1.layer.weight_hh_l0"] == "general" and results.paths["0.bias"] == "linear"
    )
    torch.testing.assert_close(dict(results), expected, rtol=1e-3, atol=1e-10, check_dtype=False)


def test_the_root_has_zero_columns_at_a_position_that_every_sample_ignores():
    model, x = nn.Sequential(nn.Linear(3, 6), nn.Unflatten(1, (3, 2))), torch.randn(4, 3)
    y = torch.tensor([-100, 1]).expand(4, 2)
    # This fills new tensors with NaN.
    torch.use_deterministic_algorithms(True)
    try:
        roots = gradcost.quantities(model, F.cross_entropy, x, y, "sqrt_ggn")["sqrt_ggn"][
            "0.weight"
        ]
    finally:
        torch.use_deterministic_algorithms(False)
    assert roots[:3].eq(0).all() and roots[3:].isfinite().all() and roots[3:].any()


def _masked(loss):
    return lambda out, y: loss(out[y[:, None] >= torch.arange(3)], out.new_ones(int((y + 1).sum())))


@pytest.mark.parametrize(
    "loss",
    [
        _masked(F.mse_loss),
        _masked(F.binary_cross_entropy_with_logits),
        lambda out, y: F.cross_entropy(out, y, 1 / y.bincount(minlength=3).clamp_min(1).double()),
    ],
)
def test_a_loss_that_counts_or_weighs_by_its_labels_is_right_in_slices(loss):
    for make in (chains.with_activation("Tanh"), GENERAL["bare matrix"]):
        model, _, x, _ = chain(make, samples=4)
        case = model, loss, x, torch.tensor([0, 0, 0, 2])
        assert_match(gradcost.quantities(*case, FIRST_ORDER + GAUSS_NEWTON), brute_force(*case))


def test_slices_refuse_what_couples_the_samples_outside_the_graph():
    model, loss, x, y = chain(GENERAL["bare matrix"], samples=4)
    for root in (torch.sqrt, torch.log):
        with pytest.raises(gradcost.CurvatureError, match="The loss couples"):
            gradcost.quantities(
                model, lambda o, y, f=root: f(loss(o, y)), x, y, "grad", step_budget=10**9
            )
    x[:3, 0, 0] = 50
    with pytest.raises(gradcost.CurvatureError, match="couples the samples"):
        gradcost.quantities(model.insert(0, Apply(lambda x: 20 * x / x.max())), loss, x, y, "grad")
    model[0] = Apply(lambda x: x.view(4, 3, 2))
    with pytest.raises(gradcost.CurvatureError, match="fails on one"):
        gradcost.quantities(model, loss, x, y, "grad")


@pytest.mark.filterwarnings("ignore:Using a target size")
def test_a_squeezed_output_is_right_one_sample_at_a_time():
    model, _, x, y = chain(GENERAL["bare matrix"])
    case = model.extend([nn.Linear(3, 1).double(), Apply(torch.squeeze)]), F.mse_loss, x, y.double()
    assert_match(gradcost.quantities(*case, FIRST_ORDER + GAUSS_NEWTON), brute_force(*case))


@pytest.mark.parametrize("name", ["conv", "bare matrix"])
def test_under_autocast_every_parameter_gets_its_quantities(name):
    model, loss, x, y = chain(MODELS[name])
    expected = gradcost.quantities(model, loss, x, y, "batch_grad")["batch_grad"]
    with torch.autocast("cpu"):
        with torch.no_grad():
            model.float()(x.float())
        found = gradcost.quantities(model, loss, x.float(), y, "batch_grad")["batch_grad"]
    for key, rows in expected.items():
        assert (found[key] - rows).norm() < 0.2 * rows.norm()


def test_a_model_that_changes_its_input_is_never_run_on_the_changed_one():
    model, loss, x, y = chain(GENERAL["bare matrix"])
    expected = brute_force(model, loss, x / 2, y)
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].div_(2))
    results = gradcost.quantities(model, loss, x[:1].clone(), y[:1], "batch_grad")
    torch.testing.assert_close(
        results["batch_grad"]["0.bias"][0], 3 * expected["batch_grad"]["0.bias"][0]
    )
    with pytest.raises(gradcost.CurvatureError, match="changed its input in place"):
        gradcost.quantities(model, loss, x.clone(), y, "grad")
    with pytest.raises(gradcost.BudgetError) as refusal:
        gradcost.quantities(model, loss, x, y, "grad", step_budget=1)
    sliced = gradcost.quantities(
        model, loss, x, y, "grad", step_budget=refusal.value.lowest_peak_bytes
    )
    assert_match(sliced, {"grad": expected["grad"]})
