"""The call tree: nesting, totals, and which module and line a call belongs to."""

import re
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradcost
from tests.support.measuring import line_of, short
from tests.support.versions import needs_redispatch


def allocate(count):
    return torch.empty(count, dtype=torch.uint8)


def named(recording, name, **fields):
    calls = [call for call in recording.calls if call.name == name]
    return [call for call in calls if all(getattr(call, k) == v for k, v in fields.items())]


def places(calls):
    return [(call.module, short(call.source)) for call in calls]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        hidden = self.first(x)
        hidden = hidden.sin()
        return self.second(hidden)


def test_a_scope_includes_its_children_and_totals_count_nothing_twice():
    with gradcost.record() as r, gradcost.scope("outer"):
        kept = [allocate(512)]
        with gradcost.scope("inner"):
            kept.append(allocate(512))
    scopes = [call for call in r.calls if call.kind == "scope"]
    figures = [(call.name, call.depth, call.used_bytes, call.acquired_bytes) for call in scopes]
    assert figures == [("outer", 0, 1024, 1024), ("inner", 1, 512, 512)]
    assert (r.total_used_bytes, r.total_acquired_bytes, r.step_peak_bytes) == (1024, 1024, 1024)


def test_reused_bytes_are_used_but_not_acquired():
    with gradcost.record() as r:
        for name, count in (("a", 512), ("b", 512), ("c", 800)):
            with gradcost.scope(name):
                allocate(count)
    scopes = [call for call in r.calls if call.kind == "scope"]
    assert [call.used_bytes for call in scopes] == [512, 512, 800]
    assert [call.acquired_bytes for call in scopes] == [512, 0, 288]
    assert [call.at_peak_bytes for call in scopes] == [0, 0, 800]


def test_total_time_counts_nested_scopes_once():
    with gradcost.record() as r, gradcost.scope("outer"), gradcost.scope("inner"):
        torch.ones(8)
    outer, inner = (own for own in r.functions if own.kind == "scope")
    assert r.total_seconds == outer.seconds > 0
    assert outer.seconds == pytest.approx(outer.self_seconds + inner.seconds)


programs = st.recursive(
    st.one_of(st.integers(1, 5000), st.integers(-5, -1)), lambda inner: st.lists(inner, max_size=5)
)


@given(st.lists(programs, max_size=6))
def test_any_nest_of_scopes_adds_up_as_arithmetic_says(program):
    """A list is a scope, a positive number allocates, and a negative one frees."""
    kept, used, peaks = [], [], [0]

    def play(item):
        if isinstance(item, list):
            index = len(used)
            used.append(0)
            with gradcost.scope("scope"):
                used[index] = sum(map(play, item))
            return used[index]
        if item > 0:
            kept.append(allocate(item))
            peaks.append(sum(map(len, kept)))
        elif kept:
            del kept[item % len(kept)]
        return max(item, 0)

    with gradcost.record() as r:
        total = sum(map(play, program))
    assert [call.used_bytes for call in named(r, "scope")] == used
    assert r.total_used_bytes == sum(f.self_used_bytes for f in r.functions) == total
    assert r.step_peak_bytes == r.total_acquired_bytes == max(peaks)
    assert sum(f.self_at_peak_bytes for f in r.functions) == max(peaks)


def test_each_function_is_its_own_share_plus_its_children():
    model = nn.Sequential(Block(), Block())
    with gradcost.record(model) as r:
        model(torch.randn(4, 8)).sum().backward()
    for function in r.functions:
        children = [other for other in r.functions if other.parent == function.id]
        assert all(child.depth == function.depth + 1 for child in children)
        for figure in ("used_bytes", "acquired_bytes", "at_peak_bytes", "seconds"):
            parts = getattr(function, f"self_{figure}") + sum(getattr(c, figure) for c in children)
            assert getattr(function, figure) == pytest.approx(parts, rel=1e-9)
    assert sum(function.calls for function in r.functions) == len(r.calls)


def test_a_backward_node_has_the_module_and_line_of_its_forward_op():
    model = nn.Sequential(Block())
    with gradcost.record(model) as r:
        model(torch.randn(4, 8)).sum().backward()
    first = ("0.first", line_of(Block, "self.first(x)"))
    second = ("0.second", line_of(Block, "self.second(hidden)"))
    assert places(named(r, "aten::linear", phase="forward")) == [first, second]
    assert places(named(r, "AddmmBackward0", phase="backward")) == [second, first]
    assert places(named(r, "SinBackward0", kind="autograd")) == [("0", line_of(Block, ".sin()"))]
    assert places(named(r, "AccumulateGrad")) == [second, second, first, first]


def test_a_module_called_twice_is_one_function_with_two_calls():
    layer = nn.Linear(8, 8, bias=False)
    model = nn.Sequential(layer, layer)
    with gradcost.record(model) as r:
        model(torch.randn(4, 8))
    (function,) = [f for f in r.functions if f.name == "Linear"]
    assert (function.module, function.calls, function.used_bytes) == ("0", 2, 2 * 4 * 8 * 4)


def test_a_write_to_a_slice_keeps_its_line_in_backward():
    def write(x):
        y = x.exp().clone()
        y[:2].mul_(3)
        return y.sum()

    with gradcost.record() as r:
        write(torch.ones(4, requires_grad=True)).backward()
    assert places(named(r, "CopySlices")) == [(None, line_of(write, "mul_"))]


def test_double_backward_leads_back_to_the_first_forward_op():
    model, x = Block(), torch.randn(4, 8, requires_grad=True)
    with gradcost.record(model) as r:
        (gradient,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        gradient.sum().backward()
    assert places(named(r, "CosBackward0")) == [("", line_of(Block, ".sin()"))]
    assert not [call for call in r.calls if call.phase == "recompute"]
    assert {call.module for call in named(r, "TBackward0")} == {"first", "second"}


@needs_redispatch
def test_a_view_in_a_reentrant_checkpoint_keeps_its_line():
    def part(x):
        y = x.exp()
        return y[:2]

    with gradcost.record() as r:
        checkpoint(part, torch.ones(4, requires_grad=True), use_reentrant=True).sum().backward()
    assert places(named(r, "SliceBackward0")) == [(None, line_of(part, "[:2]"))]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "build", [torch.jit.script, lambda module: torch.compile(module, backend="aot_eager")]
)
def test_the_backward_of_a_compiled_module_belongs_to_that_module(build):
    model = nn.Sequential(nn.Tanh(), build(Block()))

    def step():
        model(torch.ones(4, 8, requires_grad=True)).backward(torch.ones(4, 8))

    for _ in range(3):
        step()
    with gradcost.record(model) as r:
        step()
    nodes = [call for call in r.calls if call.kind == "autograd" and call.name != "AccumulateGrad"]
    assert [node.module for node in nodes] == ["1"] * (len(nodes) - 1) + ["0"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_users_checkpoint_shows_as_recompute(reentrant):
    model = nn.Sequential(Block())
    with gradcost.record(model) as r:
        x = torch.randn(4, 8, requires_grad=True)
        checkpoint(model, x, use_reentrant=reentrant).sum().backward()
    sine = ("0", line_of(Block, ".sin()"))
    assert [call.phase for call in named(r, "aten::sin")] == ["forward", "recompute"]
    assert places(named(r, "aten::sin")) == [sine, sine]
    assert places(named(r, "SinBackward0", phase="backward")) == [sine]


@needs_redispatch
def test_a_recomputed_function_keeps_its_own_module_and_line():
    class Outer(Block):
        def inner(self, x):
            hidden = x.cos()
            return self.second(hidden)

        def forward(self, x):
            return checkpoint(self.inner, x, use_reentrant=False)

    model = nn.Sequential(Outer())
    with gradcost.record(model) as r:
        model(torch.randn(4, 8, requires_grad=True)).sum().backward()
    assert places(named(r, "aten::cos", phase="recompute")) == [("0", line_of(Outer, ".cos()"))]


@needs_redispatch
def test_a_custom_function_has_the_lines_of_its_forward_and_its_backward():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.square()

        @staticmethod
        def backward(ctx, gradient):
            return gradient.mul(ctx.saved_tensors[0])

    with gradcost.record() as r:
        Square.apply(torch.ones(4, requires_grad=True)).sum().backward()
    assert places(named(r, "SquareBackward")) == [(None, line_of(Square, ".square()"))]
    assert places(named(r, "aten::mul", phase="backward")) == [(None, line_of(Square, ".mul("))]


def test_a_node_whose_forward_ran_before_the_recording_has_no_line():
    loss = torch.ones(4, requires_grad=True).exp().sum()
    with gradcost.record() as r:
        (loss * 2).backward()
    assert places(named(r, "ExpBackward0")) == [(None, None)]


def test_backward_on_autograds_own_threads_is_merged_into_the_tree():
    """Past 60 nested backward passes autograd changes thread, as it always does on CUDA."""

    weight = torch.ones(1, requires_grad=True)

    def nest(x, depth):
        if depth == 0:
            return x.sin() + weight
        return checkpoint(nest, x, depth - 1, use_reentrant=True, preserve_rng_state=False)

    with gradcost.record() as r, gradcost.scope("step"):
        nest(torch.ones(1000, requires_grad=True), 65).sum().backward()
    (node,) = named(r, "SinBackward0")
    assert short(node.source) == line_of(nest, ".sin()")
    assert (node.depth, node.used_bytes) == (66, 2 * 4000)
    assert [call.depth for call in named(r, "AccumulateGrad")] == [66, *range(66, 0, -1)]
    assert [call.name for call in r.calls if call.depth == 0] == ["step"]


def test_the_optimizer_is_a_phase_and_record_function_is_a_scope():
    model = nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    with gradcost.record(model) as r:
        with torch.profiler.record_function("theirs"):
            loss = model(torch.ones(4, 8)).sum()
        loss.backward()
        optimizer.step()
    assert named(r, "Linear")[0].parent is named(r, "theirs", kind="scope")[0]
    assert {call.phase for call in named(r, "aten::add_")} == {"optimizer"}


def test_without_a_model_modules_are_named_from_the_outermost_one():
    model = Block()
    with gradcost.record() as r:
        model(torch.ones(4, 8))
    modules = [call.module for call in r.calls if call.kind == "module"]
    assert modules == ["Block", "Block.first", "Block.second"]


def test_a_scope_decorates_a_function_and_is_harmless_outside_a_recording():
    @gradcost.scope("mine")
    def make():
        return allocate(64)

    assert len(make()) == 64
    with gradcost.record() as r:
        make(), make()
    assert [(f.calls, f.used_bytes) for f in r.functions if f.name == "mine"] == [(2, 128)]


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_every_node_of_a_llama_has_the_line_that_anomaly_mode_gives_it():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 9}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **sizes))
    tokens = torch.ones(2, 5, dtype=torch.int64)
    with torch.autograd.detect_anomaly():
        nodes = [model(tokens, labels=tokens).loss.grad_fn]
    for node in nodes:
        nodes += {n for n, _ in node.next_functions if n is not None and n not in nodes}
    expected = Counter()
    for node in nodes:
        if not node.name().endswith("AccumulateGrad"):
            stack = "".join(node.metadata["traceback_"])
            file, line = re.findall(r'File ".*/(transformers/.*)", line (\d+)', stack)[-1]
            expected[node.name(), f"{file}:{line}"] += 1
    with gradcost.record(model) as r:
        model(tokens, labels=tokens).loss.backward()
    ours = [c for c in r.calls if c.kind == "autograd" and c.name != "AccumulateGrad"]
    assert Counter((call.name, call.source) for call in ours) == expected
    assert expected.total() > 100
