"""Find what grows from step to step, where it was allocated, and what holds it."""
