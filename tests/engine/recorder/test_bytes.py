"""A recording's bytes are the allocator's, and recording does not change them."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradcost
from gradcost.engine.measure.recorder.peak import MAX_MOMENTS
from tests.support.measuring import line_of, short, yardstick_peak


def mlp():
    return nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 64), nn.Tanh())


def training(model, *shape):
    x = torch.randn(shape)
    return model, lambda: model(x).sum().backward()


def frozen():
    model = mlp()
    model[0].requires_grad_(False)
    return training(model, 32, 16)


def shared():
    first, second = nn.Linear(32, 32), nn.Linear(32, 32)
    second.weight = first.weight
    return training(nn.Sequential(first, nn.Tanh(), second, first), 8, 32)


def convolution():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Dropout(0.2)
    return training(nn.Sequential(*layers, nn.Conv2d(8, 8, 3)), 4, 3, 24, 24)


def lstm():
    model, x = nn.LSTM(16, 32, 2), torch.randn(20, 4, 16)
    return model, lambda: model(x)[0].sum().backward()


def checkpointed(reentrant=False):
    model, x = mlp(), torch.randn(64, 16)

    def step():
        checkpoint(model[1:], model[0](x), use_reentrant=reentrant).sum().backward()

    return model, step


def reentrant():
    return checkpointed(reentrant=True)


def autocast():
    model, x = mlp(), torch.randn(32, 16)

    def step():
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(x).sum()
        loss.backward()

    return model, step


def double_backward():
    model, x = mlp(), torch.randn(32, 16, requires_grad=True)

    def step():
        (gradient,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        gradient.square().sum().backward(inputs=list(model.parameters()))

    return model, step


def accumulating():
    model, step = training(mlp(), 32, 16)
    return model, lambda: (step(), step())


def sparse():
    model, tokens = nn.Embedding(100, 16, sparse=True), torch.arange(20)
    return model, lambda: model(tokens).sum().backward()


def transformer():
    return training(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 4, 12, 16)


def fused_inference():
    class Own(nn.TransformerEncoderLayer):
        pass

    model, x = Own(16, 2, 32, batch_first=True).eval(), torch.randn(4, 64, 16)
    return model, torch.no_grad()(lambda: model(x))


def compiled():
    model = mlp()
    fast, x = torch.compile(model, backend="aot_eager"), torch.randn(32, 16)
    return model, lambda: fast(x).sum().backward()


def functional_gradients():
    model, x = mlp(), torch.randn(8, 16)
    return model, lambda: torch.vmap(torch.func.grad(lambda row: model(row).sum()))(x)


def default_device():
    model, step = training(mlp(), 32, 16)

    def inside():
        with torch.device("cpu"):
            step()

    return model, inside


def fresh_optimizers():
    model, step = training(mlp(), 32, 16)

    def steps():
        for _ in range(3):
            step()
            torch.optim.Adam(model.parameters()).step()

    return model, steps


CASES = [
    fresh_optimizers,
    frozen, shared, convolution, lstm, checkpointed, reentrant, autocast, double_backward,
    accumulating, sparse, transformer, fused_inference, compiled, functional_gradients,
    default_device,
]  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_the_step_peak_equals_the_yardstick(case):
    model, step = case()
    expected = yardstick_peak(model, step)
    with gradcost.record(model) as r:
        step()
    assert r.step_peak_bytes == expected
    assert sum(r.at_peak.values()) == sum(site.bytes for site in r.at_peak_sites) == expected
    assert sum(function.self_at_peak_bytes for function in r.functions) == expected
    assert r.notes == []


LAYERS = [
    lambda: nn.Linear(12, 12), nn.Tanh, nn.GELU, nn.Dropout, lambda: nn.LayerNorm(12),
    lambda: nn.BatchNorm1d(12), lambda: nn.Linear(12, 12).requires_grad_(False),
]  # fmt: skip


@given(st.lists(st.sampled_from(LAYERS), max_size=8), st.integers(2, 40))
def test_the_step_peak_of_any_stack_equals_the_yardstick(layers, batch_size):
    stack = nn.Sequential(nn.Linear(12, 12), *(layer() for layer in layers))
    model, step = training(stack, batch_size, 12)
    with gradcost.record(model) as r:
        step()
    assert r.step_peak_bytes == yardstick_peak(model, step)


def test_a_recording_keeps_no_module_alive():
    def step():
        for _ in range(3):
            nn.Linear(64, 64)(torch.ones(1, 64)).sum().backward()

    with gradcost.record() as r:
        step()
    assert r.step_peak_bytes == yardstick_peak(nn.Identity(), step)


def test_recording_leaves_gradients_unchanged():
    model, step = convolution()
    torch.manual_seed(0)
    step()
    expected = [parameter.grad for parameter in model.parameters()]
    model.zero_grad()
    torch.manual_seed(0)
    with gradcost.record(model):
        step()
    actual = [parameter.grad for parameter in model.parameters()]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_the_peak_of_a_chain_is_its_activations_one_gradient_and_two_scalars():
    def chain(a):
        for _ in range(5):
            a = a.tanh()
        return a.sum()

    with gradcost.record() as r:
        chain(torch.ones(1000, requires_grad=True)).backward()
    sites = {(site.category, site.function): site for site in r.at_peak_sites}
    assert r.step_peak_bytes == (1 + 5 + 1) * 4000 + 2 * 4
    assert sites["activations", "aten::tanh"].bytes == 5 * 4000
    assert sites["temporary", "aten::tanh_backward"].bytes == 4000
    assert short(sites["temporary", "aten::tanh_backward"].source) == line_of(chain, ".tanh()")


def test_gradients_and_optimizer_state_are_known_even_if_dropped_before_the_end():
    model = nn.Linear(100, 100, bias=False)
    optimizer, x = torch.optim.Adam(model.parameters(), fused=True), torch.ones(1, 100)
    with gradcost.record(model) as r:
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert r.at_peak["gradients"] == 40_000
    assert r.at_peak["optimizer"] == 2 * 40_000 + 4


def test_what_an_op_frees_before_it_returns_is_temporary():
    x = torch.ones(1000)
    with gradcost.record() as r:
        x.logsumexp(0)
    assert r.at_peak["temporary"] >= 4000
    assert r.at_peak["activations"] == 4


def test_freeing_an_older_tensor_does_not_lower_the_peak():
    with gradcost.record():
        older = [torch.ones(1000)]
    with gradcost.record() as r:
        older.clear()
        torch.empty(10)
    assert r.step_peak_bytes == 40


@pytest.mark.parametrize("spike_at", [0, 1234, 2999])
def test_the_timeline_is_bounded_and_contains_the_peak(spike_at):
    with gradcost.record() as r:
        for index in range(3000):
            torch.empty(9999 if index == spike_at else 1 + index % 7, dtype=torch.uint8)
    assert 100 < len(r.timeline) <= MAX_MOMENTS
    top = max(r.timeline, key=lambda moment: moment.live_bytes)
    assert (top.live_bytes, top.by_category) == (9999, r.at_peak)
    assert r.timeline[0].live_bytes == r.timeline[-1].live_bytes == 0
    times = [moment.seconds for moment in r.timeline]
    assert times == sorted(times)
