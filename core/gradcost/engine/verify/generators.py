"""Save and rewind the random generators of torch, Python and NumPy."""

import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

# Of any of the three. NumPy need not be installed.
Generator = Any


def defaults_of_torch(device: torch.device) -> list[Generator]:
    if device.type != "cuda":
        return [torch.default_generator]
    torch.cuda.init()
    index = torch.cuda.current_device() if device.index is None else device.index
    return [torch.default_generator, torch.cuda.default_generators[index]]


def generators_of(model: nn.Module) -> list[Generator]:
    """Those that are attributes of its modules."""
    numpy = sys.modules.get("numpy.random")
    kinds = (torch.Generator, *((numpy.RandomState, numpy.Generator) if numpy else ()))
    attributes = (value for module in model.modules() for value in vars(module).values())
    # A subclass of Random may have no state, as SystemRandom has none.
    return [v for v in attributes if isinstance(v, kinds) or type(v) is random.Random]


def saved_randomness(
    device: torch.device, generators: Iterable[Generator] = (), of_python: bool = True
) -> Callable[[], None]:
    """Returns a function that rewinds to now. Without `of_python` it rewinds only torch's."""
    every = [*defaults_of_torch(device), *_defaults_of_python(), *generators]
    return _saved(g for g in every if of_python or isinstance(g, torch.Generator))


def saved_python_randomness(model: nn.Module) -> Callable[[], None]:
    return _saved(_unseen_by_torch(model))


@contextmanager
def randomness_kept(device: torch.device, generators: Iterable[Generator] = ()) -> Iterator[None]:
    rewind = saved_randomness(device, generators)
    try:
        yield
    finally:
        rewind()


def python_randomness(model: nn.Module) -> list[object]:
    """It changes with every draw that torch does not see."""
    states = [_state_of(generator)[0] for generator in _unseen_by_torch(model)]
    return [leaf.tobytes() if hasattr(leaf, "tobytes") else leaf for leaf in tree_leaves(states)]


def all_randomness(model: nn.Module, device: torch.device) -> list[object]:
    """It changes with every draw."""
    every = [*defaults_of_torch(device), *generators_of(model)]
    of_torch = [g.get_state().tolist() for g in every if isinstance(g, torch.Generator)]
    return [*of_torch, *python_randomness(model)]


def _saved(generators: Iterable[Generator]) -> Callable[[], None]:
    saved = [*map(_state_of, generators)]

    def rewind() -> None:
        for state, set_state in saved:
            set_state(state)

    return rewind


def _unseen_by_torch(model: nn.Module) -> list[Generator]:
    every = [*_defaults_of_python(), *generators_of(model)]
    return [generator for generator in every if not isinstance(generator, torch.Generator)]


def _defaults_of_python() -> list[Generator]:
    """The modules have the methods of their default generators."""
    # NumPy imports its `random` on first use, which may be in the step.
    numpy = sys.modules.get("numpy")
    return [random, numpy.random] if numpy else [random]


def _state_of(generator: Generator) -> tuple[Any, Callable[[Any], object]]:
    """And the function that sets it."""
    if hasattr(generator, "getstate"):
        return generator.getstate(), generator.setstate
    if hasattr(generator, "get_state"):
        return generator.get_state(), generator.set_state
    return generator.bit_generator.state, partial(setattr, generator.bit_generator, "state")
