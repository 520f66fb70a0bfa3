"""With the tape off in most modules, results are still those of plain autograd."""

from functools import partial, reduce

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

import gradcost
from gradcost.engine.models.zoo import FACTORIES
from gradcost.engine.techniques.checkpoint.plan import Instructions
from gradcost.engine.techniques.checkpoint.runtime.tape import Tape
from tests.support.chains import Apply
from tests.support.hard_cases import CASES, stack
from tests.support.random_graphs import random_graph
from tests.support.training import Trainee, arbitrary_plan, assert_trains_alike, plan_of

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")


@pytest.mark.parametrize("case", [*CASES, *range(12)])
def test_any_choice_of_quiet_modules_is_bit_identical(case):
    make = partial(stack, case) if case in CASES else partial(random_graph, case)
    for seed in range(2):
        assert_trains_alike(make, partial(arbitrary_plan, make, seed, is_lean=True), steps=1)


class Writing(nn.Module):
    """`act` is dropped. Then the quiet module `write` is given its input and its result."""

    def __init__(self, write):
        super().__init__()
        self.linear, self.act, self.write = nn.Linear(8, 8), Apply(lambda x: x + 1), Apply(write)

    def forward(self, x):
        held = self.linear(x)
        dropped = self.act(held)
        self.write((held, dropped))
        return (dropped.sin() * held).sum()


def writing(write):
    return lambda: {"model": Writing(write), "inputs": torch.randn(64, 8)}


def dropping_act(trainee):
    ops = {"act": {"aten::add.Tensor": [(1, 0)]}}
    return plan_of(Instructions(ops=ops, quiet=[".", "", "linear", "write"], saving=[""]), trainee)


def double(x: torch.Tensor) -> torch.Tensor:
    return x.mul_(2)


WRITES = {
    "method": double,
    "operator": lambda x: x.__imul__(2),
    "item": lambda x: x.__setitem__(0, 1.0),
    "data": lambda x: x.data.mul_(2),
    "out": lambda x: torch.neg(x.data, out=x.data),
    "inplace": lambda x: nn.functional.relu(x, True),
    "foreach": lambda x: torch._foreach_mul_([x], 2.0),
    "aten": lambda x: torch.ops.aten.mul_(x, 2),
    "statistics": lambda x: torch.batch_norm(
        torch.ones(2, 8), None, None, x.data[0], x.data[1], True, 0.5, 1e-5, False
    ),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("target", [0, 1])
def test_a_write_that_the_plan_has_not_seen_changes_no_gradient(write, target):
    assert_trains_alike(writing(lambda pair: WRITES[write](pair[target])), dropping_act)


def test_a_write_by_torchscript_that_the_plan_has_not_seen_is_followed_or_refused():
    scripted = torch.jit.script(double)
    assert_trains_alike(writing(lambda pair: scripted(pair[1])), dropping_act)
    trainee = Trainee(writing(lambda pair: scripted(pair[0])))
    with pytest.raises(gradcost.CheckpointError, match="was changed in place"):
        trainee.step(dropping_act(trainee))


def test_planning_leaves_the_tape_on_where_a_write_passes_no_function_mode():
    def through_storage(pair):
        pair[0].untyped_storage().copy_(torch.ones(64, 8).untyped_storage())

    scripted = torch.jit.script(double)
    for write, is_lean in [(double, True), (scripted, False), (None, False)]:
        make = writing(through_storage if write is None else lambda pair, w=write: w(pair[0]))
        plan = assert_trains_alike(make, lambda trainee: trainee.plan(policy="speed"))
        assert plan.summary.recomputed_ops and bool(plan.instructions.quiet) == is_lean


def through_data(x: torch.Tensor) -> torch.Tensor:
    return x.data.mul_(2)


@pytest.mark.parametrize("way", ["script", "storage", "set"])
def test_a_buffer_may_be_written_in_any_way_in_later_steps_only(way):
    write = {
        "script": torch.jit.script(through_data),
        "storage": lambda b: b.untyped_storage().copy_(torch.rand(8).untyped_storage()),
        "set": lambda b: b.set_(torch.rand(8)),
    }[way]

    class Shifting(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.later = nn.Linear(8, 8), Apply(lambda b: is_late and write(b))
            self.shift = nn.Buffer(torch.ones(8))

        def forward(self, x):
            shifted = self.linear(x) + self.shift
            self.later(self.shift)
            return shifted.sin().sum()

    def plan_early(trainee):
        is_late.clear()
        plan = trainee.plan(policy="speed")
        is_late.append(True)
        return plan

    is_late = [True]
    plan = assert_trains_alike(
        lambda: {"model": Shifting(), "inputs": torch.randn(64, 8)}, plan_early
    )
    assert plan.summary.recomputed_ops


def test_ops_that_a_quiet_module_has_gained_are_dropped_in_stretches():
    counts = [0]
    tail = Apply(lambda x: reduce(lambda y, _: y.sin(), range(counts[0]), x).sum())
    blocks = [nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32)) for _ in range(8)]
    model = nn.Sequential(*blocks, tail)
    trainee = Trainee(lambda: {"model": model, "inputs": torch.randn(512, 32)})
    plan = trainee.plan(step_budget="50%")
    counts[0] = 400
    assert "8" in plan.instructions.quiet
    assert trainee.peak_bytes(plan) < trainee.peak_bytes() / 3


class Halving(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result / 2 if func is torch.ops.aten.add.Tensor else result


def test_the_models_own_mode_and_hooks_stay_above_the_tapes():
    packed = []

    class Around(Writing):
        def forward(self, x):
            held = self.linear(x)
            hooks = torch.autograd.graph.saved_tensors_hooks(
                lambda t: packed.append(1) or t.detach(), lambda t: t
            )
            with Halving(), hooks:
                dropped = self.act(self.act(held).sin())
            return dropped.sin().sum()

    assert_trains_alike(lambda: {"model": Around(id), "inputs": torch.randn(4, 8)}, dropping_act)
    assert len(packed) == 2 * 3


def test_an_exception_in_a_quiet_module_leaves_no_mode_or_hook_behind():
    trainee = Trainee(writing(lambda _: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        trainee.step(dropping_act(trainee))
    assert not _get_current_dispatch_mode_stack() and not torch._C._len_torch_function_stack()
    assert torch._C._autograd._top_saved_tensors_default_hooks(False) is None


def test_the_tape_follows_few_of_a_transformers_ops(monkeypatch):
    trainee = Trainee(partial(FACTORIES["gpt2"], 2, layers=6, width=32, seq_len=32, vocab=64))
    plan, followed, run = trainee.plan(step_budget="65%"), [], Tape.run
    monkeypatch.setattr(Tape, "run", lambda *call: followed.append(1) or run(*call))
    assert trainee.peak_bytes(plan) <= plan.summary.step_budget_bytes
    # Two steps were run.
    assert plan.summary.recomputed_ops <= len(followed) / 2 <= plan.summary.forward_ops / 3
