"""What data parallelism needs of torch's private parts. Check each release."""

from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from gradcost.engine.ops.private import without_handler
from gradcost.engine.ops.torch_names import imports_checked, require


def shapes_left_to_dtensor() -> AbstractContextManager[object]:
    """DTensor finds an op's shapes by running it on fake tensors, which no estimate may see."""
    with imports_checked():
        from torch.distributed.tensor._sharding_prop import ShardingPropagator

    require(
        "torch.distributed.tensor._sharding_prop.ShardingPropagator",
        "_propagate_tensor_meta_non_cached",
    )
    name = "_propagate_tensor_meta_non_cached"
    propagate = getattr(ShardingPropagator, name)

    def unhandled(*args: Any) -> Any:
        with without_handler():
            return propagate(*args)

    return patch.object(ShardingPropagator, name, unhandled)
