"""Estimate what an op costs, from its shapes.

Timing each op would be closer, but then noise would choose the plan, and a step's bytes would
differ from run to run. Only the ratios between ops matter.
"""

from typing import NamedTuple

from torch import Tensor


class Rates(NamedTuple):
    call_seconds: float
    flops_per_second: float
    bytes_per_second: float
    # Beyond moving it, for each element of the largest tensor.
    random_seconds: float
    intricate_seconds: float


# Measured on one core of a server CPU, and on an H100.
_RATES = {
    "cpu": Rates(50e-6, 75e9, 25e9, 8e-9, 2.5e-9),
    "cuda": Rates(20e-6, 50e12, 2e12, 1e-12, 1e-12),
}
# Tensor cores, for products of 16-bit numbers.
_HALF_SPEEDUPS = {"cpu": 1, "cuda": 10}

# They read no more of their source than they give.
GATHERS = ("embedding", "index", "index_select", "gather")
_INTRICATE = (
    "tanh", "exp", "log", "erf", "sin", "cos", "gelu", "silu", "mish", "elu", "sigmoid", "softplus",
    "softmax", "batch_norm", "group_norm", "pool", "upsample", "sort", "topk", "grid_sampler",
    "fft",
)  # fmt: skip


def seconds_of(
    family: str,
    is_random: bool,
    flops: int,
    inputs: list[Tensor],
    outputs: list[Tensor],
    device_type: str,
) -> float:
    tensors = inputs + outputs
    if family in GATHERS:
        tensors = outputs * 2
    return cost_of(
        family,
        is_random,
        moved_bytes=sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in tensors),
        elements=max((tensor.numel() for tensor in tensors), default=0),
        flops=flops,
        is_half=bool(outputs) and outputs[0].element_size() <= 2,
        device_type=device_type,
    )


def cost_of(
    family: str,
    is_random: bool,
    *,
    moved_bytes: int,
    elements: int,
    flops: int,
    is_half: bool,
    device_type: str,
) -> float:
    rates = _RATES[device_type]
    seconds = rates.call_seconds + moved_bytes / rates.bytes_per_second
    if flops:
        return seconds + flops / rates.flops_per_second / (
            _HALF_SPEEDUPS[device_type] if is_half else 1
        )
    if is_random:
        return seconds + elements * rates.random_seconds
    if any(word in family for word in _INTRICATE):
        return seconds + elements * rates.intricate_seconds
    return seconds
