"""The floating-point operations of an op, as torch counts them: those of products alone."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from torch import Tensor
from torch.utils.flop_counter import flop_registry, sdpa_backward_flop_count, sdpa_flop_count

from gradcost.engine.ops.forms import leaves

_ATTENTIONS = [
    f"_scaled_dot_product_{kind}"
    for kind in (
        "flash_attention_for_cpu",
        "flash_attention",
        "efficient_attention",
        "cudnn_attention",
    )
]
# The ops of a forward pass that are products.
PRODUCTS = {
    *("mm", "bmm", "mv", "addmm", "baddbmm", "addmv", "addbmm", "convolution", "_convolution"),
    *("_cudnn_rnn", "miopen_rnn", "mkldnn_rnn_layer", "gemm_4bit", *_ATTENTIONS),
}


def flops_of(op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> int:
    packet = getattr(op, "overloadpacket", op)
    if own := _FORMULAS.get(packet.__name__):
        return int(own(list(leaves(args, Tensor))))
    formula = flop_registry.get(packet)
    return int(formula(*args, **kwargs, out_val=result)) if formula else 0


def _attention(tensors: Sequence[Tensor]) -> int:
    count = sdpa_flop_count if len(tensors) == 3 else sdpa_backward_flop_count
    # With grouped queries, the keys and values count once for each of the query's heads.
    return int(count(*((len(t), tensors[0].shape[1], *t.shape[2:]) for t in tensors)))


def _matrices(tensors: list[Tensor]) -> int:
    return 2 * tensors[-2].numel() * tensors[-1].shape[-1]


def _grouped(left: Tensor, right: Tensor) -> int:
    groups = len(left) if left.dim() == right.dim() == 3 else 1
    return 2 * groups * left.shape[-2] * left.shape[-1] * right.shape[-1]


def _fused_layer(tensors: list[Tensor], matrices: int) -> int:
    (samples, positions, width), others = tensors[0].shape, tensors[1:]
    weights = [t.numel() for t in others if t.dim() == 2 and t.is_floating_point()]
    return 2 * samples * positions * (sum(weights[:matrices]) + 2 * positions * width)


def _recurrent(tensors: list[Tensor]) -> int:
    return 2 * prod(tensors[0].shape[:-1]) * sum(t.numel() for t in tensors[1:] if t.dim() == 2)


# For the products that torch has no formula for, from their tensors.
_FORMULAS: dict[str, Callable[[list[Tensor]], int]] = {
    **dict.fromkeys(_ATTENTIONS, lambda t: _attention(t[:3])),
    **dict.fromkeys((f"{name}_backward" for name in _ATTENTIONS), lambda t: _attention(t[:4])),
    **dict.fromkeys(("mv", "addmv"), lambda t: 2 * t[-2].numel()),
    "addbmm": _matrices,
    # torch has none for those in place, and its others do not take an `out_dtype`.
    **dict.fromkeys(("mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_"), _matrices),
    # bitsandbytes packs two weights into a byte.
    "gemm_4bit": lambda t: 4 * prod(t[0].shape[:-1]) * t[1].nbytes,
    "_grouped_mm": lambda t: _grouped(*t[:2]),
    "_native_multi_head_attention": lambda t: _fused_layer(t, 2),
    "_transformer_encoder_layer_fwd": lambda t: _fused_layer(t, 4),
    **dict.fromkeys(("_cudnn_rnn", "miopen_rnn"), _recurrent),
    # The matrices after the two weights are states, or stand in for missing biases.
    "mkldnn_rnn_layer": lambda t: _recurrent(t[:3]),
    "mkldnn_rnn_layer_backward": lambda t: 2 * _recurrent(t[:3]),
}
