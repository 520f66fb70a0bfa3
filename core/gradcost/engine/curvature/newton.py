"""Train with a damped Newton step for each block."""

from math import inf
from typing import Any, Literal

from torch import Tensor, nn

from gradcost.engine.curvature.adaptive import AdaptiveNewton
from gradcost.engine.curvature.backprop import (
    LossFunction,
    Passes,
    backpropagate,
    evaluate_for,
    workload_of,
)
from gradcost.engine.curvature.blocks.solvers import Limits
from gradcost.engine.curvature.blocks.span import Product
from gradcost.engine.curvature.directions import directions_of, require_finite_loss
from gradcost.engine.curvature.evaluation import Evaluation
from gradcost.engine.curvature.forward import plain_arithmetic
from gradcost.engine.curvature.loss import OutputHessian
from gradcost.engine.measure.recorder import scope, span_for_module
from gradcost.spec.root import parse_section
from gradcost.spec.techniques.curvature import Curvature, NewtonStep

_DEFAULTS = NewtonStep()


class NewtonCG:
    """For each block B with gradient g, solve [alpha I + (1 - alpha) B] d = -g, and add lr · d.

        newton = gradcost.NewtonCG(model, loss_fn, alpha="auto")
        for x, y in batches:
            loss = newton.step(x, y)

    The other keywords are those of `hbp`. `lr` and `alpha` may be set between steps. With
    `alpha="auto"` the damping and `lr` adapt, and the first step chooses the keywords not given.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFunction | None,
        lr: float = _DEFAULTS.lr,
        alpha: float | Literal["auto"] = _DEFAULTS.alpha,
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
        chosen = {"fallback": False} if curvature.get("exact") is not None else {}
        self._curvature = parse_section(Curvature, chosen | curvature)
        self._adaptive = AdaptiveNewton(self._curvature, self._settings().lr, output_hessian)

    @property
    def damping(self) -> float | None:
        """What the next step adds to each block's diagonal. None until `auto` has chosen it."""
        settings = self._settings()
        return self._adaptive.damping if settings.alpha == "auto" else _damping(settings.alpha)

    @property
    def curvature(self) -> dict[str, Any]:
        """The keywords of `hbp` that the steps use, with those that the first one has chosen."""
        chosen = self._adaptive.curvature if self._settings().alpha == "auto" else None
        return (chosen or self._curvature).model_dump(exclude={"fallback"})

    def step(self, x: Any, y: Any = None) -> Tensor:
        """Update the parameters, and return the loss from before. No `.grad` is read or written."""
        settings = self._settings()
        workload = workload_of(self.model, self.loss_fn, x, y)
        if settings.alpha == "auto":
            self._adaptive.step_size = settings.lr
            passes = self._adaptive.passes(workload)
            self._adaptive.step(workload, passes, limits_of(settings))
            self.lr = self._adaptive.step_size
            return passes.loss
        evaluation = evaluate_for(workload, self._curvature, self._output_hessian)
        passes = passes_for_step(evaluation, self._curvature, settings)
        del evaluation
        take_step(self.model, passes, settings)
        if passes.blocks.method == "exact":
            self._curvature = self._curvature.model_copy(update={"exact": True})
        return passes.loss

    def _settings(self) -> NewtonStep:
        fields = {name: getattr(self, name) for name in NewtonStep.model_fields}
        return parse_section(NewtonStep, fields)


def limits_of(settings: NewtonStep) -> Limits:
    return Limits(settings.cg_tolerance, settings.cg_iterations)


def passes_for_step(evaluation: Evaluation, curvature: Curvature, settings: NewtonStep) -> Passes:
    return backpropagate(evaluation, curvature, True, with_spans=settings.alpha not in (0, 1))


def take_step(model: nn.Module, passes: Passes, settings: NewtonStep) -> None:
    """All blocks are solved first: some read the weights, and a failure must change none."""
    require_finite_loss(passes)
    alpha = float(settings.alpha)
    with scope("newton", phase="optimizer"), plain_arithmetic(passes.loss.device):
        directions = directions_of(passes, _damping(alpha), limits_of(settings))
        rate = settings.lr / (1 - alpha) if alpha < 1 else settings.lr
        parameters = dict(model.named_parameters())
        for name, direction in directions.items():
            with span_for_module("update", name.rpartition(".")[0], "optimizer"):
                if isinstance(direction, Product):
                    parameters[name].addmm_(*direction, alpha=-rate)
                else:
                    parameters[name].sub_(direction, alpha=rate)


def _damping(alpha: float) -> float:
    return alpha / (1 - alpha) if alpha < 1 else inf
