"""A model with one batch: all that a step needs."""

import copy
from collections import UserDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from operator import setitem
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from gradcost.engine.models.quantized import move
from gradcost.engine.ops.private import tree_leaves, tree_map
from gradcost.errors import SpecError
from gradcost.spec.names import advice

# The label that torch's and Hugging Face's losses leave out.
IGNORED_LABEL = -100


@dataclass(frozen=True, kw_only=True)
class Workload:
    model: nn.Module
    # A tensor, a tuple of arguments or a dict of keyword arguments.
    inputs: Any
    target: Any = None
    loss: Callable[[Any, Any], Tensor] | None = None
    # Fields of the model's spec whose defaults only the built model can tell.
    resolved: dict[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    # What is called with the inputs, if that is not the model itself.
    call: Callable[..., Any] | None = None
    # They are shown the output of each forward pass that belongs to the step.
    observers: tuple[Callable[[Any], object], ...] = ()
    # A factory's own.
    optimizer: torch.optim.Optimizer | None = None
    # A factory's whole step, and the modules that it named. `model` is then empty.
    step: Callable[[], object] | None = None
    models: Mapping[str, nn.Module] = field(default_factory=dict)

    @classmethod
    def from_factory(cls, returned: object) -> Self:
        keys = ("model", "inputs", "target", "loss", "optimizer", "step", "models")
        if not isinstance(returned, Mapping):
            raise SpecError(
                f"model.factory: returned a {type(returned).__name__}. "
                "Return a dict with model and inputs, and optionally target, loss and optimizer. "
                "Or return one with step."
            )
        for key in returned.keys() - keys:
            raise SpecError(f"model.factory: returned the key {key!r}. {advice(str(key), keys)}")
        if "step" in returned:
            return cls._of_step(returned)
        if "models" in returned:
            raise SpecError(
                "model.factory: returned the key 'models', which only goes with the key 'step'. "
                "Return the module under the key 'model'."
            )
        optimizer = returned.get("optimizer")
        if not (optimizer is None or isinstance(optimizer, torch.optim.Optimizer)):
            found = type(optimizer).__name__
            raise SpecError(
                f"model.factory: its optimizer is a {found}. Return a torch.optim.Optimizer, "
                "or a whole step that calls yours."
            )
        for key in {"model", "inputs"} - returned.keys():
            raise SpecError(f"model.factory: returned no {key!r}. Add it to the dict.")
        if not isinstance(returned["model"], nn.Module):
            found = type(returned["model"]).__name__
            raise SpecError(f"model.factory: its model is a {found}. Return an nn.Module.")
        inputs = returned["inputs"]
        inputs = dict(inputs) if isinstance(inputs, Mapping) else inputs
        return cls(**{**returned, "inputs": inputs})

    @classmethod
    def _of_step(cls, returned: Mapping[str, Any]) -> Self:
        for key in sorted(returned.keys() - {"step", "models"}):
            raise SpecError(
                f"model.factory: returned {key!r} beside step, which is the whole step. "
                "Remove it. Modules can be named in a dict under models."
            )
        step, models = returned["step"], returned.get("models") or {}
        if not callable(step):
            found = type(step).__name__
            raise SpecError(
                f"model.factory: its step is a {found}. Return a function of no arguments."
            )
        if not (
            isinstance(models, Mapping) and all(isinstance(m, nn.Module) for m in models.values())
        ):
            raise SpecError("model.factory: its models should be a dict of names and nn.Modules.")
        return cls(
            model=nn.Module(), inputs=(), step=step, models={str(k): m for k, m in models.items()}
        )

    def modules(self) -> nn.ModuleList:
        """The model, and the loss if that is a module, which may have parameters of its own."""
        return nn.ModuleList(
            part for part in (self.model, self.loss) if isinstance(part, nn.Module)
        )

    def tensors(self) -> list[Tensor]:
        return tensors_in((self.inputs, self.target))

    def clear_gradients(self) -> None:
        self.modules().zero_grad(set_to_none=True)
        for tensor in self.tensors():
            if tensor.is_leaf:
                tensor.grad = None

    def with_tensors(self, change: Callable[[Tensor], Tensor]) -> Self:
        """Change each tensor of the batch once, so that one used twice is still one."""
        changed = {id(tensor): tensor for tensor in self.tensors()}
        changed = {key: change(tensor) for key, tensor in changed.items()}
        inputs, target = mapped((self.inputs, self.target), lambda t: changed[id(t)])
        return replace(self, inputs=inputs, target=target)

    def placed(self, device: torch.device, dtype: torch.dtype | None) -> Self:
        for module in self.modules():
            move(module, device, dtype)

        def place(tensor: Tensor) -> Tensor:
            moved = tensor.to(device, dtype if tensor.is_floating_point() else None)
            # A history would be differentiated again in every step, which autograd refuses.
            unchanged = moved is tensor and tensor.is_leaf
            return moved if unchanged else moved.detach().requires_grad_(tensor.requires_grad)

        return self.with_tensors(place)

    def forward(self) -> Any:
        return self.observed(self.run())

    def run(self) -> Any:
        call = self.model if self.call is None else self.call
        if isinstance(self.inputs, dict):
            return call(**self.inputs)
        if isinstance(self.inputs, tuple) and not isinstance(self.inputs, PackedSequence):
            return call(*self.inputs)
        return call(self.inputs)

    def observed(self, output: Any) -> Any:
        for observer in self.observers:
            observer(output)
        return output

    def loss_of(self, output: Any) -> Tensor:
        if self.loss is not None:
            loss = self.loss(output, self.target)
        elif isinstance(output, Mapping) and "loss" in output:
            loss = output["loss"]
        else:
            loss = getattr(output, "loss", output)
        return one_number(
            loss,
            "model: the loss should be one number, but is of {}. Give a "
            "loss(output, target), or pass labels to a model that computes its own.",
        )


def has_lazy_layers(model: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers())))


def initialise_lazy_layers(workload: Workload) -> None:
    if has_lazy_layers(workload.model):
        with torch.no_grad():
            workload.run()
        torch.clear_autocast_cache()


def one_number(loss: object, complaint: str) -> Tensor:
    """`complaint` has a `{}` for the shape or the type that the loss has instead."""
    if isinstance(loss, Tensor) and loss.numel() == 1:
        return loss
    found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
    raise SpecError(complaint.format(found))


def tensors_in(nest: object) -> list[Tensor]:
    if isinstance(nest, Tensor):
        return [nest]
    tensors = []
    for leaf in tree_leaves(nest):
        if isinstance(leaf, Tensor):
            tensors.append(leaf)
        else:
            tensors += [tensor for value in _fields(leaf).values() for tensor in tensors_in(value)]
    return tensors


def mapped(nest: Any, change: Callable[[Tensor], Tensor]) -> Any:
    def map_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return change(leaf)
        if not tensors_in(leaf):
            return leaf
        values = {name: mapped(own, change) for name, own in _fields(leaf).items()}
        if isinstance(leaf, Mapping) and not isinstance(leaf, dict | UserDict):
            return values  # A copy of it may share its items.
        result = copy.copy(leaf)
        assign = setitem if isinstance(leaf, Mapping) else object.__setattr__
        for name, value in values.items():
            assign(result, name, value)
        return result

    return tree_map(map_leaf, nest)


def _fields(leaf: Any) -> dict[str, Any]:
    """torch's own tree functions do not look inside these, such as what a tokenizer returns."""
    if isinstance(leaf, Mapping | SimpleNamespace):
        return dict(leaf if isinstance(leaf, Mapping) else vars(leaf))
    is_instance = is_dataclass(leaf) and not isinstance(leaf, type)
    return {field.name: getattr(leaf, field.name) for field in fields(leaf)} if is_instance else {}
