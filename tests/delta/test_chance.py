"""The gate on models whose steps differ. Each run has a seed of its own unless a test says not."""

import pytest

from gradcost.report.changes import chance_sentence
from tests.support.runs import (
    JOB,
    MB,
    RANDOM,
    SCRIPT,
    Model,
    long_tailed,
    result_of,
    run,
    site,
    with_memory,
)

STEADY = Model()


@pytest.fixture
def results(mlp_profile):
    def make(base, head, count=50, steps=SCRIPT, **gate):
        def one(model, seed):
            return run(mlp_profile, model, seed, steps)

        return [result_of(one(base, 2 * n), one(head, 2 * n + 1), **gate) for n in range(count)]

    return make


def share(results, outcome):
    return sum(result.outcome == outcome for result in results) / len(results)


@pytest.mark.parametrize("steps", [JOB, SCRIPT], ids=["job", "script"])
def test_chance_gets_a_verdict_less_than_once_in_100_times(results, steps):
    found = {name: results(model, model, 100, steps) for name, model in RANDOM.items()}
    everything = [result for own in found.values() for result in own]
    assert share(everything, "unchanged") > 0.99
    assert [name for name, own in found.items() if share(own, "unchanged") < 0.96] == []
    # So many would have had one without the rule.
    assert sum(result.is_undecided for result in everything) > 0.6 * len(everything)


@pytest.mark.parametrize(
    "name", ["depth 0.8", "rare layers", "uniform lengths", "depth and lengths"]
)
def test_amsgrad_and_a_new_leak_are_always_caught(results, name):
    model = RANDOM[name]
    assert share(results(model, model.but(moments=3)), "regressed") == 1
    assert share(results(model.but(moments=3), model), "improved") == 1
    assert all("leak" in result.reasons for result in results(model, model.but(leak_bytes=4)))


@pytest.mark.parametrize(
    ("name", "least"),
    [
        ("depth 0.8", 1),
        ("depth 0.5", 1),
        ("padded lengths", 1),
        ("depth and lengths", 0.95),
        ("uniform lengths", 0.75),
        ("long-tailed lengths", 0.7),
    ],
)
def test_a_doubled_batch_is_caught(results, name, least):
    model = RANDOM[name]
    found = results(model, model.but(activation_bytes=8 * MB, output_bytes=2 * model.output_bytes))
    assert share(found, "regressed") >= least
    assert share(found, "improved") == 0


@pytest.mark.parametrize("steps", [JOB, SCRIPT], ids=["job", "script"])
@pytest.mark.parametrize("keep", [1, 0.8])
@pytest.mark.parametrize(("before", "after"), [(150 * MB, 160 * MB), (0, 400 * MB)])
def test_a_regression_in_every_tenth_step_alone_is_caught(results, steps, keep, before, after):
    base, head = (Model(keep=keep, evaluation_bytes=size) for size in (before, after))
    assert share(results(base, head, 20, steps), "regressed") == 1
    assert share(results(head, base, 20, steps), "improved") == 1


@pytest.mark.parametrize(
    "model",
    [
        STEADY,
        Model(leak_bytes=MB),
        Model(evaluation_bytes=100 * MB, period=2),
        Model(length=lambda generator, step: (1 + step / 10) ** 2),
        Model(length=long_tailed),
    ],
    ids=["steady", "leaking", "alternating", "growing", "one seed"],
)
def test_steps_that_chance_does_not_set_apart_are_held_to_the_byte(mlp_profile, model):
    larger = model.but(activation_bytes=4 * MB + 100, evaluation_bytes=model.evaluation_bytes + 100)
    base, head = (run(mlp_profile, own, seed=0) for own in (model, larger))
    result = result_of(base, head, percent=0, floor=0)
    assert (result.outcome, result.delta.spread_bytes) == ("regressed", None)
    assert result.delta.counted("peak_bytes") == result.delta.peak_bytes.change < 20_000


def test_a_side_with_few_samples_or_none_is_one_draw(mlp_profile):
    model = RANDOM["depth 0.8"]
    head = run(mlp_profile, model, seed=0, recorded=JOB)
    usual = sorted(head.memory.peak_samples_bytes)[7]
    for samples in (None, [usual] * 2):
        base = with_memory(head, peak_bytes=usual, peak_samples_bytes=samples)
        assert result_of(base, head).is_undecided
        far = run(mlp_profile, model.but(activation_bytes=40 * MB, keep=0.95), seed=0, recorded=JOB)
        assert result_of(base, far).outcome == "regressed"


def test_a_step_that_only_one_side_recorded_does_not_count(mlp_profile):
    model = Model(length=lambda generator, step: 1 + step)
    result = result_of(*(run(mlp_profile, model, 0, steps) for steps in (SCRIPT[:-2], SCRIPT)))
    assert result.is_undecided
    assert "one side alone recorded" in chance_sentence(result.delta)


def test_state_that_grew_counts_though_the_base_had_the_unluckier_step(results):
    model = RANDOM["long-tailed lengths"]
    result = next(r for r in results(model, model.but(moments=3)) if r.delta.peak_bytes.change < 0)
    assert result.outcome == "regressed"
    assert chance_sentence(result.delta).endswith("optimizer state: +12.0 MB.")


def test_a_leak_of_random_size_that_triples_is_caught(results):
    model = RANDOM["a leak of random size"]
    found = results(model, model.but(leak_bytes=3 * MB))
    assert sum("leak" in result.reasons for result in found) >= 0.95 * len(found)


def test_a_further_leak_is_caught_beside_one_of_random_size_but_a_rename_is_not(mlp_profile):
    def leaking(seed, *sites):
        profile = run(mlp_profile, RANDOM["a leak of random size"], seed)
        return with_memory(profile, leak_sites=list(sites))

    base, kept = leaking(0, site(MB, "a.py:1", "kept (a list)")), site(MB, "a.py:2", "all (a list)")
    assert result_of(base, leaking(1, kept)).outcome == "unchanged"
    more = leaking(1, site(MB, "a.py:2", "kept (a list)"), site(4, "a.py:3", "losses (a list)"))
    assert result_of(base, more).delta.counted("leak_bytes_per_step") == 4
    assert result_of(more, base).outcome == "improved"


@pytest.mark.parametrize("figure", ["garbage_bytes_per_step", "host_leak_bytes_per_step"])
def test_under_random_steps_a_figure_without_samples_has_to_double(mlp_profile, figure):
    def outcome(*sizes):
        runs = (run(mlp_profile, RANDOM["uniform lengths"], seed) for seed in (0, 1))
        sides = (with_memory(own, **{figure: n}) for own, n in zip(runs, sizes, strict=True))
        return result_of(*sides).outcome

    assert [outcome(MB, 2 * MB), outcome(MB, 2 * MB + 1), outcome(0, 1500)] == [
        "unchanged",
        "regressed",
        "regressed",
    ]
