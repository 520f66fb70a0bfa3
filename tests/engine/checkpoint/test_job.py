"""The checkpoint strategy of a job."""

import json
import subprocess
import sys
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from gradcost.report.text import profile_text
from tests.support.hard_cases import stack
from tests.support.measuring import profile_of, result_of, short
from tests.support.specs import ROOT, factory
from tests.support.training import Trainee

GPT = {
    "kind": "zoo",
    "name": "gpt",
    "args": {"layers": 4, "width": 64, "seq_len": 64, "vocab": 128},
}
HALF = {"kind": "checkpoint", "step_budget": "50%"}


def hard_case(name):
    path = f"{ROOT}/tests/support/hard_cases.py:stack"
    return {"kind": "python", "factory": path, "args": {"name": name}}


@pytest.fixture(scope="module")
def halved():
    return profile_of(GPT, strategy=HALF, optimizer="adamw")


def test_a_job_is_within_its_share_of_the_plain_jobs_step(halved):
    plain_bytes = profile_of(GPT, optimizer="adamw").memory.step_peak_bytes
    plan, memory = halved.strategy, halved.memory
    assert (plan["plain_peak_bytes"], plan["step_budget_bytes"]) == (plain_bytes, plain_bytes // 2)
    assert plan["predicted_peak_bytes"] == plan["measured_peak_bytes"] == memory.step_peak_bytes
    assert 0.45 * plain_bytes < memory.step_peak_bytes <= plain_bytes // 2
    assert (halved.check.passed, halved.check.max_error) == (True, 0)
    assert (memory.leak_bytes_per_step, halved.notes) == (0, [])
    assert sum(memory.at_peak.values()) == memory.peak_bytes


def test_recompute_is_a_phase_whose_ops_keep_their_module_and_line(halved):
    def places(phase):
        return {
            (f.module, f.source) for f in halved.functions if f.phase == phase and f.kind == "op"
        }

    assert all(short(source).startswith("gpt.py:") for path, source in places("recompute") if path)
    assert places("recompute") <= places("forward")
    planned = {row["module"] for row in halved.strategy["modules"] if row["recomputed_ops"]}
    assert {module for module, _ in places("recompute")} == planned
    assert "recompute" in {moment.phase for moment in halved.memory.timeline}
    assert not any("Dispatch" in function.name for function in halved.functions)


def test_the_report_shows_the_plan_and_the_check(halved):
    text = profile_text(halved)
    for part in ("% recompute", "measured", "predicted", "Check passed", "Plan by module"):
        assert part in text


@pytest.mark.parametrize(
    "fields", [{"accumulate": 3}, {"precision": "amp-bf16"}, {"eval_mode": True}]
)
def test_a_job_saves_the_gradients_of_the_plain_job(tmp_path, fields):
    files = tmp_path / "plain", tmp_path / "planned"
    plain = profile_of(GPT, files[0], **fields)
    result = result_of(GPT, files[1], strategy={**HALF, "step_budget": "70%"}, **fields)
    torch.testing.assert_close(*map(load_file, files), rtol=0, atol=0)
    assert (result.failure, result.profile.check.passed) == (None, True)
    assert result.profile.memory.step_peak_bytes <= 0.7 * plain.memory.step_peak_bytes


@pytest.mark.parametrize(
    "name",
    ["batch norm", "own generator", "own python generator", "carried over", "gradient inside"],
)
def test_the_check_starts_both_sides_from_one_state(name):
    result = result_of(hard_case(name), strategy="checkpoint", optimizer="sgd")
    assert (result.failure, result.profile.check.passed) == (None, True)
    assert result.profile.memory.leak_bytes_per_step == 0


def test_a_budget_out_of_reach_fails_with_the_lowest_peak_and_its_profile():
    result = result_of(hard_case("dropout"), strategy={**HALF, "step_budget": 100})
    lowest_bytes = Trainee(partial(stack, "dropout")).lowest_peak_bytes()
    assert result.failure.kind == "over_budget"
    assert f"can be reached is {lowest_bytes} bytes" in result.failure.message
    assert result.profile.memory.step_peak_bytes == lowest_bytes


def test_a_peak_in_the_optimizer_counts_in_the_plain_step_and_in_the_lowest():
    fields = {"optimizer": {"kind": "adam", "implementation": "foreach"}, "batch_size": 2}
    plain = profile_of(hard_case("dropout"), **fields).memory
    assert plain.peak_phase == "optimizer"
    whole, less = (
        result_of(hard_case("dropout"), strategy={**HALF, "step_budget": share}, **fields)
        for share in ("100%", "95%")
    )
    assert (whole.failure, whole.profile.strategy["recomputed_ops"]) == (None, 0)
    assert f"is {plain.step_peak_bytes} bytes" in less.failure.message
    assert "in the optimizer" in less.failure.message


def test_a_step_that_differs_from_plain_fails_its_check():
    result = result_of(factory("notices_hooks"), strategy="checkpoint")
    assert (result.failure.kind, result.profile.check.passed) == ("check_failed", False)
    assert "the gradient of linear." in result.failure.message
    # The model adds one to the gradient of each of four samples.
    assert result.profile.check.max_error >= 4


def test_a_model_that_cannot_repeat_its_step_has_no_verdict():
    result = result_of(factory("counts_outside"), strategy="checkpoint")
    assert (result.failure, result.profile.check.passed) == (None, None)
    assert "Two plain steps" in result.profile.check.note


def test_lazy_layers_are_planned_for():
    assert profile_of(factory("lazy_layers"), strategy="checkpoint").strategy["recomputed_ops"]


@pytest.mark.skipif(sys.platform != "linux", reason="the engine caps its memory only on Linux")
def test_a_step_is_planned_checked_and_measured_in_a_third_of_its_plain_peak(tmp_path):
    def run(**fields):
        # Each of the 120 ops saves 4 MB.
        spec = {"model": factory("long_loss", count=120), "batch_size": 1000, "steps": 1, **fields}
        file = tmp_path / "spec.json"
        file.write_text(json.dumps({**spec, "device": "cpu", "memory_limit": 480 * 10**6 // 3}))
        command = [sys.executable, "-m", "gradcost", "run", file, "--json"]
        return json.loads(subprocess.run(command, capture_output=True).stdout)

    assert run()["error"]["kind"] == "out_of_memory"
    profile = run(strategy={**HALF, "step_budget": "18%"})
    assert "error" not in profile
    assert profile["strategy"]["plain_peak_bytes"] > 480 * 10**6
    assert profile["memory"]["step_peak_bytes"] <= 0.18 * profile["strategy"]["plain_peak_bytes"]
    assert profile["check"]["passed"]
    assert "smaller batch" in profile["check"]["note"]
