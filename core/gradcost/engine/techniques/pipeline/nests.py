"""Take the tensors out of a nest of containers, and put others in their places."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from gradcost.engine.ops.private import TreeSpec, tree_flatten, tree_unflatten
from gradcost.errors import PipelineError

_DEEPEST = 12


@dataclass(frozen=True)
class _Hole:
    pass


@dataclass(frozen=True)
class _Record:
    """An object that torch's tree functions do not look inside."""

    kind: type
    attributes: "Nest"


@dataclass(frozen=True)
class Nest:
    """All of a value but its tensors."""

    shape: TreeSpec
    leaves: tuple[Any, ...]

    def filled(self, tensors: Sequence[Any]) -> Any:
        return self._filled(iter(tensors))

    def __reduce__(self) -> tuple[Any, ...]:
        # torch warns when it reads a pickled tree.
        return _unpickled, (_branches(self.shape), self.leaves)

    def _filled(self, tensors: Iterator[Any]) -> Any:
        return tree_unflatten([_restored(leaf, tensors) for leaf in self.leaves], self.shape)


def _branches(shape: TreeSpec) -> Any:
    return (
        None
        if shape.is_leaf()
        else (shape.type, shape.context, [*map(_branches, shape.children())])
    )


def _unpickled(branches: Any, leaves: tuple[Any, ...]) -> Nest:
    def tree(node: Any) -> TreeSpec:
        return TreeSpec(node[0], node[1], [*map(tree, node[2])]) if node else tree_flatten(0)[1]

    return Nest(tree(branches), leaves)


def take_apart(value: object) -> tuple[Nest, list[Tensor]]:
    tensors: list[Tensor] = []
    return _nest(value, tensors, 0), tensors


def _nest(value: object, tensors: list[Tensor], depth: int) -> Nest:
    if depth > _DEEPEST:
        raise PipelineError(
            f"A {type(value).__name__} that goes into or out of a stage refers to itself. "
            "Pass tensors, or tuples, dicts and dataclasses of them."
        )
    leaves, shape = tree_flatten(value)
    return Nest(shape, tuple(_emptied(leaf, tensors, depth) for leaf in leaves))


def _emptied(leaf: Any, tensors: list[Tensor], depth: int) -> Any:
    if isinstance(leaf, Tensor):
        tensors.append(leaf)
        return _Hole()
    kind = type(leaf)
    if kind.__module__.startswith("transformers.") and kind.__name__.endswith("Cache"):
        # Training never reads it, and every stage would send its keys and values to the last.
        return None
    attributes = _attributes(leaf)
    return _Record(kind, _nest(attributes, tensors, depth + 1)) if attributes else leaf


def _attributes(leaf: Any) -> dict[str, Any]:
    if isinstance(leaf, type | Enum | ModuleType | nn.Module):
        return {}
    if is_dataclass(leaf):
        return {field.name: getattr(leaf, field.name) for field in fields(leaf)}
    return {} if callable(leaf) else dict(getattr(leaf, "__dict__", {}))


def _restored(leaf: Any, tensors: Iterator[Any]) -> Any:
    if isinstance(leaf, _Hole):
        return next(tensors)
    if not isinstance(leaf, _Record):
        return leaf
    restored: object = leaf.kind.__new__(leaf.kind)  # type: ignore[call-overload]
    for name, value in leaf.attributes._filled(tensors).items():
        object.__setattr__(restored, name, value)
    return restored
