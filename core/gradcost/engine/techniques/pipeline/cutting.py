"""A model with its cuts.

An exported graph is fixed to one shape and one mode. So each new shape of input, `eval()`, grad
mode, autocast or value of a plain attribute gets an export of its own, on first use, and the cuts
are carried over to it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from gradcost.engine.techniques.pipeline.graph.attributes import digest_of
from gradcost.engine.techniques.pipeline.graph.balance import carried_over
from gradcost.engine.techniques.pipeline.graph.children import by_children, call_arguments, is_chain
from gradcost.engine.techniques.pipeline.graph.export import exported
from gradcost.engine.techniques.pipeline.graph.export_guard import NotExportableError
from gradcost.engine.techniques.pipeline.graph.part import Part, parts_of
from gradcost.engine.techniques.pipeline.graph.program import Form, Program
from gradcost.engine.techniques.pipeline.modes import Modes
from gradcost.engine.techniques.pipeline.nests import Nest, take_apart
from gradcost.engine.techniques.pipeline.state import State, is_trained
from gradcost.errors import PipelineError

_REMEMBERED_EXPORTS = 256


class Setting(NamedTuple):
    device_type: str
    modes: Modes
    # Of the modules' plain attributes, among them whether each is training.
    digest: str


class Signature(NamedTuple):
    """All that an export depends on."""

    setting: Setting
    nest: str
    forms: tuple[Form, ...]


@dataclass(frozen=True)
class Variant:
    program: Program
    # The input that it was exported for, without its data.
    nest: Nest


class Programs:
    """The exports of one model. The first is the one in which cuts are chosen."""

    def __init__(self, model: nn.Module, variants: dict[Signature, Variant] | None = None) -> None:
        self.state = State(model)
        self.variants = dict(variants or {})
        self._modules = list(model.modules())

    @property
    def first(self) -> Program:
        return next(iter(self.variants.values())).program

    def setting(self, device: torch.device) -> Setting:
        # Children run as they are, and may count in their attributes.
        is_frozen = not (self.variants and self.first.export_error)
        digest = digest_of(self._modules) if is_frozen else str([m.training for m in self._modules])
        return Setting(device.type, Modes.now(device), digest)

    def signature(self, inputs: object, device: torch.device) -> Signature:
        return self.signatures([inputs], device)[0]

    def signatures(self, microbatches: Sequence[object], device: torch.device) -> list[Signature]:
        """Exports the model for each of them under the present modes, unless that is done."""
        setting, signatures = self.setting(device), []
        for given in microbatches:
            inputs = as_called(self.state.model, given)
            nest, tensors = take_apart(inputs)
            forms = tuple(Form(tuple(tensor.shape), tensor.dtype) for tensor in tensors)
            signatures.append(signature := Signature(setting, repr(nest), forms))
            if signature not in self.variants:
                self.variants[signature] = Variant(self._program(inputs, nest, device), nest)
        for old in [*self.variants][1:-_REMEMBERED_EXPORTS]:
            if old not in signatures:
                del self.variants[old]
        return signatures

    def _program(self, inputs: object, nest: Nest, device: torch.device) -> Program:
        model = self.state.model
        if self.variants and self.first.export_error:
            if nest != next(iter(self.variants.values())).nest:
                raise PipelineError(
                    "The input's containers or plain values are not those that the model was split "
                    "with. Split it again with this input."
                )
            return self.first
        try:
            return exported(self.state, inputs, device)
        except NotExportableError as error:
            if is_chain(model) and not self.variants:
                return by_children(self.state, inputs, str(error))
            raise PipelineError(
                f"The model cannot be split, because it does not export: {error}. Rewrite that "
                "with torch's ops or a torch.library op, or make the model an nn.Sequential, "
                "which is then cut between its children."
            ) from error.__cause__


def as_called(model: nn.Module, inputs: object) -> object:
    return call_arguments(inputs) if is_chain(model) else inputs


class Cutting:
    def __init__(self, programs: Programs, cuts: Sequence[int]) -> None:
        self.programs, self.state, self.cuts = programs, programs.state, list(cuts)
        self.first = parts_of(programs.first, cuts)
        # The state that each part holds. Several hold a tied weight.
        self.held = _held(self.first, self.state)
        # What the first stage was last called with, where stages are called as modules.
        self.latest: Signature | None = None
        self._parts = {programs.first: self.first}

    def parts(self, signature: Signature) -> list[Part]:
        program = self.programs.variants[signature].program
        if program not in self._parts:
            parts = parts_of(program, carried_over(self.cuts, self.programs.first, program))
            for part, held in zip(parts, self.held, strict=True):
                for name in set(part.state).difference(held):
                    raise PipelineError(
                        f"With this input or mode, part {part.index} needs {name}, which another "
                        "part holds. Split the model again with it."
                    )
            known = {variant.program for variant in self.programs.variants.values()}
            self._parts = {p: own for p, own in self._parts.items() if p in known}
            self._parts[program] = parts
        return self._parts[program]

    def held_by(self, stage: int, stages: int) -> list[str]:
        """In the model's order."""
        names = {name for own in self.held[stage::stages] for name in own}
        return [name for name in self.state.slots if name in names]

    def keep(self, stage: int, stages: int, device: torch.device) -> None:
        """Move the stage's state to the device, and free the rest."""
        own = self.held_by(stage, stages)
        others = [name for name in self.state.slots if name not in own]
        for name, tensor in self.state.read(others).items():
            # A loss function may have kept it, and its gradient would stay in this process.
            if is_trained(tensor):
                tensor.register_hook(partial(_refuse_gradient, name))
        self.state.move(others, lambda tensor: tensor.to("meta"))
        self.state.move(own, lambda tensor: tensor.to(device))

    def tied(self, stages: int) -> dict[str, tuple[int, ...]]:
        """The weights that several stages hold, and those stages."""
        holders: dict[str, set[int]] = {name: set() for name in self.state.slots}
        for index, names in enumerate(self.held):
            for name in names:
                holders[name].add(index % stages)
        return {
            name: tuple(sorted(holders[name]))
            for name, tensor in self.state.read().items()
            if len(holders[name]) > 1 and (is_trained(tensor) or isinstance(tensor, nn.Parameter))
        }


def _refuse_gradient(name: str, _: object) -> None:
    raise PipelineError(
        f"The loss uses {name}, which another stage holds. Have the model compute that term, or "
        "use the optimizer's weight decay."
    )


def _held(parts: list[Part], state: State) -> list[list[str]]:
    """What no op reads goes with its neighbour in the model, as another mode may read it."""
    held = [list(part.state) for part in parts]
    homes = {name: part.index for part in reversed(parts) for name in part.state}
    modules = {state.slots[name][0].path: index for name, index in homes.items()}
    home = 0
    for name, slots in state.slots.items():
        home = homes.get(name, modules.get(slots[0].path, home))
        if name not in homes:
            held[home].append(name)
    return held
