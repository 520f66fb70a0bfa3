"""What `fit` offers where the weights are the cost, and those techniques' snippets."""

import pytest

from benchmarks import yardstick
from gradcost.engine.run import run
from gradcost.fit import solve
from gradcost.fit.snippet import snippet_of
from gradcost.launch import Outcome
from gradcost.spec import parse_spec
from gradcost.spec.fit import parse_question
from gradcost.wire import Request
from tests.support.measuring import profile_of

pytest.importorskip("peft")
pytest.importorskip("bitsandbytes")

WEIGHT_BYTES = 4 * 256**2
LAYERS = [{"type": "Linear", "in_features": 256, "out_features": 256}, {"type": "GELU"}] * 4
MODEL = {"kind": "layers", "layers": LAYERS, "input_shape": [256]}
SPEC = {"model": MODEL, "batch_size": 1, "optimizer": "adamw", "device": "cpu"}
YOURS = """
import torch
from torch import nn
model = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(256, 256), nn.GELU())))
batch = torch.randn(256, 256), torch.randint(256, (256,))
compute_loss = lambda x, y: nn.functional.cross_entropy(model(x), y)
"""


@pytest.fixture(scope="module")
def fit():
    known = {}

    def runner(spec, _):
        if (key := spec.model_dump_json()) not in known:
            result = run(Request(spec=spec))
            known[key] = Outcome(profile=result.profile, gzipped_trace=b"", failure=result.failure)
        return known[key]

    return lambda budget: solve(parse_question({"spec": SPEC, "budget": budget, "runs": 0}), runner)


def test_updates_in_backward_win_and_what_changes_the_numerics_is_listed_apart(fit):
    """Four weights and their two states leave room for two gradients, and not for four."""
    found = fit(14 * WEIGHT_BYTES)
    assert found.best.spec["optimizer"]["in_backward"]
    for row in found.candidates:
        assert (row.spec["optimizer"]["kind"], row.spec["precision"]) == ("adamw", "fp32")
        assert not {"lora", "quantize"} & row.spec.keys()
    reasons = {row.title: row.changes_numerics for row in found.alternatives}
    assert "adafactor makes different updates" in reasons["plain, adafactor"]
    assert "adamw-8bit makes different updates" in reasons["plain, adamw-8bit"]
    (both,) = (reason for title, reason in reasons.items() if "LoRA" in title)
    assert "LoRA trains adapters" in both and "adds rounding error" in both


@pytest.mark.parametrize(
    "fields",
    [
        {"lora": {"rank": 4, "dora": True}, "optimizer": "adamw-8bit"},
        {"lora": 4, "quantize": "nf4", "precision": "amp-bf16", "accumulate": 2},
        {"optimizer": "muon", "precision": "amp-fp16", "clip_norm": 1},
        {"optimizer": {"kind": "muon", "in_backward": True}},
        {
            "optimizer": {"kind": "adafactor", "in_backward": True},
            "strategy": {"kind": "checkpoint", "step_budget": 1_600_000},
        },
    ],
)
def test_a_snippet_trains_and_has_the_step_peak_of_its_spec(fields):
    spec, names = SPEC | {"batch_size": 256} | fields, {}
    exec(YOURS + snippet_of(parse_spec(spec), "cpu"), names)
    trained = [p for p in names["model"].parameters() if p.requires_grad]
    before = [weight.clone() for weight in trained]
    for _ in range(2):
        names["train_step"](*names["batch"])
    assert not any(weight.equal(old) for weight, old in zip(trained, before, strict=True))
    names["model"].zero_grad()
    peak_bytes = yardstick.step_peak_bytes(lambda: names["train_step"](*names["batch"]))
    expected = profile_of(**spec, estimate=True).memory.step_peak_bytes
    assert peak_bytes == pytest.approx(expected, rel=0.005)
