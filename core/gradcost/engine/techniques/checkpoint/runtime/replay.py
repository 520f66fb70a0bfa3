"""Make a dropped value again: run its missing ancestors, and free each after its last use."""

import weakref
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from gradcost.engine.ops.forms import leaves
from gradcost.engine.ops.private import version_of
from gradcost.engine.techniques.checkpoint.runtime import private
from gradcost.engine.techniques.checkpoint.runtime.values import Recipe, Value, View, copy_of
from gradcost.engine.verify.generators import drawing_from
from gradcost.errors import CheckpointError

# Sees each value that is made again, with its recipe.
Observer = Callable[[Recipe, Tensor], None]

_ORDER = attrgetter("rank", "index")


def recompute(target: Value, observer: Observer | None) -> Tensor:
    """A tensor on the target's storage. It must be called below autograd."""
    sweep = _Sweep(target, observer)
    grad_enabled = torch.is_grad_enabled()
    try:
        while sweep.recipes:
            # Popped, because a recipe that has run must not keep its inputs alive.
            sweep.run(sweep.recipes.pop())
    finally:
        private.set_grad_enabled(grad_enabled)
    return sweep.take(target, "backward")


class _Sweep:
    def __init__(self, target: Value, observer: Observer | None) -> None:
        self._observer = observer
        # Both by a value's id: the uses to come, and the tensors of values that stay dropped.
        self._uses = uses = {id(target): 1}
        self._passing: dict[int, Tensor] = {}
        found = {target.recipe}
        self.recipes = [recipe for recipe in found if recipe is not None]
        for recipe in self.recipes:
            for value in recipe.inputs:
                if value.recipe is not None:
                    uses[id(value)] = uses.get(id(value), 0) + 1
                    if value.recipe not in found:
                        found.add(value.recipe)
                        self.recipes.append(value.recipe)
        self.recipes.sort(key=_ORDER, reverse=True)

    def take(self, value: Value, user: str) -> Tensor:
        tensor = value.tensor
        if tensor is None:
            key = id(value)
            self._uses[key] -= 1
            return self._passing[key] if self._uses[key] else self._passing.pop(key)
        if value.version is not None and version_of(tensor) != value.version:
            raise CheckpointError(
                f"{user} must run again, but its input of shape {tuple(tensor.shape)} was changed "
                "in place after the forward pass used it. Change it after backward(), or "
                "change a clone."
            )
        return tensor

    def run(self, recipe: Recipe) -> None:
        if recipe.span is None:
            self._run(recipe)
        else:
            with recipe.span():
                self._run(recipe)

    def _run(self, recipe: Recipe) -> None:
        recipe.drops -= 1
        bases = [self.take(value, recipe.name) for value in recipe.inputs]
        old = [(place, weakref.ref(recipe.inputs[place])) for place, _ in recipe.overwrites]
        # On the last run, an input that nothing else needs dies here, and can be written over.
        if recipe.drops <= 0:
            recipe.inputs = []
        for place, reference in old:
            if self._is_still_needed(reference()):
                bases[place] = copy_of(bases[place].untyped_storage())
        result = _call(recipe, bases)
        results = [result] if type(result) is Tensor else list(leaves(result, Tensor))
        for place, reference in recipe.outputs:
            self._deliver(recipe, reference(), results[place])
        for place, reference in recipe.overwrites:
            self._deliver(recipe, reference(), bases[place])

    def _is_still_needed(self, value: Value | None) -> bool:
        return value is not None and (value.tensor is not None or id(value) in self._passing)

    def _deliver(self, recipe: Recipe, value: Value | None, tensor: Tensor) -> None:
        if value is None or value.recipe is None:
            return
        if self._observer is not None:
            self._observer(recipe, tensor)
        if recipe.drops <= 0:
            value.tensor, value.recipe = tensor, None
        elif id(value) in self._uses:
            self._passing[id(value)] = tensor


def _call(recipe: Recipe, bases: list[Tensor]) -> Any:
    args = _filled(recipe.args, bases)
    kwargs = recipe.kwargs
    if kwargs:
        kwargs = dict(zip(kwargs, _filled(kwargs.values(), bases), strict=True))
    # An LSTM makes its workspace only while gradients are on.
    private.set_grad_enabled(recipe.grad_enabled)
    state, generator = recipe.random_state, recipe.generator
    if state is None:
        return recipe.call(*args, **kwargs)
    if generator is None:
        return recipe.call(*args, **kwargs, generator=state.clone_state())
    with drawing_from(generator, state):
        return recipe.call(*args, **kwargs)


def _filled(template: Any, bases: list[Tensor]) -> list[Any]:
    filled = []
    for item in template:
        kind = type(item)
        if kind is View:
            tensor = item.on(bases[item.place])
            filled.append(tensor.requires_grad_() if item.requires_grad else tensor)
        else:
            filled.append(_filled(item, bases) if kind is list else item)
    return filled
