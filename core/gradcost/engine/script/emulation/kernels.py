"""An estimate's kernels, for a script: those of the host run, and a skipped test has an outcome."""

import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gradcost.engine.estimate import collectives
from gradcost.engine.estimate.addresses import shortage
from gradcost.engine.estimate.kernel_model import KernelModel
from gradcost.engine.estimate.kernels import Kernels
from gradcost.engine.estimate.values import is_small
from gradcost.engine.measure.recorder.private import in_node
from gradcost.engine.measure.recorder.sources import Sources, is_users
from gradcost.engine.ops import private as ops
from gradcost.engine.ops.estimating import State
from gradcost.engine.ops.forms import leaves
from gradcost.engine.ops.traits import picked, traits_of
from gradcost.engine.out_of_memory import is_out_of_memory
from gradcost.engine.script.emulation import private
from gradcost.engine.script.emulation.card import EmulatedCard, Storages, storage_key
from gradcost.engine.script.emulation.placeholders import SHAPE, Placeholder, Reads
from gradcost.errors import EstimateError

MEASURE = "Measure it on a GPU, without --gpu."
# Of zeros they make zeros.
_KEEPING_ZERO = ("any", "all", "sum", "copy_", "count_nonzero", "max", "amax", "stack", "cat")
_COMPARISONS = ("equal", "allclose")
# It reads its labels' range, which CUDA's does not.
_CHECKS_RANGE = "one_hot"
_MOST_SENT_FLOATS = 64
# They take their shape from a number that may be a float.
SHAPED_BY_NUMBERS = ("arange", "range", "interpolate")


class ScriptKernels(Kernels):
    """Each element that was not computed stands for 1, or for 0 after a test that 1 fails.

    So `isfinite(loss)` holds and `isnan(x).any()` does not, as in the steps that count.
    """

    # It ends the script, which could catch an exception and go on along another path.
    stop: Callable[[EstimateError], NoReturn]

    def __init__(self, state: State, kernel_model: KernelModel, sources: Sources) -> None:
        super().__init__(state, kernel_model, sources)
        self.card, self.reads = EmulatedCard(), Reads(sources, self.refuse)
        # The name of the torch function that the script has called.
        self.called = ""
        # Whether torch is reading a list of tensors into one, whose values are then lost too.
        self.is_gathering = False
        # What a backward pass reduces. Having seen them, Python seems to hold them.
        self.buckets = WeakIdKeyDictionary()
        self._zeros = Storages()

    def lacks_values(self, tensor: Tensor) -> bool:
        if storage_key(tensor) is None:
            return False
        tensor = private.unwrapped(tensor)
        is_on_card = tensor in self.card.storages
        return not self.values.are_real(tensor) if is_on_card else self.values.are_lost(tensor)

    def stand_in(self, tensor: Tensor) -> float | bool:
        value = tensor not in self._zeros
        if tensor.dtype.is_floating_point or tensor.dtype.is_complex:
            return float(value)
        return value if tensor.dtype == torch.bool else int(value)

    def script_line(self) -> str | None:
        """The innermost line outside the installed libraries, if there is one."""
        frames = [frame for frame, _ in traceback.walk_stack(None)]
        own = (frame for frame in frames if _is_scripts(frame.f_code.co_filename))
        return self._sources.of(next(own, frames[0]))

    def error(self, reason: str, way_out: str = MEASURE) -> EstimateError:
        source, outer = self._sources.of(sys._getframe(1)), self.script_line()
        place = f" at {source}" if source else ""
        place += f", called from {outer}" if outer != source else ""
        return EstimateError(f"The script cannot be estimated{place}: {reason}. {way_out}")

    def explained(self, error: BaseException | None) -> EstimateError | None:
        """Of what ended the script. torch takes no float for a size, not even a placeholder."""
        if isinstance(error, TypeError) and Placeholder.__name__ in str(error):
            *_, (frame, line) = traceback.walk_tb(error.__traceback__)
            source = self._sources.of_file(frame.f_code.co_filename, line)
            return EstimateError(f"The script cannot be estimated at {source}: {SHAPE}. {MEASURE}")
        if is_out_of_memory(error):
            return EstimateError(f"The script cannot be estimated: {shortage()}")
        return error if isinstance(error, EstimateError) else None

    def refuse(self, reason: str, way_out: str = MEASURE) -> NoReturn:
        self.stop(self.error(reason, way_out))

    def skip(self, given: object) -> None:
        """For a kernel that is no op, and may write any of the tensors that it is given."""
        with ops.without_torch_function():
            for tensor in leaves(given, Tensor):
                self.values.lose(tensor)

    def restart(self) -> None:
        """In a forked child, which lacks the kernel model's thread."""
        self._kernel_model = KernelModel(self._state.target, self._state.notes)

    def handle(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        card = self.card
        with ops.without_torch_function():
            tensors: list[Tensor] = list(leaves((args, *kwargs.values()), Tensor))
            is_outside = card.is_working is None
            if is_outside and any(tensor in card.storages for tensor in tensors):
                with card.working(True):
                    return self.handle(op, *args, **kwargs)
            has_values = not any(map(self.lacks_values, tensors))
            if op.namespace == "c10d":
                return self._collective(op, args, kwargs, tensors, has_values)
            if has_values and not card.is_working:
                with ops.as_a_kernel():
                    return op(*args, **kwargs)
            if op is private.READ_NUMBER and not has_values:
                return self._number(args[0])
            if not has_values and traits_of(op).family in _COMPARISONS:
                return self.reads.branch(True)
            result = super().handle(op, *args, **kwargs)
            made = [*leaves(result, Tensor), *picked(traits_of(op).written, args, kwargs)]
            for tensor in made if card.is_working else ():
                card.storages.add(tensor)
            if made and not has_values:
                is_zero = self._gives_zero(op, args, kwargs, tensors, made[0])
                (self._zeros.add if is_zero else self._zeros.discard)(made[0])
            return result

    def _number(self, tensor: Tensor) -> float | bool:
        """For torch's own code, which takes a tensor where it wants a number."""
        value = self.stand_in(tensor)
        if self.called == _CHECKS_RANGE:
            return 0
        if self.is_gathering:
            return value
        if isinstance(value, bool):
            return self.reads.branch(value)
        if isinstance(value, int) or self.called in SHAPED_BY_NUMBERS:
            self.reads.shape()
        return value

    def _gives_zero(
        self, op: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor], made: Tensor
    ) -> bool:
        family = traits_of(op).family
        if family in _KEEPING_ZERO:
            return all(tensor in self._zeros for tensor in tensors[family == "copy_" :])
        if made.dtype != torch.bool or torch.Tag.pointwise not in op.tags or "out" in kwargs:
            return False

        def one(given: Any) -> Any:
            if not isinstance(given, Tensor):
                return given
            if given.numel() == 1 and not self.lacks_values(given):
                return given.clone().view(())
            return torch.full((), self.stand_in(given), dtype=given.dtype, device="cpu")

        with self.card.working(False), ops.as_a_kernel(), suppress(RuntimeError):
            return not op(*map(one, args), **kwargs)
        return False

    def _collective(
        self, op: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor], has_values: bool
    ) -> Any:
        """The ranks are real processes, and exchange what is small. All of them know the sizes."""
        self.buckets.update((tensor, None) for tensor in tensors if in_node())
        on_host = not any(tensor in self.card.storages for tensor in tensors)
        is_sent = on_host or not any(t.is_floating_point() or not is_small(t) for t in tensors)
        is_sent |= sum(tensor.numel() for tensor in tensors) <= _MOST_SENT_FLOATS
        for tensor in () if has_values and is_sent else leaves(args[0], Tensor):
            self.values.lose(tensor)
        with ops.as_a_kernel():
            if is_sent:
                return op(*args, **kwargs)
            _, seconds, kernel = collectives.left_out(op, args, self._state, self.values)
        self._charge(0, seconds, kernel)
        work = private.work_that_gave([*leaves(args[0], Tensor)])
        return work if len(ops.schema_of(op).returns) == 1 else (args[0], work)


def _is_scripts(file: str) -> bool:
    return is_users(file) and "-packages" not in file
