"""Accumulating over slices gives the whole batch's gradients, in less memory."""

from functools import partial
from itertools import count

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from gradcost import SpecError
from gradcost.engine import out_of_memory
from gradcost.engine.slicing.weights import Weights
from gradcost.engine.techniques import accumulation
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


def losing(loss="mse", layer="Identity", batch_size=12):
    torch.manual_seed(0)
    calls = count(1)
    losses = {
        "mse": functional.mse_loss,
        "cancelling": lambda output, _: functional.layer_norm(output, [32]).mean(),
        "sum": partial(functional.mse_loss, reduction="sum"),
        "dice": lambda x, y: 1 - 2 * (x.sigmoid() * y).sum() / (x.sigmoid().sum() + y.sum()),
        "contrastive": lambda x, y: functional.cross_entropy(x @ y.t(), torch.arange(len(x))),
        "noisy": lambda x, y: functional.mse_loss(x + torch.rand(()), y),
        "scheduled": lambda x, y: functional.mse_loss(x, y) * next(calls),
        "of four": lambda x, y: functional.mse_loss(x.view(4, 32), y),
    }
    between = nn.BatchNorm1d(32) if layer == "BatchNorm1d" else getattr(nn, layer)()
    return {
        "model": nn.Sequential(nn.Linear(8, 32), between, nn.Linear(32, 32)),
        "inputs": torch.randn(batch_size, 8),
        "target": (torch.rand(batch_size, 32) < torch.rand(batch_size, 1)).float(),
        "loss": losses[loss],
    }


def losing_by(**args):
    return {
        "kind": "python",
        "factory": "tests.engine.slicing.test_accumulation:losing",
        "args": args,
    }


@pytest.mark.parametrize(
    ("args", "fields", "adds_up"),
    [
        ({}, {}, True),
        ({}, {"precision": "bf16"}, True),
        ({}, {"precision": "amp-bf16", "accumulate": 12}, True),
        ({"layer": "Dropout"}, {"strategy": "checkpoint"}, True),
        ({"loss": "cancelling"}, {}, True),
        ({"layer": "BatchNorm1d"}, {"eval_mode": True}, True),
        ({"layer": "BatchNorm1d"}, {}, False),
        ({"loss": "sum"}, {}, True),
        ({"loss": "dice"}, {"strategy": "checkpoint"}, False),
        ({"loss": "contrastive"}, {"precision": "bf16", "accumulate": 12}, False),
        ({"loss": "noisy"}, {}, None),
        ({"loss": "scheduled"}, {}, None),
        ({"loss": "of four"}, {}, None),
    ],
)
def test_a_job_tells_whether_its_slices_add_up(args, fields, adds_up):
    profile = profile_of(losing_by(**args), **{"accumulate": 3} | fields)
    assert profile.check.adds_up is adds_up
    assert ("do not train what the whole batch does" in " ".join(profile.notes)) == (
        adds_up is False
    )


@pytest.mark.parametrize(
    "args",
    [{}, {"loss": "cancelling"}, {"loss": "dice"}, {"loss": "sum"}, {"layer": "BatchNorm1d"}],
)
def test_slices_add_up_where_their_gradients_are_the_whole_batchs(gradients, args):
    whole, sliced = (gradients(losing_by(**args), accumulate=n) for n in (1, 3))
    are_equal = all(torch.allclose(whole[name], sliced[name], atol=1e-6) for name in whole)
    assert profile_of(losing_by(**args), accumulate=3).check.adds_up == are_equal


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
    ],
)
def test_a_batch_that_cannot_be_sliced_is_refused(model, fields, message):
    with pytest.raises(SpecError, match=message):
        profile_of(model, accumulate=5, **fields)


def padded_at_the_end(is_native=False):
    torch.manual_seed(0)
    labels = torch.randint(5, (12, 6))
    labels[-2:, 1:] = -100
    model = nn.Linear(4, 5)
    if is_native:
        model.register_forward_hook(lambda _, __, output: output.data_ptr() and None)

    def loss(output, target):
        return functional.cross_entropy(output.mT, target)

    return {"model": model, "inputs": torch.randn(12, 6, 4), "target": labels, "loss": loss}


PADDED = {"kind": "python", "factory": f"{__name__}:padded_at_the_end"}


@pytest.mark.parametrize(("room", "words"), [(2**40, "the whole batch"), (0, "4 other slices")])
def test_the_check_finds_wrong_weights_on_the_last_slice(monkeypatch, room, words):
    monkeypatch.setattr(out_of_memory, "free_bytes", lambda _: room)
    assert profile_of(PADDED, accumulate=3).check.adds_up is True
    by_samples = Weights([1 / 3] * 3, whole_bytes=1)
    monkeypatch.setattr(accumulation, "weigh", lambda *_: by_samples)
    profile = profile_of(PADDED, accumulate=3)
    assert (profile.check.adds_up, f"for {words}" in profile.notes[0]) == (False, True)


def test_a_separate_loss_is_weighted_although_the_model_cannot_be_followed(gradients):
    native = PADDED | {"args": {"is_native": True}}
    torch.testing.assert_close(gradients(native, accumulate=3), gradients(PADDED))
    assert profile_of(native, accumulate=3).notes == []


def test_a_slice_that_has_only_ignored_labels_adds_nothing(gradients):
    model = factory("ignored_labels")
    torch.testing.assert_close(*(gradients(model, batch_size=10, accumulate=n) for n in (5, 1)))


@pytest.mark.parametrize(("args", "adds_up"), [({}, None), ({"loss": "contrastive"}, False)])
def test_an_estimate_tells_what_it_sees_without_values(args, adds_up):
    assert profile_of(losing_by(**args), accumulate=3, estimate=True).check.adds_up is adds_up


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=self.is_reentrant)


def attending(batch_first=True, is_reentrant=None):
    torch.manual_seed(0)
    ids = torch.randint(50, (16, 9))
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=batch_first)
    if is_reentrant is not None:
        layer = Checkpointed(layer)
        layer.is_reentrant = is_reentrant
    return {
        "model": nn.Sequential(nn.Embedding(50, 16), layer, nn.Linear(16, 50)),
        "inputs": ids[:, :-1],
        "target": ids[:, 1:],
        "loss": lambda logits, labels: functional.cross_entropy(logits.mT, labels),
    }


ATTENDING = {"kind": "python", "factory": f"{__name__}:attending"}


@pytest.mark.parametrize("precision", ["amp-bf16", "fp16"])
@pytest.mark.parametrize("batch_first", [True, False])
def test_half_precision_hides_no_attention_between_samples(precision, batch_first):
    model = ATTENDING | {"args": {"batch_first": batch_first}}
    assert profile_of(model, accumulate=2, precision=precision).check.adds_up is batch_first


@pytest.mark.filterwarnings("error:None of the inputs")
@pytest.mark.parametrize("is_reentrant", [True, False])
def test_dropout_is_off_also_when_the_models_own_checkpoint_runs_again(is_reentrant):
    model = ATTENDING | {"args": {"is_reentrant": is_reentrant}}
    assert profile_of(model, accumulate=2).check.adds_up is True
