"""Real fits, and their snippets in a training loop."""

import json
import subprocess
import sys

import pytest
import torch

from benchmarks import yardstick
from gradcost.fit.snippet import snippet_of
from gradcost.spec import parse_spec
from gradcost.spec.reader import read_spec
from tests.support.measuring import profile_of
from tests.support.processes import gradcost

LAYERS = [{"type": "Linear", "in_features": 64, "out_features": 64}, {"type": "GELU"}] * 6
MODEL = {"kind": "layers", "layers": LAYERS, "input_shape": [64]}
SPEC = {"model": MODEL, "batch_size": 2048, "optimizer": "adamw", "device": "cpu", "steps": 1}
YOURS = """
import torch
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(64, 64), nn.GELU())))
batch = x, y = torch.randn(2048, 64), torch.randint(64, (2048,))
loss_fn = nn.CrossEntropyLoss()
compute_loss = lambda x, y: loss_fn(model(x), y)
"""


def trained_by(snippet):
    """The model after two steps, and the peak of the second."""
    names = {}
    exec(YOURS + snippet, names)
    model, batch, optimizer = names["model"], names["batch"], names["optimizer"]
    names["train_step"](*batch)
    optimizer.zero_grad()
    state = [tensor for own in optimizer.state.values() for tensor in own.values()]
    resident_bytes = sum(tensor.nbytes for tensor in (*model.parameters(), *batch, *state))
    return model, resident_bytes + yardstick.step_peak_bytes(lambda: names["train_step"](*batch))


def test_a_fits_spec_and_its_snippet_keep_to_the_budget_and_train_alike(tmp_path):
    (file := tmp_path / "spec.json").write_text(json.dumps(SPEC))
    budget, saved = profile_of(**SPEC).memory.peak_bytes * 3 // 4, tmp_path / "best.yaml"
    done = gradcost("fit", file, "--budget", budget, "--runs", 1, "--json", "--save", saved)
    fit = json.loads(done.stdout)
    assert (done.returncode, fit["fits"], read_spec(saved)) == (
        0,
        True,
        parse_spec(fit["best"]["spec"]),
    )
    assert fit["best"]["peak_bytes"] == pytest.approx(fit["best"]["measured_peak_bytes"], abs=1024)
    assert profile_of(**fit["best"]["spec"]).memory.peak_bytes <= budget
    model, peak_bytes = trained_by(fit["snippet"])
    plain, plain_bytes = trained_by(snippet_of(parse_spec(SPEC), "cpu"))
    assert peak_bytes <= budget < plain_bytes
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    "fields",
    [
        {"accumulate": 3, "strategy": {"kind": "checkpoint", "step_budget": 1_400_000}},
        {"precision": "amp-bf16", "strategy": {"kind": "checkpoint", "step_budget": 2_600_000}},
        {"accumulate": 2, "strategy": {"kind": "checkpoint", "policy": "blocks"}},
        {"precision": "amp-fp16", "accumulate": 2},
        {"precision": "amp-fp16", "accumulate": 2, "clip_norm": 0.5},
    ],
)
def test_a_snippet_has_the_peak_of_its_spec(fields):
    _, peak_bytes = trained_by(snippet_of(parse_spec(SPEC | fields), "cpu"))
    assert peak_bytes == pytest.approx(profile_of(**SPEC | fields).memory.peak_bytes, rel=0.005)


def test_the_snippet_of_a_bare_checkpoint_names_the_default_policy():
    assert 'policy="memory"' in snippet_of(parse_spec(SPEC | {"strategy": "checkpoint"}), "cpu")


def test_a_pipelines_snippet_trains_under_torchrun(tmp_path):
    strategy = {
        "kind": "pipeline",
        "schedule": "interleaved",
        "checkpoint": "always",
        "balance": "size",
    }
    check = """
before = [weight.clone() for weight in pipeline.parameters()]
train_step(x, y)
assert before and not any(map(torch.equal, before, pipeline.parameters()))
torch.distributed.destroy_process_group()
"""
    snippet = snippet_of(parse_spec(SPEC | {"strategy": strategy, "clip_norm": 1}), "cpu")
    (file := tmp_path / "train.py").write_text(YOURS + snippet + check)
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node=2",
        file,
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_slices_of_a_summed_loss_are_not_weighted():
    summed = "loss_fn.reduction = 'sum'\n"
    norms = []
    for count in (1, 4):
        exec(
            YOURS + summed + snippet_of(parse_spec(SPEC | {"accumulate": count}), "cpu"),
            names := {},
        )
        names["train_step"](*names["batch"])
        norms.append(names["model"][-2].bias.grad.norm().item())
    assert norms[0] == pytest.approx(norms[1], rel=1e-4)
