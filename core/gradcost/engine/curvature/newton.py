"""Train with a damped Newton step for each block."""

from math import isfinite
from typing import Any

from torch import Tensor, nn

from gradcost.engine.curvature.backprop import (
    LossFunction,
    Passes,
    backpropagate,
    evaluate_for,
    workload_of,
)
from gradcost.engine.curvature.blocks.solvers import Limits
from gradcost.engine.curvature.blocks.span import Product
from gradcost.engine.curvature.evaluation import Evaluation
from gradcost.engine.curvature.forward import plain_arithmetic
from gradcost.engine.curvature.loss import OutputHessian
from gradcost.engine.measure.recorder import scope, span_for_module
from gradcost.errors import CurvatureError
from gradcost.spec.root import parse_section
from gradcost.spec.techniques.curvature import Curvature, NewtonStep

_DEFAULTS = NewtonStep()


class NewtonCG:
    """For each block B with gradient g, solve [alpha I + (1 - alpha) B] d = -g, and add lr · d.

        newton = gradcost.NewtonCG(model, loss_fn, lr=0.1, alpha=0.02, mode="abs")
        for x, y in batches:
            loss = newton.step(x, y)

    The other keywords are those of `hbp`. `lr` and `alpha` may be set between steps.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFunction | None,
        lr: float = _DEFAULTS.lr,
        alpha: float = _DEFAULTS.alpha,
        *,
        cg_tolerance: float = _DEFAULTS.cg_tolerance,
        cg_iterations: int = _DEFAULTS.cg_iterations,
        output_hessian: OutputHessian | None = None,
        **curvature: Any,
    ) -> None:
        self.model, self.loss_fn = model, loss_fn
        self.lr, self.alpha = lr, alpha
        self.cg_tolerance, self.cg_iterations = cg_tolerance, cg_iterations
        self._output_hessian = output_hessian
        self._curvature = parse_section(Curvature, curvature)
        self._settings()

    def step(self, x: Any, y: Any = None) -> Tensor:
        """Update the parameters, and return the loss from before. No `.grad` is read or written."""
        settings = self._settings()
        workload = workload_of(self.model, self.loss_fn, x, y)
        evaluation = evaluate_for(workload, self._curvature, self._output_hessian)
        passes = passes_for_step(evaluation, self._curvature, settings)
        del evaluation
        take_step(self.model, passes, settings)
        return passes.loss

    def _settings(self) -> NewtonStep:
        fields = {name: getattr(self, name) for name in NewtonStep.model_fields}
        return parse_section(NewtonStep, fields)


def passes_for_step(evaluation: Evaluation, curvature: Curvature, settings: NewtonStep) -> Passes:
    return backpropagate(evaluation, curvature, True, with_spans=0 < settings.alpha < 1)


def take_step(model: nn.Module, passes: Passes, settings: NewtonStep) -> None:
    """All blocks are solved first: some read the weights, and a failure must change none."""
    if not isfinite(loss := float(passes.loss)):
        raise CurvatureError(
            f"The loss is {loss}, so no Newton step was taken. Check the batch. If earlier steps "
            "diverged, use a lower lr or a higher alpha."
        )
    with scope("newton", phase="optimizer"), plain_arithmetic(passes.loss.device):
        names = [*passes.spans, *passes.gradients]
        directions = {name: _direction(name, passes, settings) for name in names}
        rate = settings.lr / (1 - settings.alpha) if settings.alpha < 1 else settings.lr
        parameters = dict(model.named_parameters())
        # Spans come first, because a layer's inputs may be a parameter themselves.
        for name, direction in directions.items():
            with span_for_module("update", name.rpartition(".")[0], "optimizer"):
                if isinstance(direction, Product):
                    parameters[name].addmm_(*direction, alpha=-rate)
                else:
                    parameters[name].sub_(direction, alpha=rate)


def _direction(name: str, passes: Passes, settings: NewtonStep) -> Tensor | Product:
    """(B + damping · I)⁻¹ g. The gradient is let go of."""
    block, alpha = passes.blocks[name], settings.alpha
    limits = Limits(settings.cg_tolerance, settings.cg_iterations)
    direction: Tensor | Product
    with span_for_module(f"solve {block.form}", name.rpartition(".")[0], "optimizer"):
        if name in passes.spans:
            direction = passes.spans.pop(name).descent(block.groups, alpha / (1 - alpha), limits)
        else:
            direction = passes.gradients.pop(name).to_dense().to(block.subject.dtype)
            if alpha < 1 and direction.numel():
                direction = block.descent(direction, alpha / (1 - alpha), limits)
        parts = direction if isinstance(direction, Product) else [direction]
        if not all(isfinite(part.sum()) for part in parts):
            raise CurvatureError(
                f"The Newton step for {name} is not finite, so no parameter was changed. Check "
                "its gradient, or use a higher alpha."
            )
    return direction
