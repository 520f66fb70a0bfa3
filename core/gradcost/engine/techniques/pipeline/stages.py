"""The parts of a model, as modules."""

from collections.abc import Iterator
from fractions import Fraction
from typing import Any, Self

import torch
from torch import Tensor, nn

from gradcost.engine.models.workload import mapped
from gradcost.engine.techniques.pipeline.cutting import Cutting, Signature
from gradcost.engine.techniques.pipeline.graph.children import call_arguments
from gradcost.engine.techniques.pipeline.graph.part import Part
from gradcost.engine.techniques.pipeline.graph.program import Program, Values, last_uses
from gradcost.engine.techniques.pipeline.nests import take_apart
from gradcost.engine.techniques.pipeline.shared_state import share_state
from gradcost.errors import PipelineError


class Stage(nn.Module):
    """A run of a model's ops. It shares the model's parameters, by their names, and its mode.

    The first stage takes the model's arguments and the last gives its output. In between, each
    takes what the one before returned, which is one tensor or a tuple of all that is still needed.
    """

    def __init__(self, cutting: Cutting, index: int, example: object) -> None:
        super().__init__()
        self.cutting, self.index, self.example = cutting, index, example
        self.training = cutting.state.model.training
        share_state(self, cutting.state, cutting.held[index])

    def train(self, mode: bool = True) -> Self:
        self.cutting.state.model.train(mode)
        return super().train(mode)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = take_apart((args, kwargs))[1]
        tensors = self.cutting.state.read(self.cutting.held[self.index])
        device = next((t.device for t in (*given, *tensors.values())), torch.device("cpu"))
        part, values = self._bound(args, kwargs, device)
        program = part.program
        for value in program.overwritten.intersection(values):
            values[value] = mapped(values[value], _writable)
        onward = [] if part.is_last else _crossing(program, part.stop)
        relayed = {value: values[value] for value in onward if value in values}
        part.run(values, tensors, self.cutting.state, device)
        self.cutting.state.write({n: tensors[n] for n in program.changing_state & tensors.keys()})
        if part.is_last:
            return program.output(values)
        if program.export_error:
            return values[part.stop - 1]
        # gloo sends nothing else.
        outputs = tuple((relayed | values)[value].contiguous() for value in onward)
        return outputs[0] if len(outputs) == 1 else outputs

    def _bound(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device
    ) -> tuple[Part, Values]:
        cutting, first = self.cutting, self.cutting.programs.first
        if first.export_error:
            (argument,) = call_arguments(kwargs or args)
            part = cutting.first[self.index]
            if self.index:
                return part, {part.start - 1: argument}
            cutting.programs.signature(_like_example(args, kwargs, self.example), device)
            return part, dict(zip(first.inputs, take_apart(argument)[1], strict=True))
        if self.index == 0:
            inputs = _like_example(args, kwargs, self.example)
            cutting.latest = cutting.programs.signature(inputs, device)
            part = cutting.parts(cutting.latest)[0]
            return part, dict(zip(part.program.inputs, take_apart(inputs)[1], strict=True))
        tensors = take_apart(args)[1]
        part = self._part_for(tensors, device)
        return part, dict(zip(_crossing(part.program, part.start), tensors, strict=True))

    def _part_for(self, tensors: list[Tensor], device: torch.device) -> Part:
        """A later stage does not see the model's input, so it goes by the shapes that it gets."""
        shapes = [tuple(tensor.shape) for tensor in tensors]
        expected: list[tuple[int, ...]] = []
        for signature in self._guesses(shapes, device):
            part = self.cutting.parts(signature)[self.index]
            if (expected := _shapes(part)) == shapes:
                return part
        raise PipelineError(
            f"Stage {self.index} takes tensors of the shapes {expected}, or those of another "
            f"batch size, but got {shapes}. Give it what stage {self.index - 1} returned."
        )

    def _guesses(self, shapes: list[tuple[int, ...]], device: torch.device) -> Iterator[Signature]:
        programs, setting = self.cutting.programs, self.cutting.programs.setting(device)
        known = sorted(programs.variants, key=lambda signature: signature != self.cutting.latest)
        yield from (signature for signature in known if signature.setting == setting)
        yield (example := programs.signature(self.example, device))
        expected = _shapes(self.cutting.parts(example)[self.index])
        pairs = (
            pair for a, b in zip(shapes, expected, strict=False) for pair in zip(a, b, strict=False)
        )
        ratio = next((Fraction(new, old) for new, old in pairs if new != old and old), None)
        if ratio and (scaled := _with_batch_scaled(self.example, ratio)) is not None:
            yield programs.signature(scaled, device)


def _like_example(args: tuple[Any, ...], kwargs: dict[str, Any], example: object) -> object:
    """The arguments of a call, in the form in which `split` takes them."""
    if args and kwargs:
        raise PipelineError("Pass the first stage its inputs all by position, or all by name.")
    if kwargs or len(args) != 1:
        return kwargs or args
    if type(example) is tuple and len(example) == 1:
        return args
    is_whole = type(args[0]) is type(example) or not isinstance(args[0], tuple | dict)
    return args[0] if is_whole else args


def _crossing(program: Program, at: int) -> list[int]:
    last = last_uses(program.ops, program.outputs)
    return [value for value in (*range(at), *program.inputs) if last.get(value, -1) >= at]


def _shapes(part: Part) -> list[tuple[int, ...]]:
    return [part.program.forms[value].shape for value in _crossing(part.program, part.start)]


def _writable(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.requires_grad and tensor.is_leaf else tensor


def _with_batch_scaled(example: object, ratio: Fraction) -> object:
    nest, tensors = take_apart(example)
    size = next((len(tensor) for tensor in tensors if tensor.dim()), 0)
    if (size * ratio).denominator != 1:
        return None
    return nest.filled(
        [
            t.new_empty((int(size * ratio), *t.shape[1:]), device="meta")
            if t.shape[:1] == (size,)
            else t
            for t in tensors
        ]
    )


def stages_of(cutting: Cutting, example: object) -> list[Stage]:
    return [Stage(cutting, index, example) for index in range(len(cutting.first))]
