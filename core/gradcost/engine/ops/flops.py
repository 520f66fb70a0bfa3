"""The floating-point operations of an op, as torch counts them: those of products alone."""

from typing import Any

import torch
from torch.utils.flop_counter import flop_registry, sdpa_backward_flop_count, sdpa_flop_count

from gradcost.engine.ops.costs import PRODUCTS
from gradcost.engine.ops.forms import leaves

_CPU_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"


def flops_of(op: Any, args: list[Any], kwargs: dict[str, Any], result: Any) -> int:
    family = op.overloadpacket.__name__
    if formula := flop_registry.get(op.overloadpacket):
        return int(formula(*args, **kwargs, out_val=result))
    if family.startswith(_CPU_ATTENTION):
        is_forward = family == _CPU_ATTENTION
        shapes = [tensor.shape for tensor in args[: 3 if is_forward else 4]]
        # With grouped queries, the keys and values count once for each of the query's heads.
        shapes = [(shape[0], shapes[0][1], *shape[2:]) for shape in shapes]
        return int((sdpa_flop_count if is_forward else sdpa_backward_flop_count)(*shapes))
    if family == "_grouped_mm":
        left, right = args[:2]
        groups = len(left) if left.dim() == right.dim() == 3 else 1
        return int(2 * groups * left.shape[-2] * left.shape[-1] * right.shape[-1])
    if family in ("_native_multi_head_attention", "_transformer_encoder_layer_fwd"):
        signal, *others = leaves(args, torch.Tensor)
        samples, positions, width = signal.shape
        weights = [t for t in others if t.dim() == 2 and t.is_floating_point()]
        count = 2 if family == "_native_multi_head_attention" else 4
        per_position = sum(weight.numel() for weight in weights[:count]) + 2 * positions * width
        return int(2 * samples * positions * per_position)
    tensors = list(leaves(args, torch.Tensor))
    if family == "mkldnn_rnn_layer_backward":
        return 2 * PRODUCTS["mkldnn_rnn_layer"](tensors, tensors[0])
    if family == "mkldnn_rnn_layer":
        return PRODUCTS[family](tensors, tensors[0])
    return PRODUCTS[family](tensors, result) if family in ("mv", "addmv", "addbmm") else 0
