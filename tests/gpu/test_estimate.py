"""Estimates for CUDA, against the GPU's own peaks."""

import gc
import random

import torch

from gradcost.engine.estimate.allocator import Allocator, ExpandableAllocator
from tests.support.measuring import result_of

GPT = {"kind": "zoo", "name": "gpt", "args": {"layers": 4, "width": 512, "seq_len": 512}}


def test_estimates_are_within_a_tenth_of_the_measured_peak():
    for fields in (
        {},
        {"optimizer": "adamw", "precision": "amp-bf16"},
        {"optimizer": {"kind": "adamw", "implementation": "fused"}, "precision": "bf16"},
        {"strategy": {"kind": "checkpoint", "step_budget": "50%"}},
    ):
        measured, estimated = (
            result_of(GPT, device="cuda", batch_size=32, estimate=flag, **fields).profile.memory
            for flag in (False, True)
        )
        error = estimated.peak_bytes / measured.peak_bytes - 1
        print(f"  {fields}: {error:+.2%}")
        assert abs(error) < 0.1


def test_the_replayed_allocator_reserves_what_the_real_one_does():
    compare_reserved(Allocator)


def test_the_replay_releases_its_cache_on_a_full_card_as_the_real_allocator_does():
    compare_reserved(Allocator, share=0.9)


def test_the_replay_of_expandable_segments_reserves_what_the_real_ones_do():
    torch.cuda.memory._set_allocator_settings("expandable_segments:True")
    try:
        compare_reserved(ExpandableAllocator)
        compare_reserved(ExpandableAllocator, share=0.95)
    finally:
        torch.cuda.memory._set_allocator_settings("expandable_segments:False")


def play(allocate, free=lambda _: None):
    chance, live = random.Random(0), []
    for _ in range(5000):
        if len(live) > chance.randrange(200):
            free(live.pop(chance.randrange(len(live))))
        else:
            live.append(allocate(int(2 ** chance.uniform(5, 27))))


def compare_reserved(kind, share=None):
    """Ties between equal blocks go by the driver's addresses, so the two may part a little."""
    replayed = kind()
    play(replayed.allocate, replayed.free)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before, retries = torch.cuda.memory_reserved(), torch.cuda.memory_stats()["num_alloc_retries"]
    if share:
        replayed = kind(int(share * replayed.reserved_peak_bytes))
        play(replayed.allocate, replayed.free)
        assert replayed.retries and not replayed.ran_out
        total_bytes = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction((before + replayed.capacity_bytes) / total_bytes)
    try:
        # A stream of its own has an empty cache.
        with torch.cuda.stream(torch.cuda.Stream()):
            play(lambda size: torch.empty(size, dtype=torch.uint8, device="cuda"))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    retries = torch.cuda.memory_stats()["num_alloc_retries"] - retries
    error = replayed.reserved_bytes / (torch.cuda.memory_reserved() - before) - 1
    print(f"  reserved: {error:+.2%}, retries: {replayed.retries} against {retries}")
    assert abs(error) < 0.05
    assert abs(replayed.retries - retries) <= 0.25 * retries
