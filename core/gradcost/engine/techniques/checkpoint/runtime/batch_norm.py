"""Repeat a training BatchNorm from the statistics that it found the first time.

Finding them is most of its time on a CPU. The kernel ends with `x * alpha + beta`, where alpha is
`invstd * weight`, in training and in inference alike. So inference, with that product for a weight
and a variance of one, gives the same bits. That is tried before it is relied on.
"""

from functools import cache

import torch
from torch import Tensor

from gradcost.engine.techniques.checkpoint.runtime import private
from gradcost.engine.techniques.checkpoint.runtime.ops import Arguments, Op


def has_shortcut(op: Op, args: Arguments) -> bool:
    if op.name != "aten::native_batch_norm" or not args[5]:
        return False
    signal = args[0]
    if not (signal.is_cpu and signal.dtype in (torch.float32, torch.float64)):
        return False
    # The kernel has another formula for any other layout.
    channels_last = not signal.is_contiguous()
    if channels_last and not signal.is_contiguous(memory_format=torch.channels_last):
        return False
    for vector in args[1:5]:
        if vector is not None and not vector.is_contiguous():
            return False
    return _gives_the_same_bits(signal.dtype, channels_last)


def normalise(
    mean: Tensor, invstd: Tensor, signal: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    alpha = invstd if weight is None else invstd * weight
    ones = torch.ones_like(invstd)
    return torch.native_batch_norm(signal, alpha, bias, mean, ones, False, 0.0, 0.0)[0]


@cache
def _gives_the_same_bits(dtype: torch.dtype, channels_last: bool) -> bool:
    with private.without_modes(), private.below_autograd():
        generator = torch.Generator().manual_seed(0)
        signal, (weight, bias) = (
            torch.randn(shape, dtype=dtype, device="cpu", generator=generator)
            for shape in ((2, 67, 3, 7), (2, 67))
        )
        if channels_last:
            signal = signal.contiguous(memory_format=torch.channels_last)
        first, *found = torch.native_batch_norm(signal, weight, bias, None, None, True, 0.1, 1e-5)
        return torch.equal(first, normalise(found[0], found[1], signal, weight, bias))
