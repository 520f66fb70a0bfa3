"""Refuse a matrix that would not fit, before it is allocated."""

import torch

from gradcost.engine.out_of_memory import free_bytes
from gradcost.errors import CurvatureError
from gradcost.units import format_bytes

# Asking the system takes as long as a small model's whole pass.
_ALWAYS_FITS_BYTES = 2**24
# The rest is for temporaries of bounded size, and for gaps.
_USABLE = 0.9


def require_memory(needed_bytes: int, device: torch.device, what: str, way_out: str) -> None:
    if needed_bytes <= _ALWAYS_FITS_BYTES:
        return
    if needed_bytes > (usable_bytes := _USABLE * free_bytes(device)):
        raise CurvatureError(
            f"{what} That takes {format_bytes(needed_bytes)} in all, but only "
            f"{format_bytes(max(0, int(usable_bytes)))} are free. {way_out}"
        )


def matrix_words(size: int, dtype: torch.dtype) -> str:
    return f"a matrix of {size:,} × {size:,} ({format_bytes(size**2 * dtype.itemsize)})"
