import json
import os
from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file

from gradcost import JobFailedError, PipelineError, SpecError
from gradcost.engine.techniques.pipeline.job import job
from gradcost.profile import PipelineSummary, Profile
from gradcost.report.text import profile_text
from gradcost.report.trace import trace_document
from tests.support import split_cases
from tests.support.measuring import line_of, result_of, short
from tests.support.pipelines import built, plain_step
from tests.support.processes import Running, eventually, gradcost, is_gone
from tests.support.specs import ROOT

pytestmark = pytest.mark.usefixtures("fork_server")


def case(name, /, **args):
    return {"kind": "python", "factory": f"tests.support.split_cases:{name}", "args": args}


def run(model, tensors_file=None, top=None, **strategy):
    strategy = {"kind": "pipeline", "balance": "size", "predict": [], **strategy}
    return result_of(model, tensors_file, strategy=strategy, **top or {})


def summary_of(result):
    assert result.profile.check.passed, result.profile.check
    return PipelineSummary.model_validate(result.profile.strategy)


@pytest.fixture(scope="module")
def stack(fork_server):
    """Eight layers of 64, cut after three, with micro-batches of 4."""
    model = case("stack", batch_size=16, width=64)
    top = {"optimizer": {"kind": "sgd", "momentum": 0.9}, "steps": 3}
    return run(model, top=top, balance=["layers.3"], predict=[1, 4, 8, 64])


LAYER_BYTES, BOUNDARY_BYTES = 4 * (64 * 64 + 64), 4 * 4 * 64


def test_a_stage_holds_its_own_parameters_and_its_own_end_of_the_batch(stack):
    for stage, layers in zip(summary_of(stack).stages, (range(3), range(3, 8)), strict=True):
        weights, at_peak = len(layers) * LAYER_BYTES, stage.memory.at_peak
        assert stage.modules == [f"layers.{index}" for index in layers]
        assert stage.parameter_bytes == at_peak["parameters"] == at_peak["optimizer"] == weights
        assert stage.memory.resident_bytes == 2 * weights + 4 * BOUNDARY_BYTES
        assert stage.memory.leak_bytes_per_step == 0
        assert stage.sent_bytes == 4 * BOUNDARY_BYTES
    assert not [note for note in stack.profile.notes if "simulated" not in note]


def test_the_profiles_memory_is_the_fullest_stages(stack):
    profile, (first, second) = stack.profile, summary_of(stack).stages
    assert profile.memory == second.memory != first.memory
    made_in_step = sum(function.self_at_peak_bytes for function in profile.functions)
    assert made_in_step == profile.memory.step_peak_bytes
    assert [f.name for f in profile.functions if f.parent is None] == ["stage 0", "stage 1"]
    assert Profile.model_validate_json(profile.model_dump_json()) == profile


def test_a_stages_functions_have_the_models_modules_and_lines(stack):
    functions = summary_of(stack).stages[0].functions
    linear = [(f.module, f.calls, short(f.source)) for f in functions if f.name == "aten::linear"]
    line = line_of(split_cases._through, "layer(x)")
    assert linear == [(f"layers.{index}", 4, line) for index in range(3)]
    assert {f.module for f in functions if f.name == "AddmmBackward0"} == {m for m, *_ in linear}


def test_the_timeline_follows_the_schedule_and_adds_up(stack):
    summary, step_seconds = summary_of(stack), stack.profile.time.step_seconds
    laps = [[lap for lap in summary.timeline if lap.stage == stage] for stage in (0, 1)]
    names = [" ".join(f"{lap.task[0]}{lap.microbatch}" for lap in own[:-1]) for own in laps]
    assert names == ["f0 f1 b0 f2 b1 f3 b2 b3", "f0 b0 f1 b1 f2 b2 f3 b3"]
    for stage, own in zip(summary.stages, laps, strict=True):
        assert all(a.end_seconds <= b.start_seconds for a, b in pairwise(own))
        assert own[-1].task == "optimizer"
        assert own[-1].end_seconds <= step_seconds + 1e-9
        assert stage.busy_seconds + stage.idle_seconds == pytest.approx(step_seconds)
    assert laps[0][0].end_seconds <= laps[1][0].start_seconds
    idle_seconds = sum(stage.idle_seconds for stage in summary.stages)
    assert summary.bubble == pytest.approx(idle_seconds / (2 * step_seconds))


def test_the_trace_has_a_lane_and_a_recorded_step_for_each_stage(stack):
    events = trace_document(stack.profile, stack.calls)["traceEvents"]
    processes = [e["args"]["name"] for e in events if e["name"] == "process_name"]
    assert processes[1:] == ["stage 0, recorded", "stage 1, recorded"]
    lanes = {e["tid"]: e["args"]["stage"] for e in events if e["name"] == "backward 3"}
    assert sorted(lanes.values()) == [0, 1]
    assert {e["pid"] for e in events if e["name"] == "layers.3 (Linear)"} == {3}


def test_other_device_counts_are_predicted_where_the_model_has_the_cuts(stack):
    predictions = summary_of(stack).predictions
    assert [(p.devices, p.batch_size) for p in predictions] == [(1, 16), (2, 16), (4, 16), (8, 32)]
    assert predictions[0].bubble == pytest.approx(0, abs=1e-9)
    assert predictions[3].samples_per_second == pytest.approx(32 / predictions[3].step_seconds)
    assert "Predicted for devices" in profile_text(stack.profile)


@pytest.mark.parametrize(
    ("model", "top", "strategy"),
    [
        (case("stack", batch_size=510, width=64), {"optimizer": "adam"}, {"schedule": "gpipe"}),
        (case("long_skip", batch_size=64), {}, {"stages": 3, "checkpoint": "except_last"}),
        (case("long_skip", batch_size=64), {"precision": "amp-bf16"}, {"schedule": "interleaved"}),
        (
            case("library_model", name="unet"),
            {},
            {"schedule": "zero-bubble", "deferred_batch_norm": True},
        ),
        (case("language_model", name="llama"), {"optimizer": "adamw"}, {"checkpoint": "always"}),
        (case("stack", batch_size=512, width=64), {"backward": False, "eval_mode": True}, {}),
    ],
)
def test_predicted_peaks_are_the_measured_ones(model, top, strategy):
    summary = summary_of(run(model, top=top, **strategy))
    predicted = [stage.peak_bytes for stage in summary.predictions[0].stages]
    assert predicted == pytest.approx(
        [stage.memory.peak_bytes for stage in summary.stages], rel=0.02
    )


def beyond_the_batch(summary):
    kept = ("parameters", "gradients", "inputs")
    return [
        s.memory.peak_bytes - sum(s.memory.at_peak[key] for key in kept) for s in summary.stages
    ]


def test_1f1b_holds_no_more_for_more_microbatches():
    few, many = (
        summary_of(run(case("stack", batch_size=32 * count, width=32), microbatches=count))
        for count in (8, 32)
    )
    assert beyond_the_batch(many) == beyond_the_batch(few)


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b"])
def test_a_skip_costs_the_stage_between_nothing(schedule):
    small, large = (
        summary_of(
            run(case("long_skip", repeats=n), schedule=schedule, balance=["layers.1", "layers.3"])
        ).stages
        for n in (2, 50)
    )
    assert large[1].memory.peak_bytes == small[1].memory.peak_bytes
    assert large[1].sent_bytes == small[1].sent_bytes == 2 * 4 * 8 * 64
    assert large[0].sent_bytes == 51 * 4 * 8 * 64
    # Nothing saves the skip for backward, so its maker never holds all four.
    assert large[0].memory.at_peak["activations"] < 3 * 50 * 4 * 2 * 64


def test_more_stages_than_cores_have_measured_bytes_and_simulated_times(monkeypatch, stack):
    monkeypatch.setattr(job, "usable_cores", lambda: 1)
    spec = stack.profile.spec
    top = {"optimizer": spec.optimizer.model_dump()}
    result = run(spec.model.model_dump(), top=top, balance=["layers.3"])
    summary = summary_of(result)
    assert summary.simulated
    assert result.profile.time.simulated
    assert "simulated, the median" in profile_text(result.profile)
    assert beyond_the_batch(summary) == beyond_the_batch(summary_of(stack))


def test_tensors_are_the_whole_models_gradients_with_tied_ones_summed(tmp_path):
    file = tmp_path / "gradients.safetensors"
    result = run(case("tied"), file, {"precision": "fp64", "optimizer": "adam"}, stages=3)
    assert summary_of(result).tied["layers.0.weight"][0] == 0
    assert result.profile.check.max_error < 1e-14
    assert not [note for note in result.profile.notes if "simulated" not in note]
    plain_step(plain := built("tied"), 1)
    expected = {f"grad/{name}": p.grad for name, p in plain.model.named_parameters()}
    torch.testing.assert_close(load_file(file), expected, rtol=0, atol=1e-14)


def test_the_check_turns_dropout_off_and_a_frozen_stage_needs_no_optimizer():
    summary_of(run(case("dropping"), checkpoint="always"))
    summary_of(run(case("partly_frozen"), top={"optimizer": "adamw"}, balance=["layers.1"]))


def test_a_stage_that_computes_something_else_fails_the_check_and_keeps_the_profile():
    result = run(case("wrong_in_a_stage"))
    assert result.failure.kind == "check_failed"
    assert result.profile.check.max_error > 0.01
    assert "only between its children" in " ".join(result.profile.notes)


def test_a_stage_over_the_memory_limit_fails_the_job_and_keeps_its_profile():
    result = run(case("stack", batch_size=4, width=2048), top={"memory_limit": "100MB"})
    assert result.failure.kind == "out_of_memory"
    assert result.profile.memory.peak_bytes > 134e6


def test_a_model_without_inputs_runs_as_one_microbatch():
    summary_of(
        run({"kind": "zoo", "name": "chain", "args": {"n": 6}}, microbatches=1, schedule="gpipe")
    )


def test_a_loss_that_mixes_samples_is_noted(stack):
    profile = run(case("contrastive")).profile
    assert "mixes samples" in " ".join(profile.notes)
    assert (profile.check.adds_up, stack.profile.check.adds_up) == (False, True)


@pytest.mark.parametrize(
    ("model", "strategy", "kind", "words"),
    [
        (case("branching"), {}, PipelineError, r"does not export.*split_cases.py:\d+"),
        (
            case("stack"),
            {"balance": ["layer.3"]},
            SpecError,
            r"strategy.balance\[0\]: .* no module",
        ),
        (case("stack"), {"microbatches": 11}, SpecError, "is 11, but the batch has 10 samples"),
        (case("branching"), {"stages": 5}, SpecError, "at least one for each of the 5 stages"),
        (case("unseeded"), {}, JobFailedError, "another model or batch each time"),
    ],
)
def test_refusals_name_the_cause(model, strategy, kind, words):
    with pytest.raises(kind, match=words):
        run(model, **strategy)


@pytest.mark.parametrize(
    ("how", "kind", "words"),
    [("raise", "model_error", "ValueError: no good"), ("kill", "crash", "SIGKILL")],
)
def test_a_failing_stage_ends_the_job_by_name_and_leaves_no_process(tmp_path, how, kind, words):
    with pytest.raises(JobFailedError, match=f"Stage 1 of 3: .*{words}") as failure:
        run(case("failing", how=how, folder=str(tmp_path)), stages=3)
    assert failure.value.kind == kind
    assert how == "kill" or 'raise ValueError("no good")' in failure.value.traceback
    pids = [int(name) for name in os.listdir(tmp_path)]
    assert len(pids) >= 2
    assert all(map(is_gone, pids))


def written(tmp_path, model, **fields):
    strategy = {"kind": "pipeline", "predict": []}
    spec = {"model": model, "device": "cpu", "steps": 1, "strategy": strategy, **fields}
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    return tmp_path / "spec.json"


def test_killing_the_command_leaves_no_stage(tmp_path):
    (pids := tmp_path / "pids").mkdir()
    spec = written(tmp_path, case("failing", how="hang", folder=str(pids)))
    with Running("run", spec, environment={}, cwd=ROOT) as command:
        eventually(lambda: len(os.listdir(pids)) == 2)
        command.process.kill()
        eventually(lambda: all(is_gone(int(name)) for name in os.listdir(pids)), 10)


def test_a_model_that_fits_only_when_split_is_measured_and_the_check_says_so(tmp_path):
    """Its weights take 134 MB, and their gradients as much again."""
    spec = written(tmp_path, case("stack", batch_size=4, width=2048), memory_limit="240MB")
    done = gradcost("run", spec, "--json", cwd=ROOT)
    assert (done.returncode, done.stderr) == (0, "")
    profile = json.loads(done.stdout)
    assert profile["check"]["passed"] is None
    assert "unsplit model does not fit" in profile["check"]["note"]
    assert 134e6 < profile["memory"]["peak_bytes"] < 240e6
