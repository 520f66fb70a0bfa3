"""Run a forward pass under a plan: drop what it says, and recompute it when backward asks."""
