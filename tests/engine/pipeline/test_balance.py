"""Where the cuts fall. Time is on a clock that only the model moves, so no result is a race."""

from itertools import combinations, pairwise
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import Tensor, nn

import gradcost
from gradcost.engine.ops import estimating
from gradcost.engine.techniques.pipeline.graph.balance import cuts_by_size
from gradcost.engine.techniques.pipeline.graph.program import Op, Program
from gradcost.engine.techniques.pipeline.graph.survey import OpCost
from tests.support.pipelines import built

CLOCK = SimpleNamespace(seconds=0.0)


@torch.library.custom_op("balance_test::spend", mutates_args=())
def spend(x: Tensor, forward_seconds: float, backward_seconds: float) -> Tensor:
    CLOCK.seconds += forward_seconds
    return x.clone()


spend.register_fake(lambda x, *_: torch.empty_like(x))
spend.register_autograd(
    lambda ctx, gradient: (spend(gradient, ctx.seconds, 0.0), None, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "seconds", inputs[2]),
)


class Spending(nn.Linear):
    def __init__(self, forward_seconds, backward_seconds):
        super().__init__(4, 4, bias=False)
        self.seconds = float(forward_seconds), float(backward_seconds)

    def forward(self, x):
        return spend(super().forward(x), *self.seconds)


@pytest.mark.parametrize(
    ("forward_seconds", "backward_seconds", "layers_of_stages"),
    [
        ([1, 1, 1, 1, 1, 1], [2, 2, 2, 2, 2, 2], [2, 2, 2]),
        ([1, 1, 1, 1, 1, 5], [0, 0, 0, 0, 0, 0], [5, 1]),
        ([1, 1, 1, 1, 1, 1], [4, 0, 0, 0, 0, 0], [1, 5]),
        ([1, 1, 1, 2, 2, 1], [0, 0, 0, 1, 0, 0], [3, 1, 2]),
    ],
)
def test_time_gives_each_stage_the_same_seconds_forward_and_back(
    monkeypatch, forward_seconds, backward_seconds, layers_of_stages
):
    monkeypatch.setattr(estimating, "clock", lambda: CLOCK.seconds)
    model = nn.Sequential(*map(Spending, forward_seconds, backward_seconds))
    stages = gradcost.split(model, torch.randn(2, 4), len(layers_of_stages))
    assert [len(list(stage.parameters())) for stage in stages] == layers_of_stages


def test_names_cut_right_before_their_modules_in_any_order():
    workload = built("stack")
    stages = gradcost.split(workload.model, workload.inputs, balance=["layers.5", "layers.2"])
    assert [len(list(stage.parameters())) for stage in stages] == [4, 6, 6]


@given(st.lists(st.integers(0, 1000), min_size=4, max_size=9), st.integers(2, 4), st.data())
def test_the_largest_load_is_within_two_percent_of_the_least_possible(loads, parts, data):
    points = data.draw(st.sets(st.integers(1, len(loads) - 1), min_size=parts - 1))
    program = Program(
        ops=[Op(target=abs, args=())] * len(loads), cut_points=dict.fromkeys(points, 0),
        inputs=[], state={}, constants={}, outputs=[], output_nest=None, forms={},
        overwritten=frozenset(), changing_state=frozenset(),
    )  # fmt: skip
    nothing = dict.fromkeys(
        ["forward_seconds", "backward_seconds", "trained_bytes", "frozen_bytes"], 0
    )
    in_flight = range(parts, 0, -1)

    def largest(cuts):
        bounds = pairwise([0, *cuts, len(loads)])
        return max(n * sum(loads[a:b]) for n, (a, b) in zip(in_flight, bounds, strict=True))

    cuts = cuts_by_size(program, [OpCost(saved_bytes=load, **nothing) for load in loads], in_flight)
    assert cuts == sorted(points.intersection(cuts))
    assert largest(cuts) <= 1.02 * min(map(largest, combinations(sorted(points), parts - 1)))
