"""The private names of torch that deferred logits need. Check each release."""

from typing import Any

import torch

from gradcost.engine.ops.torch_names import require

require(
    "torch._C",
    "DisableTorchFunctionSubclass _DisableAutocast _DisableTorchDispatch _FunctionBase",
)
require("torch._C._autograd", "_top_saved_tensors_default_hooks")

_C: Any = torch._C

without_subclass_functions = _C.DisableTorchFunctionSubclass
without_dispatch = _C._DisableTorchDispatch
without_autocast = _C._DisableAutocast


def is_custom(node: object) -> bool:
    """Whether a node of the backward pass is that of a `torch.autograd.Function`."""
    return isinstance(node, _C._FunctionBase)


def is_in_checkpoint() -> bool:
    """Under `torch.utils.checkpoint` without reentrance, in its first pass or its second."""
    hooks = _C._autograd._top_saved_tensors_default_hooks(False)
    return bool(hooks) and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"
