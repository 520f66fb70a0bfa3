"""Clipping, kept outputs and float16, under each strategy, measured and estimated."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from benchmarks import yardstick
from gradcost import SpecError
from gradcost.spec import parse_spec
from tests.support.measuring import profile_of, result_of

pytestmark = pytest.mark.usefixtures("fork_server")

SAMPLES, CLASSES = 16, 2048
OUTPUT_BYTES = 4 * SAMPLES * CLASSES
PIPELINE = {"kind": "pipeline", "balance": ["2"], "microbatches": 2, "predict": []}
ESTIMABLE = {
    "plain": {},
    "accumulate": {"accumulate": 2},
    "checkpoint": {"strategy": "checkpoint"},
    "checkpoint in slices": {"strategy": "checkpoint", "accumulate": 2},
    "pipeline": {"strategy": PIPELINE},
}
WAYS = ESTIMABLE | {
    "hbp": {"strategy": {"kind": "hbp", "exact": True}},
    "quantities": {"strategy": {"kind": "quantities", "names": "variance"}},
}


def wide(is_sparse=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 8, sparse=is_sparse), nn.Tanh(), nn.Linear(8, CLASSES))
    inputs, target = torch.randint(9, (SAMPLES,)), torch.randint(CLASSES, (SAMPLES,))
    return {"model": model, "inputs": inputs, "target": target, "loss": nn.CrossEntropyLoss()}


WIDE = {"kind": "python", "factory": f"{__name__}:wide"}


def by_hand(dtype=torch.float32, max_norm=None):
    model, x, y, loss_fn = wide().values()
    loss_fn(model.to(dtype)(x), y).backward()
    if max_norm:
        assert nn.utils.clip_grad_norm_(model.parameters(), max_norm) > 10 * max_norm
    return {f"grad/{name}": parameter.grad for name, parameter in model.named_parameters()}


def saved(tmp_path, **fields):
    result = result_of(WIDE, tmp_path / "g", **fields)
    assert result.failure is None
    tensors = load_file(tmp_path / "g").items()
    return result.profile, {key: tensor for key, tensor in tensors if key.startswith("grad/")}


def last_memory(profile):
    return (profile.model_dump()["strategy"].get("stages") or [profile.model_dump()])[-1]["memory"]


@pytest.mark.parametrize("way", WAYS)
def test_gradients_are_clipped_as_torch_clips_them(tmp_path, way):
    profile, gradients = saved(tmp_path, clip_norm=0.01, optimizer="sgd", **WAYS[way])
    torch.testing.assert_close(gradients, by_hand(max_norm=0.01), rtol=1e-4, atol=1e-9)
    assert {f.phase for f in profile.functions if f.name == "clip"} == {"optimizer"}


def test_scaled_gradients_are_unscaled_before_they_are_clipped(tmp_path, monkeypatch):
    scaler = torch.GradScaler
    monkeypatch.setattr(torch, "GradScaler", lambda device, init_scale: scaler(device, 64.0))
    _, gradients = saved(tmp_path, clip_norm=50, optimizer="sgd", precision="amp-fp16")
    torch.testing.assert_close(gradients, by_hand(), rtol=0, atol=1e-3)


def test_sparse_gradients_are_refused():
    with pytest.raises(SpecError, match=r"clip_norm: .* sparse"):
        profile_of(WIDE | {"args": {"is_sparse": True}}, clip_norm=1)


@pytest.mark.parametrize("way", WAYS)
def test_a_kept_output_stays_between_steps_and_is_no_leak(way):
    without, kept = (
        last_memory(profile_of(WIDE, keep_outputs=k, **WAYS[way])) for k in (False, True)
    )
    slices = 2 if way in ("accumulate", "checkpoint in slices", "pipeline") else 1
    assert kept["resident_bytes"] - without["resident_bytes"] == OUTPUT_BYTES // slices
    assert (kept["leak_bytes_per_step"], kept["peak_bytes"] > without["peak_bytes"]) == (0, True)


@pytest.mark.parametrize("backward", [True, False])
def test_the_peak_is_that_of_a_loop_that_names_its_output(backward):
    model, x, y, loss_fn = wide().values()

    def two_steps():
        for _ in range(2):
            model.zero_grad()
            with torch.set_grad_enabled(backward):
                out = model(x)
            if backward:
                loss_fn(out, y).backward()

    held_bytes = sum(tensor.nbytes for tensor in (*model.parameters(), x, y))
    profile = profile_of(WIDE, keep_outputs=True, backward=backward)
    assert profile.memory.peak_bytes == held_bytes + yardstick.step_peak_bytes(two_steps)


def test_a_kept_output_holds_no_graph_under_a_schedule_that_splits_backward():
    strategy = PIPELINE | {"schedule": "zero-bubble", "balance": ["1"]}
    without, kept = (
        last_memory(profile_of(WIDE, keep_outputs=k, strategy=strategy)) for k in (False, True)
    )
    assert kept["resident_bytes"] - without["resident_bytes"] == OUTPUT_BYTES // 2


def test_a_pipelines_prediction_counts_the_kept_output():
    summary = profile_of(WIDE, keep_outputs=True, strategy=PIPELINE).strategy
    predicted, measured = summary["predictions"][0]["stages"][1], summary["stages"][1]["memory"]
    assert predicted["peak_bytes"] == pytest.approx(measured["peak_bytes"], rel=0.02)


@pytest.mark.parametrize("way", ESTIMABLE)
def test_fp16_casts_the_model(tmp_path, way):
    profile, gradients = saved(tmp_path, precision="fp16", **WAYS[way])
    torch.testing.assert_close(gradients, by_hand(torch.float16), rtol=0, atol=1e-3)
    assert (profile.check.adds_up is not False, profile.notes) == (True, [])


def test_fp16_says_when_adam_spoils_the_weights():
    assert "infinite or NaN" in profile_of(WIDE, precision="fp16", optimizer="adam").notes[0]
    assert profile_of(WIDE, precision="fp16", optimizer="sgd").notes == []


@pytest.mark.parametrize("way", ESTIMABLE)
def test_all_three_together_are_estimated_as_they_are_measured(way):
    fields = {"precision": "fp16", "keep_outputs": True, "clip_norm": 1, "optimizer": "adamw"}
    real, estimate = (profile_of(WIDE, estimate=e, **fields | WAYS[way]) for e in (False, True))
    assert estimate.memory.resident_bytes == real.memory.resident_bytes
    assert estimate.memory.peak_bytes == pytest.approx(real.memory.peak_bytes, abs=64)


HBP, NEWTON = "hbp", {"kind": "hbp", "newton": True}


@pytest.mark.parametrize(
    ("fields", "names"),
    [
        ({"clip_norm": 1, "backward": False}, ("clip_norm", "backward")),
        ({"clip_norm": 1, "strategy": NEWTON}, ("clip_norm", "strategy.newton")),
        ({"precision": "fp16", "strategy": HBP}, ("precision", "strategy hbp")),
        ({"precision": "fp16", **WAYS["quantities"]}, ("precision", "strategy quantities")),
        ({"accumulate": 2, "strategy": HBP}, ("accumulate", "strategy hbp")),
        ({"accumulate": 2, "strategy": PIPELINE}, ("accumulate", "strategy.microbatches")),
        ({"estimate": True, "strategy": HBP}, ("estimate", "strategy hbp")),
        ({"clip_norm": 0}, ("clip_norm", "0")),
    ],
)
def test_a_pair_that_cannot_be_combined_is_refused_with_both_fields(fields, names):
    with pytest.raises(SpecError, match="^{}: .*{}".format(*names)):
        parse_spec({"model": WIDE, **fields})


def test_a_spec_without_the_new_fields_is_stored_without_them():
    fields = {"clip_norm": 0.5, "keep_outputs": True}
    assert not fields.keys() & parse_spec({"model": WIDE}).model_dump()
    assert fields.items() <= parse_spec({"model": WIDE, **fields}).model_dump().items()
