"""Put back the Python state around a model: a trainer's counters, and the lists that hooks fill.

Planning calls the user's function many times, and that function may count tokens or log a metric.
Nothing tells which objects it will change. So all that it can reach is saved, each one shallowly,
and what differs afterwards is put back. No property or `__getattr__` of the user's runs.

An object that is one end of something outside, such as an iterator, a file or a thread's queue,
would be broken by that. Those are left alone, with all that only they lead to.
"""

import argparse
import random
import sys
import threading
from collections import OrderedDict, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import chain
from operator import is_
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from gradcost.engine.measure.leaks.roots import is_projects
from gradcost.engine.techniques.checkpoint.runtime import private
from gradcost.engine.verify.generators import RandomState, kinds_of_libraries
from gradcost.engine.verify.state import Restore

_MOST_OBJECTS = 200_000
# A longer collection, such as a data set, is put back itself, but its items are not followed.
_MOST_ITEMS = 2_000
# A larger tensor or array is no counter.
MOST_ELEMENTS = 2**16
# How many references from a running thread an object still counts as that thread's.
_THREAD_DEPTH = 2

_ATOMS = frozenset([type(None), bool, int, float, complex, str, bytes])
_COLLECTIONS = (OrderedDict, dict, list, set, deque, tuple, frozenset)
_RECORDS = (SimpleNamespace, argparse.Namespace, UserDict, UserList, nn.Module)
_OPAQUE_PACKAGES = (sys.stdlib_module_names - {"__main__"}) | {"torch", "numpy", "gradcost"}
_CONCURRENT_PACKAGES = {"_thread", "threading", "queue", "_queue", "multiprocessing", "concurrent"}
_MISSING = object()


class Surroundings:
    """All that the roots lead to, as it is now."""

    def __init__(self, roots: Iterable[object]) -> None:
        # Their content is the caller's to save.
        self.tensors: list[Tensor] = []
        self._restores: list[Restore] = []
        # By id. It holds the objects, so that no id is used twice.
        self._seen = _of_other_threads()
        unvisited = deque(roots)
        while unvisited and len(self._seen) < _MOST_OBJECTS:
            thing = unvisited.popleft()
            if type(thing) not in _ATOMS and id(thing) not in self._seen:
                self._seen[id(thing)] = thing
                unvisited.extend(self._save(thing, type(thing)))

    def restore(self) -> None:
        for action in self._restores:
            action()

    def _save(self, thing: Any, kind: type) -> Iterable[object]:
        """Gives what the thing leads to."""
        if issubclass(kind, Tensor):
            self.tensors.append(thing)
            return private.gradient_hooks(thing)
        if kind is FunctionType:
            return self._function(thing)
        if kind is CellType:
            return self._field(partial(_content_of, thing), partial(_fill, thing))
        if kind is MethodType:
            return thing.__self__, thing.__func__
        if kind is BuiltinMethodType:
            return [thing.__self__]
        if issubclass(kind, partial):
            return thing.func, thing.args, thing.keywords
        if issubclass(kind, type):
            return self._class(thing) if _is_projects(thing) else ()
        if issubclass(kind, (random.Random, *kinds_of_libraries())):
            self._restores.append(RandomState([thing]).rewind if _has_state(thing) else tuple)
            return ()
        if (numpy := sys.modules.get("numpy")) and kind is numpy.ndarray:
            if thing.size <= MOST_ELEMENTS and thing.flags.writeable:
                self._restores.append(partial(_refill_array, thing, thing.copy()))
            return ()
        return [*self._collection(thing, kind), *self._instance(thing, kind)]

    def _collection(self, thing: Any, kind: type) -> Iterable[object]:
        base = next((base for base in _COLLECTIONS if issubclass(kind, base)), None)
        if base is None:
            return ()
        items = _items(thing, base)
        if base not in (tuple, frozenset):
            self._restores.append(partial(_refill, thing, base, items))
        return items if len(items) <= _MOST_ITEMS else ()

    def _instance(self, thing: object, kind: type) -> Iterator[object]:
        if not _is_followed(kind):
            return
        attributes = _attributes_of(thing)
        # A module is never one end of a queue, whatever else it holds.
        if not issubclass(kind, nn.Module) and any(map(_is_concurrent, attributes.values())):
            return
        yield from (attributes, kind)
        for slot in _slots_of(kind):
            yield from self._field(partial(_in_slot, slot, thing), partial(_to_slot, slot, thing))

    def _function(self, function: FunctionType) -> Iterator[object]:
        yield vars(function).get("__wrapped__")
        if str(function.__globals__.get("__name__")).partition(".")[0] == "torch":
            return
        yield from function.__closure__ or ()
        yield from (function.__defaults__, function.__kwdefaults__)
        if is_projects(function.__code__.co_filename):
            yield vars(function)
            names = _names_in(function.__code__)
            # As in `stats.calls += 1`, where `stats` is a module of the project.
            named = (function.__globals__.get(name) for name in names)
            modules = [vars(m) for m in named if type(m) is ModuleType and _is_projects(m)]
            for table in (function.__globals__, *modules):
                for name in names & table.keys():
                    get = partial(table.get, name, _MISSING)
                    yield from self._field(get, partial(table.__setitem__, name))

    def _class(self, kind: type) -> Iterator[object]:
        yield from kind.__bases__
        for name in list(vars(kind)):
            if name == "__call__" or not name.startswith("__"):
                get = partial(vars(kind).get, name, _MISSING)
                yield from self._field(get, partial(setattr, kind, name))

    def _field(self, get: Callable[[], object], put: Callable[[object], object]) -> list[object]:
        value = get()
        self._restores.append(lambda: get() is value or put(value))
        return [value]


def _items(collection: Any, base: Any) -> list[object]:
    """Of a dict, its keys and values in turn."""
    if issubclass(base, dict):
        return list(chain.from_iterable(list(base.items(collection))))
    return list(base.__iter__(collection))


def _refill(collection: Any, base: Any, items: list[object]) -> None:
    now = _items(collection, base)
    if len(now) == len(items) and all(map(is_, now, items)):
        return
    base.clear(collection)
    if issubclass(base, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            base.__setitem__(collection, key, value)
    else:
        (set.update if base is set else base.extend)(collection, items)


def _refill_array(array: Any, content: Any) -> None:
    if array.shape == content.shape and array.tobytes() != content.tobytes():
        array[...] = content


def _content_of(cell: CellType) -> object:
    with suppress(ValueError):
        return cell.cell_contents
    return _MISSING


def _fill(cell: CellType, value: object) -> None:
    if value is _MISSING:
        del cell.cell_contents
    else:
        cell.cell_contents = value


def _in_slot(slot: MemberDescriptorType, thing: object) -> object:
    with suppress(AttributeError):
        return slot.__get__(thing)
    return _MISSING


def _to_slot(slot: MemberDescriptorType, thing: object, value: object) -> None:
    if value is _MISSING:
        slot.__delete__(thing)
    else:
        slot.__set__(thing, value)


def _slots_of(kind: type) -> list[MemberDescriptorType]:
    tables = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return [s for table in tables for s in table.values() if type(s) is MemberDescriptorType]


def _attributes_of(thing: object) -> dict[str, object]:
    with suppress(AttributeError, TypeError):
        if type(attributes := object.__getattribute__(thing, "__dict__")) is dict:
            return attributes
    return {}


@cache
def _names_in(code: CodeType) -> frozenset[str]:
    inner = (_names_in(constant) for constant in code.co_consts if type(constant) is CodeType)
    return frozenset(code.co_names).union(*inner)


def _is_followed(kind: type) -> bool:
    # What a lazy layer finds out in its first call is meant to stay.
    left_alone = (LazyModuleMixin, torch.jit.ScriptModule, ModuleType, threading.Thread)
    if issubclass(kind, left_alone) or hasattr(kind, "__next__"):
        return False
    return issubclass(kind, _RECORDS) or _package_of(kind) not in _OPAQUE_PACKAGES


def _is_concurrent(thing: object) -> bool:
    bases = type(thing).__mro__
    return type(thing) not in _ATOMS and any(_package_of(b) in _CONCURRENT_PACKAGES for b in bases)


def _package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _is_projects(thing: type | ModuleType) -> bool:
    """A class goes by its methods too, since a notebook's module has no file."""
    if isinstance(thing, ModuleType):
        file = vars(thing).get("__file__")
        return isinstance(file, str) and is_projects(file)
    methods = [value for value in vars(thing).values() if type(value) is FunctionType]
    module = sys.modules.get(str(thing.__module__))
    return (
        thing.__module__ == "__main__"
        or (type(module) is ModuleType and _is_projects(module))
        or (module is None and any(is_projects(m.__code__.co_filename) for m in methods))
    )


def _has_state(generator: object) -> bool:
    return not isinstance(generator, random.SystemRandom)


def _of_other_threads() -> dict[int, object]:
    """The collections that a running thread was given, which it may be filling right now."""
    others = [
        thread for thread in threading.enumerate() if thread is not threading.current_thread()
    ]
    level = [value for thread in others for value in _attributes_of(thread).values()]
    found: dict[int, object] = {}
    for _ in range(_THREAD_DEPTH + 1):
        found |= {id(thing): thing for thing in level if type(thing) in (list, deque, dict, set)}
        level = [inner for thing in level for inner in _handed_over(thing)]
    return found


def _handed_over(thing: Any) -> Iterable[object]:
    if type(thing) is FunctionType:
        named = map(thing.__globals__.get, _names_in(thing.__code__))
        return [*map(_content_of, thing.__closure__ or ()), *named]
    if type(thing) is MethodType:
        return _attributes_of(thing.__self__).values()
    return thing if type(thing) is tuple else ()
