"""A watched loop on CUDA, held against the allocator's counters."""

import torch
from torch import nn

import gradcost


def train(steps, kept=None, request_bytes=0):
    model = nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 128)).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(steps):
        optimizer.zero_grad()
        output = model(torch.randn(256, 512, device="cuda"))
        torch.empty(request_bytes * (step == 2), dtype=torch.uint8, device="cuda")
        output.sum().backward()
        optimizer.step()
        if kept is not None:
            kept(output.detach())


def test_a_watch_finds_the_gpu_and_has_the_allocators_peak():
    train(2)
    torch.cuda.reset_peak_memory_stats()
    train(4)
    counted = torch.cuda.max_memory_allocated()
    with gradcost.watch(10) as w:
        train(10)
    assert (w.profile.environment.device, w.profile.memory.peak_bytes) == ("cuda", counted)
    assert (w.profile.memory.leak_bytes_per_step, w.profile.notes) == (0, [])


def test_outputs_that_are_kept_leak_on_the_gpu_or_on_the_host():
    outputs = []
    with gradcost.watch(10) as w:
        train(10, lambda output: outputs.append(output))
    assert w.profile.memory.leak_bytes_per_step == 256 * 128 * 4
    outputs.clear()
    with gradcost.watch(10) as w:
        train(10, lambda output: outputs.append(output.cpu()))
    assert w.profile.memory.leak_bytes_per_step == 0
    assert 1 <= w.profile.memory.host_leak_bytes_per_step / (256 * 128 * 4) < 1.01


def test_a_request_that_the_gpu_refuses_is_reported():
    try:
        with gradcost.watch() as w:
            train(5, request_bytes=2**40)
    except torch.OutOfMemoryError:
        request = w.profile.memory.failed_request
        assert (request.bytes, request.step) == (2**40, 3)
    else:
        raise AssertionError("A terabyte was allocated.")
