"""A fit for a card, on real estimates of small models and small cards."""

from functools import cache

import pytest

from gradcost.engine.run import run
from gradcost.errors import GradcostError, JobFailedError, SpecError
from gradcost.fit import solve
from gradcost.fit.ladder import estimates
from gradcost.launch import Outcome
from gradcost.launch.clock import OutOfTimeError
from gradcost.report.fit import fit_text
from gradcost.spec import Spec, parse_spec
from gradcost.spec.fit import parse_question
from gradcost.wire import Request

WIDTH, DEPTH = 4096, 3
WEIGHTS = DEPTH * (WIDTH + 1) * WIDTH
CONTEXT = 10**7
LINEAR = {"type": "Linear", "in_features": WIDTH, "out_features": WIDTH}


def model(*between):
    return {"kind": "layers", "layers": [LINEAR, *between] * DEPTH, "input_shape": [WIDTH]}


WIDE = model({"type": "GELU"})


def card(memory_bytes, name="rtx-4090"):
    return {"name": name, "memory": int(memory_bytes), "context": CONTEXT}


@cache
def outcome_of(text):
    spec = Spec.model_validate_json(text)
    assert spec.estimate
    try:
        result = run(Request(spec=spec))
    except GradcostError as error:
        raise JobFailedError(str(error), error.kind) from None
    except RuntimeError as error:
        raise JobFailedError(str(error), "model_error") from None
    return Outcome(result.profile, b"", result.failure)


def estimate(spec, _=""):
    return outcome_of(spec.model_dump_json())


def fit(gpu, runner=estimate, fields=None, **asked):
    spec = {"model": WIDE, "gpu": gpu, **(fields or {})}
    return solve(parse_question({"spec": spec, **asked}), runner)


def rungs(answer):
    return {rung.name: rung for rung in answer.ladder}


@pytest.fixture
def frugal(monkeypatch):
    """As for a deep model."""
    monkeypatch.setattr(estimates, "_FEW_OPS", 0)
    monkeypatch.setattr(estimates, "_MOST_OPS", 0)


def test_the_ladder_goes_down_to_what_fits_and_estimates_nothing_that_arithmetic_rules_out(frugal):
    asked = []
    # LoRA holds two bytes a weight, and every other rung but Adafactor's four or more.
    answer = fit(card(3.9 * WEIGHTS), lambda spec, _: asked.append(spec) or estimate(spec))
    found = rungs(answer)
    assert [*found] == ["exact", "mixed", "16-bit", "8-bit", "adafactor", "lora", "4-bit"]
    for name, each in {"exact": 12, "mixed": 12, "16-bit": 6, "8-bit": 4}.items():
        assert (found[name].fits, found[name].way) == (False, None)
        assert found[name].least_bytes == pytest.approx(each * WEIGHTS + CONTEXT, rel=1e-3)
    assert not any(s.optimizer.kind == "adamw-8bit" or "amp" in s.precision for s in asked)
    assert (answer.fits, answer.best, answer.first_rung.name) == (False, None, "lora")
    assert "peft.LoraConfig" in answer.first_rung.snippet
    for rung in (found["lora"], found["4-bit"]):
        own = estimate(parse_spec(rung.way.spec)).profile
        assert own.memory.fits_gpu and own.memory.needed_bytes == rung.way.needed_bytes
        assert own.time.predicted_step_seconds == rung.way.predicted_step_seconds
    text = fit_text(answer)
    assert "first rung that fits" in text and "predicted" in text and "for AdamW" in text


def test_the_best_is_the_fastest_that_fits_and_a_budget_counts_too():
    fields = {"batch_size": 4096, "optimizer": "sgd"}
    roomy = fit(card(10**9), fields=fields, rung="exact")
    assert roomy.best.spec["accumulate"] == 1 and roomy.best.spec["strategy"]["kind"] == "plain"
    budget = roomy.best.peak_bytes * 9 // 10
    tight = fit(card(10**9), fields=fields, rung="exact", budget=budget)
    assert tight.best.peak_bytes <= budget
    seconds = [row.predicted_step_seconds for row in tight.candidates if row.fits]
    assert tight.best.predicted_step_seconds == min(seconds)


@pytest.mark.parametrize(("fields", "slices"), [({}, 2), ({"lora": 4}, 1)])
def test_figures_from_the_first_slices_are_those_of_all(frugal, fields, slices):
    fields = {"batch_size": 32768, "optimizer": "adamw", "clip_norm": 1, **fields}
    (rung,) = fit(card((1.5 - 0.7 * (slices == 1)) * 1e9 + 3e8), fields=fields, rung="exact").ladder
    assert (
        rung.fits and f"of {slices} of the {rung.way.spec['accumulate']} slices" in rung.notes[-1]
    )
    own = estimate(parse_spec(rung.way.spec)).profile
    assert own.memory.fits_gpu
    assert rung.way.peak_bytes == pytest.approx(own.memory.peak_bytes, rel=0.005)
    assert rung.way.predicted_step_seconds == pytest.approx(
        own.time.predicted_step_seconds, rel=0.02
    )


DEEP = {"model": WIDE | {"layers": [LINEAR] * 8}, "batch_size": 2}


def test_one_card_fewer_than_full_training_needs_does_not_fit_and_the_batch_grows(frugal):
    answer = fit(card(1.5e9), fields=DEEP | {"optimizer": "adamw"})
    full, count = answer.full_training, answer.least_devices
    assert full.way.devices == full.way.spec["batch_size"] == count > 2
    assert "batch is larger" in full.changes_numerics and "gradcost.shard" in full.snippet
    assert f"Full training needs {count} of these cards" in fit_text(answer)
    assert f"“Full training on {count} cards”: These are the figures" in fit_text(answer)
    assert estimate(parse_spec(full.way.spec)).profile.memory.fits_gpu
    fewer = {"batch_size": count - 1, "data_parallel": {"kind": "fsdp", "devices": count - 1}}
    spec = parse_spec(full.way.spec | fewer | {"expandable_segments": True})
    assert not estimate(spec).profile.memory.fits_gpu
    (larger,) = fit(card(1.5e9), fields=DEEP, devices=count, rung="larger-batch").ladder
    assert larger.fits and larger.way.devices == count


def test_several_roomy_cards_do_not_shard(frugal):
    best = fit("a100-80gb", fields={"batch_size": 32768}, devices=4, rung="exact").best
    assert (best.devices, best.spec["data_parallel"]["kind"]) == (4, "ddp")


def test_a_card_without_bfloat16_is_offered_none_and_trains_no_float16_weights(frugal):
    found = rungs(fit("t4"))
    assert {name: rung.way.spec["precision"] for name, rung in found.items()} == {
        "exact": "fp32",
        **dict.fromkeys(["mixed", "8-bit", "adafactor"], "amp-fp16"),
        **dict.fromkeys(["lora", "4-bit"], "fp16"),
    }


def test_slices_of_a_model_with_batch_norm_have_a_rung_of_their_own(frugal):
    fields = {"model": model({"type": "BatchNorm1d", "num_features": WIDTH}), "batch_size": 32768}
    exact, sliced = (
        fit(card(2e9), fields=fields, rung=name).ladder[0] for name in ("exact", "sliced")
    )
    assert (exact.fits, exact.way.spec["accumulate"]) == (False, 1)
    assert sliced.fits and "BatchNorm" in sliced.changes_numerics


def test_the_largest_batch_fits_and_the_next_does_not():
    best = fit(card(7e8), fields={"backward": False}, max_batch=True).best
    more = parse_spec(best.spec | {"batch_size": best.spec["batch_size"] + 1})
    assert best.fits and not estimate(more).profile.memory.fits_gpu


def test_a_rung_that_fails_or_is_not_reached_is_unknown(frugal):
    def runner(spec, _):
        if spec.optimizer.kind == "adamw-8bit":
            raise JobFailedError("It needs bitsandbytes.", "missing_extra")
        if spec.lora:
            raise OutOfTimeError(5, "time_limit_seconds")
        return estimate(spec)

    answer = fit("t4", runner)
    assert [rung.fits for rung in answer.ladder] == [True, True, None, True, None, None]
    assert answer.timed_out and "It needs bitsandbytes." in fit_text(answer)


def test_a_plain_step_beyond_the_address_space_does_not_end_the_fit(frugal):
    def runner(spec, _):
        if spec.precision == "fp32" and spec.batch_size > 1:
            raise JobFailedError("Its tensors take no memory, but need more.", "not_estimable")
        return estimate(spec)

    found = rungs(fit(card(3.9 * WEIGHTS), runner))
    assert found["exact"].least_bytes == pytest.approx(12 * WEIGHTS + CONTEXT, rel=1e-3)
    assert found["lora"].fits and found["lora"].way.spec["batch_size"] == 8


@pytest.mark.parametrize("asked", [{"gpu": "t4"}, {"gpu": None, "budget": "1GB", "runs": 0}])
def test_a_model_that_cannot_be_estimated_is_not_run_instead(asked):
    def runner(spec, _):
        assert spec.estimate
        raise JobFailedError("It reads a value.", "not_estimable")

    with pytest.raises(JobFailedError, match="reads a value"):
        fit(runner=runner, **asked)


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"gpu": None}, "budget: is missing.*or a card"),
        ({"gpu": None, "budget": 1, "rung": "lora"}, "rung: needs a card"),
        ({"gpu": "t4", "rung": "lore"}, "rung: .*lora"),
        ({"gpu": "t4", "rung": "16-bit"}, "has only exact"),
        ({"gpu": "t4", "fields": {"precision": "amp-bf16"}}, "t4 has no bfloat16"),
    ],
)
def test_a_bad_question_says_the_way_out(asked, words):
    with pytest.raises(SpecError, match=words):
        fit(**asked)
