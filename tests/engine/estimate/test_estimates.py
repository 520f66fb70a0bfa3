"""Estimates, against measured steps and against arithmetic."""

import json
from collections import Counter

import pytest
import torch

from gradcost import Profile, compare
from gradcost.engine.estimate import kernel_model
from gradcost.engine.estimate.session import kernels_skipped
from gradcost.engine.ops.flops import flops_of
from gradcost.errors import EstimateError
from gradcost.report.delta_text import delta_text
from gradcost.report.text import profile_text
from tests.support.factories import large_acting
from tests.support.measuring import line_of, profile_of
from tests.support.processes import gradcost
from tests.support.specs import ROOT, factory

GPT = {"kind": "zoo", "name": "gpt", "args": {"layers": 2}}
UNET = {"kind": "zoo", "name": "unet", "args": {"size": 32}}
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 1024}
LLAMA = {"kind": "hf", "config": {"model_type": "llama", "num_attention_heads": 2, **SIZES}}


def layers(*listed, shape):
    return {"kind": "layers", "layers": list(listed), "input_shape": shape}


def linear(width):
    return {"type": "Linear", "in_features": width, "out_features": width, "bias": False}


LSTM = layers({"type": "LSTM", "input_size": 64, "hidden_size": 256}, shape=[64, 64])


@pytest.mark.parametrize(
    ("model", "fields"),
    [
        (GPT, {"optimizer": "adamw", "accumulate": 2}),
        (GPT, {"optimizer": {"kind": "adam", "implementation": "foreach"}, "batch_size": 1}),
        (GPT, {"optimizer": {"kind": "adamw", "implementation": "fused"}, "precision": "amp-bf16"}),
        (
            GPT,
            {
                "optimizer": {"kind": "sgd", "momentum": 0.9},
                "precision": "amp-fp16",
                "batch_size": 1,
            },
        ),
        (GPT, {"backward": False, "eval_mode": True, "precision": "fp64"}),
        (GPT, {"strategy": {"kind": "checkpoint", "step_budget": "50%"}, "batch_size": 4}),
        (GPT, {"optimizer": {"kind": "sgd", "implementation": "fused"}, "batch_size": 1}),
        (LLAMA, {"precision": "bf16", "optimizer": "adamw"}),
        (UNET, {"batch_size": 4}),
        (LSTM, {"loss": "mse", "batch_size": 16}),
    ],
)
def test_an_estimate_has_the_measured_bytes_and_no_time(model, fields):
    measured, estimated = (profile_of(model, estimate=flag, **fields) for flag in (False, True))
    delta = compare(measured, estimated)
    assert abs(delta.peak_bytes.change) <= 1024
    assert delta.resident_bytes.change == delta.leak_bytes_per_step.change == 0
    # By category, module and line. A peak inside a kernel may count its result as workspace.
    by_line = Counter()
    for cause in delta.causes:
        by_line[cause.source] += cause.change_bytes
    assert all(abs(change_bytes) <= 1024 for change_bytes in by_line.values())
    if model not in (UNET, LSTM):
        assert all(abs(cause.change_bytes) <= 1024 for cause in delta.causes)
        assert all(abs(change.change) <= 1024 for change in delta.at_peak.values())
    assert (estimated.estimated, delta.step_seconds) == (True, None)
    assert not [k for k, v in numbers(estimated.model_dump(mode="json")) if k.endswith("seconds")]
    assert "estimated" in profile_text(estimated) and "step time" not in delta_text(delta)


def numbers(value, key=""):
    if isinstance(value, dict | list):
        pairs = value.items() if isinstance(value, dict) else ((key, item) for item in value)
        return [found for k, v in pairs for found in numbers(v, k)]
    return [(key, value)] if isinstance(value, int | float) else []


def test_a_pipelines_estimate_has_each_stages_measured_peak():
    strategy = {"kind": "pipeline", "balance": ["blocks.1"], "checkpoint": "always", "predict": []}
    measured, estimated = (
        profile_of(GPT, estimate=flag, strategy=strategy, optimizer="adamw")
        for flag in (False, True)
    )
    assert [stage["memory"]["at_peak"] for stage in estimated.strategy["stages"]] == [
        stage["memory"]["at_peak"] for stage in measured.strategy["stages"]
    ]
    assert not [k for k, _ in numbers(estimated.model_dump(mode="json")) if k.endswith("seconds")]
    assert "2 stages" in profile_text(estimated)


def test_flops_are_those_of_the_products():
    work = profile_of(
        layers(linear(512), linear(512), shape=[512]), batch_size=256, estimate=True
    ).work
    product = 2 * 256 * 512 * 512
    # The first layer's input needs no gradient.
    assert work.flops_by_phase == {"forward": 2 * product, "backward": 3 * product}
    assert work.flops_by_module == {"0": 2 * product, "1": 3 * product}


def test_a_sum_of_products_has_the_flops_of_each():
    arguments = [torch.ones(4, 6), torch.ones(8, 4, 5), torch.ones(8, 5, 6)]
    flops = flops_of(torch.ops.aten.addbmm.default, arguments, {}, torch.addbmm(*arguments))
    assert flops == 8 * (2 * 4 * 5 * 6)


def test_a_range_that_is_too_large_to_try_is_not_computed(monkeypatch, recwarn):
    monkeypatch.setattr(
        kernel_model, "_tried", lambda call: pytest.fail(f"{call.family} really ran")
    )
    with kernels_skipped("cpu", __file__):
        assert torch.arange(2**26).shape == torch.linspace(0, 1, 2**26).shape == (2**26,)
    assert not [warning for warning in recwarn if "resized" in str(warning.message)]


def test_a_large_convolutions_workspace_is_extrapolated_and_a_large_lstm_is_refused(monkeypatch):
    conv = {"type": "Conv2d", "in_channels": 16, "out_channels": 16, "kernel_size": 3}
    model, fields = layers(conv, conv, shape=[16, 64, 64]), {"batch_size": 32, "loss": "mse"}
    measured = profile_of(model, **fields).memory.peak_bytes
    monkeypatch.setattr(kernel_model, "TRIAL_BYTES", 3 * 10**6)
    estimated = profile_of(model, estimate=True, **fields)
    assert (estimated.memory.peak_bytes, estimated.notes) == (pytest.approx(measured, rel=0.01), [])
    with pytest.raises(EstimateError, match="how much temporary memory"):
        profile_of(LSTM, estimate=True, loss="mse", batch_size=64)
    monkeypatch.setattr(kernel_model, "TRIAL_BYTES", 0)
    assert "a guess" in " ".join(profile_of(model, estimate=True, **fields).notes)


@pytest.mark.parametrize(
    "how", ["item", "mask", "nonzero", "tolist", "numpy", "caught", "compiled", "packed"]
)
def test_what_depends_on_values_is_refused_at_its_line(how):
    line = line_of(large_acting, "hidden.sum() > 0" if how == "caught" else f'"{how}":')
    with pytest.raises(EstimateError, match=f"at .*{line}: "):
        profile_of(factory("large_acting", how=how), estimate=True)
    assert torch.ones(300, 300).sum().tolist() == 90_000


@pytest.mark.parametrize("how", ["labels", "causal", "fan"])
def test_masks_are_computed_and_gradients_accumulate_in_place(how):
    peaks = (profile_of(factory("large_acting", how=how), estimate=f) for f in (False, True))
    assert abs(compare(*peaks).peak_bytes.change) < 20_000


def test_it_tells_what_slices_of_the_batch_would_change():
    works = [
        profile_of(factory("normed", kind=k), estimate=True).work
        for k in ("batch", "frozen", "instance")
    ]
    assert [(w.has_batch_statistics, w.sums_loss) for w in works] == [
        (True, True),
        *[(False, True)] * 2,
    ]


def test_fused_attention_and_experts_have_the_flops_of_their_plain_twins():
    layer = {"type": "TransformerEncoderLayer", "d_model": 64, "nhead": 4, "batch_first": True}
    fields = {"estimate": True, "backward": False, "loss": "mse"}
    fused, plain = (
        profile_of(layers(layer, shape=[256, 64]), eval_mode=e, **fields) for e in (True, False)
    )
    assert fused.work.flops == plain.work.flops
    with pytest.raises(EstimateError, match="how much temporary memory"):
        profile_of(layers(layer, shape=[8192, 64]), eval_mode=True, batch_size=1, **fields)
    experts = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 1}
    experts |= {"num_key_value_heads": 2}
    sparse, dense = (
        profile_of(LLAMA | {"config": LLAMA["config"] | more}, estimate=True).work.flops
        for more in (experts, {})
    )
    assert sparse == pytest.approx(dense, rel=0.01)


def on_cuda(*listed, shape, **fields):
    return profile_of(
        layers(*listed, shape=shape), estimate=True, device="cuda", loss="mse", **fields
    )


def kept_by(profile, module):
    functions = (f for f in profile.functions if f.phase == "forward" and f.module == module)
    return sum(function.self_used_bytes for function in functions)


def test_cuda_has_one_byte_masks_rounded_blocks_foreach_and_a_workspace():
    dropout = {"type": "Dropout", "p": 0.5}
    profile = on_cuda(linear(500), dropout, shape=[500], batch_size=1024, optimizer="adamw")
    assert kept_by(profile, "1") == 1024 * 500 * (4 + 1)
    assert profile.memory.at_peak["parameters"] == 1954 * 512
    assert profile.memory.at_peak["other"] == 65 * 2**20
    environment = profile.environment
    assert (environment.device, environment.optimizer_implementation) == ("cuda", "foreach")
    assert "--gpu" in profile.notes[0]


@pytest.mark.parametrize(("precision", "kernel"), [("fp32", "efficient"), ("amp-bf16", "flash")])
def test_cuda_fuses_attention_also_with_dropout(precision, kernel):
    model = GPT | {"args": {"layers": 1, "width": 64, "heads": 2, "seq_len": 2048, "vocab": 16}}
    fields = {"estimate": True, "batch_size": 1, "precision": precision}
    cpu, cuda = (profile_of(model, device=device, **fields) for device in ("cpu", "cuda"))
    assert f"aten::_scaled_dot_product_{kernel}_attention" in {f.name for f in cuda.functions}
    scores_bytes = 2 * 2048 * 2048 * 4
    assert cuda.memory.step_peak_bytes < scores_bytes / 2 < cpu.memory.step_peak_bytes / 4


def test_a_plan_for_cuda_leaves_the_room_that_it_would_on_the_gpu():
    def peak_bytes(strategy):
        listed = [linear(64), {"type": "GELU"}] * 6
        profile = on_cuda(*listed, shape=[64], batch_size=8192, strategy=strategy)
        return profile.memory.step_peak_bytes

    reached = peak_bytes({"kind": "checkpoint", "step_budget": "75%"})
    assert peak_bytes({"kind": "checkpoint", "step_budget": reached + 1}) <= 0.98 * (reached + 1)


def test_cudas_autocast_widens_a_softmax_and_its_lstm_is_refused():
    fields = {"shape": [512], "batch_size": 256, "precision": "amp-bf16"}
    # A copy of its input in float32, and its result.
    assert (
        kept_by(on_cuda(linear(512), {"type": "Softmax", "dim": 1}, **fields), "1") == 256 * 512 * 8
    )
    with pytest.raises(EstimateError, match="cuDNN"):
        on_cuda(*LSTM["layers"], shape=[64, 64])
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.ones(2, dtype=torch.bfloat16).softmax(0).dtype == torch.bfloat16


def test_llama_7b_is_estimated_within_a_gigabyte():
    limit = {"GRADCOST_MEMORY_LIMIT": "700MB"}
    done = gradcost("run", ROOT / "examples/llama-7b.yaml", "--json", environment=limit)
    at_peak = Profile.model_validate_json(done.stdout).memory.at_peak
    weights = 2 * (2 * 32000 * 4096 + 4096 + 32 * (4 * 4096**2 + 3 * 4096 * 11008 + 2 * 4096))
    assert at_peak["parameters"] == at_peak["gradients"] == weights
    assert at_peak["optimizer"] == pytest.approx(2 * weights, rel=1e-4)


def test_a_job_that_runs_out_of_memory_comes_back_with_what_it_needed(tmp_path):
    """Each tensor here is larger than any machine's memory."""
    spec = {"model": layers(linear(2**18), shape=[2**18]), "loss": "mse", "backward": False}
    (file := tmp_path / "spec.json").write_text(json.dumps(spec | {"batch_size": 2**18}))
    done = gradcost("run", file, "--json")
    result = json.loads(done.stdout)
    assert (done.returncode, result["error"]["kind"], result["estimated"]) == (
        1,
        "out_of_memory",
        True,
    )
    # The weight, the input and the output.
    assert result["memory"]["peak_bytes"] == 3 * 4 * 2**36
    assert "824.63 GB" in result["error"]["message"]
