"""What plans achieve, held against arithmetic and the yardstick."""

import random
from functools import cache, partial
from math import inf

import pytest
import torch
from torch import nn

import gradcost
from benchmarks import yardstick
from gradcost.engine.models.zoo import FACTORIES
from gradcost.engine.techniques.checkpoint import by_ops
from gradcost.engine.techniques.checkpoint.planner.layout import Layout
from gradcost.engine.techniques.checkpoint.planner.policies import articulation_points
from gradcost.engine.techniques.checkpoint.planner.simulate import KEEP, ONCE, simulate
from tests.support.hard_cases import stack
from tests.support.random_graphs import random_graph
from tests.support.training import Trainee, assert_trains_alike

MB = 10**6
SMALL = {
    "gpt": partial(FACTORIES["gpt"], batch_size=2, layers=4, width=64, seq_len=64, vocab=128),
    "gpt2": partial(FACTORIES["gpt2"], batch_size=2, layers=4, width=64, seq_len=64, vocab=128),
    "resnet56": partial(FACTORIES["resnet56"], batch_size=4),
    "unet": partial(FACTORIES["unet"], batch_size=2, size=64),
}


def chain(n, residual=False):
    return Trainee(partial(FACTORIES["chain"], n=n, residual=residual))


def graph_of(trainee):
    dry_run = trainee.dry_run()
    with dry_run.undone():
        return by_ops.OpPlanner(dry_run).graph


@cache
def fewest_runs(length, checkpoints):
    """Revolve: the ops run to hand out the values of a chain in reverse, given the first."""
    if length == 1:
        return 0
    if checkpoints == 0:
        return length * (length - 1) // 2
    splits = range(1, length)
    return min(
        (
            k + fewest_runs(length - k, checkpoints - 1) + fewest_runs(k, checkpoints)
            for k in splits
        ),
        default=inf,
    )


@pytest.mark.parametrize(
    ("n", "residual", "tensors"), [(6, False, 4), (6, True, 4), (100, False, 15), (100, True, 16)]
)
def test_the_memory_policy_spaces_a_chains_checkpoints_unevenly(n, residual, tensors):
    trainee = chain(n, residual)
    plan = trainee.plan(policy="memory")
    # The loss and its gradient take four bytes each. Even spacing would need 20 tensors for 100.
    assert trainee.peak_bytes(plan) == tensors * MB + 8
    assert trainee.op_counts(plan)["tanh"] <= 2 * (n - 1)


@pytest.mark.parametrize("tensors", [4, 5, 6, 9, 14, 30])
def test_a_budget_on_a_chain_is_met_with_the_fewest_ops_that_are_possible(tensors):
    trainee = chain(41)
    plan = trainee.plan(step_budget=tensors * MB + 8)
    assert trainee.peak_bytes(plan) <= tensors * MB + 8
    # A backward node takes three tensors: its value, and the gradients that come in and go out.
    # The parameter is the chain's first value. The last gradient is one number, which saves a run.
    optimum = fewest_runs(41, tensors - 3)
    assert 0.9 * optimum <= trainee.op_counts(plan)["tanh"] <= optimum


@pytest.mark.parametrize("name", SMALL)
def test_budgets_are_met_and_predicted_and_cost_more_as_they_tighten(name):
    trainee = Trainee(SMALL[name])
    plain_bytes, lowest_bytes = trainee.peak_bytes(), trainee.lowest_peak_bytes()
    assert lowest_bytes < 0.55 * plain_bytes
    costs = []
    for budget in (plain_bytes - 1, (plain_bytes + lowest_bytes) // 2, lowest_bytes):
        summary = (plan := trainee.plan(step_budget=budget)).summary
        assert summary.method == "ops"
        assert summary.plain_peak_bytes == plain_bytes
        assert trainee.peak_bytes(plan) == summary.measured_peak_bytes <= budget
        assert summary.predicted_peak_bytes == pytest.approx(summary.measured_peak_bytes, rel=0.002)
        costs.append(summary.extra_forwards)
    assert 0 < costs[0] < costs[1] < costs[2]


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize("policy", ["memory", "tarjan", "speed"])
def test_a_policy_saves_memory_with_at_most_one_extra_forward(name, policy):
    plan = assert_trains_alike(SMALL[name], lambda trainee: trainee.plan(policy=policy), steps=1)
    assert plan.summary.measured_peak_bytes < 0.8 * plan.summary.plain_peak_bytes
    drops = [n for ops in plan.instructions.ops.values() for cs in ops.values() for n, _ in cs]
    assert max(drops) == 1


def test_the_speed_policy_repeats_no_product():
    for name in ("gpt2", "resnet56"):
        trainee = Trainee(SMALL[name])
        extra = trainee.op_counts(trainee.plan(policy="speed")) - trainee.op_counts()
        assert extra.keys() & {"native_layer_norm", "native_batch_norm"}
        assert not extra.keys() & {"mm", "addmm", "bmm", "convolution"}


@pytest.mark.parametrize("budget", ["100%", "250%", "1GB", None])
def test_a_budget_that_the_plain_step_meets_recomputes_nothing(budget):
    trainee = Trainee(SMALL["gpt2"])
    plan = trainee.plan(step_budget=budget or trainee.peak_bytes())
    assert trainee.op_counts(plan) == trainee.op_counts()
    assert (plan.summary.recomputed_ops, plan.summary.extra_forwards) == (0, 0)


def test_a_budget_out_of_reach_names_the_lowest_peak():
    with pytest.raises(
        gradcost.BudgetError, match=r"lowest step peak .* is 3000008 bytes"
    ) as error:
        chain(12).plan(step_budget="2.9MB")
    # One value and two gradients.
    assert error.value.lowest_peak_bytes == 3 * MB + 8


def test_the_loss_is_part_of_the_plan():
    def make():
        def loss(output, _):
            for _ in range(20):
                output = output.sin()
            return output.mean()

        return {"model": nn.Linear(4, 1000), "inputs": torch.ones(250, 4), "loss": loss}

    plan = assert_trains_alike(make, lambda trainee: trainee.plan(step_budget="6.1MB"))
    (outside,) = [row for row in plan.summary.modules if row.module is None]
    assert outside.dropped_bytes >= 14 * MB


def test_the_same_model_gets_the_same_plan():
    first, second = (Trainee(SMALL["gpt"]).plan(step_budget="60%") for _ in range(2))
    assert (first.instructions, first.summary) == (second.instructions, second.summary)


@pytest.mark.parametrize("seed", range(12))
def test_any_plan_on_a_random_graph_has_the_peak_and_the_ops_that_are_simulated(seed):
    trainee, dice = Trainee(partial(random_graph, seed)), random.Random(seed)
    graph = graph_of(trainee)
    for _ in range(3):
        horizons = [dice.choice([KEEP, ONCE, ONCE, i + 8, -1]) for i in range(len(graph.nodes))]
        outcome = simulate(Layout(graph), horizons)
        plan = gradcost.CheckpointPlan(by_ops.instructions_for(graph, outcome), None, trainee.model)
        # A tensor here has 6,144 bytes. A generator's state, which is not simulated, has 5,056.
        assert abs(trainee.peak_bytes(plan) - outcome.peak_bytes) < 6144
        runs = sum(graph.nodes[run.node].family == "tanh" for run in outcome.runs)
        assert trainee.op_counts(plan)["tanh"] == runs


@pytest.mark.parametrize("seed", range(8))
def test_articulation_points_are_the_values_whose_removal_splits_the_graph(seed):
    graph = graph_of(Trainee(partial(random_graph, seed, 12)))
    active = [node for node in graph.nodes if node.is_active]
    values = {value for node in active for value in node.outputs}

    def pieces(without):
        groups = []
        for node in active:
            group = set(node.inputs + node.outputs) & values - {without}
            touching = [other for other in groups if other & group]
            groups = [other for other in groups if not other & group] + [group.union(*touching)]
        return len(groups)

    assert articulation_points(graph) == {v for v in values if pieces(v) > pieces(None)}


def test_tarjan_keeps_nothing_inside_a_residual_branch():
    summary = Trainee(SMALL["resnet56"]).plan(policy="tarjan").summary
    last = max(int(row.module.split(".")[0]) for row in summary.modules if row.recomputed_ops)
    kept = [row.module for row in summary.modules if row.module and row.kept_bytes > 4096]
    early = [path for path in kept if int(path.split(".")[0]) <= last]
    assert 2 <= len(early) < 27 / 2
    assert not any("body" in path for path in early)


@pytest.mark.parametrize("keep", [["2", "4"], ["[24]"]])
def test_collection_keeps_the_outputs_of_the_named_modules_and_nothing_else(keep):
    plan = assert_trains_alike(partial(stack, "tied weights"), lambda t: t.plan(keep=keep))
    kept = {row.module: row.kept_bytes for row in plan.summary.modules if row.kept_bytes}
    assert kept == {"2": 64 * 32 * 4, "4": 64 * 32 * 4, None: kept[None]}
    assert plan.summary.policy == "collection"


def test_collection_refuses_a_name_that_keeps_nothing():
    trainee = Trainee(SMALL["gpt2"])
    with pytest.raises(
        gradcost.SpecError, match=r"no module 'transformer\.ln_g'.*'transformer\.ln_f'"
    ):
        trainee.plan(keep=["transformer.ln_g"])
    with pytest.raises(gradcost.SpecError, match=r"not called .* 'transformer\.h\.\*'"):
        trainee.plan(keep=["transformer.h"])


def test_frozen_first_layers_and_an_input_without_gradient_are_recomputed_through():
    def make():
        workload = stack("dropout", blocks=12)
        workload["model"][:4].requires_grad_(False)
        return workload

    plan = assert_trains_alike(make, lambda trainee: trainee.plan(step_budget="50%"))
    assert Trainee(make).peak_bytes() >= 2 * plan.summary.measured_peak_bytes


def test_accumulate_counts_the_gradients_of_the_pass_before():
    trainee = Trainee(partial(stack, "dropout", blocks=12))
    plan = trainee.plan(step_budget="50%", accumulate=4)

    def peak_bytes(plan):
        trainee.model.zero_grad()
        return yardstick.step_peak_bytes(lambda: [bool(trainee.step(plan)) for _ in range(4)])

    assert plan.summary.plain_peak_bytes == peak_bytes(None)
    assert plan.summary.measured_peak_bytes == peak_bytes(plan) <= peak_bytes(None) / 2
