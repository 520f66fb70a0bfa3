"""A cross-entropy that never holds the logits whole. See `docs/reference/chunked-loss.md`."""

from gradcost.engine.techniques.chunked_loss.block import ChunkedLoss, chunked_loss

__all__ = ["ChunkedLoss", "chunked_loss"]
