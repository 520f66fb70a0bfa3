"""A recording cleans up after itself, and refuses what it cannot measure."""

import gc
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.nn.modules import module as torch_module
from torch.optim.optimizer import _global_optimizer_pre_hooks

import gradcost


def traces_of_recording():
    return (
        len(torch_module._global_forward_pre_hooks),
        len(torch_module._global_forward_hooks),
        len(torch_module._global_forward_hooks_always_called),
        len(_global_optimizer_pre_hooks),
        torch._C._len_torch_function_stack(),
        torch.autograd._profiler_enabled(),
        gc.isenabled(),
    )


class Raising(nn.Module):
    def __init__(self, error, in_backward):
        super().__init__()
        self.error, self.in_backward = error, in_backward

    def forward(self, x):
        if not self.in_backward:
            self.fail()
        x.register_hook(self.fail)
        return x

    def fail(self, *_):
        raise self.error


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_passes_through_and_leaves_no_hook(error, in_backward):
    model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(Raising(error, in_backward)))
    before = traces_of_recording()
    with pytest.raises(error), gradcost.record(model):
        model(torch.ones(1, 2)).sum().backward()
    assert traces_of_recording() == before
    with gradcost.record() as r:
        torch.empty(4)
    assert r.total_used_bytes == 16


def test_an_exception_that_the_block_catches_closes_its_modules():
    model = nn.Sequential(Raising(ValueError, False))
    with gradcost.record(model) as r:
        with pytest.raises(ValueError):
            model(torch.ones(1))
        torch.zeros(1)
    assert [call.depth for call in r.calls if call.name == "aten::zeros"] == [0]


def test_a_recording_leaves_no_hook_and_keeps_no_activation():
    model, before = nn.Linear(2, 2), traces_of_recording()
    with gradcost.record(model) as r:
        output = weakref.ref(model(torch.ones(1, 2)))
    assert traces_of_recording() == before
    assert output() is None
    assert r.calls


def test_a_profiler_inside_a_recording_is_an_error():
    before = traces_of_recording()
    expected = pytest.raises(gradcost.RecordingError, match="profiler of its own")
    with expected, gradcost.record(), torch.profiler.profile():
        torch.ones(4)
    assert traces_of_recording() == before


def test_a_recording_inside_a_profiler_is_refused_and_spares_it():
    with torch.profiler.profile() as profiler:
        with pytest.raises(gradcost.RecordingError, match="one profiler"), gradcost.record():
            pass
        torch.ones(4)
    assert "aten::ones" in {event.name for event in profiler.events()}


def test_a_recording_inside_a_recording_is_refused_and_spares_it():
    with gradcost.record() as r:
        with pytest.raises(gradcost.RecordingError, match="scope"), gradcost.record():
            pass
        with gradcost.scope("after"):
            torch.empty(4)
    assert [(call.name, call.used_bytes) for call in r.calls[:1]] == [("after", 16)]


def test_figures_cannot_be_read_before_the_block_ends():
    with gradcost.record() as r, pytest.raises(gradcost.RecordingError, match="after"):
        _ = r.step_peak_bytes


def test_a_model_in_a_python_thread_is_said_to_be_left_out():
    model, x = nn.Linear(2, 2), torch.ones(1, 2)
    with gradcost.record(model) as r:
        thread = threading.Thread(target=model, args=[x])
        thread.start()
        thread.join()
    assert "Python threads" in r.notes[0]
    assert "Python threads" in str(r)


def test_a_device_that_cannot_be_recorded_is_refused():
    with pytest.raises(gradcost.RecordingError, match="meta"):
        gradcost.record(nn.Linear(2, 2, device="meta"))
    with pytest.raises(gradcost.RecordingError, match="cpu, meta"):
        gradcost.record(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, device="meta")))


def test_a_lazy_module_is_recorded_while_it_initialises():
    model = nn.LazyLinear(4, bias=False)
    with gradcost.record(model) as r:
        model(torch.ones(1, 100))
    assert r.at_peak["parameters"] == 1600
