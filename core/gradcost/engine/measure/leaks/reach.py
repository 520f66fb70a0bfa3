"""Follow references from the program's variables, to say what holds each tensor and array.

The collector can list an object's referrers, but scans every object to do so, and knows no names.
One walk forwards names everything at once. No property or `__getattr__` of the user's runs.
"""

import gc
import sys
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import _lru_cache_wrapper, partial
from itertools import islice
from queue import Queue
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from gradcost.engine.measure.leaks.roots import Named, is_projects, named
from gradcost.engine.measure.recorder.private import MODULE_TABLES
from gradcost.system.printable import printable

_MOST_OBJECTS = 200_000
# Of a longer collection, such as a dataset, only the newest items are followed.
_MOST_ITEMS = 2_000
_MOST_FIELDS = 32
_LONGEST_PATH = 150
_POINTER_BYTES = 8
_LEAVES = frozenset([int, float, complex, str, bytes, bytearray])
_NOT_FOLLOWED = ("gradcost.", "logging", "threading", "_pytest.", "IPython.", "ipykernel.")
_OF_DATA = ("builtins", "numpy", "torch")


class Holder(NamedTuple):
    # As Python would write it. `[]` stands for any item of a collection.
    path: str
    # The outermost collection on that path, such as `kept (a list)`.
    collection: str | None = None
    # Whether that drops old items by itself.
    is_bounded: bool = False

    @property
    def words(self) -> str:
        kind = "an attribute" if "." in self.path else "a variable"
        return printable(self.collection or f"{self.path} ({kind})")

    def then(self, step: str) -> "Holder":
        return Holder((self.path + step)[:_LONGEST_PATH], self.collection, self.is_bounded)

    def item(self, kind: str, is_bounded: bool = False) -> "Holder":
        if self.collection:
            return Holder(f"{self.path}[]", self.collection, self.is_bounded)
        return Holder(f"{self.path}[]", f"{self.path} (a {kind})", is_bounded or self.is_bounded)


# An object, the way to it, and how many like it it stands for.
_Visit = tuple[Any, Holder, float]


class Reach:
    """It holds the tensors that it found, so drop it before the program goes on."""

    def __init__(self, roots: Iterable[Named]) -> None:
        # By id.
        self.tensors: dict[int, tuple[torch.Tensor, Holder]] = {}
        self.modules: dict[int, tuple[nn.Module, str]] = {}
        # Of Python objects and arrays, by holder, and the last of the largest among them.
        self.host_bytes: Counter[str] = Counter()
        self.largest: dict[str, tuple[int, object]] = {}
        # Of each collection: its id, and that of its first item.
        self.identities: dict[str, tuple[int, int]] = {}
        self._tables: set[int] = set()
        numpy = sys.modules.get("numpy")
        self._arrays: tuple[type, ...] = (numpy.ndarray, numpy.generic) if numpy else ()
        self._walk(deque((value, Holder(name), 1.0) for name, value in roots))

    def _walk(self, unvisited: deque[_Visit]) -> None:
        seen: dict[int, object] = {}
        while unvisited and len(seen) < _MOST_OBJECTS:
            value, holder, weight = unvisited.popleft()
            kind = type(value)
            if issubclass(kind, torch.Tensor):
                # A loop's variable also holds the newest item of the list that leaks.
                known = self.tensors.get(id(value))
                if known is None or (holder.collection and not known[1].collection):
                    self.tensors[id(value)] = value, holder
            elif kind in _LEAVES:
                self.count(value, sys.getsizeof(value), holder, weight)
            elif value is not None and (
                id(value) not in seen or self._is_kept(value, holder, seen)
            ):
                seen[id(value)] = holder.collection
                with suppress(RuntimeError):  # Another thread changed it meanwhile.
                    unvisited.extend(self._inside(value, kind, holder, weight))

    def _is_kept(self, value: object, holder: Holder, seen: dict[int, object]) -> bool:
        """Whether a loop's variable has led to this before, and now a collection does."""
        is_data = issubclass(type(value), (dict, tuple, *self._arrays))
        return is_data and holder.collection is not None and seen[id(value)] is None

    def count(self, value: object, size: int, holder: Holder, weight: float = 1) -> None:
        if not holder.is_bounded and (holder.collection or size > 1000):
            words = holder.words
            self.host_bytes[words] += round(size * weight)
            if size >= self.largest.get(words, (0,))[0]:
                self.largest[words] = size, value

    def _inside(self, value: Any, kind: type, holder: Holder, weight: float) -> Iterator[_Visit]:
        if issubclass(kind, self._arrays):
            self.count(value, sys.getsizeof(value), holder, weight)
            yield value.base, holder, weight
        elif issubclass(kind, dict | list | tuple | set | frozenset | deque):
            yield from self._items(value, kind, holder, weight)
        elif kind is _lru_cache_wrapper:
            cache = holder.item("cache", value.cache_info().maxsize is not None)
            yield from ((item, cache, weight) for item in gc.get_referents(value))
        else:
            if issubclass(kind, Queue) and vars(value).get("maxsize", 0) > 0:
                holder = holder._replace(is_bounded=True)
            if issubclass(kind, nn.Module):
                self.modules.setdefault(id(value), (value, holder.path))
            if (table := _globals_of(value, kind)) and id(table) not in self._tables:
                self._tables.add(id(table))
                yield from ((field, Holder(name), 1) for name, field in named([table]))
            if _is_projects_class(kind):
                yield kind, Holder(kind.__name__), 1
            for name, field in _fields(value, kind):
                is_closure = kind is FunctionType and not holder.collection
                yield field, Holder(name) if is_closure else holder.then(f".{name}"), weight

    def _items(self, value: Any, kind: type, holder: Holder, weight: float) -> Iterator[_Visit]:
        base: Any = next(
            b for b in (dict, list, tuple, deque, set, frozenset) if issubclass(kind, b)
        )
        if not (length := base.__len__(value)):
            return
        if length <= _MOST_FIELDS and (fields := _as_record(value, base)):
            yield from ((item, holder.then(step), weight) for step, item in fields)
            return
        inner = holder.item(base.__name__, base is deque and value.maxlen is not None)
        if not inner.is_bounded:
            self.host_bytes[inner.words] += round(length * _POINTER_BYTES * weight)
        items = dict.values(value) if base is dict else base.__iter__(value)
        if not holder.collection:
            first = next(iter(dict.values(value)) if base is dict else base.__iter__(value))
            self.identities[inner.words] = id(value), id(first)
        # Items of items are thinned as well, or a dataset of lists would take the whole walk.
        most = _MOST_FIELDS if holder.collection else _MOST_ITEMS
        weight *= max(1, length / most)
        newest = list(islice(items, max(0, length - most), None))
        if _LEAVES.issuperset(map(type, newest)):
            self.count(newest[-1], sum(map(sys.getsizeof, newest)), inner, weight)
        else:
            yield from ((item, inner, weight) for item in newest)


def _as_record(value: Any, base: type) -> list[tuple[str, object]] | None:
    """The items of a collection that is a fixed set of fields, such as a list of callbacks."""
    if base is dict:
        is_named = all(
            type(key) is str and not any(map(str.isdigit, key)) for key in dict.keys(value)
        )
        return [(f'["{key}"]', item) for key, item in dict.items(value)] if is_named else None
    if base is list:
        kinds = {type(item) for item in list.__iter__(value)}
        is_data = any(issubclass(k, dict | tuple) or k.__module__ in _OF_DATA for k in kinds)
        if is_data or len(kinds) < list.__len__(value):
            return None
    elif base is not tuple:
        return None
    return [(f"[{index}]", item) for index, item in enumerate(base.__iter__(value))]


def _globals_of(value: Any, kind: type) -> dict[str, object] | None:
    """Of a function or a module of the project."""
    if kind is FunctionType and is_projects(value.__code__.co_filename):
        return value.__globals__  # type: ignore[no-any-return]
    file = vars(value).get("__file__") if kind is ModuleType else None
    return vars(value) if isinstance(file, str) and is_projects(file) else None


def _fields(value: Any, kind: type) -> Iterator[Named]:
    if kind is FunctionType:
        yield from _closure(value)
    elif kind is MethodType:
        yield "__self__", value.__self__
    elif kind is partial:
        yield from (("func", value.func), ("args", value.args), ("keywords", value.keywords))
    elif issubclass(kind, type):
        if _is_projects_class(value):
            yield from (item for item in vars(value).items() if not item[0].startswith("__"))
    elif not issubclass(kind, ModuleType) and _is_followed(kind):
        yield from _attributes(value, kind)


def _closure(function: FunctionType) -> Iterator[Named]:
    if is_projects(function.__code__.co_filename):
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):  # It has no value yet.
                yield name, cell.cell_contents
        yield f"{function.__name__}.__defaults__", function.__defaults__


def _attributes(value: object, kind: type) -> Iterator[Named]:
    with suppress(AttributeError, TypeError):
        for name, field in list(object.__getattribute__(value, "__dict__").items()):
            if name in MODULE_TABLES and issubclass(kind, nn.Module):
                yield from field.items()
            elif name != "state" or not issubclass(kind, torch.optim.Optimizer):
                yield str(name), field
    for base in kind.__mro__[:-1]:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if type(slot) is MemberDescriptorType:
                with suppress(AttributeError):
                    yield name, slot.__get__(value)


def _is_followed(kind: type) -> bool:
    module = str(kind.__module__)
    return not module.startswith(_NOT_FOLLOWED) or ".models.zoo" in module


def _is_projects_class(kind: type) -> bool:
    module = sys.modules.get(str(kind.__module__))
    return type(module) is ModuleType and is_projects(vars(module).get("__file__") or "<frozen ")
