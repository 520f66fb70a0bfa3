"""Per-sample gradients, curvature diagonals and Kronecker factors, on any graph."""
