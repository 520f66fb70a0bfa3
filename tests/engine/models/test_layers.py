import inspect

import pytest
import torch
from torch import nn

from gradcost import SpecError
from gradcost.engine.models import build_workload
from gradcost.engine.models.extra_layers import EXTRA_LAYERS
from gradcost.spec import parse_spec
from gradcost.spec.layer_table import LAYERS
from gradcost.wire import Request
from tests.support.measuring import profile_of


def build(layers, input_shape, **fields):
    model = {"kind": "layers", "layers": layers, "input_shape": input_shape}
    return build_workload(Request(spec=parse_spec({"model": model, **fields})))


def linear(n_in, n_out):
    return {"type": "Linear", "in_features": n_in, "out_features": n_out}


def conv(c_in):
    return {"type": "Conv2d", "in_channels": c_in, "out_channels": 4, "kernel_size": 3}


def lstm(size, **more):
    return {"type": "LSTM", "input_size": size, "hidden_size": 6, **more}


@pytest.mark.parametrize("name", LAYERS)
def test_the_table_has_torchs_arguments(name):
    layer = EXTRA_LAYERS.get(name) or getattr(nn, name)
    recurrent = issubclass(layer, nn.RNNBase)
    theirs = dict(inspect.signature((nn.RNNBase if recurrent else layer).__init__).parameters)
    required = {key for key, p in theirs.items() if p.default is p.empty}
    assert set(LAYERS[name].types) - {"nonlinearity"} <= set(theirs)
    assert set(LAYERS[name].required) == required - {"self", "mode", "args", "kwargs"}


def test_gradcosts_own_layers_compute_what_they_say():
    branches = ["Identity", {"type": "Sequential", "layers": [{"type": "Scale", "factor": 3}]}]
    layers = [
        {"type": "Parallel", "branches": branches},
        {"type": "Permute", "dims": [0, 2, 1]},
        {"type": "Slice", "dim": 1, "start": 1, "step": 2},
        {"type": "Slice", "dim": -1, "index": -1},
    ]
    workload = build(layers, [3, 6])
    x = workload.inputs
    torch.testing.assert_close(workload.forward(), (4 * x).permute(0, 2, 1)[:, 1::2, -1])


def test_parameters_have_the_names_of_their_place():
    branch = {"type": "Sequential", "layers": [linear(6, 6)]}
    layers = [lstm(3, batch_first=True), {"type": "Parallel", "branches": ["Identity", branch]}]
    workload = build(layers, [5, 3])
    assert {"0.weight_ih_l0", "1.branches.1.0.bias"} <= dict(
        workload.model.named_parameters()
    ).keys()
    assert workload.forward().shape == (8, 5, 6)
    assert workload.notes == ()


def test_a_recurrent_layer_that_takes_the_batch_for_time_gets_a_note():
    assert "batch_first" in build([lstm(3)], [5, 3]).notes[0]


def test_an_embedding_gets_indices_within_its_table():
    layers = [{"type": "Embedding", "num_embeddings": 3, "embedding_dim": 2}]
    assert set(build(layers, [100]).inputs.flatten().tolist()) == {0, 1, 2}


def test_finding_the_shapes_leaves_batch_norm_untouched():
    model = build([{"type": "BatchNorm1d", "num_features": 3}], [3]).model
    assert model.training
    assert model[0].num_batches_tracked == 0


@pytest.mark.parametrize(
    ("layers", "shape", "message"),
    [
        (
            [linear(4, 5), "ReLU", linear(6, 2)],
            [4],
            "model.layers[2]: Linear needs an input of shape (8, 6), but gets (8, 5)",
        ),
        ([conv(3)], [1, 9, 9], "needs an input of shape (8, 3, 9, 9), but gets (8, 1, 9, 9)"),
        # torch would take these 8 samples for the 8 channels of one.
        ([conv(8)], [9, 9], "needs an input of shape (8, 8, *, *), but gets (8, 9, 9)"),
        ([lstm(3)], [3], "needs an input of shape (8, *, 3), but gets (8, 3)"),
        (
            [{"type": "Parallel", "branches": ["Identity", linear(4, 1)]}],
            [4],
            "model.layers[0].branches[1]: gives shape (8, 1), but the first branch gives (8, 4)",
        ),
        (
            [
                "Tanh",
                {"type": "Sequential", "layers": [{"type": "LayerNorm", "normalized_shape": 3}]},
            ],
            [4],
            "model.layers[1].layers[0]: LayerNorm needs an input of shape (8, 3), but gets (8, 4)",
        ),
        (
            [conv(3)],
            [3, 2, 2],
            "model.layers[0]: Conv2d cannot take an input of shape (8, 3, 2, 2)",
        ),
        ([conv(3) | {"groups": 2}], [3, 9, 9], "model.layers[0]: Conv2d refuses its arguments"),
        ([{"type": "Slice", "dim": 1, "start": 9}], [4], "into the empty (8, 0)"),
        ([{"type": "Flatten", "start_dim": 0}], [4], "cross_entropy needs an output of shape"),
    ],
)
def test_a_misfit_names_the_layer_and_the_shapes(layers, shape, message):
    with pytest.raises(SpecError) as refusal:
        build(layers, shape)
    assert message in str(refusal.value)


def test_classes_can_be_predicted_for_each_position():
    profile = profile_of({"kind": "layers", "layers": [conv(3)], "input_shape": [3, 9, 9]})
    assert profile.memory.at_peak["inputs"] == 8 * 3 * 9 * 9 * 4 + 8 * 7 * 7 * 8
