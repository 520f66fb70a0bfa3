"""Keep some of a forward pass's values, and recompute the rest. See docs/checkpointing.md."""

from gradcost.engine.techniques.checkpoint.plan import CheckpointPlan
from gradcost.engine.techniques.checkpoint.planning import plan_checkpoints

__all__ = ["CheckpointPlan", "plan_checkpoints"]
