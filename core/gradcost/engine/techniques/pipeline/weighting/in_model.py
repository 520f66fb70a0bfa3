"""The weights for a loss that the model computes, read from its exported ops.

The loss is followed back through arithmetic on single numbers to its terms. A term's count comes
from the batch alone, so only a few ops, and none that needs a trained weight, are run to find it.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradcost.engine.models import Workload
from gradcost.engine.techniques.pipeline.graph.cut_points import written_by
from gradcost.engine.techniques.pipeline.graph.part import run_op
from gradcost.engine.techniques.pipeline.graph.program import Op, Program, Ref
from gradcost.engine.techniques.pipeline.nests import take_apart
from gradcost.engine.techniques.pipeline.state import State
from gradcost.engine.techniques.pipeline.weighting.shares import (
    Divisor,
    Weights,
    agreed,
    by_samples,
    kept_labels,
    shares,
)
from gradcost.engine.training.slices import first_axis
from gradcost.engine.verify.state import undisturbed

_MEAN = 1
_CLASS_LOSSES = ("cross_entropy_loss", "nll_loss_nd", "nll_loss")
_LINEAR = ("add", "sub", "rsub", "neg", "mul", "div", "to", "clone", "alias", "reshape", "squeeze")
_UNKNOWN = "it is not clear what the model divides it by"


class Term(NamedTuple):
    op: Op
    # Whether a plain number divides it afterwards, which may be the batch size.
    is_scaled: bool


class Microbatch(NamedTuple):
    program: Program
    inputs: list[Tensor]
    size: int


def weights_in_model(
    pieces: Sequence[Microbatch],
    output: int,
    state: State,
    device: torch.device,
    growth: float | None,
) -> Weights:
    """`output` is the loss's place among the outputs, and `growth` is from `growth_of`."""
    sizes = [piece.size for piece in pieces]
    terms = [list(terms_of(p.program, p.program.outputs[output])) for p in pieces]
    if not terms[0] or len({len(own) for own in terms}) > 1:
        return Weights(by_samples(sizes), _UNKNOWN)
    found = []
    for alike in zip(*terms, strict=True):
        try:
            divisors = [
                _divisor(term.op, p, state, device) for term, p in zip(alike, pieces, strict=True)
            ]
        except LookupError:
            found.append(_by_growth(alike[0], sizes, growth))
        else:
            found.append(Weights(shares(divisors)))
    return agreed(found)


def _by_growth(term: Term, sizes: list[int], growth: float | None) -> Weights:
    if not _is_sum(term.op) or growth is None:
        return Weights(by_samples(sizes), _UNKNOWN)
    if growth > 1.5:
        return Weights([1.0] * len(sizes))
    return Weights(by_samples(sizes), None if term.is_scaled else _UNKNOWN)


def terms_of(program: Program, value: int, is_scaled: bool = False) -> Iterator[Term]:
    if value < 0:
        return
    op = program.ops[value]
    name = _name(op)
    singles = [v for v in op.reads if _is_single(program, v)]
    is_linear = name.removesuffix("_") in _LINEAR and len(singles) == len(op.reads)
    if not is_linear or (name.startswith("div") and len(singles) == 2):
        yield Term(op, is_scaled)
        return
    for read in singles:
        if any(v in program.state for v in _ancestors(program, read)):
            yield from terms_of(program, read, is_scaled or name.startswith(("mul", "div")))


def _name(op: Op) -> str:
    return str(getattr(op.target, "__name__", "")).partition(".")[0]


def _is_single(program: Program, value: int) -> bool:
    form = program.forms.get(value)
    return form is not None and set(form.shape) <= {1}


def _is_mean(op: Op) -> bool:
    return _name(op) == "mean" or op.arguments().get("reduction") == _MEAN


def _is_sum(op: Op) -> bool:
    return not _is_mean(op) and not _name(op).startswith("div")


def _divisor(op: Op, piece: Microbatch, state: State, device: torch.device) -> Divisor:
    """Raises `LookupError` if the batch alone does not tell."""
    program, given = piece.program, op.arguments()

    def value_of(wanted: Ref | None) -> Any:
        return wanted and _evaluated(piece, wanted.value, state, device)

    if _name(op).startswith("div"):
        return Divisor(float(value_of(op.args[1])), may_be_zero=False)
    if not _is_mean(op):
        raise LookupError
    if _name(op) in _CLASS_LOSSES:
        form = program.forms.get(given["target"].value)
        if form is None or not form.dtype.is_floating_point:
            return kept_labels(
                value_of(given["target"]), given["ignore_index"], value_of(given["weight"])
            )
    if op.reads[0] in program.forms:
        return Divisor(piece.size or 1)
    # Its shape depends on data: a mean over what a mask picks.
    for position in sorted(_ancestors(program, op.reads[0]), reverse=True):
        picker = program.ops[position] if position >= 0 else op
        if _name(picker) in ("index", "masked_select") and picker.reads[0] in program.forms:
            return Divisor(float(value_of(Ref(picker.reads[-1])).count_nonzero()))
    raise LookupError


def _evaluated(piece: Microbatch, wanted: int, state: State, device: torch.device) -> Any:
    program = piece.program
    needed = _ancestors(program, wanted)
    known = dict(zip(program.inputs, piece.inputs, strict=True)) | program.constants
    held = {v: state.read([name])[name] for v, name in program.state.items() if v in needed}
    known |= {value: tensor for value, tensor in held.items() if not tensor.requires_grad}
    if any(known[value].is_meta for value in needed if value < 0):
        raise LookupError
    values = {value: known[value].detach().to(device, copy=True) for value in needed if value < 0}
    for position in sorted(value for value in needed if value >= 0):
        op = program.ops[position]
        is_random = torch.Tag.nondeterministic_seeded in getattr(op.target, "tags", ())
        if is_random or not callable(op.target):
            raise LookupError
        values[position] = run_op(op, values, {}, state, device)
    return values[wanted]


def _ancestors(program: Program, value: int) -> set[int]:
    """Also the ops that write to one of them, as labels are often masked through a view."""
    needed, count = {value}, 0
    while count < len(needed):
        count = len(needed)
        for position, op in reversed(list(enumerate(program.ops))):
            touches = needed.intersection(op.reads) & program.overwritten
            is_change = touches and (position in program.overwritten or touches & {*written_by(op)})
            if position in needed or is_change:
                needed.update((position, *op.reads))
    return needed


def growth_of(program: Program, state: State, example: Workload) -> dict[int, float]:
    """For each output that is a sum: how much larger it is on the example taken twice.

    That tells a sum from a mean that is written as a sum over the batch size, which export has
    turned into a constant. It runs the whole model, on the device of its weights.
    """
    sums = [
        index
        for index, value in enumerate(program.outputs)
        if _is_single(program, value) and any(_is_sum(term.op) for term in terms_of(program, value))
    ]
    size, device, growth = first_axis(example), state.device, {}

    def outputs(times: int) -> list[Tensor]:
        def repeated(tensor: Tensor) -> Tensor:
            return (
                torch.cat([tensor.to(device)] * times)
                if tensor.shape[:1] == (size,)
                else tensor.to(device, copy=True)
            )

        return take_apart(example.with_tensors(repeated).forward())[1]

    if sums:
        # Then the growth is not known, which the weights say.
        with (
            suppress(RuntimeError, ValueError, IndexError),
            undisturbed(state.model, device),
            torch.no_grad(),
        ):
            once, twice = outputs(1), outputs(2)
            growth = {i: float(twice[i] / once[i]) for i in sums if 0 < abs(float(once[i])) < inf}
    return growth
