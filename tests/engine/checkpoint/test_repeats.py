"""Repeated blocks are planned once, by minimum cuts."""

import random
from functools import partial
from itertools import combinations

import pytest

from gradcost.engine.models.zoo import FACTORIES
from gradcost.engine.techniques.checkpoint.planner import repeats, search
from tests.support.training import Trainee, assert_trains_alike


def random_block(dice):
    ops = [
        repeats._Op(
            dice.randrange(3),
            dice.choice([None, 1, 5, 20, 50, 90]),
            tuple(dice.sample(range(at), min(at, dice.randrange(3)))),
            (),
        )
        for at in range(8)
    ]
    values = [repeats._Value(at, dice.randrange(1, 99), dice.random() < 0.6) for at in range(8)]
    return repeats._Block(tuple(ops), tuple(values), dice.randrange(3))


@pytest.mark.parametrize("seed", range(20))
def test_at_any_price_a_rung_of_the_ladder_is_as_cheap_as_the_best_of_all_choices(seed):
    block = random_block(random.Random(seed))
    free = [at for at, op in enumerate(block.ops) if op.nanoseconds is not None]
    choices = [frozenset(some) for count in range(9) for some in combinations(free, count)]
    every = [repeats._rung(block, again) for again in choices]
    ladder = repeats._ladder(block) or every[:1]
    for price in (0.01, 0.1, 0.3, 1, 3, 10, 1000):
        best, ours = (
            min(r.nanoseconds + price * r.kept_bytes for r in rs) for rs in (every, ladder)
        )
        assert ours == pytest.approx(best)


@pytest.mark.parametrize("budget", ["75%", "40%"])
def test_a_deep_model_is_planned_from_its_distinct_blocks_and_meets_its_budget(monkeypatch, budget):
    planned, ladder = [], repeats._ladder
    monkeypatch.setattr(repeats, "_ladder", lambda block: planned.append(1) or ladder(block))
    monkeypatch.setattr(search, "_MANY_OPS", 100)
    monkeypatch.delattr(search.Search, "_from_seeds")
    make = partial(FACTORIES["gpt2"], 2, layers=10, width=32, seq_len=32, vocab=64)
    plan = assert_trains_alike(make, lambda trainee: trainee.plan(step_budget=budget), steps=1)
    trainee = Trainee(make)
    own = type(plan)(plan.instructions, plan.summary, trainee.model)
    allowed_bytes = float(budget[:-1]) / 100 * trainee.peak_bytes()
    assert 0.97 * allowed_bytes < trainee.peak_bytes(own) <= allowed_bytes
    assert len(planned) == 1
