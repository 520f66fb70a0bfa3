"""One micro-batch's way through one part: forward, perhaps forward again, and backward."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks

from gradcost.engine.measure.recorder import scope
from gradcost.engine.models.workload import mapped
from gradcost.engine.techniques.pipeline.graph.part import Part
from gradcost.engine.techniques.pipeline.graph.program import Values
from gradcost.engine.techniques.pipeline.modes import Modes
from gradcost.engine.techniques.pipeline.nests import take_apart
from gradcost.engine.techniques.pipeline.private import version_of
from gradcost.engine.techniques.pipeline.runtime.batch_norm import DeferredBatchNorm
from gradcost.engine.techniques.pipeline.runtime.messages import Message
from gradcost.engine.techniques.pipeline.runtime.split_backward import backward_to_inputs
from gradcost.engine.techniques.pipeline.state import State, Tensors
from gradcost.engine.verify.generators import Generator, RandomState, of_torch
from gradcost.errors import PipelineError

# By the index of the part at the other end.
Messages = dict[int, Message]


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What all the passes of a step share."""

    state: State
    device: torch.device
    modes: Modes
    generators: list[Generator]
    batch_norm: DeferredBatchNorm | None = None
    # Every value that arrives hangs from it in the autograd graph.
    anchor: Tensor = field(default_factory=lambda: torch.empty(0, device="cpu", requires_grad=True))


class _Arrive(torch.autograd.Function):
    """As a leaf, a value could not be written to, and would live until its gradient came."""

    @staticmethod
    def forward(ctx: Any, _: Tensor, box: list[Tensor], sink: list[Any], index: int) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.sink, ctx.index = sink, index
        return box.pop()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, ...]:
        ctx.sink[ctx.index] = gradient
        return None, None, None, None


@dataclass(frozen=True)
class _Checkpoint:
    arrived: Messages
    changing_state: Tensors
    rewind: Callable[[], None]
    versions: list[int]


class Pass:
    def __init__(
        self, setup: Setup, part: Part, inputs: list[Tensor], finish: Callable[[Any], Any]
    ) -> None:
        """`finish` turns the model's output into the loss. Only the last part calls it."""
        # Of the last part: what `finish` gave, without its history.
        self.result: Any = None
        self._setup, self._part, self._finish = setup, part, finish
        self._inputs = dict(zip(part.program.inputs, inputs, strict=True))
        self._checkpoint: _Checkpoint | None = None
        # Only the outputs' places in the graph are kept, so their memory goes once they are sent.
        self._edges: dict[int, list[GradientEdge | None]] = {}
        self._seed: Tensor | None = None
        self._gradients: dict[int, list[Tensor | None]] = {}
        self._rest: Callable[[], None] | None = None

    def forward(self, arrived: Messages, checkpoint: bool) -> Messages:
        setup, part = self._setup, self._part
        tensors = setup.state.read(part.state)
        changing = part.program.changing_state.intersection(tensors)
        with scope("forward", phase="forward"), ExitStack() as stack:
            if checkpoint:
                # An exported part draws from torch's generators alone.
                used = setup.generators if part.program.export_error else of_torch(setup.generators)
                self._checkpoint = _Checkpoint(
                    dict(arrived),
                    {name: _copy(tensors[name]) for name in changing},
                    RandomState(used).rewind,
                    self._versions(arrived),
                )
                # Not `no_grad`, under which a model may take other kernels, or other branches.
                stack.enter_context(saved_tensors_hooks(lambda _: None, _not_saved))
            if setup.batch_norm is not None:
                stack.enter_context(setup.batch_norm.collecting(tensors))
            outputs = self._run(arrived, tensors)
            stack.close()
            setup.state.write({name: tensors[name] for name in changing})
            if checkpoint:
                self._edges = {}
            if part.is_last:
                result = outputs.pop(part.index)
                self.result = mapped(result, Tensor.detach) if setup.modes.grad else result
            return {reader: Message.of(values, setup.device) for reader, values in outputs.items()}

    @property
    def needs_recompute(self) -> bool:
        return self._checkpoint is not None

    def recompute(self) -> None:
        setup, checkpoint = self._setup, self._checkpoint
        assert checkpoint is not None
        if self._versions(checkpoint.arrived) != checkpoint.versions:
            raise PipelineError(
                f"Part {self._part.index} changed its input in place, which it did not do when the "
                "model was split, so it cannot be recomputed. Set checkpoint to never."
            )
        with scope("recompute", phase="recompute"), RandomState(setup.generators):
            checkpoint.rewind()
            self._checkpoint = None
            tensors = setup.state.read(self._part.state) | checkpoint.changing_state
            self._run(checkpoint.arrived, tensors)

    def backward(self, arrived: Messages, inputs_only: bool) -> Messages:
        """With `inputs_only`, `weights` does the rest."""
        with scope("backward", phase="backward"):
            roots, seeds = self._roots(arrived)
            if inputs_only:
                self._rest = backward_to_inputs(roots, seeds, self._setup.anchor)
            elif roots:
                torch.autograd.backward(roots, seeds)
            del roots, seeds
            device = self._setup.device
            messages = {
                origin: Message.of(sink, device) for origin, sink in self._gradients.items()
            }
            for sink in self._gradients.values():
                sink.clear()
            return messages

    def weights(self) -> None:
        rest, self._rest = self._rest, None
        assert rest is not None
        with scope("backward for weights", phase="backward"):
            rest()

    def _roots(self, arrived: Messages) -> tuple[list[GradientEdge], list[Tensor]]:
        given = {origin: m.header.nest.filled(m.tensors) for origin, m in arrived.items()}
        given[self._part.index] = [self._seed]
        pairs = [
            (edge, gradient)
            for reader, edges in self._edges.items()
            for edge, gradient in zip(edges, given[reader], strict=True)
            if edge is not None and gradient is not None
        ]
        arrived.clear()
        self._edges, self._seed = {}, None
        return [edge for edge, _ in pairs], [gradient for _, gradient in pairs]

    def _run(self, arrived: Messages, tensors: Tensors) -> dict[int, Any]:
        """Gives the values for each reader. The last part's result stands under its own index."""
        setup, part = self._setup, self._part
        with self._in_modes():
            values = self._values(arrived)
            part.run(values, tensors, setup.state, setup.device)
            outputs = {reader: [values[v] for v in sent] for reader, sent in part.sends.items()}
            if part.is_last:
                box = [part.program.output(values)]
                values.clear()
                outputs[part.index] = self._finish(box.pop())
            if setup.modes.grad:
                self._edges = {
                    reader: [
                        get_gradient_edge(t) if t.requires_grad else None
                        for t in take_apart(sent)[1]
                    ]
                    for reader, sent in outputs.items()
                }
                self._seed = torch.ones_like(outputs[part.index]) if part.is_last else None  # type: ignore[arg-type]
        return outputs

    @contextmanager
    def _in_modes(self) -> Iterator[None]:
        try:
            with self._setup.modes.entered(self._setup.device):
                yield
        finally:
            # A weight's cast belongs to the graph of the pass that made it.
            torch.clear_autocast_cache()

    def _values(self, arrived: Messages) -> Values:
        part, overwritten = self._part, self._part.program.overwritten
        # Slices of one batch share a version counter, so none may be written to.
        values = {
            value: self._inputs[value].to(self._setup.device, copy=value in overwritten)
            for value in part.inputs
        }
        for origin, names in part.receives.items():
            message = arrived.pop(origin)
            sink = self._gradients[origin] = [None] * len(message.tensors)
            tensors = [
                _Arrive.apply(self._setup.anchor, [tensor.detach()], sink, index)  # type: ignore[no-untyped-call]
                if message.header.differentiable[index]
                else tensor
                for index, tensor in enumerate(message.tensors)
            ]
            for name, value in zip(names, message.header.nest.filled(tensors), strict=True):
                is_kept = self._checkpoint is not None and name in overwritten
                values[name] = mapped(value, Tensor.clone) if is_kept else value
        return values

    def _versions(self, arrived: Messages) -> list[int]:
        tensors = [tensor for message in arrived.values() for tensor in message.tensors]
        tensors += [self._inputs[value] for value in self._part.inputs]
        return [version_of(tensor) for tensor in tensors]


def _copy(tensor: Tensor) -> Tensor:
    """A trained tensor has to stay itself, to get its gradient."""
    return tensor if tensor.requires_grad else tensor.clone()


def _not_saved(_: None) -> NoReturn:
    raise PipelineError(
        "The model takes gradients inside its forward pass, so a stage cannot be recomputed. Set "
        "checkpoint to never."
    )
