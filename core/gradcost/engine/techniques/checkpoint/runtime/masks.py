"""Hold a dropped dropout mask as bits.

On a CPU a mask is a tensor of floats, and drawing it takes as long as a large matrix product. Its
bits take a thirty-second of the memory, and give it back ten times as fast. A GPU draws quickly.
"""

import torch
from torch import Tensor

from gradcost.engine.techniques.checkpoint.runtime.ops import Arguments, Op

# A smaller mask is drawn as fast as it is packed.
_LEAST_ELEMENTS = 2**14


def packed_bytes(op: Op, args: Arguments) -> int:
    """Of the bits of the op's result, or zero if it is no mask that is worth packing."""
    if op.name != "aten::bernoulli_.float":
        return 0
    mask: Tensor = args[0]
    count = mask.numel()
    is_whole = mask.nbytes == mask.untyped_storage().nbytes()
    is_float = mask.is_cpu and mask.dtype in (torch.float32, torch.float64)
    return (
        count // 8 if is_whole and is_float and count % 8 == 0 and count >= _LEAST_ELEMENTS else 0
    )


def pack(mask: Tensor) -> Tensor:
    weights = torch.tensor([2**bit for bit in range(8)], dtype=mask.dtype, device="cpu")
    return torch.mv(_rows(mask), weights).to(torch.uint8)


def unpack(bits: Tensor, mask: Tensor) -> Tensor:
    numbers = torch.arange(256, dtype=torch.uint8, device="cpu")
    table = (numbers[:, None] >> numbers[:8] & 1).to(mask.dtype)
    torch.index_select(table, 0, bits.int(), out=_rows(mask))
    return mask


def _rows(mask: Tensor) -> Tensor:
    """Its storage, eight elements to a row."""
    return mask.detach().as_strided((mask.numel() // 8, 8), (8, 1), 0)
