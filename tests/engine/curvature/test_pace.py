"""A long pass is predicted, reports how far it is, and is refused if it cannot end in time."""

from itertools import count

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradcost
from gradcost.engine.curvature import pace
from gradcost.engine.run import run
from gradcost.engine.techniques import forecast
from gradcost.spec import parse_spec
from gradcost.wire import Request
from tests.support.measuring import profile_of
from tests.support.specs import MLP

GPT = {
    "kind": "zoo",
    "name": "gpt",
    "args": {"layers": 1, "width": 32, "seq_len": 16, "vocab": 512},
}


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(pace, "perf_counter", lambda: now[0])
    return now


@pytest.fixture
def ticking(monkeypatch):
    """Each look at the clock takes 10 ms, and nothing else takes any time."""
    monkeypatch.setattr(pace, "perf_counter", count(step=0.01).__next__)
    monkeypatch.setattr(forecast, "monotonic", lambda: 0.0)


def nested(clock):
    for _ in pace.paced(range(8), 8, "slices"):
        clock[0] += 0.25
        for _ in pace.paced(range(1000), 1000, "passes"):
            clock[0] += 1 / 64


def test_a_prediction_adds_up_nested_loops_from_a_few_rounds(clock):
    prediction = pace.predict(lambda: nested(clock))
    assert prediction.seconds == 8 * (0.25 + 1000 / 64) and clock[0] < 1
    assert str(prediction) == "about 2 min, most of it for 8 slices"


def test_a_long_loop_is_reported_to_a_job_or_else_to_the_log(clock, caplog):
    lines = []
    with pace.reporting_to(lines.append):
        nested(clock)
    assert lines[0] == "33 of 1,000 passes, about 15 s left" and not caplog.messages
    nested(clock)
    assert "gradcost: 1 of 8 slices, about 111 s left" in caplog.messages


@pytest.mark.parametrize(
    ("strategy", "cause"),
    [
        ({"kind": "quantities", "names": "diag_ggn"}, "8,176 backward passes"),
        ({"kind": "hbp", "average_input_jacobian": False}, "passes through a layer"),
    ],
)
def test_a_job_that_cannot_end_in_time_is_refused_before_its_check(ticking, strategy, cause):
    stages = []
    spec = parse_spec({"model": GPT, "strategy": strategy, "steps": 100})
    message = rf"A step would take .*{cause}.* 103 steps .* limit is 20 s.* the worker's GRADCOST"
    with pytest.raises(gradcost.CurvatureError, match=message):
        run(Request(spec=spec, time_limit_seconds=20), stages.append)
    assert stages[-1] == "predicting the cost"


@pytest.mark.parametrize("fields", [{"alpha": "auto"}, {"exact": True}, {"sub_blocks": 2}])
def test_a_dry_run_that_cuts_every_loop_leaves_no_trace_in_the_job(ticking, monkeypatch, fields):
    strategy = {"kind": "hbp", "newton": True, **fields}
    whole = profile_of(MLP, strategy=strategy).strategy
    monkeypatch.setattr(pace, "_SAMPLE_SECONDS", 0)
    cut = profile_of(MLP, strategy=strategy).strategy
    assert (cut["losses"], cut["blocks"]) == (whole["losses"], whole["blocks"])


def test_a_jobs_progress_names_the_step_and_the_round(ticking, monkeypatch):
    monkeypatch.setattr(pace, "_REPORT_SECONDS", 0)
    stages = []
    spec = parse_spec({"model": MLP, "strategy": {"kind": "quantities", "names": "kflr"}})
    run(Request(spec=spec), stages.append)
    assert any(s.startswith("timing step 2 of 5: 3 of 4 backward passes, about ") for s in stages)


def test_a_call_with_a_time_limit_is_refused_or_gives_what_it_gives_without(ticking):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(), nn.Tanh(), nn.Linear(4, 3))
    case = model, F.cross_entropy, torch.randn(5, 3), torch.randint(3, (5,))
    with pytest.raises(gradcost.CurvatureError, match=r"1,000,000 backward passes, but time_limit"):
        gradcost.quantities(*case, "diag_ggn_mc", mc_samples=10**6, time_limit_seconds=5)
    with pytest.raises(gradcost.CurvatureError, match=r"would take .* is 1e-06"):
        gradcost.hbp(*case, time_limit_seconds=1e-6)
    found = []
    for limit in ({}, {"time_limit_seconds": 600}):
        torch.manual_seed(1)
        diagonal = gradcost.quantities(*case, "diag_ggn_mc", **limit)["diag_ggn_mc"]["0.weight"]
        found.append([diagonal, gradcost.hbp(*case, **limit)["0.bias"].dense()])
    torch.testing.assert_close(*found, rtol=0, atol=0)
