"""H as a factor or as products gives the blocks that its matrix gives, at any size."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradcost
from benchmarks.workloads import built, plain_step
from benchmarks.yardstick import step_peak_bytes
from gradcost.engine.curvature.recursion import affine, forms, hessians
from gradcost.engine.curvature.recursion.layer import Layer
from tests.support import chains
from tests.support.dense_curvature import MODES, Definitions, assert_blocks_match


@pytest.fixture(params=["factor", "products", "products only"])
def without_matrices(request, monkeypatch):
    """Every layer counts as too wide for a matrix, and a tile holds a few rows."""
    begins_whole = request.param != "products only"
    monkeypatch.setattr(
        forms, "_cheap_matrices", lambda layers: [begins_whole] + [False] * (len(layers) - 1)
    )
    monkeypatch.setattr(hessians, "TILE", 200)
    monkeypatch.setattr(Layer, "most_rank", 128 if request.param == "factor" else 0)
    monkeypatch.setattr(affine, "_MOST_KRONECKER", 8192 if begins_whole else 0)


def assert_follows_the_definitions(case, mode, averages_parameters):
    blocks = gradcost.hbp(*case, mode=mode, average_parameter_jacobian=averages_parameters)
    assert_blocks_match(blocks, Definitions(*case).blocks(mode, (True, averages_parameters)))


@pytest.mark.parametrize("name", [*chains.ELEMENTWISE, *chains.GENERAL])
def test_each_layer_follows_the_definitions(without_matrices, name):
    case = chains.chain((chains.ELEMENTWISE | chains.GENERAL)[name])
    assert_follows_the_definitions(case, "ggn", True)
    assert_follows_the_definitions(case, "hessian", False)


@pytest.mark.parametrize("seed", range(8))
def test_random_chains_follow_the_definitions(without_matrices, seed):
    assert_follows_the_definitions(chains.random_chain(seed), MODES[seed % 4], seed < 4)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Sigmoid])
def test_a_wide_network_has_the_blocks_of_the_matrix_and_they_outlast_an_update(
    monkeypatch, activation
):
    torch.manual_seed(0)
    layers = [nn.Conv2d(2, 5, 3), activation(), nn.MaxPool2d(2), nn.Conv2d(5, 3, 3), activation()]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(108, 4)).double()
    case = model, F.cross_entropy, torch.randn(3, 2, 18, 18).double(), torch.randint(4, (3,))
    blocks = gradcost.hbp(*case, mode="abs")
    monkeypatch.setattr(forms, "_cheap_matrices", lambda layers: [True] * len(layers))
    whole = gradcost.hbp(*case, mode="abs")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(2)
    assert whole.bytes > 8 * 1280**2 > 10 * blocks.bytes
    assert [block.form for block in blocks.values()] == [block.form for block in whole.values()]
    assert_blocks_match(blocks, {name: block.dense() for name, block in whole.items()})


def test_cifar_3c3d_peaks_within_three_plain_gradients():
    work = built("cifar_3c3d", batch_size=8)
    blocks = []

    def step():
        blocks.append(gradcost.hbp(work.model, work.loss, work.inputs, work.target, mode="abs"))

    assert step_peak_bytes(step) <= 3 * step_peak_bytes(plain_step(work))
    assert blocks[0].method == "recursion"


def test_products_go_through_more_layers_than_pythons_stack_has_frames():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(1, 1, 1), *(nn.Softsign() for _ in range(1100))).double()
    case = model, F.mse_loss, *torch.randn(2, 1, 1, 1100).double()
    averaged, exact = (gradcost.hbp(*case, exact=exact)["0.weight"] for exact in (False, True))
    torch.testing.assert_close(averaged.dense(), exact.dense())
