"""The forms in which a curvature block is kept, and how each is solved."""
