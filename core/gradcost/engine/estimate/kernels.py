"""Stand in for every kernel: run it if it is small and has real inputs, or else only allocate."""

import sys
import traceback
from functools import cache
from math import inf
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from gradcost.engine.estimate.kernel_model import KernelModel, Prediction, UnknownError
from gradcost.engine.estimate.values import Values, can_be_real, is_small
from gradcost.engine.measure.recorder.marks import work_span
from gradcost.engine.measure.recorder.sources import Sources
from gradcost.engine.ops import private
from gradcost.engine.ops.estimating import State
from gradcost.engine.ops.forms import Call, Form, frozen, leaves, thawed
from gradcost.errors import EstimateError

# They read nothing of the tensor that they write.
_OVERWRITING = ("copy_", "fill_", "zero_", "normal_", "uniform_", "random_", "bernoulli_")
# It only says that no gradient overflowed, as is so in the step that counts.
_UNSCALING = "_amp_foreach_non_finite_check_and_unscale_"
_INITIALISERS = torch.nn.init.__file__


class _Traits(NamedTuple):
    family: str
    depends_on_values: bool
    any_float: bool
    is_random: bool
    # The places and names of the arguments that it writes, and of those that it only writes.
    written: list[tuple[int, str]]
    overwritten: list[tuple[int, str]]


class Kernels:
    def __init__(self, state: State, kernel_model: KernelModel, sources: Sources) -> None:
        # The first one, because the model's code may catch it and carry on along another path.
        self.refusal: EstimateError | None = None
        self.values = Values()
        self._state, self._kernel_model, self._sources = state, kernel_model, sources

    def handle(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        with private.as_a_kernel():
            tensors: list[Tensor] = list(leaves((args, *kwargs.values()), Tensor))
            if any(tensor.is_meta for tensor in tensors):
                return op(*args, **kwargs)
            if any(tensor.is_nested or tensor.layout is not torch.strided for tensor in tensors):
                self.refuse(
                    f"{op.name()} takes a sparse or nested tensor, whose values are its shape"
                )
            if op is torch.ops.aten.lift_fresh.default:  # As after torch.tensor or from_numpy.
                self.values.made(args[0])
                return args[0]
            if op.namespace == "c10d":
                return op(*map(self._to_transfer, args), **kwargs)
            result, prediction = self._result(op, args, kwargs, tensors)
        if prediction is not None:
            self._state.seconds += prediction.cost_seconds
            with work_span(prediction.flops, prediction.cost_seconds):
                pass
        return result

    def refuse(self, reason: str) -> NoReturn:
        source = self._sources.of(sys._getframe(1))
        error = EstimateError(
            f"The step cannot be estimated{f' at {source}' if source else ''}: {reason}. "
            "Measure it for real, at a size that fits."
        )
        self.refusal = self.refusal or error
        raise error

    def _result(
        self, op: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> tuple[Any, Prediction | None]:
        traits, values = _traits(op), self.values
        blanks = _picked(traits.overwritten, args, kwargs)
        read = [tensor for tensor in tensors if not any(tensor is blank for blank in blanks)]
        is_real = all(map(values.are_real, read))
        # An instance norm is a batch norm of one sample.
        if traits.family == "native_batch_norm" and args[5] and len(args[0]) > 1:
            self._state.has_batch_statistics = True
        if traits.depends_on_values:
            if is_real:
                return self._computed(op, args, kwargs, tensors, blanks), None
            if traits.family != "index":
                return self._unread(traits.family), None
            args = args[0], [part for index in args[1] for part in self._as_positions(index)]
        arguments = frozen(args, traits.any_float), frozen([*kwargs.values()], traits.any_float)
        try:
            prediction = self._kernel_model.predict(
                Call(op, arguments[0], tuple(kwargs), arguments[1])
            )
        except UnknownError as error:
            if is_real and all(map(is_small, tensors)):
                return self._computed(op, args, kwargs, tensors, blanks), None
            self.refuse(f"nothing tells what {op.name()} gives, because {error}")
        # A mask may be of floats, and then begins with minus infinity.
        is_mask = not all(map(is_small, read)) or any(a == -inf for a in leaves(args, float))
        if is_real and self._is_worth_running(traits, prediction, blanks, is_mask):
            return self._computed(op, args, kwargs, tensors, blanks), prediction
        result = self._allocated(prediction, tensors)
        if traits.family != _UNSCALING:
            for tensor in (*leaves(result, Tensor), *_picked(traits.written, args, kwargs)):
                values.lose(tensor)
        return result, prediction

    def _computed(
        self, op: Any, args: Any, kwargs: dict[str, Any], given: list[Tensor], blanks: list[Tensor]
    ) -> Any:
        result = op(*args, **kwargs)
        for tensor in leaves(result, Tensor):
            is_dense = tensor.layout is torch.strided and not tensor.is_nested
            if is_dense and not any(tensor is other for other in given):
                self.values.made(tensor)
        for tensor in blanks:
            self.values.overwritten(tensor)
        return result

    def _is_worth_running(
        self, traits: _Traits, prediction: Prediction, blanks: list[Tensor], is_mask: bool
    ) -> bool:
        forms = list(leaves(prediction.result, Form))
        is_heavy = bool(prediction.flops) or (traits.is_random and len(forms) > 1)
        # The CPU's kernel would take a workspace that the GPU's does not.
        if is_heavy and (is_mask or self._state.target != "cpu"):
            return False
        return all(map(can_be_real if is_mask else is_small, (*forms, *blanks)))

    def _allocated(self, prediction: Prediction, tensors: list[Tensor]) -> Any:
        def make(form: Form) -> Tensor:
            if form.argument is None:
                count = max(form.span, form.storage_bytes // form.dtype.itemsize)
                return torch.empty(count, dtype=form.dtype, device="cpu").as_strided_(*form[:2])
            given = tensors[form.argument]
            return given if given.shape == form.shape else given.resize_(form.shape)

        result = thawed(prediction.result, make)
        if prediction.workspace_bytes:
            torch.empty(prediction.workspace_bytes, dtype=torch.uint8, device="cpu")
        return result

    def _unread(self, family: str) -> bool:
        if family != "_local_scalar_dense":
            self.refuse(f"the result of {family} depends on values, which are not computed")
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
        if _INITIALISERS not in files:
            self.refuse("it reads a number from a tensor whose values are not computed")
        # An initialiser draws again for as long as some weight is out of bounds.
        return False

    def _as_positions(self, index: Tensor | None) -> list[Tensor | None]:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            return [index]
        if not self.values.are_real(index):
            self._unread("indexing with a mask")
        return list(index.nonzero().unbind(1))

    def _to_transfer(self, argument: Any) -> Any:
        """Both ends know a tensor's size, so both take one byte for a large one."""
        if isinstance(argument, list):
            return [self._to_transfer(item) for item in argument]
        if not isinstance(argument, Tensor) or (
            is_small(argument) and self.values.are_real(argument)
        ):
            return argument
        self.values.lose(argument)
        return argument.zero_() if is_small(argument) else torch.zeros(1, dtype=torch.uint8)


@cache
def _traits(op: Any) -> _Traits:
    family, tags = op.overloadpacket.__name__, op.tags
    arguments = list(enumerate(private.schema_of(op).arguments))
    written = [(place, a) for place, a in arguments if a.alias_info and a.alias_info.is_write]
    return _Traits(
        family=family,
        depends_on_values=torch.Tag.dynamic_output_shape in tags
        or torch.Tag.data_dependent_output in tags,
        any_float=torch.Tag.pointwise in tags or family.startswith("_fused_"),
        is_random=torch.Tag.nondeterministic_seeded in tags,
        written=[(place, a.name) for place, a in written],
        overwritten=[(p, a.name) for p, a in written if a.kwarg_only or family in _OVERWRITING],
    )


def _picked(places: list[tuple[int, str]], args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    picked = [args[place] if place < len(args) else kwargs.get(name) for place, name in places]
    return list(leaves(picked, Tensor))
