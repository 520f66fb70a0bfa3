"""Every private name of torch that curvature rests on. Check these on a new torch release."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

from gradcost.engine.ops.torch_names import require

require("torch", "_weight_norm")
require("torch._C._autograd", "_get_sequence_nr _top_saved_tensors_default_hooks")
require("torch._C._FunctionBase", "_raw_saved_tensors")
require("torch._C._functions.AccumulateGrad", "_input_metadata _sequence_nr")
require("torch.Tensor", "_backward_hooks")
require(torch.nn.Module(), "_modules")

# A backward node. Its "inputs" are the gradients of what its forward op put out.
Node = Any

CUSTOM = "a custom autograd.Function"
LEAF = "AccumulateGrad"

weight_norm = torch._weight_norm
next_sequence_number = torch._C._autograd._get_sequence_nr


def sequence_number(node: Node) -> int:
    return int(node._sequence_nr())


def kind_of(node: Node) -> str:
    """`Addmm` for AddmmBackward0. A custom function is never taken for the op of its name."""
    return _kind(node.__class__)


@cache
def _kind(node_type: type) -> str:
    if issubclass(node_type, BackwardCFunction):
        return CUSTOM
    return node_type.__name__.rstrip("0123456789").removesuffix("Backward")


def saved(node: Node, name: str) -> Any:
    """An argument or a result of the forward op, by its name in the op's schema."""
    return getattr(node, f"_saved_{name}")


def saved_input(node: Node) -> Tensor:
    """The data that a Linear, convolution or norm op read."""
    name = {"Addmm": "mat1", "Mm": "self"}.get(kind_of(node), "input")
    return saved(node, name)  # type: ignore[no-any-return]


def is_transposed(node: Node) -> bool:
    """Whether it is that of a transposed convolution."""
    return bool(getattr(node, "_saved_transposed", False))


def is_mean(loss: Node) -> bool:
    return bool(saved(loss, "reduction") == 1)


def signed_dim(dim: int, rank: int) -> int:
    """A saved axis, counted from the first. torch hands a negative one back unsigned."""
    return (dim - 2**64 if dim >= 2**63 else dim) % rank


def shape_of(edge: GradientEdge) -> torch.Size:
    return torch.Size(edge.node._input_metadata[edge.output_nr].shape)


def dtype_of(edge: GradientEdge) -> torch.dtype:
    return edge.node._input_metadata[edge.output_nr].dtype  # type: ignore[no-any-return]


def output_count(node: Node) -> int:
    return len(node._input_metadata)


def partials(node: Node, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Run one node, and none behind it. There is a result for each of its `next_functions`."""
    if not isinstance(node, BackwardCFunction):
        results = node(*gradients)
        return list(results) if isinstance(results, tuple) else [results]
    any_node: Node = node
    results = any_node.apply(*gradients)
    results = results if isinstance(results, tuple) else (results,)
    # `backward` answers for every argument, but only tensors have an edge.
    needed = (r for r, needs in zip(results, any_node.needs_input_grad, strict=False) if needs)
    return [None if behind is None else next(needed) for behind, _ in any_node.next_functions]


def is_in_checkpoint() -> bool:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def has_saved_for_itself(node: Node) -> bool:
    return kind_of(node) == CUSTOM and bool(node._raw_saved_tensors)


def has_gradient_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks)


def has_children(module: torch.nn.Module) -> bool:
    return bool(module._modules)
