"""Hessian backpropagation: one curvature block for each parameter."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import Any, TypeVar, cast

from torch import Tensor, nn

from gradcost.engine.curvature.blocks.base import Block, Subject
from gradcost.engine.curvature.blocks.cut import Cut
from gradcost.engine.curvature.blocks.mapping import Blocks
from gradcost.engine.curvature.blocks.operator import Operator, Zero
from gradcost.engine.curvature.blocks.span import Span
from gradcost.engine.curvature.evaluation import Evaluation, evaluate
from gradcost.engine.curvature.forward import plain_arithmetic
from gradcost.engine.curvature.graph.network import Edge
from gradcost.engine.curvature.graph.region import Region, explained
from gradcost.engine.curvature.loss import OutputHessian
from gradcost.engine.curvature.pace import require_time
from gradcost.engine.curvature.recursion.chain import NoRecursionError
from gradcost.engine.curvature.recursion.run import Recursion
from gradcost.engine.measure.recorder import scope
from gradcost.engine.models.workload import Workload
from gradcost.engine.verify.state import buffers_spared
from gradcost.errors import CurvatureError
from gradcost.spec.root import parse_section
from gradcost.spec.techniques.curvature import Curvature, Mode

LossFunction = Callable[[Any, Any], Tensor]
F = TypeVar("F", bound=Callable[..., Any])

ASKED_FOR = "It was asked for."
IS_A_CHAIN = "The model is a chain of layers that keep the samples apart."
WAY_OUT = "Use a smaller batch or smaller inputs, or freeze the first layers."


@dataclass(frozen=True)
class Passes:
    """What a forward, a backward and a Hessian pass gave."""

    loss: Tensor
    # Of the parameters that the loss depends on, if they were asked for.
    gradients: dict[str, Tensor]
    blocks: Blocks
    # In place of some of the gradients, if those were asked for.
    spans: dict[str, Span]
    # Whether the blocks put off their work until they are used.
    are_deferred: bool


def _noting_the_choice(function: F) -> F:
    """`exact=False` asks for the recursion if it is passed, although it is also the default."""

    @wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        chosen = {"fallback": False} if "exact" in keywords else {}
        return function(*args, **chosen | keywords)

    return cast(F, call)


@_noting_the_choice
def hbp(
    model: nn.Module,
    loss_fn: LossFunction | None,
    x: Any,
    y: Any = None,
    *,
    mode: Mode = "ggn",
    exact: bool = False,
    average_input_jacobian: bool = True,
    average_parameter_jacobian: bool = True,
    sub_blocks: int = 1,
    output_hessian: OutputHessian | None = None,
    fallback: bool = True,
    time_limit_seconds: float | None = None,
) -> Blocks:
    """The curvature of `loss_fn(model(x), y)` in each trainable parameter.

        blocks = gradcost.hbp(model, loss_fn, x, y, mode="abs")
        step = blocks["0.weight"].solve(gradient, damping=0.01)

    `x` may be a tuple or a dict of arguments. `loss_fn` is None for a model that computes its own
    loss. The model, its buffers and every `.grad` stay as they were.

    Unless `exact` is given, this takes the averaged recursion where it is defined, and exact blocks
    elsewhere. `blocks.method` and `blocks.reason` say which and why.
    """
    fields = {
        "mode": mode,
        "exact": exact,
        "average_input_jacobian": average_input_jacobian,
        "average_parameter_jacobian": average_parameter_jacobian,
        "sub_blocks": sub_blocks,
        "fallback": fallback,
    }
    curvature = parse_section(Curvature, fields)
    workload = workload_of(model, loss_fn, x, y)
    with buffers_spared(model):
        evaluation = evaluate_for(workload, curvature, output_hessian)
    if time_limit_seconds is not None:
        require_time(partial(backpropagate, evaluation, curvature), time_limit_seconds, WAY_OUT)
    return backpropagate(evaluation, curvature).blocks


def workload_of(model: nn.Module, loss_fn: LossFunction | None, x: Any, y: Any) -> Workload:
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model should be an nn.Module, but is a {type(model).__name__}.")

    def checked(output: Any, target: Any) -> Tensor:
        assert loss_fn is not None
        loss = loss_fn(output, target)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = tuple(loss.shape) if isinstance(loss, Tensor) else type(loss).__name__
            raise CurvatureError(
                f"loss_fn should give one number, but gave {found}. Use the reduction mean or sum."
            )
        return loss

    workload = Workload.from_factory({"model": model, "inputs": x, "target": y})
    return workload if loss_fn is None else replace(workload, loss=checked)


def evaluate_for(
    workload: Workload, curvature: Curvature, supplied: OutputHessian | None = None
) -> Evaluation:
    is_whole = curvature.exact and curvature.mode == "hessian" and supplied is None
    evaluation = evaluate(workload, not is_whole, supplied)
    if supplied is None:
        evaluation.require_second_derivative_of_loss()
    if curvature.mode in ("clip", "abs") and (node := evaluation.network.complex_node()):
        raise CurvatureError(
            f"{evaluation.network.title(node)}, works on complex numbers. Use exact blocks, in "
            "mode ggn or hessian."
        )
    return evaluation


def backpropagate(
    evaluation: Evaluation,
    curvature: Curvature,
    with_gradients: bool = False,
    with_spans: bool = False,
) -> Passes:
    network = evaluation.network
    with plain_arithmetic(network.device):
        with scope("curvature", phase="curvature"):
            recursion, reason = _recursion(evaluation, curvature, with_spans)
        with scope("backward", phase="backward"):
            leaves = {
                name: Edge(node, 0)
                for node, name in network.leaves.items()
                if with_gradients and not (recursion and name in recursion.spanned)
            }
            wanted = [*leaves.values(), *(recursion.edges() if recursion else ())]
            arriving = evaluation.gradients(wanted)
            gradients = {name: arriving[leaf] for name, leaf in leaves.items()}
        with scope("curvature", phase="curvature"):
            made = (
                recursion.blocks(arriving)
                if recursion
                else exact_blocks(evaluation, curvature.mode)
            )
            try:
                found = _in_order(evaluation, {b.subject.name: b for b in made}, curvature)
            except RuntimeError as error:
                raise explained(error) from None
    blocks = Blocks(found, "recursion" if recursion else "exact", reason)
    spans, are_deferred = (recursion.spans, recursion.is_deferred) if recursion else ({}, True)
    return Passes(evaluation.loss.detach(), gradients, blocks, spans, are_deferred)


def _recursion(
    evaluation: Evaluation, curvature: Curvature, with_spans: bool
) -> tuple[Recursion | None, str]:
    """None for exact blocks, and the reason either way."""
    if curvature.exact:
        return None, ASKED_FOR
    try:
        recursion = Recursion(evaluation, curvature, with_spans)
    except NoRecursionError as error:
        if not curvature.may_fall_back:
            raise
        return None, error.cause
    return recursion, IS_A_CHAIN if curvature.may_fall_back else ASKED_FOR


def exact_blocks(evaluation: Evaluation, mode: Mode) -> Iterator[Block]:
    """As operators on the graph of the whole network."""
    network, hessian = evaluation.network, evaluation.hessian
    leaves = {name: Edge(node, 0) for node, name in network.leaves.items()}
    arriving = evaluation.output_gradients()
    region = Region(network, network.order, arriving, list(leaves.values()), mode)
    for name, leaf in leaves.items():
        times = partial(region.product, leaf, weigh=hessian.multiply if hessian else None)
        yield Operator(Subject.of(name, network.parameters[name]), times, region.tensors)


def _in_order(
    evaluation: Evaluation, found: dict[str, Block], curvature: Curvature
) -> dict[str, Block]:
    blocks = {}
    modules = dict(evaluation.model.named_modules()) if curvature.sub_blocks > 1 else {}
    for name, parameter in evaluation.network.parameters.items():
        block = found.get(name) or Zero(Subject.of(name, parameter))
        path, _, attribute = name.rpartition(".")
        if curvature.sub_blocks > 1 and attribute in ("weight", "bias"):
            is_linear = isinstance(modules.get(path), nn.Linear)
            block = Cut(block, curvature.sub_blocks) if is_linear else block
        blocks[name] = block
    return blocks
