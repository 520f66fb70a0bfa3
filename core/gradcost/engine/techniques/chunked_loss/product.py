"""The matrix product that a head was asked for and has not computed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gradcost.engine.ops.private import version_of
from gradcost.engine.techniques.chunked_loss import private
from gradcost.errors import ChunkedLossError

_STALE = (
    "chunked_loss delayed computing these logits, and the head's input or weights have changed "
    "since, so they can no longer be computed. Use the logits before the change, or run this "
    "forward pass outside chunked_loss."
)


class Product:
    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        chunk_rows: int,
        tell: Callable[[str | None], None],
    ) -> None:
        """`tell` hears of each loss that is chunked, with None, and of what needs real logits."""
        kind = hidden.device.type
        casts = torch.is_autocast_enabled(kind) and weight.dtype != torch.float64
        self.dtype = torch.get_autocast_dtype(kind) if casts else weight.dtype
        self.chunk_rows, self.tell = chunk_rows, tell
        # With their history.
        self.given: tuple[Any, Any, Any] = hidden, weight, bias
        # The logits' node in autograd's graph.
        self.node: object = None
        # Whether somebody waits for the gradient of the logits themselves.
        self.is_hooked = False
        self._versions = self._versions_now()
        self._copies: list[Any] | None = None
        self._logits: Tensor | None = None

    def operands(self) -> list[Any] | None:
        """Those from which the logits can still be computed."""
        if self._versions == self._versions_now() and not (
            self._copies or self._logits is not None
        ):
            return [*self.given]
        return self._copies if self._versions[0] == self._versions_now()[0] else None

    def computed(self) -> Tensor:
        if self._logits is not None:
            return self._logits.clone()
        if (operands := self.operands()) is None:
            raise ChunkedLossError(_STALE)
        with torch.no_grad(), private.without_autocast():
            return functional.linear(*(t.to(self.dtype) for t in operands if t is not None))

    def outlive_update(self) -> None:
        """A loop may read its logits after the optimizer's step, which changes the weights.

        So they are kept, or a copy of the weights is, whichever is smaller.
        """
        hidden, *weights = self.given
        trains = any(tensor is not None and tensor.requires_grad for tensor in weights)
        if not trains or self._copies or self.operands() is None:
            return
        if hidden.numel() // hidden.shape[-1] < hidden.shape[-1]:
            self._logits = self.computed()
        else:
            self._copies = [hidden, *(t if t is None else t.detach().clone() for t in weights)]

    def _versions_now(self) -> list[tuple[int, int]]:
        """FSDP frees a weight that it has gathered by shrinking its storage."""
        tensors = (tensor for tensor in self.given if tensor is not None)
        return [(version_of(tensor), tensor.untyped_storage().nbytes()) for tensor in tensors]
