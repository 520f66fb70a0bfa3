"""Follow a forward pass without computing it: each op goes on a tape, and gives placeholders.

So the whole batch can be followed although it would never fit, and so can a pipeline's model, whose
weights lie in other processes.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from gradcost.engine.ops import estimating, private
from gradcost.engine.ops.eager_mode import EagerMode
from gradcost.engine.ops.forms import Call, Form, frozen, leaves, result_of, thawed
from gradcost.engine.ops.traits import picked, traits_of, uses_batch_statistics
from gradcost.engine.slicing.placeholder import Placeholder
from gradcost.engine.slicing.tape import (
    SAMPLES,
    UNKNOWN,
    WEIGHTS,
    Entry,
    Tape,
    UnknownError,
    Value,
    replaced,
)
from gradcost.errors import SlicingWarning

# A loop that waits for a value which is only guessed would never end.
_MOST_GUESSES = 10_000
_KEPT = (
    "The loss keeps a tensor from one call to the next, outside the model. gradcost also calls it "
    "without computing anything, and what it kept then reads as zeros. Keep such tensors in the "
    "training loop instead."
)

_PACK = "_pack_padded_sequence"
_aten = torch.ops.aten


class Tracer(EagerMode):
    def __init__(self, device: torch.device, guess: int) -> None:
        """Where Python reads a value that depends on the weights, it gets `guess`."""
        super().__init__()
        self.tape = Tape(device)
        self._guess, self._is_on = guess, False
        self._of_outside: dict[int, Value] = {}

    @contextmanager
    def following(self) -> Iterator[None]:
        self._is_on = True
        try:
            with self:
                yield
        finally:
            self._is_on = False

    def given(self, tensor: Tensor, depends: int) -> Tensor:
        """A placeholder for a tensor of the batch."""
        made = self._placeholder(self._from_outside(tensor, depends), tensor.device)
        return made.requires_grad_(tensor.requires_grad)

    def value_of(self, tensor: Tensor) -> Value:
        own = vars(tensor)
        value = own["value"] if own.get("tracer") is self else self._of_outside.get(id(tensor))
        return self.tape.now(value or self._from_outside(tensor, 0))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        traits, kwargs = traits_of(func), kwargs or {}
        if func.namespace in ("profiler", "prim") or _is_for_native_code(
            traits.family, args, kwargs
        ):
            return func(*args, **kwargs)
        if func.namespace.endswith("c10d"):
            raise RuntimeError("it communicates with other processes")
        if traits.family == "index":
            args = args[0], [part for index in args[1] for part in self._as_positions(index)]
        elif traits.depends_on_values or traits.family == _PACK:
            return self._run(func, args, kwargs)
        if str(kwargs.get("device")) == "meta":
            kwargs = kwargs | {"device": self.tape.device}
        self.tape.has_batch_statistics |= uses_batch_statistics(traits, args)
        try:
            forms = result_of(Call.of(func, args, kwargs, traits.any_float))
        except NotImplementedError:
            if private.schema_of(func).returns:
                return self._run(func, args, kwargs)
            forms = None
        return self._noted(func, args, kwargs, forms)

    def _noted(self, op: Any, args: Any, kwargs: Any, forms: Any) -> Any:
        traits, tape = traits_of(op), self.tape
        tensors: list[Tensor] = []
        values: list[Value] = []

        def read(tensor: Tensor) -> Value:
            tensors.append(tensor)
            values.append(self.value_of(tensor))
            return values[-1]

        noted, depends = replaced(args, kwargs, Tensor, read), 0
        for value in values[traits.reads_only_shape :]:
            depends |= value.depends
        if depends & WEIGHTS and traits.family.removesuffix("_") == "mul":
            tape.zero_factors += any(type(arg) in (int, float) and not arg for arg in args)
        written = [self.value_of(t).storage for t in picked(traits.written, args, kwargs)]
        at, places = tape.add(Entry(op, *noted, written), depends), count()
        devices = [tensor.device for tensor in tensors]
        device = kwargs.get("device") or max(devices, key=lambda d: d.type != "cpu", default=None)

        def output(form: Form) -> Tensor:
            if form.argument is not None and written:
                value = Value(at, next(places), values[form.argument].storage, form)
                return self._rewritten(tensors[form.argument], value)
            tape.made_bytes += 0 if traits.is_view else form.bytes
            is_float = form.dtype.is_floating_point or form.dtype.is_complex
            if depends & WEIGHTS and is_float:
                tape.dtypes.add(form.dtype)
            # A gradient stops at integers and at `detach`, which so cannot share the marks.
            if depends & WEIGHTS and (not is_float or traits.family == "detach"):
                storage = tape.new_storage(depends & ~WEIGHTS)
            else:
                storage = values[0].storage if traits.is_view else tape.new_storage(depends)
            return self._placeholder(Value(at, next(places), storage, form), device)

        result = thawed(forms, output)
        return tuple(result) if traits.returns > 1 else result

    def _rewritten(self, tensor: Tensor, value: Value) -> Tensor:
        if vars(tensor).get("tracer") is not self:
            self._of_outside[id(tensor)] = value
            return tensor
        if vars(tensor)["value"].form[:2] != value.form[:2]:
            private.restride(tensor, value.form.shape, value.form.strides)
        vars(tensor).update(value=value, fetch=partial(self._fetched, value))
        return tensor

    def _run(self, op: Any, args: Any, kwargs: Any) -> Any:
        """It hands a number to Python, or only running it tells the shape of its result."""
        given, named = replaced(args, kwargs, Tensor, lambda t: self._read(self.value_of(t)))
        with private.beside_modes():
            result = op(*given, **named)
        if not [*leaves(result, Tensor)]:
            return result
        noted = self._noted(op, args, kwargs, frozen(result))
        # C++ reads the lengths of a packed sequence from their memory.
        return (noted[0], result[1]) if traits_of(op).family == _PACK else noted

    def _read(self, value: Value) -> Tensor:
        try:
            real = self.tape.evaluate(value)
        except UnknownError:
            self.tape.guesses += 1
            self.tape.has_branched |= value.form.dtype == torch.bool and value.form.bytes == 1
            if self.tape.guesses > _MOST_GUESSES:
                raise RuntimeError("it loops over the values of its outputs") from None
            return self.tape.filled(value.form, self._guess)
        if value.depends & SAMPLES:
            with private.beside_modes():
                self.tape.guards.append((value, real.clone()))
        return real

    def _fetched(self, value: Value) -> Tensor:
        if self._is_on:
            return self._read(self.tape.now(value))
        with suppress(UnknownError):
            return self.tape.evaluate(self.tape.now(value))
        warnings.warn(_KEPT, SlicingWarning, stacklevel=1)
        return self.tape.filled(value.form, 0).clone()

    def _as_positions(self, index: Tensor | None) -> list[Any]:
        """So only the mask is computed, and not what it picks."""
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            return [index]
        positions = self._run(_aten.nonzero.default, (index,), {})
        return [*self.__torch_dispatch__(_aten.unbind.int, (), (positions, 1))]

    def _from_outside(self, tensor: Tensor, depends: int) -> Value:
        if earlier := vars(tensor).get("tracer"):  # A cache has kept it.
            depends |= earlier.value_of(tensor).depends & UNKNOWN
        elif type(tensor) is Placeholder or not estimating.has_values(tensor):
            depends |= UNKNOWN
        depends |= (WEIGHTS | UNKNOWN) * tensor.requires_grad
        value = self._of_outside[id(tensor)] = self.tape.add_outside(tensor, depends)
        return value

    def _placeholder(self, value: Value, device: torch.device | None) -> Tensor:
        device = self.tape.device if device is None or device.type == "meta" else device
        made = Placeholder(value.form, device, partial(self._fetched, value))
        vars(made).update(tracer=self, value=value)
        return made


def _is_for_native_code(family: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """C++ goes on to read or write the memory: for `numpy`, and for a sequence's lengths."""
    if family == "empty":
        return kwargs.get("dtype") == torch.int64 and len(args[0]) == 1
    return family == "detach" and type(args[0]) is Tensor and not args[0].requires_grad
