from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradcost.engine.techniques.pipeline.predict.forecast import pace_of
from gradcost.engine.techniques.pipeline.predict.timing import Costs, simulate
from gradcost.engine.techniques.pipeline.schedule import forward_only, in_flight, orders, ticks
from gradcost.profile import Lap, Link
from gradcost.spec.techniques.pipeline import Flow

SCHEDULES = ["gpipe", "1f1b", "interleaved", "zero-bubble"]


def step_seconds(schedule, stages, microbatches, seconds, **costs):
    table = orders(schedule, stages, microbatches)
    routes = [(part, part + 1) for part in range(len(in_flight(table)) - 1)]
    return simulate(
        ticks(table, routes), Costs(seconds=lambda task, *_: seconds.get(task), **costs)
    )[0]


@pytest.mark.parametrize(("stages", "microbatches"), [(1, 3), (2, 8), (4, 8), (8, 16)])
@pytest.mark.parametrize("early", [True, False])
def test_even_stages_have_the_bubbles_of_the_papers(stages, microbatches, early):
    def seconds(schedule, **tasks):
        return step_seconds(schedule, stages, microbatches, tasks, receives_early=early)

    work, idle = 3 * microbatches, 3 * (stages - 1)
    assert seconds("gpipe", forward=1, backward=2) == work + idle
    assert seconds("1f1b", forward=1, backward=2) == work + idle
    assert seconds("interleaved", forward=0.5, backward=1) == work + idle / 2
    assert seconds("zero-bubble", forward=1, backward=1, weights=1) == work + idle / 3


def test_transfers_tied_weights_and_the_optimizer_add_their_time():
    costs = {
        "link": Link(latency_seconds=0.25, bytes_per_second=100),
        "transfer_bytes": lambda _: 25,
    }
    costs |= {"tied_bytes": {(0, 1): 175}, "optimizer_seconds": [3, 4]}
    one_way, summing = 0.5, 2
    seconds = step_seconds("gpipe", 2, 1, {"forward": 1, "backward": 2}, **costs)
    assert seconds == 2 * 3 + 2 * one_way + summing + 4


def test_recompute_overlaps_the_wait_for_a_gradient():
    assert step_seconds("gpipe", 2, 1, {"forward": 1, "recompute": 1, "backward": 2}) == 7


def test_1f1b_holds_one_microbatch_fewer_on_each_later_stage():
    assert in_flight(orders("1f1b", 4, 32)) == [4, 3, 2, 1]
    assert in_flight(orders("gpipe", 4, 32)) == [32] * 4


@given(st.sampled_from(SCHEDULES), st.integers(1, 6), st.integers(1, 20), st.booleans(), st.data())
def test_no_skips_can_deadlock_even_if_every_transfer_blocks(
    schedule, stages, count, backward, data
):
    flow = Flow(schedule=schedule, microbatches=count)
    count, parts = flow.enough_microbatches(stages), stages * flow.parts_per_stage
    pairs = st.tuples(st.integers(0, parts - 1), st.integers(0, parts - 1))
    routes = {(a, b) for a, b in data.draw(st.sets(pairs)) if a < b}
    table = orders(schedule, stages, count)
    by_stage = ticks(table if backward else forward_only(table), routes)

    queues = [[x for tick in own for x in (tick.action, *tick.transfers) if x] for own in by_stage]
    done = Counter()
    while any(queues):
        heads = [queue[0] if queue else None for queue in queues]
        for stage, head in enumerate(heads):
            ends = [stage] if hasattr(head, "work") else [a.part % stages for a in head or ()]
            if head and all(heads[end] == head for end in ends):
                assert hasattr(head, "work") or (done[head.maker] and not done[head.taker])
                done[head] += stage == min(ends)
                queues[stage].pop(0)
        assert heads != [queue[0] if queue else None for queue in queues], "deadlock"
    tasks = 1 + backward + (backward and schedule == "zero-bubble")
    assert set(done.values()) == {1}
    assert len(done) == count * (parts * tasks + len(routes) * (1 + backward))


@pytest.mark.parametrize(
    ("dry_seconds", "work"), [(2.0, 3.0), (2.1, 3.15), (4.0, 3.3), (1.0, 3 / 1.1)]
)
def test_a_prediction_takes_the_real_pace_and_not_a_dry_runs_luck(dry_seconds, work):
    """The real cuts took 2 s in their dry_run, and 3 s in the job."""
    tasks = [("forward", 0, 1), ("backward", 1, 1.5), ("weights", 1.5, 3)]
    real = [
        Lap(stage=0, task=t, part=0, microbatch=0, start_seconds=a, end_seconds=b)
        for t, a, b in tasks
    ]
    other, own = (SimpleNamespace(microbatch_seconds=seconds) for seconds in (dry_seconds, 2.0))
    assert dry_seconds * pace_of(other, own, real) == pytest.approx(work)
