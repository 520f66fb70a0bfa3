"""Newton steps that choose their own step size and damping, from what each step really gains.

The blocks leave out all that lies between two parameters, so their steps overshoot together, by a
factor that no formula knows. One more forward pass measures it: the loss before, its slope and the
loss after give a parabola, whose lowest point is the best step size.

That ratio cannot set the damping too, as it does in Levenberg-Marquardt. With too little damping a
step fits its own batch well, and harms the others. So each step is tried on the next batch.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from math import inf, isfinite

import torch
from torch import Tensor

from gradcost.engine.curvature.backprop import Passes, backpropagate, evaluate_for
from gradcost.engine.curvature.blocks.solvers import Limits
from gradcost.engine.curvature.directions import directions_of, require_finite_loss
from gradcost.engine.curvature.flags import flags_that_train
from gradcost.engine.curvature.forward import device_of, plain_arithmetic, same_forward
from gradcost.engine.curvature.loss import OutputHessian
from gradcost.engine.measure.recorder import scope
from gradcost.engine.models.workload import Workload
from gradcost.engine.verify.generators import RandomState, all_generators
from gradcost.errors import CurvatureError
from gradcost.spec.techniques.curvature import Curvature

Around = Callable[[], AbstractContextManager[object]]

# As shares of the curvature along the first gradient, so that the loss's scale does not matter.
_FIRST_DAMPING, _LEAST_DAMPING, _MOST_DAMPING = 1e-6, 1e-10, 1e3
_LEAP, _NUDGE = 3.0, 2.0
# Shares of the loss that a step adds on the next batch.
_SOME_HARM, _MUCH_HARM = 0.01, 0.1
# Where the blocks are right, the best step size is at least one over their number. In that unit:
# below the first they are not to be trusted, and above the second the damping holds them back.
_SHORT_STEP, _LONG_STEP = 0.02, 0.6
# The next batch is another one, so the step size stays a little short of this batch's best.
_AIM = 0.8
_MOST_TRIALS = 8
# A decrease can be measured if it is so many times the rounding of the loss.
_CLEAR = 4


class AdaptiveNewton:
    """The state of `alpha="auto"`. `around` is entered for each forward pass."""

    def __init__(
        self,
        asked: Curvature,
        step_size: float,
        supplied: OutputHessian | None = None,
        around: Around = nullcontext,
    ) -> None:
        self.step_size = step_size
        # The first step chooses these.
        self.damping: float | None = None
        self.curvature: Curvature | None = None
        self.reason = ""
        self._asked, self._supplied, self._around = asked, supplied, around
        self._scale, self._least = 1.0, _LEAST_DAMPING
        # The parameters as they were before the last step.
        self._before: dict[str, Tensor] = {}

    def passes(self, workload: Workload) -> Passes:
        model = workload.model
        self._draws = RandomState(all_generators(model, device_of(model)))
        with self._around():
            # Copies, because the batch is used again, and the model may change its input.
            batch = workload.with_tensors(Tensor.clone)
            evaluation = evaluate_for(batch, self.curvature or self._asked, self._supplied)
        if self.curvature is not None:
            # The model may have changed, as when a layer is unfrozen.
            with suppress(CurvatureError):
                return backpropagate(evaluation, self.curvature, with_gradients=True)
        self.curvature, self.reason = flags_that_train(evaluation, self._asked)
        return backpropagate(evaluation, self.curvature, with_gradients=True)

    def step(self, workload: Workload, passes: Passes, limits: Limits) -> None:
        """With the passes that were just made on this workload."""
        loss, model = require_finite_loss(passes), workload.model
        with scope("newton", phase="optimizer"), plain_arithmetic(passes.loss.device):
            gradients = {name: g.to_dense() for name, g in passes.gradients.items()}
            if not any(gradient.any() for gradient in gradients.values()):
                return
            damping = self.damping or self._first_damping(passes, gradients)
            found = directions_of(passes, damping, limits._replace(is_loose=True))
            directions = {name: d for name, d in found.items() if isinstance(d, Tensor)}
            slope = sum(_dot(gradients[name], d) for name, d in directions.items())
            del gradients
            parameters = {n: p for n, p in model.named_parameters() if n in directions}
            with self._trying(parameters) as now:
                loss_with = partial(self._loss_with, workload, parameters)
                is_comparable = self._before.keys() == now.keys()
                earlier = loss_with(self._before.__getitem__) if is_comparable else inf
                self._before = now
                best = self._search(
                    loss,
                    torch.finfo(passes.loss.dtype).eps * abs(loss),
                    slope,
                    lambda size: loss_with(lambda n: now[n].sub(directions[n], alpha=size)),
                )
                if not best:
                    _assign(parameters, now.__getitem__)
        harm = (loss - earlier) / abs(earlier) if 0 < abs(earlier) < inf else 0
        self.damping = self._next_damping(damping, harm, best * len(directions))

    def _first_damping(self, passes: Passes, gradients: dict[str, Tensor]) -> float:
        along = size = 0.0
        for name, gradient in gradients.items():
            along += _dot(gradient, passes.blocks[name].multiply(gradient))
            size += _dot(gradient, gradient)
        if size and isfinite(along) and along:
            self._scale = abs(along) / size
        # Less damping would blow up the rounding of a 16-bit model's gradients.
        eps = max(torch.finfo(gradient.dtype).eps for gradient in gradients.values())
        self._least = max(_LEAST_DAMPING, 16 * eps**2)
        return max(_FIRST_DAMPING, self._least) * self._scale

    def _search(
        self, loss: float, noise: float, slope: float, loss_at: Callable[[float], float]
    ) -> float:
        """Go on to a step size that lowers the loss. Gives the best size, or 0 if none does."""
        first = self.step_size
        if not first * slope > 0:
            return 0
        self.step_size = min(max(first, _CLEAR * noise / slope), max(first, 1))
        for trial in range(_MOST_TRIALS):
            size = self.step_size
            gain = loss - loss_at(size)
            # The rounding of a 16-bit loss can hide the whole gain, of which the slope is sure.
            if size * slope < _CLEAR / 2 * noise and gain >= -noise:
                return size if trial else inf
            # The real decrease, over the one that the slope predicts. It is ½ at the best size.
            ratio = gain / (size * slope)
            best = size / 2 / max(1 - ratio, 1e-3)
            self.step_size = min(max(_AIM * best, size / (2 if ratio > 0 else 10)), 2 * size, 1)
            if ratio > 0:
                return _AIM * best
        self.step_size = first
        return 0

    def _next_damping(self, damping: float, harm: float, step: float) -> float:
        if step < _SHORT_STEP or harm > _MUCH_HARM:
            damping *= _LEAP
        elif harm > _SOME_HARM:
            damping *= _NUDGE
        elif step > _LONG_STEP:
            damping /= _NUDGE
        return min(max(damping, self._least * self._scale), _MOST_DAMPING * self._scale)

    @contextmanager
    def _trying(self, parameters: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        """Gives copies of the parameters, and puts them back if the block fails."""
        now = {name: parameter.detach().clone() for name, parameter in parameters.items()}
        try:
            yield now
        except BaseException:
            _assign(parameters, now.__getitem__)
            raise

    def _loss_with(
        self, workload: Workload, parameters: Mapping[str, Tensor], values: Callable[[str], Tensor]
    ) -> float:
        """With the step's own dropout masks, and no trace in the buffers."""
        _assign(parameters, values)
        batch = workload.with_tensors(Tensor.clone)
        with same_forward(workload.model), self._around():
            self._draws.rewind()
            loss = float(batch.loss_of(batch.forward()))
        return loss if isfinite(loss) else inf


def _assign(parameters: Mapping[str, Tensor], values: Callable[[str], Tensor]) -> None:
    for name, parameter in parameters.items():
        parameter.copy_(values(name))


def _dot(first: Tensor, second: Tensor) -> float:
    return float(torch.sum(first * second, dtype=torch.promote_types(first.dtype, torch.float32)))
