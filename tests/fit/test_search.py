"""The search, on a made-up model whose every peak and cost is a formula."""

from math import ceil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradcost.errors import EstimateError, JobFailedError
from gradcost.fit import solve
from gradcost.fit.batches import largest
from gradcost.launch import Outcome
from gradcost.profile import Work
from gradcost.report.fit import fit_text
from gradcost.schema.job import Failure
from gradcost.spec.fit import parse_question
from tests.support.specs import MLP

WEIGHTS, A_SAMPLE = 1000, 400


def figures(spec):
    """Its resident bytes, its peak and its cost."""
    strategy, samples = spec.strategy, ceil(spec.batch_size / spec.accumulate)
    cost = spec.batch_size + 0.7 * spec.accumulate + (spec.optimizer.implementation != "fused")
    held, kept = 4 * WEIGHTS, A_SAMPLE * samples
    if strategy.kind == "checkpoint":
        share = min(1, max(0.25, ((strategy.step_budget or 0) - WEIGHTS) / kept))
        kept, cost = int(kept * share), cost * (1 + (1 - share) / 2)
    if strategy.kind == "pipeline":
        held, cost = ceil(held / strategy.stages), cost / strategy.stages * 1.2
        kept = (
            A_SAMPLE
            * ceil(samples / strategy.microbatches)
            // (1 + (strategy.checkpoint == "always"))
        )
    return held * 3 // 4, (held + kept) // (1 + (spec.precision == "bf16")), cost


def runner_of(profile, real_extra=0, refuses=None, has_norm=False, adds_up=True):
    def run(spec, _):
        if refuses and spec.estimate == (refuses == "not_estimable"):
            raise JobFailedError(f"Not here. {EstimateError.WAY_OUT}", refuses)
        resident, peak, cost = figures(spec)
        parts = {"parameters": WEIGHTS, "gradients": WEIGHTS, "optimizer": 2 * WEIGHTS}
        memory = {
            "resident_bytes": resident,
            "peak_bytes": peak + real_extra * (not spec.estimate and spec.strategy.kind != "plain"),
            "timeline": [profile.memory.timeline[0].model_copy(update={"by_category": parts})],
        }
        work = Work(
            flops=0,
            flops_by_phase={},
            flops_by_module={},
            relative_cost=cost,
            has_batch_statistics=has_norm,
        )
        is_sliced = spec.accumulate > 1 or spec.strategy.kind == "pipeline"
        found = {"adds_up": adds_up if is_sliced and not spec.estimate else None}
        changes = {
            "check": profile.check.model_copy(update=found),
            "memory": profile.memory.model_copy(update=memory),
            "work": work if spec.estimate else None,
            "time": profile.time.model_copy(
                update={"step_seconds": None if spec.estimate else cost, "samples_seconds": [cost]}
            ),
        }
        is_over = peak - resident > (getattr(spec.strategy, "step_budget", None) or peak)
        failure = Failure(kind="over_budget", message="") if is_over else None
        return Outcome(profile.model_copy(update=changes), b"", failure)

    return run


def fit(runner, budget, batch_size=16, **more):
    spec = {"model": MLP, "optimizer": "adamw", "batch_size": batch_size}
    return solve(parse_question({"spec": spec, "budget": budget, **more}), runner)


@given(st.integers(1, 40), st.integers(3500, 22_000))
def test_the_best_is_within_the_budget_and_a_tenth_of_the_fastest_of_all(mlp_profile, size, budget):
    found = fit(runner_of(mlp_profile), budget, size)
    every = [
        figures(parse_question({"spec": spec, "budget": 1}).spec)
        for slices in range(1, size + 1)
        for strategy in ("plain", {"kind": "checkpoint", "step_budget": budget - 3 * WEIGHTS})
        for spec in [
            {"model": MLP, "batch_size": size, "accumulate": slices, "strategy": strategy}
            | {"optimizer": {"kind": "adamw", "implementation": "fused"}}
        ]
    ]
    costs = [cost for _, peak, cost in every if peak <= budget]
    assert found.fits == bool(costs)
    if costs:
        assert found.best.measured_peak_bytes <= budget
        assert found.best.step_seconds <= 1.1 * min(costs)
    else:
        assert found.least_budget_bytes == min(peak for _, peak, _ in every)
        assert fit(runner_of(mlp_profile), found.least_budget_bytes, size).fits


def test_what_turns_out_to_be_over_the_budget_does_not_win(mlp_profile):
    hopeful, honest = (fit(runner_of(mlp_profile, extra), 10_300).best for extra in (0, 1))
    assert [best.spec["strategy"]["kind"] for best in (hopeful, honest)] == ["checkpoint", "plain"]


def test_slices_with_batch_norm_and_lower_precision_are_offered_apart(mlp_profile):
    found = fit(runner_of(mlp_profile, has_norm=True), 5000, devices=2)
    assert not found.fits and "without changing the numerics" in fit_text(found)
    assert all(row.spec["accumulate"] == row.devices == 1 for row in found.candidates)
    reasons = {row.changes_numerics for row in found.alternatives if row.fits}
    assert reasons == {
        "BatchNorm takes its statistics from each slice of the batch.",
        "A lower precision adds rounding error.",
    }


@pytest.mark.parametrize("devices", [1, 2])
def test_slices_that_do_not_add_up_are_offered_apart_and_the_next_best_runs(mlp_profile, devices):
    additive, mixing = (
        fit(runner_of(mlp_profile, adds_up=adds_up), 6000, devices=devices, runs=1)
        for adds_up in (True, False)
    )
    assert additive.best.spec["accumulate"] * additive.best.devices > 1
    assert (mixing.best.spec["accumulate"], mixing.best.devices) == (1, 1)
    assert mixing.best.measured_peak_bytes <= 6000
    assert "do not add up" in fit_text(mixing)
    assert additive.notes == mixing.notes == []


@pytest.mark.parametrize(("adds_up", "runs"), [(None, 4), (True, 0)])
def test_slices_that_no_run_has_checked_win_with_a_warning(mlp_profile, adds_up, runs):
    found = fit(runner_of(mlp_profile, adds_up=adds_up), 6000, runs=runs)
    assert found.best.spec["accumulate"] > 1
    assert "which no run has confirmed" in found.notes[-1]


def test_the_frontier_has_those_that_no_other_beats_in_both_peak_and_cost(mlp_profile):
    found = fit(runner_of(mlp_profile), 6000, devices=2)
    points = [(row.peak_bytes, row.relative_cost) for row in found.candidates]
    beaten = [any(q != p and q[0] <= p[0] and q[1] <= p[1] for q in points) for p in points]
    assert [not row.on_frontier for row in found.candidates] == beaten
    assert {*beaten} == {True, False}
    assert not any(row.on_frontier for row in found.alternatives)


def test_where_nothing_fits_it_says_what_is_too_large_and_how_many_devices_would_do(mlp_profile):
    found = fit(runner_of(mlp_profile), 1100)
    assert "alone is over the budget: the optimizer state (2.0 kB)." in found.notes[0]
    # 4000 / 5 + 200
    assert (found.least_budget_bytes, found.least_devices) == (4100, 5)
    assert [fit(runner_of(mlp_profile), 1100, devices=count).fits for count in (4, 5)] == [
        False,
        True,
    ]


def test_without_the_device_the_best_is_predicted_and_without_estimates_all_run(mlp_profile):
    predicted = fit(runner_of(mlp_profile, refuses="unmeasurable"), 8000)
    assert (predicted.fits, predicted.best.measured_peak_bytes) == (True, None)
    assert "has not run" in predicted.notes[0]
    measured = fit(runner_of(mlp_profile, refuses="not_estimable"), 8000)
    assert all(row.measured_peak_bytes for row in measured.candidates)
    assert measured.best.spec == predicted.best.spec
    assert "Every candidate really ran, as none can be estimated. Not here." in measured.notes


def test_each_strategy_has_its_largest_batch(mlp_profile):
    found = fit(runner_of(mlp_profile), 10_000, max_batch=True)
    sizes = {row.spec["strategy"]["kind"]: row.spec["batch_size"] for row in found.candidates}
    assert (sizes, found.best.spec["batch_size"]) == ({"plain": 15, "checkpoint": 60}, 60)


@given(
    st.integers(0, 10**9), st.integers(1, 5000), st.sampled_from([0.5, 1, 2]), st.integers(1, 999)
)
def test_the_largest_size_fits_and_the_next_does_not(budget, slope, power, start):
    def peak_at(size):
        return 100 + int(slope * size**power)

    size = largest(peak_at, start, budget)
    assert size == 0 or peak_at(size) <= budget
    assert size == 2**24 or peak_at(size + 1) > budget


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"budget": "lots"}, "not a size"),
        ({"devices": 0}, "devices"),
        ({"budjet": 1}, "mean 'budget'"),
    ],
)
def test_a_bad_question_names_its_field(asked, words):
    with pytest.raises(ValueError, match=words):
        parse_question({"spec": {"model": MLP}, "budget": 1} | asked)


def failing(runner, is_failing):
    def run(spec, purpose):
        if spec.estimate and is_failing(spec):
            raise JobFailedError("It reads a value.", "not_estimable")
        return runner(spec, purpose)

    return run


@pytest.mark.parametrize("count", [2, 3, 4, 6, 8])
def test_a_failed_estimate_hides_no_other_number_of_slices(mlp_profile, count):
    found = fit(failing(runner_of(mlp_profile), lambda spec: spec.accumulate == count), 5600)
    sliced = [
        row for row in found.candidates if row.fits and row.spec["strategy"]["kind"] == "plain"
    ]
    assert min(row.spec["accumulate"] for row in sliced) == (6 if count == 4 else 4)


def test_candidates_that_could_not_be_estimated_are_named_and_not_said_to_be_too_large(mlp_profile):
    found = fit(failing(runner_of(mlp_profile), lambda spec: spec.accumulate > 1), 4500)
    text = fit_text(found)
    assert text.startswith("Nothing that could be estimated fits")
    assert "may fit: " in found.notes[0]
    assert found.notes[0].count("plain in ") == 4 and "; and 2 more. " in found.notes[0]
    assert found.notes[0].endswith("It reads a value.")
    rows = [line.split() for line in text.splitlines() if line.startswith("  plain in")]
    assert rows and all("?" in row for row in rows)


def test_where_nothing_fits_inputs_and_buffers_count(mlp_profile):
    def with_data(spec, purpose):
        profile = runner_of(mlp_profile)(spec, purpose).profile
        profile.memory.timeline[0].by_category.update(inputs=3000, buffers=2500)
        return Outcome(profile, b"")

    words = fit(with_data, 2200).notes[0]
    assert "alone is over the budget: the buffers (2.5 kB) and the inputs (3.0 kB)." in words
