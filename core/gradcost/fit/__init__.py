"""Find the fastest way to run a step within a budget. `docs/reference/fit.md` has the method."""

from gradcost.fit.solve import solve

__all__ = ["solve"]
