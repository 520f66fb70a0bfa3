"""Keep some of a forward pass's values, and recompute the rest. See docs/checkpointing.md."""

from gradcost.engine.techniques.checkpoint.auto import AutoCheckpoint, auto_checkpoint
from gradcost.engine.techniques.checkpoint.plan import CheckpointPlan
from gradcost.engine.techniques.checkpoint.planning import plan_checkpoints

__all__ = ["AutoCheckpoint", "CheckpointPlan", "auto_checkpoint", "plan_checkpoints"]
