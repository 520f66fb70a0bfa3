"""Whatever a plan says, the results are those of plain autograd."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn

import gradcost
from benchmarks import yardstick
from gradcost.engine.models.zoo import FACTORIES
from gradcost.engine.techniques.checkpoint.plan import Instructions
from tests.support.hard_cases import CASES, SELF_CHANGING, UNSEEN_WRITES, WIDTH, Block, stack
from tests.support.random_graphs import random_graph
from tests.support.training import (
    Trainee,
    arbitrary_plan,
    assert_trains_alike,
    lowest_plan,
    plan_of,
)

FALL_BACK = {"gradient inside", "raw kernel", "sparse", *UNSEEN_WRITES}


@pytest.mark.parametrize("case", [*CASES, *UNSEEN_WRITES])
@pytest.mark.parametrize("aim", ["memory", "speed", "lowest"])
def test_a_hard_case_is_bit_identical_and_really_recomputes(case, aim):
    make_plan = lowest_plan if aim == "lowest" else lambda trainee: trainee.plan(policy=aim)
    summary = assert_trains_alike(partial(stack, case), make_plan).summary
    assert summary.method == "ops" or case in FALL_BACK
    assert summary.recomputed_ops or (summary.method == "blocks" and summary.modules)
    if aim == "lowest":
        assert summary.measured_peak_bytes < Trainee(partial(stack, case)).peak_bytes()


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("seed", range(3))
def test_a_hard_case_is_bit_identical_under_a_plan_that_no_planner_made(case, seed):
    make = partial(stack, case)
    assert_trains_alike(make, partial(arbitrary_plan, make, seed))


@pytest.mark.parametrize("case", CASES)
def test_a_hard_case_is_bit_identical_under_a_plan_that_knows_none_of_its_ops(case):
    unknowing = Instructions(ops={"": {"aten::other": []}}, stretch_bytes=20_000)
    assert_trains_alike(partial(stack, case), lambda trainee: plan_of(unknowing, trainee))


@pytest.mark.parametrize("seed", range(30))
def test_a_random_graph_is_bit_identical(seed):
    make = partial(random_graph, seed)
    assert_trains_alike(make, partial(arbitrary_plan, make, seed))
    policy = ["memory", "tarjan", "speed", None][seed % 4]
    assert_trains_alike(make, (lambda t: t.plan(policy=policy)) if policy else lowest_plan)


def chain(n=30):
    return FACTORIES["chain"](n=n)


def test_a_retained_graph_gives_its_gradients_twice():
    def twice(trainee, plan):
        with plan:
            loss = trainee.loss()
        loss.backward(retain_graph=True)
        loss.backward()
        return [parameter.grad for parameter in trainee.model.parameters()]

    make = partial(stack, "dropout")
    expected = twice(Trainee(make), nullcontext())
    trainee = Trainee(make)
    torch.testing.assert_close(twice(trainee, lowest_plan(trainee)), expected, rtol=0, atol=0)


def test_second_derivatives_are_those_of_plain_autograd():
    def penalised(trainee, plan):
        parameters = list(trainee.model.parameters())
        with plan:
            loss = trainee.loss()
        slopes = torch.autograd.grad(loss, parameters, create_graph=True)
        return torch.autograd.grad(sum(slope.square().sum() for slope in slopes), parameters)

    make = partial(stack, "batch norm")
    expected = penalised(Trainee(make), nullcontext())
    trainee = Trainee(make)
    torch.testing.assert_close(penalised(trainee, lowest_plan(trainee)), expected, rtol=0, atol=0)


@pytest.mark.parametrize("case", ["spectral norm", *SELF_CHANGING])
def test_two_forward_passes_may_precede_one_backward_which_may_be_inside_the_block(case):
    def gradients(trainee, plan):
        with plan:
            first = trainee.loss()
        with plan:
            (first + trainee.loss()).backward()
        return [parameter.grad for parameter in trainee.model.parameters()]

    make = partial(stack, case)
    expected = gradients(Trainee(make), nullcontext())
    trainee = Trainee(make)
    torch.testing.assert_close(gradients(trainee, lowest_plan(trainee)), expected, rtol=0, atol=0)


@pytest.mark.parametrize("policy", ["memory", "speed"])
def test_a_saved_tensor_that_is_changed_in_place_is_an_error_as_in_plain_autograd(policy):
    model = nn.Sequential(*(Block(lambda b, x: b.linear(x).tanh()) for _ in range(6)))
    x = torch.randn(64, WIDTH)
    plan = gradcost.plan_checkpoints(model, lambda: model(x).sum(), policy=policy)
    for block in model:
        handle = block.register_forward_hook(lambda _, __, output: output.mul_(2))
        with plan:
            loss = model(x).sum()
        handle.remove()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_an_input_of_recompute_that_is_changed_before_backward_is_an_error():
    """Plain autograd never reads a bias again, so only the plan can notice."""
    trainee = Trainee(partial(stack, "dropout"))
    with lowest_plan(trainee):
        loss = trainee.loss()
    with torch.no_grad():
        trainee.model[1].linear.bias.add_(1)
    with pytest.raises(gradcost.CheckpointError, match=r"aten::addmm .* shape \(32,\) was changed"):
        loss.backward()


@pytest.mark.parametrize("case", ["dropout", "batch norm", "custom function", "gradient inside"])
def test_fifty_steps_leak_nothing_even_without_the_collector(case):
    trainee = Trainee(partial(stack, case))
    plan = lowest_plan(trainee)

    def steps(count):
        for _ in range(count):
            trainee.step(plan)
            # And a forward pass that never gets its backward.
            with plan:
                trainee.loss()
        trainee.model.zero_grad()

    steps(1)
    with gradcost.record(trainee.model) as recording:
        steps(50)
    assert recording.timeline[-1].live_bytes == 0


def test_a_loss_that_outlives_its_step_holds_no_checkpoint():
    trainee = Trainee(chain)
    plan = trainee.plan(policy="memory")
    with gradcost.record(trainee.model) as recording:
        with plan:
            loss = trainee.loss()
        loss.backward()
        trainee.model.zero_grad()
    assert recording.timeline[-1].live_bytes == loss.nbytes


def test_an_error_inside_the_block_leaves_torch_as_it_was():
    trainee = Trainee(chain)
    plan = trainee.plan(policy="memory")
    with pytest.raises(ZeroDivisionError), plan:
        trainee.loss().sum() / (1 / 0)
    assert not nn.modules.module._global_forward_pre_hooks
    assert not nn.modules.module._global_forward_hooks
    assert torch._C._len_torch_dispatch_stack() == 0
    assert trainee.op_counts()["tanh"] == 29 < trainee.op_counts(plan)["tanh"]


def test_plans_do_not_nest():
    plan = Trainee(chain).plan(policy="memory")
    with plan, pytest.raises(gradcost.CheckpointError, match="already in force"), plan:
        pass


def test_a_plan_does_nothing_without_gradients():
    trainee = Trainee(chain)
    plan = trainee.plan(policy="memory")
    for mode in (torch.no_grad, torch.inference_mode):
        with mode(), plan:
            assert torch._C._len_torch_dispatch_stack() == 0
            trainee.loss()


def test_a_side_branch_is_recomputed_when_it_is_needed_and_not_when_it_first_ran():
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(250_000))

        def forward(self):
            branches = [self.weight + k for k in range(8)]
            total = branches.pop()
            while branches:
                total = total + branches.pop()
            return total.sin().sum()

    trainee = Trainee(lambda: {"model": Branches(), "inputs": ()})
    with trainee.plan(policy="speed"):
        loss = trainee.loss()
    # The running total, one branch and their sum. In the forward order, nine were alive at once.
    assert yardstick.step_peak_bytes(loss.backward) // 10**6 == 3


def test_a_large_dropout_mask_comes_back_from_its_bits_and_is_not_drawn_again():
    trainee = Trainee(partial(stack, "large dropout"))
    plan = trainee.plan(policy="speed")
    extra = trainee.op_counts(plan) - trainee.op_counts()
    assert (extra["bernoulli_"], extra["index_select"]) == (0, 5)
    assert plan.summary.predicted_peak_bytes == trainee.peak_bytes(plan)
