"""Stand in for the collectives of a fake process group, and count what they would send.

That group would really copy its tensors, and so touch the memory of a whole model.
"""

from typing import Any

import torch
from torch import Tensor, distributed

from gradcost.engine.estimate.values import Values
from gradcost.engine.ops import private
from gradcost.engine.ops.estimating import State
from gradcost.engine.ops.forms import leaves
from gradcost.engine.ops.gpu_work import COLLECTIVE, Kernel

# Only their ratio to the rates of ops matters: gloo on one machine, and NVLink.
_BYTES_PER_SECOND = {"cpu": 1e9, "cuda": 200e9}
_LATENCY_SECONDS = {"cpu": 300e-6, "cuda": 30e-6}


def is_faked() -> bool:
    return distributed.is_initialized() and distributed.get_backend() == "fake"


def left_out(op: Any, args: Any, state: State, values: Values) -> tuple[Any, float, Kernel]:
    """The op's result, the seconds that it costs, and what it would have sent."""
    name, kernel = op.overloadpacket.__name__, _kernel_of(op, args)
    sent_bytes = kernel.moved_bytes
    state.sent_bytes += sent_bytes
    if "gather" in name or "scatter" in name:
        for tensor in leaves(args[0], Tensor):
            values.lose(tensor)
        if state.target == "cpu":  # gloo works on a copy of the whole.
            torch.empty(_largest(args), dtype=torch.uint8, device="cpu")
    seconds = _LATENCY_SECONDS[state.target] + sent_bytes / _BYTES_PER_SECOND[state.target]
    work = private.finished_work()
    return (work if len(private.schema_of(op).returns) == 1 else (args[0], work)), seconds, kernel


def _kernel_of(op: Any, args: Any) -> Kernel:
    name, ranks = op.overloadpacket.__name__.strip("_"), distributed.get_world_size()
    tensors = [*leaves(args, Tensor)]
    whole_bytes = sum(t.nbytes for t in tensors) if "allreduce" in name else _largest(args)
    # Around a ring, every part but a rank's own passes through it. An all-reduce goes round twice.
    rounds = 0 if name == "barrier" else 2 if "allreduce" in name else 1
    return Kernel(COLLECTIVE + name, rounds * whole_bytes * (ranks - 1) // ranks, sizes=(ranks,))


def _largest(args: Any) -> int:
    return max(sum(tensor.nbytes for tensor in leaves(given, Tensor)) for given in args)
