"""Save and rewind the random generators of torch, Python and NumPy."""

import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import torch
from torch import nn

from gradcost.engine.ops.private import tree_leaves

# Of any of the three. NumPy need not be installed.
Generator = Any


class RandomState:
    """Some generators as they are now. As a `with` block, it rewinds them at its end."""

    def __init__(self, generators: Iterable[Generator]) -> None:
        self._saved = [(generator, _accessors(generator)[0]()) for generator in generators]

    def rewind(self) -> None:
        for generator, state in self._saved:
            _accessors(generator)[1](state)

    def has_moved(self) -> bool:
        return any(_plain(state) != _plain(_accessors(g)[0]()) for g, state in self._saved)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.rewind()


@contextmanager
def drawing_from(generator: torch.Generator, state: torch.Generator) -> Iterator[None]:
    """`state` is a `clone_state`. Unlike a `RandomState`, that holds no tensor during the block."""
    current = generator.clone_state()
    generator.set_state(state.get_state())
    try:
        yield
    finally:
        generator.set_state(current.get_state())


def all_generators(model: nn.Module, device: torch.device) -> list[Generator]:
    """The default ones, and those that are attributes of the model's modules."""
    return [*defaults_of_torch(device), *defaults_of_python(), *generators_of(model)]


def of_torch(generators: Iterable[Generator]) -> list[Generator]:
    return [generator for generator in generators if isinstance(generator, torch.Generator)]


def unseen_by_torch(model: nn.Module) -> list[Generator]:
    every = [*defaults_of_python(), *generators_of(model)]
    return [generator for generator in every if not isinstance(generator, torch.Generator)]


def kinds_of_libraries() -> tuple[type, ...]:
    """The classes of torch's generators, and of NumPy's if that is in use."""
    numpy = sys.modules.get("numpy.random")
    return torch.Generator, *((numpy.RandomState, numpy.Generator) if numpy else ())


def generators_of(model: nn.Module) -> list[Generator]:
    kinds = kinds_of_libraries()
    attributes = (value for module in model.modules() for value in vars(module).values())
    # A subclass of Random may have no state, as SystemRandom has none.
    return [v for v in attributes if isinstance(v, kinds) or type(v) is random.Random]


def defaults_of_torch(device: torch.device) -> list[Generator]:
    if device.type != "cuda":
        return [torch.default_generator]
    torch.cuda.init()
    index = torch.cuda.current_device() if device.index is None else device.index
    return [torch.default_generator, torch.cuda.default_generators[index]]


def defaults_of_python() -> list[Generator]:
    """The modules have the methods of their default generators."""
    # NumPy imports its `random` on first use, which may be in the step.
    numpy = sys.modules.get("numpy")
    return [random, numpy.random] if numpy else [random]


def _accessors(generator: Generator) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    if hasattr(generator, "getstate"):
        return generator.getstate, generator.setstate
    if hasattr(generator, "get_state"):
        return generator.get_state, generator.set_state
    bits = generator.bit_generator
    return partial(getattr, bits, "state"), partial(setattr, bits, "state")


def _plain(state: object) -> list[object]:
    return [leaf.tolist() if hasattr(leaf, "tolist") else leaf for leaf in tree_leaves(state)]
