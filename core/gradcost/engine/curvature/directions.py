"""Solve each block's damped system for the direction of a Newton step."""

import random
from math import inf, isfinite

from torch import Tensor

from gradcost.engine.curvature.backprop import Passes
from gradcost.engine.curvature.blocks.solvers import Limits
from gradcost.engine.curvature.blocks.span import Product
from gradcost.engine.curvature.pace import NotFiniteError, is_dry_run, paced
from gradcost.engine.measure.recorder import span_for_module
from gradcost.errors import CurvatureError


def require_finite_loss(passes: Passes) -> float:
    if not isfinite(loss := float(passes.loss)):
        raise CurvatureError(
            f"The loss is {loss}, so no Newton step was taken. Check the batch. If earlier steps "
            "diverged, use a lower lr or a higher alpha."
        )
    return loss


def directions_of(passes: Passes, damping: float, limits: Limits) -> dict[str, Tensor | Product]:
    """(B + damping · I)⁻¹ g, or g for an infinite damping. Each gradient is let go of."""
    # Spans come first, because a layer's inputs may be a parameter themselves.
    names = [*passes.spans, *passes.gradients]
    if is_dry_run():
        # The first blocks are the dearest, so they are no fair sample.
        random.Random(0).shuffle(names)
    return {
        name: _direction(name, passes, damping, limits)
        for name in paced(names, len(names), "blocks to solve")
    }


def _direction(name: str, passes: Passes, damping: float, limits: Limits) -> Tensor | Product:
    block = passes.blocks[name]
    direction: Tensor | Product
    with span_for_module(f"solve {block.form}", name.rpartition(".")[0], "optimizer"):
        if name in passes.spans:
            direction = passes.spans.pop(name).descent(block.groups, damping, limits)
        else:
            direction = passes.gradients.pop(name).to_dense().to(block.subject.dtype)
            if damping < inf and direction.numel():
                direction = block.descent(direction, damping, limits)
        parts = direction if isinstance(direction, Product) else [direction]
        if not all(isfinite(part.sum()) for part in parts):
            raise NotFiniteError(
                f"The Newton step for {name} is not finite, so no parameter was changed. Check "
                "its gradient, or use a higher alpha."
            )
    return direction
