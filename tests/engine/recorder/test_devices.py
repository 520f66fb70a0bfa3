"""What an asynchronous device needs of the analysis, on real CPU events with made-up kernels."""

from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradcost
from benchmarks import yardstick
from gradcost.engine.measure.recorder import Recording, private
from gradcost.engine.measure.recorder.devices import Cpu
from gradcost.engine.measure.recorder.owners import Owners
from tests.support.versions import needs_redispatch


class Asynchronous(Cpu):
    """Each `mm` launches a kernel of 3 ms, and each `as_strided`, which has no row, one of 1 µs."""

    def kernel_ns(self, profiler):
        costs = {"aten::mm": 3_000_000, "aten::as_strided": 1000}
        events = private.flat_events(profiler)
        self.launched = {e.correlation_id(): costs[e.name()] for e in events if e.name() in costs}
        return Counter(self.launched)


def record(device):
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Tanh())
    with Recording(Owners(model), device) as r:
        model(torch.ones(2, 4)).sum().backward()
    return r


def test_a_functions_time_is_the_time_of_its_kernels():
    device = Asynchronous()
    r = record(device)
    seconds = {function.name: function.seconds for function in r.functions}
    assert seconds["Linear"] == pytest.approx(0.003001)
    assert seconds["Tanh"] == 0
    assert r.total_seconds == pytest.approx(sum(device.launched.values()) / 1e9)


def test_the_tree_and_its_bytes_are_the_same_on_either_path():
    def without_time(r):
        return [f.model_dump(exclude={"seconds", "self_seconds"}) for f in r.functions]

    assert without_time(record(Asynchronous())) == without_time(record(Cpu()))


def two_slices_on_another_thread(device):
    """Past 60 nested backward passes autograd changes thread, as it always does on CUDA."""

    def nest(x, depth):
        if depth == 0:
            return (x.repeat(50).exp() * 2).sum() * x
        return checkpoint(nest, x, depth - 1, use_reentrant=True, preserve_rng_state=False)

    def step():
        for name, size in (("first", 100), ("second", 300)):
            with gradcost.scope(name):
                nest(torch.ones(size, requires_grad=True), 63).sum().backward()

    expected = yardstick.step_peak_bytes(step)
    with Recording(Owners(), device) as r:
        step()
    return r, expected


@pytest.mark.parametrize("device", [Asynchronous, pytest.param(Cpu, marks=needs_redispatch)])
def test_each_backward_pass_on_another_thread_is_booked_when_it_ran(device):
    r, expected = two_slices_on_another_thread(device())
    order = [call for call in r.calls if call.name in ("first", "second", "ExpBackward0")]
    assert [call.name for call in order] == ["first", "ExpBackward0", "second", "ExpBackward0"]
    assert [call.used_bytes for call in order[1::2]] == [4 * 50 * 100, 4 * 50 * 300]
    assert all(call.source for call in order)
    assert r.step_peak_bytes == expected


def test_kernels_that_no_op_launched_get_a_note():
    class Stray(Asynchronous):
        def kernel_ns(self, profiler):
            times = super().kernel_ns(profiler)
            return times + Counter({10**9: times.total()})

    assert record(Asynchronous()).notes == []
    assert record(Stray()).notes[0].startswith("50% of kernel time")
