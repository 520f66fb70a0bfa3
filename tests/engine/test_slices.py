"""Accumulating over slices gives the whole batch's gradients, in less memory."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from gradcost import SpecError
from tests.support.measuring import profile_of
from tests.support.specs import MLP, factory


@pytest.fixture
def gradients(tmp_path):
    def of(model, **fields):
        profile_of(model, tensors_file=tmp_path / "g", **fields)
        return {name: tensor.clone() for name, tensor in load_file(tmp_path / "g").items()}

    return of


def test_the_saved_gradients_are_the_seeded_models_before_any_update(gradients):
    torch.manual_seed(7)
    model = nn.Sequential(nn.Linear(20, 30), nn.Tanh(), nn.Linear(30, 5))
    nn.functional.cross_entropy(model(torch.randn(8, 20)), torch.randint(5, (8,))).backward()
    expected = {f"grad/{name}": parameter.grad for name, parameter in model.named_parameters()}
    actual = gradients(MLP, seed=7, optimizer={"kind": "sgd", "lr": 10})
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("model", "fields"),
    [
        (MLP, {}),
        (MLP, {"loss": "mse", "reduction": "sum"}),
        (MLP, {"loss": "mse"}),
        (factory("ignored_labels"), {}),
        (factory("ignored_labels", weighted=True), {}),
        (factory("ignored_labels", function=True), {}),
        (factory("padded_gpt2"), {}),
    ],
)
def test_uneven_slices_add_up_to_the_whole_batch(gradients, model, fields):
    whole = gradients(model, batch_size=10, precision="fp64", **fields)
    sliced = gradients(model, batch_size=10, precision="fp64", accumulate=3, **fields)
    # Hugging Face takes its loss in float32.
    tolerance = 1e-5 if "gpt2" in str(model) else 1e-12
    torch.testing.assert_close(sliced, whole, rtol=tolerance, atol=tolerance)


def test_slices_divide_the_activations_and_run_the_optimizer_once():
    whole, sliced = (
        profile_of(MLP, batch_size=4000, accumulate=n, optimizer="sgd") for n in (1, 4)
    )
    assert sliced.memory.resident_bytes == whole.memory.resident_bytes
    assert sliced.memory.step_peak_bytes == pytest.approx(
        whole.memory.step_peak_bytes / 4, rel=0.02
    )
    calls = {function.name: function.calls for function in sliced.functions if function.depth == 0}
    assert calls == {"forward": 4, "loss": 4, "backward": 4, "optimizer": 1}


@pytest.mark.parametrize(
    ("model", "fields", "message"),
    [
        ({"kind": "zoo", "name": "chain"}, {}, "no inputs"),
        (factory("plain"), {}, "has 4 samples"),
        (factory("ignored_labels"), {"batch_size": 10}, "only ignored labels"),
    ],
)
def test_a_batch_that_cannot_be_sliced_is_refused(model, fields, message):
    with pytest.raises(SpecError, match=message):
        profile_of(model, accumulate=5, **fields)
