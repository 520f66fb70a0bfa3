"""`gradcost.auto_checkpoint`: plan and follow inside a training loop that is someone else's."""

from gradcost.engine.techniques.checkpoint.auto.block import AutoCheckpoint, auto_checkpoint

__all__ = ["AutoCheckpoint", "auto_checkpoint"]
