"""Keep some values of forward, and recompute the rest: docs/reference/gradient-checkpointing.md."""

from gradcost.engine.techniques.checkpoint.auto import AutoCheckpoint, auto_checkpoint
from gradcost.engine.techniques.checkpoint.plan import CheckpointPlan
from gradcost.engine.techniques.checkpoint.planning import plan_checkpoints

__all__ = ["AutoCheckpoint", "CheckpointPlan", "auto_checkpoint", "plan_checkpoints"]
