"""Budgets, leaks and jobs of the quantities strategy."""

import gc
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import gradcost
from benchmarks.yardstick import step_peak_bytes
from gradcost.engine.curvature.samples import sums, terms
from gradcost.engine.measure.recorder.devices import Cpu
from gradcost.engine.models import build_workload
from gradcost.engine.models.zoo import FACTORIES
from gradcost.engine.techniques.table import PARTS
from gradcost.engine.training.job import Job
from gradcost.report.text import profile_text
from gradcost.spec import parse_spec
from gradcost.spec.techniques.curvature import Quantity
from gradcost.wire import Request
from tests.support.measuring import profile_of, result_of
from tests.support.specs import MLP

ALL = list(Quantity.__args__)
CONVNET = {
    "kind": "layers",
    "input_shape": [2, 4, 4],
    "layers": [
        {"type": "Conv2d", "in_channels": 2, "out_channels": 3, "kernel_size": 2},
        {"type": "Tanh"},
        {"type": "Flatten"},
        {"type": "Linear", "in_features": 27, "out_features": 4},
    ],
}


def convnet():
    torch.manual_seed(0)
    layers = [
        nn.Conv2d(3, 8, 3),
        nn.GroupNorm(2, 8),
        nn.ReLU(),
        nn.Conv2d(8, 8, 3),
        nn.MaxPool2d(4),
    ]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(200, 4)).double()
    loss = nn.CrossEntropyLoss(torch.arange(4.0).double(), ignore_index=1)
    return model, loss, torch.randn(23, 3, 24, 24).double(), torch.randint(4, (23,))


def language_model():
    torch.manual_seed(0)
    work = FACTORIES["gpt2"](23, 1, 32, 32, 256, dropout=0.0)
    work["inputs"]["labels"] = work["inputs"]["labels"].clone()
    work["inputs"]["labels"][:9, 3:] = -100
    return work["model"], None, work["inputs"], None


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (convnet, ["grad", "batch_grad", "batch_l2", "sum_grad_squared", "variance"]),
        (convnet, ["diag_ggn", "diag_ggn_mc", "kflr", "kfac"]),
        (language_model, ["variance", "batch_l2", "diag_ggn_mc"]),
    ],
)
def test_a_budget_bounds_the_peak_and_leaves_the_results(make, names):
    case, found = make(), []

    def run(budget=None):
        torch.manual_seed(1)
        found.append(gradcost.quantities(*case, names, step_budget=budget))

    half = step_peak_bytes(run) * 6 // 10
    with pytest.raises(gradcost.BudgetError, match="One sample at a time may need") as refusal:
        run("1kB")
    for budget in (half, refusal.value.lowest_peak_bytes):
        assert step_peak_bytes(lambda budget=budget: run(budget)) <= budget
        tolerance = (
            {"rtol": 1e-9, "atol": 1e-13} if make is convnet else {"rtol": 1e-3, "atol": 1e-7}
        )
        torch.testing.assert_close(dict(found[-1]), dict(found[0]), **tolerance)
    assert found[0].slice_size == 23 > found[1].slice_size > 1


def test_nothing_leaks_between_forward_passes_that_get_no_backward():
    model, x, y = nn.Linear(784, 10), torch.randn(256, 784), torch.randint(10, (256,))
    names, counts = [name for name in ALL if "batch" not in name and name != "sqrt_ggn"], []
    gc.disable()
    try:
        for count in range(1, 51):
            gradcost.quantities(model, F.cross_entropy, x, y, names)
            model(x)
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(gc, "collect", int)
                counts += [gradcost.memory_report().bytes] if count in (1, 10, 50) else []
    finally:
        gc.enable()
    assert counts[0] >= counts[1] >= counts[2]


@pytest.mark.parametrize("names", [ALL[:-1], ["kfra"]])
def test_a_job_checks_and_saves_what_the_library_gives(tmp_path, names):
    strategy = {"kind": "quantities", "names": names}
    profile = profile_of(CONVNET, tmp_path / "saved", strategy=strategy)
    assert profile.check.passed and profile.memory.leak_bytes_per_step == 0
    work = build_workload(Request(spec=parse_spec({"model": CONVNET})))
    expected = gradcost.quantities(
        work.model, work.loss, work.inputs, work.target, [*names, "grad"]
    )
    torch.testing.assert_close(load_file(tmp_path / "saved"), expected.tensors())
    assert f"{names[-1]}/0.weight/1" in expected.tensors()
    modules = {f.module for f in profile.functions if f.phase == "curvature" and f.used_bytes}
    assert modules >= {"0", "3"}
    assert [row["path"] for row in profile.strategy["parameters"]][::2] == ["convolution", "linear"]
    assert "backward passes over slices of 8" in profile_text(profile)


def test_a_language_model_runs_from_a_spec_within_its_budget():
    config = {"model_type": "llama", "hidden_size": 16, "intermediate_size": 32, "vocab_size": 256}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    model = {"kind": "hf", "config": config, "task": "causal-lm", "seq_len": 32}
    strategy = {"kind": "quantities", "names": ["variance", "kfac"], "step_budget": "80%"}
    result = result_of(model, strategy=strategy, batch_size=32)
    summary = result.profile.strategy
    assert (result.failure, result.profile.check.passed) == (None, True)
    assert summary["peak_multiple"] <= 0.8 and 1 < summary["slice_size"] < 32
    assert summary["parameters"][0]["skipped"] and not summary["parameters"][1]["skipped"]


def test_a_fused_optimizer_updates_a_channels_last_model_as_in_the_plain_step():
    optimizer = {"kind": "adam", "implementation": "fused"}
    strategy = {"kind": "quantities", "names": "variance"}
    states = []
    for kind in (strategy, "plain"):
        spec = parse_spec({"model": CONVNET, "strategy": kind, "optimizer": optimizer})
        step = Job(Request(spec=spec), Cpu(), PARTS).step()
        step.workload.model.to(memory_format=torch.channels_last)
        step()
        states.append(step.workload.model.state_dict())
    torch.testing.assert_close(*states)


def test_a_job_over_its_budget_fails_and_keeps_its_profile():
    strategy = {"kind": "quantities", "names": "batch_grad", "step_budget": "10kB"}
    result = result_of(MLP, strategy=strategy, optimizer="sgd")
    assert result.failure.kind == "over_budget" and result.profile.strategy["slice_size"] == 1


@pytest.mark.parametrize("name", ["variance", "diag_ggn_mc", "kflr", "diag_hessian"])
def test_a_wrong_rule_fails_the_check(monkeypatch, name):
    broadcast, result = terms._broadcast, sums.Sum.result
    if name == "diag_hessian":
        monkeypatch.setattr(sums.Sum, "result", lambda self: 1.05 * result(self))
    else:
        monkeypatch.setattr(terms, "_broadcast", lambda *args: 1.05 * broadcast(*args))
    failure = result_of(CONVNET, strategy={"kind": "quantities", "names": name}).failure
    assert failure.kind == "check_failed" and f"{name} of " in failure.message


@pytest.mark.parametrize("name", ["kfra", "variance"])
def test_the_lowest_budget_covers_the_recursions_matrices_and_frozen_filters(name):
    layers = [nn.Conv2d(3, 64, 7), nn.Conv2d(64, 256, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    model = nn.Sequential(*layers).requires_grad_(name == "kfra").append(nn.Linear(256, 3))
    batch = torch.randn(16, 3, 10, 10), torch.zeros(16).long()
    run = partial(gradcost.quantities, model, F.cross_entropy, *batch, name)
    with pytest.raises(gradcost.BudgetError) as refusal:
        run(step_budget=1)
    for budget in (refusal.value.lowest_peak_bytes, 3 * refusal.value.lowest_peak_bytes):
        assert step_peak_bytes(partial(run, step_budget=budget)) <= budget
