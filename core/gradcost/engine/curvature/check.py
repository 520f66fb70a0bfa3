"""Hold the blocks against products that plain autograd computes from a forward pass of its own.

On one sample the averaged recursion is exact. Autograd knows no modes clip and abs, but
2 max(r, 0) - |r| = r, so twice the one block less the other is the Hessian's.
"""

from functools import partial
from math import isfinite
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradcost.engine.curvature.backprop import backpropagate, evaluate_for
from gradcost.engine.curvature.evaluation import Evaluation
from gradcost.engine.curvature.forward import same_forward, without_cudnn
from gradcost.engine.curvature.graph.network import Edge, edge_of, pull
from gradcost.engine.curvature.graph.private import dtype_of, shape_of
from gradcost.engine.models.workload import Workload
from gradcost.engine.out_of_memory import is_out_of_memory
from gradcost.engine.slicing.batch import Batch
from gradcost.engine.verify.compare import Difference, worst_of
from gradcost.errors import CurvatureError
from gradcost.profile import Check
from gradcost.spec.techniques.curvature import Curvature, Mode

T = TypeVar("T")
Vectors = dict[str, Tensor]

# Each costs a few passes through the model.
_MOST_BLOCKS = 12


def check_blocks(workload: Workload, curvature: Curvature, device: torch.device) -> Check:
    """`max_error` is the largest error of a product, as a share of that product's norm."""
    if not curvature.exact:
        workload = Batch(workload).take(range(1))
    try:
        with without_cudnn():
            vectors = _vectors(workload, device)
            expected, eps = _autograd_products(workload, curvature.mode, vectors)
            actual = _our_products(workload, curvature, vectors)
            twice = _our_products(workload, curvature, actual)
    except (CurvatureError, ValueError, RuntimeError) as error:
        return unchecked(error)
    found = []
    for name, product in expected.items():
        # <v, B B v> = |B v|² holds for a symmetric B. An op whose second derivative is wrong in
        # torch breaks that, although both sides of the comparison would agree.
        skew = float((vectors[name].double() * twice[name]).sum()) - _size(actual[name]) ** 2
        size = max(_size(product), eps**0.5 * max(map(_size, expected.values()))) or 1
        miss = _size(actual[name] - product) + abs(skew) / size
        found.append(Difference(f"The block of {name}", miss, size))
    return verdict(*worst_of(found, floor=0), eps, _agreement(curvature, len(found)))


def verdict(share: float, worst: Difference, eps: float, agreement: str) -> Check:
    if not isfinite(share):
        return Check(passed=False, max_error=None, note=f"{worst.name} is not finite.")
    if share > 10 * eps**0.5:
        note = f"{worst.name} differs from autograd's by {share:.2g} of its size."
        return Check(passed=False, max_error=share, note=note)
    return Check(passed=True, max_error=share, note=agreement)


def unchecked(error: Exception) -> Check:
    """For a model that does not run on a smaller batch, or has no second derivative."""
    if is_out_of_memory(error):
        raise error
    note = (
        "The blocks were not checked, because autograd cannot compute this model's products: "
        f"{str(error)[:400]}"
    )
    return Check(passed=None, max_error=None, note=note)


def _agreement(curvature: Curvature, count: int) -> str:
    matrix = "Gauss-Newton" if curvature.mode == "ggn" else "Hessian"
    where = "" if curvature.exact else "On one sample, where the recursion is exact, "
    note = f"{where}products with {count} blocks agree with autograd's {matrix} products"
    how = " The check uses the identity 2 × clip - abs = hessian, so it covers both modes."
    return f"{note[0].upper()}{note[1:]}.{how * (curvature.mode in ('clip', 'abs'))}"


def _our_products(workload: Workload, curvature: Curvature, vectors: Vectors) -> Vectors:
    def products(mode: Mode) -> Vectors:
        # Sub-blocks drop a part of what autograd computes.
        settings = curvature.model_copy(update={"mode": mode, "sub_blocks": 1})
        with same_forward(workload.model):
            evaluation = evaluate_for(workload.with_tensors(Tensor.clone), settings)
        blocks = backpropagate(evaluation, settings).blocks
        return {name: blocks[name].multiply(vector) for name, vector in vectors.items()}

    if curvature.mode in ("ggn", "hessian"):
        return products(curvature.mode)
    clipped, absolute = products("clip"), products("abs")
    return {name: 2 * clipped[name] - absolute[name] for name in vectors}


def _autograd_products(workload: Workload, mode: Mode, vectors: Vectors) -> tuple[Vectors, float]:
    parameters = dict(workload.model.named_parameters())
    with same_forward(workload.model):
        evaluation = evaluate_for(
            workload.with_tensors(Tensor.clone), Curvature(mode=mode, exact=True)
        )
    loss, outputs, inlets = evaluation.loss, evaluation.network.outputs, evaluation.inlets
    # Through the outputs' own gradient, the Hessian is that of the whole loss.
    slopes = grad_or_zeros([loss], inlets, [torch.ones_like(loss)])
    stand_ins = [slope.detach().requires_grad_() for slope in slopes]
    # One graph serves all blocks. A graph for each would leave the heap full of gaps.
    pulled = grad_or_zeros(outputs, [parameters[name] for name in vectors], stand_ins)
    once = partial(grad_or_zeros, differentiable=False)
    products = {}
    for (name, vector), gradient in zip(vectors.items(), pulled, strict=True):
        own = [] if mode == "ggn" else [parameters[name]]
        found = once([gradient], [*stand_ins, *own], [vector])
        tangents, terms = found[: len(stand_ins)], found[len(stand_ins) :]
        (product,) = once(outputs, [parameters[name]], once(slopes, inlets, tangents))
        products[name] = sum(terms, product)
    return products, rounding_of(evaluation)


def rounding_of(evaluation: Evaluation) -> float:
    """Of the least precise step on the way to the loss."""
    edges = [edge_of(evaluation.loss), *(Edge(node, 0) for node in evaluation.network.order)]
    return max(torch.finfo(dtype).eps for dtype in set(map(dtype_of, edges)))


def spread(items: list[T], count: int) -> list[T]:
    """At most so many, evenly from the first to the last."""
    places = torch.linspace(0, len(items) - 1, count).round().int().unique().tolist()
    return [items[place] for place in places if items]


def grad_or_zeros(
    outputs: list[Any], sources: list[Any], cotangents: list[Tensor], differentiable: bool = True
) -> list[Tensor]:
    """With zeros for what does not depend on a source."""
    live = [i for i, end in enumerate(outputs) if not isinstance(end, Tensor) or end.requires_grad]
    ends, vectors = [outputs[i] for i in live], [cotangents[i] for i in live]
    found = pull(ends, sources, vectors, differentiable) if live else [None] * len(sources)
    edges = [edge_of(source) if isinstance(source, Tensor) else source for source in sources]
    return [
        cotangents[0].new_zeros(shape_of(edge)) if gradient is None else gradient
        for edge, gradient in zip(edges, found, strict=True)
    ]


def _vectors(workload: Workload, device: torch.device) -> Vectors:
    """Of unit length, for parameters that are spread evenly from the first to the last."""
    trainable = [(name, p) for name, p in workload.model.named_parameters() if p.requires_grad]
    generator = torch.Generator(device).manual_seed(0)
    vectors = {
        name: torch.randn(p.shape, dtype=p.dtype, device=device, generator=generator)
        for name, p in spread(trainable, _MOST_BLOCKS)
    }
    return {name: vector / vector.norm() for name, vector in vectors.items()}


def _size(tensor: Tensor) -> float:
    return float(tensor.double().norm())
