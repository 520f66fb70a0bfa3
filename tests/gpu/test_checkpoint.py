"""Checkpoint plans on CUDA, held against plain autograd and the allocator's counters."""

import gc
import os
from contextlib import contextmanager
from functools import partial

import torch

from benchmarks.yardstick import cuda_step_peak_bytes as counted_peak
from gradcost.engine.models.zoo import FACTORIES
from tests.support.hard_cases import CASES, stack
from tests.support.measuring import result_of
from tests.support.random_graphs import random_graph
from tests.support.training import Trainee, arbitrary_plan, assert_trains_alike, lowest_plan

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

GPT = {"layers": 12, "width": 512, "seq_len": 512, "vocab": 4096}


@contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def test_hard_cases_are_bit_identical():
    with deterministic():
        # Putting a generator back makes cuDNN seed its own dropout anew.
        for case in (case for case in CASES if case != "lstm and dropout"):
            print(f"  {case}")
            make = partial(stack, case)
            summary = assert_trains_alike(make, lowest_plan, "cuda").summary
            assert summary.method == "ops" or case in {"gradient inside", "raw kernel", "sparse"}
            assert_trains_alike(make, partial(arbitrary_plan, make, 0), "cuda")


def test_random_graphs_are_bit_identical():
    with deterministic():
        for seed in range(10):
            make = partial(random_graph, seed)
            assert assert_trains_alike(make, lowest_plan, "cuda").summary.recomputed_ops
            assert_trains_alike(make, partial(arbitrary_plan, make, seed), "cuda")


def test_a_budget_holds_by_the_allocators_own_counter_step_after_step():
    for name, args in (("gpt", GPT), ("resnet101", {}), ("unet", {"size": 256})):
        trainee = Trainee(partial(FACTORIES[name], batch_size=16, **args), "cuda")

        def peak(plan, trainee=trainee):
            trainee.model.zero_grad()
            return counted_peak(lambda: trainee.step(plan))

        plain_bytes = [peak(None), peak(None)][1]
        plan = trainee.plan(step_budget="50%")
        summary, peaks = plan.summary, [peak(plan) for _ in range(4)]
        print(f"  {name}: {plain_bytes} {summary.plain_peak_bytes} {summary.step_budget_bytes}")
        print(f"  {summary.predicted_peak_bytes} {summary.measured_peak_bytes} {peaks}")
        assert summary.method == "ops"
        assert abs(summary.plain_peak_bytes / plain_bytes - 1) < 0.03
        assert max(peaks) <= summary.step_budget_bytes


def test_a_job_is_checked_and_within_its_budget_in_each_precision():
    for precision in ("fp32", "bf16", "amp-bf16", "amp-fp16"):
        result = result_of(
            {"kind": "zoo", "name": "gpt", "args": GPT},
            strategy={"kind": "checkpoint", "step_budget": "50%"},
            device="cuda",
            optimizer="adamw",
            precision=precision,
            batch_size=32,
            accumulate=2,
        )
        profile = result.profile
        print(f"  {precision}: {profile.check} {profile.notes}")
        assert (result.failure, profile.check.passed, profile.notes) == (None, True, [])
        assert profile.memory.step_peak_bytes <= profile.strategy["step_budget_bytes"]
        assert profile.memory.leak_bytes_per_step == 0
        again = [f for f in profile.functions if f.phase == "recompute" and f.kind == "op"]
        assert sum(f.self_seconds for f in again) > 0
        assert any((f.module or "").startswith("blocks.") and f.source for f in again)


def test_a_step_is_planned_and_run_in_a_third_of_its_plain_peak():
    gc.collect()
    trainee = Trainee(partial(FACTORIES["gpt"], batch_size=64, **GPT), "cuda")
    cap_bytes = (counted_peak(trainee.step) + torch.cuda.memory_allocated()) // 3
    trainee.model.zero_grad()
    torch.cuda.empty_cache()
    total_bytes = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(cap_bytes / total_bytes)
    try:
        trainee.step(trainee.plan(step_budget="20%"))
        try:
            trainee.step()
        except torch.OutOfMemoryError:
            return
        raise AssertionError("the plain step fits")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
