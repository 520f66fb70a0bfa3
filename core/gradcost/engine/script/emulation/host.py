"""Give the host back the ops that an estimate replaces with what only has CUDA's shapes."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from gradcost.engine.estimate.cuda import RECURRENT_OPS
from gradcost.engine.ops import private as ops
from gradcost.engine.script.emulation import private
from gradcost.engine.script.emulation.card import EmulatedCard

_NAMES = ("scaled_dot_product_attention", "rms_norm", *RECURRENT_OPS)
_KEY = "AutogradCPU"


@contextmanager
def host_kernels_kept(card: EmulatedCard) -> Iterator[None]:
    def choose(op: Any, on_card: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        with ops.without_torch_function():
            if card.is_working:
                return on_card.call_boxed(keys, *args, **kwargs)
            return private.decomposed(op, *args, **kwargs)

    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings(action="ignore"):
            for name in _NAMES:
                op = ops.op_named(f"aten::{name}")
                kernel = partial(choose, op, torch.library.get_kernel(op, _KEY))
                library.impl(name, kernel, _KEY, with_keyset=True, allow_override=True)
        yield
    finally:
        ops.destroy(library)
