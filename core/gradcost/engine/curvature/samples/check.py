"""Hold single entries of the quantities against brute-force autograd.

For one entry of one parameter, the output's derivative t is a single Jacobian column. Sample n has
the gradient <g_n, t_n> and the Gauss-Newton diagonal <t_n, Q_n t_n>. None of the rules, layouts or
roots is used for that, and it costs a few passes however large the model is.
"""

from collections.abc import Iterator
from math import inf

import torch
from torch import Tensor

from gradcost.engine.curvature.check import grad_or_zeros, rounding_of, spread, unchecked, verdict
from gradcost.engine.curvature.evaluation import evaluate
from gradcost.engine.curvature.forward import random_state, same_forward, without_cudnn
from gradcost.engine.curvature.graph.network import Edge
from gradcost.engine.curvature.graph.private import is_transposed, kind_of, shape_of
from gradcost.engine.curvature.graph.probes import require_second_derivatives
from gradcost.engine.curvature.samples.budget import unsliced
from gradcost.engine.curvature.samples.compute import compute
from gradcost.engine.curvature.samples.factors import covered_anywhere
from gradcost.engine.curvature.samples.results import QuantityResults
from gradcost.engine.curvature.samples.roots import Draws, root_of
from gradcost.engine.curvature.samples.slicing import picked, samples_in
from gradcost.engine.curvature.samples.table import HESSIANS, KRONECKERS
from gradcost.engine.models.workload import Workload
from gradcost.engine.verify.compare import difference, worst_of
from gradcost.errors import CurvatureError
from gradcost.profile import Check
from gradcost.spec.techniques.curvature import Quantities, Quantity

_MOST_SAMPLES = 4
_MOST_PARAMETERS = 10
_SEED = 1
_OTHER_DRAWS = "The model draws random numbers in eval mode too, and its slices draw other ones."

# What was compared: the quantity, the parameter, our value and autograd's.
Pair = tuple[Quantity, str, Tensor, Tensor]


def check_quantities(workload: Workload, request: Quantities) -> Check:
    """It puts the model in eval mode, because slices would draw other masks than the batch."""
    workload.model.eval()
    samples = 1 if "kfra" in request.names else min(samples_in(workload), _MOST_SAMPLES)
    batch = picked(workload, range(samples))
    slicing = unsliced(batch)
    slicing = slicing if request.step_budget is None else slicing._replace(size=-(-samples // 2))
    before = random_state(batch.model)
    try:
        batch.loss_of(batch.with_tensors(Tensor.clone).forward())
    except (RuntimeError, ValueError) as error:
        return unchecked(error)
    has_drawn = before.has_moved()
    with without_cudnn():
        with same_forward(batch.model):
            results = compute(batch.with_tensors(Tensor.clone), request, slicing, _SEED)
        if has_drawn and results.slice_size < samples:
            return Check(passed=None, max_error=None, note=_OTHER_DRAWS)
        try:
            brute = _Brute(batch, request)
            pairs = [pair for name in brute.chosen for pair in brute.pairs(name, results)]
        except (CurvatureError, RuntimeError) as error:
            return unchecked(error)
    return _verdict(pairs, brute.eps, samples)


def _verdict(pairs: list[Pair], eps: float, samples: int) -> Check:
    if not pairs:
        return Check(passed=None, max_error=None, note="The quantities cover no parameter.")
    found = [difference(f"{q} of {name}", theirs, ours) for q, name, ours, theirs in pairs]
    note = (
        f"On {samples} of the samples, in eval mode, entries of {len({p[1] for p in pairs})} "
        "parameters agree with brute-force autograd."
    )
    # In a comparison NaN equals NaN.
    finite = (bool(ours.isfinite().all()) for _, _, ours, _ in pairs)
    found = [d if ok else d._replace(error=inf) for d, ok in zip(found, finite, strict=True)]
    return verdict(*worst_of(found, floor=eps**0.25), eps, note)


class _Brute:
    def __init__(self, workload: Workload, request: Quantities) -> None:
        self._request, self._samples = request, samples_in(workload)
        self._evaluation = evaluation = evaluate(workload, cut=True)
        self._network = network = evaluation.network
        evaluation.require_second_derivative_of_loss()
        require_second_derivatives(network, network.order, in_operands=False)
        loss = evaluation.loss
        self._slopes = grad_or_zeros([loss], evaluation.inlets, [torch.ones_like(loss)])
        self._taps = dict(covered_anywhere(network))
        is_factored = all(name in KRONECKERS for name in request.names)
        used = set(network.leaves.values())
        names = [n for n in network.parameters if n in (self._taps if is_factored else used)]
        self.chosen, self.eps = spread(names, _MOST_PARAMETERS), rounding_of(evaluation)

    def pairs(self, name: str, results: QuantityResults) -> Iterator[Pair]:
        parameter = self._network.parameters[name]
        first = self._gradient(parameter, 0)
        # The largest entry of a gradient, which unlike most of an embedding's is not zero.
        index = int(first.abs().argmax())
        unit = torch.zeros(parameter.numel()).to(parameter)
        unit[index] = 1
        tangents = self._tangents(parameter, unit.view(parameter.shape))
        gradients = self._dots(self._slopes, tangents)
        for quantity in self._request.names:
            if (ours := results[quantity].get(name)) is None:
                continue
            if quantity in KRONECKERS:
                yield from self._factors(quantity, name, ours, unit.view(parameter.shape))
            elif quantity == "batch_l2":
                yield quantity, name, ours[0], first.detach().square().sum()
            else:
                entries = ours.reshape(*ours.shape[: ours.dim() - parameter.dim()], -1)[..., index]
                entries = entries.square().sum(0) if quantity == "sqrt_ggn" else entries
                expected = self._entry(quantity, parameter, index, tangents, gradients)
                yield quantity, name, entries, expected.detach()

    def _entry(
        self, quantity: Quantity, parameter: Tensor, index: int, tangents: list[Tensor], g: Tensor
    ) -> Tensor:
        firsts = {"grad": g.sum(), "batch_grad": g, "sum_grad_squared": g @ g}
        if quantity in firsts or quantity == "variance":
            return firsts.get(quantity, (g - g.mean()).square().mean())
        each = self._curvatures(tangents, quantity == "diag_ggn_mc")
        for sample in range(self._samples) if quantity in HESSIANS else ():
            entry = self._gradient(parameter, sample).reshape(-1)[index]
            (second,) = grad_or_zeros([entry], [parameter], [torch.ones_like(entry)])
            each[sample] += second.reshape(-1)[index].detach()
        return each if quantity.startswith(("batch", "sqrt")) else each.sum()

    def _factors(
        self, quantity: Quantity, name: str, factors: list[Tensor], unit: Tensor
    ) -> Iterator[Pair]:
        """G from a bias that the layer might have, and A from how the entry moves its output."""
        tap, parameter = self._taps[name], self._network.parameters[name]
        output = Edge(tap.node, 0)
        is_flipped = kind_of(tap.node) != "Convolution" and not tap.is_transposed
        outer, *inner = factors[::-1] if is_flipped else factors
        shift = unit.new_zeros(shape_of(output))
        shift[:, -1] = 1
        each = self._curvatures(self._tangents(output, shift), quantity == "kfac")
        yield quantity, name, outer[-1, -1], each.sum()
        if inner:
            (moved,) = self._tangents(parameter, unit, [output])
            is_swapped = is_flipped or is_transposed(tap.node)
            place = (unit.transpose(0, 1) if is_swapped else unit).flatten(1).sum(0).argmax()
            yield quantity, name, inner[0][place, place], moved.square().sum() / self._samples

    def _gradient(self, parameter: Tensor, sample: int) -> Tensor:
        """Differentiable, with the slopes at the output held constant."""
        masked = [torch.zeros_like(slope).contiguous() for slope in self._slopes]
        for mask, slope in zip(masked, self._slopes, strict=True):
            mask.view(self._samples, -1)[sample] = slope.detach().reshape(self._samples, -1)[sample]
        return grad_or_zeros(self._network.outputs, [parameter], masked)[0]

    def _tangents(
        self, source: Tensor | Edge, vector: Tensor, ends: list[Edge] | None = None
    ) -> list[Tensor]:
        ends = ends or self._network.outputs
        stand_ins = [vector.new_zeros(shape_of(end)).requires_grad_() for end in ends]
        pulled = grad_or_zeros(ends, [source], stand_ins)
        return [tangent.detach() for tangent in grad_or_zeros(pulled, stand_ins, [vector])]

    def _curvatures(self, tangents: list[Tensor], is_sampled: bool) -> Tensor:
        inlets = self._evaluation.inlets
        if not is_sampled:
            return self._dots(grad_or_zeros(self._slopes, inlets, tangents), tangents)
        # The same draws, or there would be only noise to compare.
        root = root_of(self._evaluation, self._samples)
        assert root is not None
        with torch.no_grad():
            columns = list(root.sampled(1, Draws(_SEED, self._request.mc_samples, 0)))
        dots = [self._dots(grad_or_zeros([root.edge], inlets, [c]), tangents) for c in columns]
        return torch.stack(dots).square().sum(0)

    def _dots(self, firsts: list[Tensor], seconds: list[Tensor]) -> Tensor:
        products = [
            (a.detach() * b).reshape(self._samples, -1)
            for a, b in zip(firsts, seconds, strict=True)
        ]
        return torch.cat(products, 1).sum(1)
