"""Watch a forward pass op by op, and give each value that the plan drops its recipe.

Replaying a trace from planning would go wrong as soon as the model took another branch. Here the
user's code runs as it is, and recipes are written from the ops that really ran. The plan only says
which values to drop, so a stale plan costs memory and never correctness.

This runs for every op of every step, so it is kept lean.
"""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradcost.engine.measure import recorder
from gradcost.engine.measure.recorder.hooks import around_modules
from gradcost.engine.ops.eager_mode import EagerMode
from gradcost.engine.ops.forms import leaves
from gradcost.engine.techniques.checkpoint.runtime import private, recipes, saved
from gradcost.engine.techniques.checkpoint.runtime.ops import Arguments, Keywords, Op, op_of
from gradcost.engine.techniques.checkpoint.runtime.storages import Storages
from gradcost.engine.techniques.checkpoint.runtime.values import Recipe, Value, is_side_output

# The model itself has the path "". No module can have this one.
OUTSIDE = "."

# How often an op's outputs are dropped, and by how many ops a repeat of it is put off.
Choice = tuple[int, int]


class Choices(NamedTuple):
    # By module path and op name, a choice for each call in turn.
    ops: Mapping[tuple[str, str], Sequence[Choice]]
    # Ops that the plan has not seen are dropped in stretches of this size. None keeps them.
    stretch_bytes: int | None
    # The modules in which the tape is off, and the ops of each. None leaves it on throughout.
    quiet: Mapping[str, int] | None = None
    # Those of them that save a dropped value. In the others, autograd saves by itself.
    saving: frozenset[str] = frozenset()


class _Places:
    """Follows which of the model's modules is running. A plan names its ops by that."""

    def __init__(self, paths: Mapping[nn.Module, str]) -> None:
        self.path = OUTSIDE
        self.on_move: Callable[[str], None] | None = None
        self._paths = {id(module): path for module, path in paths.items()}
        self._around: list[str] = []
        self._thread = threading.get_ident()

    def followed(self) -> AbstractContextManager[None]:
        return around_modules(self._enter, self._leave)

    def _enter(self, module: nn.Module, _: Any) -> None:
        if threading.get_ident() == self._thread:
            self._around.append(self.path)
            self.path = self._paths.get(id(module), self.path)
            if self.on_move:
                self.on_move(self.path)

    def _leave(self, *_: Any) -> None:
        if self._around and threading.get_ident() == self._thread:
            self.path = self._around.pop()
            if self.on_move:
                self.on_move(self.path)


class Tape(EagerMode):
    def __init__(self, choices: Choices, paths: Mapping[nn.Module, str]) -> None:
        super().__init__()
        self.places = _Places(paths)
        self._modules = paths.keys()
        self._cursors = {key: iter(calls) for key, calls in choices.ops.items()}
        self._most_stretch_bytes = choices.stretch_bytes
        self._stretch: list[weakref.ref[Value]] = []
        self._stretch_bytes = self._cut_bytes = 0
        self._storages = Storages()
        self._index = 0
        self._pass = private.backward_pass()
        self._paused = self._is_running = False

    @contextmanager
    def running(self) -> Iterator[None]:
        self._hooks = hooks = torch.autograd.graph.saved_tensors_hooks(self.pack, self.unpack)
        self._is_running = True
        try:
            # Compiled code writes unseen. And dynamo, if it met the tape, would give up for good.
            with torch.compiler.set_stance("force_eager"), self.places.followed(), hooks, self:
                yield
        finally:
            self._is_running = False
            self._storages.close(self._modules)
            self._cursors.clear()
            del self._hooks

    def pack(self, tensor: Tensor) -> Any:
        return saved.pack(self._storages, tensor)

    def unpack(self, packed: Any) -> Tensor:
        if not self._is_running:
            return saved.unpack(packed)
        # Reading a node's saved tensor inside the block recomputes it with the tape still on.
        paused, self._paused = self._paused, True
        try:
            return saved.unpack(packed)
        finally:
            self._paused = paused

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        op = op_of(func)
        kwargs = kwargs or {}
        if op.is_view or self._paused:
            return op.call(*args, **kwargs)
        if private.backward_pass() != self._pass:
            return self._kept(op, args, kwargs)
        return self.run(op, args, kwargs)

    def run(self, op: Op, args: Arguments, kwargs: Keywords) -> Any:
        self._index += 1
        cursor = self._cursors.get((self.places.path, op.name))
        choice = None if cursor is None else next(cursor, None)
        if choice is None:
            return self._unplanned(op, args, kwargs)
        if choice[0]:
            return self._dropped(op, args, kwargs, choice)
        return self._kept(op, args, kwargs)

    def _kept(self, op: Op, args: Arguments, kwargs: Keywords) -> Any:
        if op.reshapes:
            # The content stays, but the version moves on.
            if private.is_plain(args[0]):
                self._storages.spare_readers(args[0])
        elif op.writes:
            for tensor in op.written(args, kwargs):
                self._storages.before_write(tensor)
        return op.call(*args, **kwargs)

    def _dropped(self, op: Op, args: Arguments, kwargs: Keywords, choice: Choice) -> Any:
        storages = self._storages
        written = op.written(args, kwargs) if op.writes else []
        if op.is_batch_norm:
            for tensor in written:
                storages.before_write(tensor)
            written = []
        recipe = None
        if op.can_repeat(args, kwargs) and (not written or all(map(self._is_dropped, written))):
            recipe = recipes.draft(op, args, kwargs, written, storages)
        if recipe is None:
            return self._kept(op, args, kwargs)
        result = op.call(*args, **kwargs)
        recipe.drops, recipe.index = choice[0], self._index
        recipe.rank = self._index + choice[1]
        for value in recipe.inputs:
            if value.recipe is not None and value.recipe.rank > recipe.rank:
                recipe.rank = value.recipe.rank
        recipe.span = recorder.span_for_redoing()
        self._name_outputs(recipe, op, result, written)
        if recipe.outputs or recipe.overwrites:
            recipes.shorten(recipe, op, args, result)
        return result

    def _is_dropped(self, tensor: Tensor) -> bool:
        """An op that writes to a kept storage is kept: dropping it would save nothing."""
        if not private.is_plain(tensor):
            return False
        slot = self._storages.dropped.get(id(storage := tensor.untyped_storage()))
        return slot is not None and self._storages.is_intact(slot, tensor, storage)

    def _name_outputs(self, recipe: Recipe, op: Op, result: Any, written: list[Tensor]) -> None:
        storages = self._storages
        recipe.outputs, recipe.overwrites = [], []
        for storage in {id(s): s for s in map(Tensor.untyped_storage, written)}.values():
            value = Value(recipe)
            place = recipe.inputs.index(storages.dropped[id(storage)].value)
            recipe.overwrites.append((place, weakref.ref(value)))
            storages.drop(storage, value)
        if written and result is written[0]:
            return
        if type(result) is Tensor:
            # Most ops end here.
            if private.is_plain(result):
                storage = result.untyped_storage()
                if storage.nbytes() and not storages.knows(storage):
                    value = Value(recipe, op.is_blank)
                    recipe.outputs.append((0, weakref.ref(value)))
                    storages.drop(storage, value)
            return
        results = list(leaves(result, Tensor))
        made = [(at, t.untyped_storage()) for at, t in enumerate(results) if private.is_plain(t)]
        largest_bytes = max([storage.nbytes() for _, storage in made], default=0)
        for place, storage in made:
            if is_side_output(storage.nbytes(), largest_bytes) or storages.knows(storage):
                continue
            value = Value(recipe, op.is_blank)
            recipe.outputs.append((place, weakref.ref(value)))
            storages.drop(storage, value)

    def _unplanned(self, op: Op, args: Arguments, kwargs: Keywords) -> Any:
        """Drop, and now and then keep what the code still holds, which is a cut of its graph."""
        # A custom function may launch kernels that write unseen, and only planning can tell.
        if self._most_stretch_bytes is None or private.in_custom_function():
            return self._kept(op, args, kwargs)
        # Stretches grow with what the cuts hold, so both grow as the root of the whole.
        if self._stretch_bytes > max(self._most_stretch_bytes, self._cut_bytes):
            self._cut_bytes += self._storages.checkpoint({held() for held in self._stretch})
            self._stretch, self._stretch_bytes = [], 0
        result = self._dropped(op, args, kwargs, (1, 0))
        for tensor in filter(private.is_plain, leaves(result, Tensor)):
            storage = tensor.untyped_storage()
            slot = self._storages.dropped.get(id(storage))
            if slot is not None and not slot.value.is_blank:
                self._stretch.append(weakref.ref(slot.value))
                self._stretch_bytes += storage.nbytes()
        return result
