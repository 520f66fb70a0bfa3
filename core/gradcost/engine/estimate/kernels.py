"""Stand in for every kernel: run it if it is small and has real inputs, or else only allocate."""

import sys
from math import inf
from typing import Any, NoReturn

import torch
from torch import Tensor

from gradcost.engine.estimate import collectives
from gradcost.engine.estimate.kernel_model import KernelModel, Prediction, UnknownError
from gradcost.engine.estimate.values import Values, can_be_real, is_harmless_read, is_small
from gradcost.engine.measure.recorder.marks import work_span
from gradcost.engine.measure.recorder.sources import Sources
from gradcost.engine.ops import private
from gradcost.engine.ops.estimating import State
from gradcost.engine.ops.forms import Call, Form, leaves, thawed
from gradcost.engine.ops.gpu_work import Kernel
from gradcost.engine.ops.traits import Traits, picked, traits_of, uses_batch_statistics
from gradcost.errors import EstimateError

# It only says that no gradient overflowed, as is so in the step that counts.
_UNSCALING = "_amp_foreach_non_finite_check_and_unscale_"
_MADE_OF_OPS = ("fsdp", "_c10d_functional")


class Kernels:
    def __init__(self, state: State, kernel_model: KernelModel, sources: Sources) -> None:
        # The first one, because the model's code may catch it and carry on along another path.
        self.refusal: EstimateError | None = None
        self.values = Values()
        state.has_values = self.values.are_real
        self._state, self._kernel_model, self._sources = state, kernel_model, sources

    def handle(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        if op.namespace in _MADE_OF_OPS:
            return private.below_handler(op, *args, **kwargs)
        if op.namespace == "c10d" and collectives.is_faked():
            with private.as_a_kernel():
                result, seconds, kernel = collectives.left_out(op, args, self._state, self.values)
            self._charge(0, seconds, kernel)
            return result
        with private.as_a_kernel():
            tensors: list[Tensor] = list(leaves((args, *kwargs.values()), Tensor))
            if any(tensor.is_meta for tensor in tensors):
                return op(*args, **kwargs)
            if any(tensor.is_nested or tensor.layout is not torch.strided for tensor in tensors):
                self.refuse(
                    f"{op.name()} takes a sparse or nested tensor, whose size depends on its values"
                )
            if op is torch.ops.aten.lift_fresh.default:  # As after torch.tensor or from_numpy.
                return args[0]
            if op.namespace == "c10d":
                return op(*map(self._to_transfer, args), **kwargs)
            result, prediction = self._result(op, args, kwargs, tensors)
        if prediction is not None:
            self._charge(prediction.flops, prediction.cost_seconds, prediction.kernel)
        return result

    def launch(self, kernel: Kernel) -> None:
        """Add the time of work on the card that no op stands for."""
        self._charge(0, 0.0, kernel)

    def _charge(self, flops: int, seconds: float, kernel: Kernel | None = None) -> None:
        self._state.seconds += seconds
        with work_span(flops, seconds, kernel):
            pass

    def refuse(self, reason: str) -> NoReturn:
        source = self._sources.of(sys._getframe(1))
        place = f" at {source}" if source else ""
        error = EstimateError(
            f"The step cannot be estimated{place}: {reason}. {EstimateError.WAY_OUT}"
        )
        self.refusal = self.refusal or error
        raise error

    def _result(
        self, op: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> tuple[Any, Prediction | None]:
        traits, values = traits_of(op), self.values
        blanks = picked(traits.overwritten, args, kwargs)
        read = [tensor for tensor in tensors if not any(tensor is blank for blank in blanks)]
        is_real = all(map(values.are_real, read))
        self._state.has_batch_statistics |= uses_batch_statistics(traits, args)
        if traits.depends_on_values:
            if is_real:
                return self._computed(op, args, kwargs, blanks), None
            if traits.family == "masked_select" and _has_real_mask(values, *args):
                # The mask alone decides the shape.
                values.lose(result := op(*args, **kwargs))
                return result, None
            if traits.family != "index":
                return self._unread(traits.family), None
            args = args[0], [part for index in args[1] for part in self._as_positions(index)]
        try:
            prediction = self._kernel_model.predict(Call.of(op, args, kwargs, traits.any_float))
        except UnknownError as error:
            if is_real and all(map(is_small, tensors)):
                return self._computed(op, args, kwargs, blanks), None
            self.refuse(f"the result of {op.name()} cannot be predicted, because {error}")
        # A mask may be of floats, and then begins with minus infinity.
        is_mask = not all(map(is_small, read)) or any(a == -inf for a in leaves(args, float))
        if is_real and self._is_worth_running(traits, prediction, blanks, is_mask):
            return self._computed(op, args, kwargs, blanks), prediction
        result = self._allocated(prediction, tensors)
        if traits.family != _UNSCALING:
            for tensor in (*leaves(result, Tensor), *picked(traits.written, args, kwargs)):
                values.lose(tensor)
        return result, prediction

    def _computed(self, op: Any, args: Any, kwargs: dict[str, Any], blanks: list[Tensor]) -> Any:
        result = op(*args, **kwargs)
        for tensor in blanks:
            self.values.overwritten(tensor)
        return result

    def _is_worth_running(
        self, traits: Traits, prediction: Prediction, blanks: list[Tensor], is_mask: bool
    ) -> bool:
        forms = list(leaves(prediction.result, Form))
        is_heavy = bool(prediction.flops) or (traits.is_random and len(forms) > 1)
        # The CPU's kernel would take a workspace that the GPU's does not.
        if is_heavy and (is_mask or self._state.target != "cpu"):
            return False
        if not self._state.computes_masks:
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
            self.refuse(
                f"the result of {family} depends on values, which an estimate does not compute"
            )
        if not is_harmless_read():
            self.refuse(
                "it reads a number from a tensor, as .item() or an `if` does, and an estimate "
                "does not compute that tensor's values"
            )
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


def _has_real_mask(values: Values, tensor: Tensor, mask: Tensor) -> bool:
    return can_be_real(tensor) and values.are_real(mask)
