"""The CUDA path, held against the allocator's counters and CUDA events.

Nothing here imports pytest, so that `scripts/test-gpu` runs it with torch and pydantic alone.
"""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradcost
from benchmarks.yardstick import cuda_step_peak_bytes as counted_peak
from gradcost.engine.models.workload import Workload
from gradcost.engine.models.zoo import FACTORIES
from tests.support.measuring import line_of, profile_of, short
from tests.support.specs import factory


class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x):
        hidden = self.linear(x)
        return hidden.sin()


def test_scopes_count_whole_blocks():
    with gradcost.record(device="cuda") as r, gradcost.scope("outer"):
        kept = [torch.empty(1, device="cuda")]
        with gradcost.scope("inner"):
            kept.append(torch.empty(1, device="cuda"))
    scopes = [(call.depth, call.used_bytes) for call in r.calls if call.kind == "scope"]
    assert (scopes, r.total_used_bytes) == ([(0, 1024), (1, 512)], 1024)


def test_acquired_bytes_are_the_growth_of_the_pool():
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    with gradcost.record(device="cuda") as r:
        for _ in range(2):
            torch.empty(2**28, dtype=torch.uint8, device="cuda")
    assert r.total_acquired_bytes == torch.cuda.memory_reserved() - before == 2**28
    assert r.total_used_bytes == 2**29


def test_the_step_peak_is_the_allocators_own():
    for name in ("gpt", "resnet56", "unet"):
        workload = Workload(**FACTORIES[name]()).placed(torch.device("cuda"), None)

        def step(workload=workload):
            workload.loss_of(workload.forward()).backward()
            workload.model.zero_grad()

        step(), step()
        recording = gradcost.record(workload.model)

        def recorded(recording=recording, step=step):
            with recording:
                step()

        bare, counted = counted_peak(step), counted_peak(recorded)
        assert recording.step_peak_bytes == counted == bare, (name, bare, counted)


def test_backward_on_the_devices_thread_has_its_module_line_and_place():
    model, x = nn.Sequential(Net(8)).cuda(), torch.ones(4, 8, device="cuda", requires_grad=True)
    with gradcost.record(model) as r, gradcost.scope("step"):
        checkpoint(model, x, use_reentrant=False).sum().backward()
    (node,) = [call for call in r.calls if call.name == "SinBackward0"]
    assert (node.module, short(node.source), node.depth) == ("0", line_of(Net, ".sin()"), 1)
    assert [call.phase for call in r.calls if call.name == "Net"] == ["forward", "recompute"]
    assert [call.name for call in r.calls if call.depth == 0] == ["step"]
    assert sum(call.name == "AccumulateGrad" for call in r.calls) == 3


def test_a_functions_time_is_its_kernels_time_and_not_its_launchs():
    model, x = Net(8192).cuda(), torch.ones(8192, 8192, device="cuda")
    model(x)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with gradcost.record(model) as r:
        start.record()
        model(x)
        end.record()
    (linear,) = [call for call in r.calls if call.name == "Linear"]
    assert linear.seconds > (linear.end_ns - linear.start_ns) / 1e9
    assert 0 < linear.seconds < r.total_seconds <= start.elapsed_time(end) / 1000 * 1.01
    assert r.notes == []


def test_a_job_has_three_peaks_and_no_leak_from_workspaces():
    for precision in ("fp32", "bf16", "amp-bf16", "amp-fp16"):
        model = {"kind": "zoo", "name": "gpt"}
        profile = profile_of(
            model, device="cuda", optimizer="adamw", precision=precision, accumulate=2
        )
        memory = profile.memory
        assert memory.requested_peak_bytes <= memory.peak_bytes <= memory.reserved_peak_bytes
        assert sum(memory.at_peak.values()) == memory.peak_bytes
        # A note would say that the events and the allocator's counter disagree.
        assert (memory.leak_bytes_per_step, profile.notes) == (0, [])
        assert profile.environment.optimizer_implementation == "foreach"
        assert sum(f.name.startswith("Optimizer.step") for f in profile.functions) == 1


def test_a_leaked_number_is_one_block_a_step():
    memory = profile_of(factory("leaks_a_number"), device="cuda").memory
    assert memory.leak_bytes_per_step == 512
    assert short(memory.leak_sites[0].source).startswith("factories.py:")
