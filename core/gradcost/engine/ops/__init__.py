"""torch's ops as the dispatcher sees them: their shapes, their FLOPs and their cost."""
