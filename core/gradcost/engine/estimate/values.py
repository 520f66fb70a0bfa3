"""Which tensors hold real values. One does until a kernel that should write it is left out."""

from typing import NamedTuple

from torch import Tensor

from gradcost.engine.ops import private
from gradcost.engine.ops.forms import Form, frozen

# The most elements that are computed. Labels and positions are integers, and so are most masks.
_MOST_FLOATS = 2**16
_MOST_ELEMENTS = 2**22
_TINY_BYTES = 1024
_FEWEST_TO_SWEEP = 4096


def is_small(tensor: Tensor | Form) -> bool:
    is_float = tensor.dtype.is_floating_point or tensor.dtype.is_complex
    return _elements(tensor) <= (_MOST_FLOATS if is_float else _MOST_ELEMENTS)


def can_be_real(tensor: Tensor | Form) -> bool:
    return _elements(tensor) <= _MOST_ELEMENTS


class _Unwritten(NamedTuple):
    address: int
    bytes: int
    reference: private.WeakStorage | None


class Values:
    """A storage goes by its id and its address, since a Python object for it would keep autograd
    from accumulating into it in place.

    A later storage may get both. That is put right when an op makes it or writes all of it. Tiny
    ones are also made without any op, so for those a weak reference keeps the id from being reused.
    """

    def __init__(self) -> None:
        self._unwritten: dict[int, _Unwritten] = {}
        self._sweep_at = _FEWEST_TO_SWEEP

    def are_real(self, tensor: Tensor) -> bool:
        return can_be_real(tensor) and self._find(tensor) is None

    def lose(self, tensor: Tensor) -> None:
        known = self._find(tensor)
        reach = int(tensor.storage_offset()) * tensor.element_size() + frozen(tensor).bytes
        reach = max(reach, known.bytes) if known else reach
        reference = known.reference if known else None
        if reference is None and reach <= _TINY_BYTES:
            reference = private.WeakStorage(tensor.untyped_storage())
        self._unwritten[private.storage_id(tensor)] = _Unwritten(_address(tensor), reach, reference)
        if len(self._unwritten) > self._sweep_at:
            ended = [
                k for k, own in self._unwritten.items() if own.reference and own.reference.expired()
            ]
            for key in ended:
                del self._unwritten[key]
            self._sweep_at = 2 * len(self._unwritten) + _FEWEST_TO_SWEEP

    def made(self, tensor: Tensor) -> None:
        self._unwritten.pop(private.storage_id(tensor), None)

    def overwritten(self, tensor: Tensor) -> None:
        known = self._find(tensor)
        if (
            known
            and not tensor.storage_offset()
            and tensor.nbytes == frozen(tensor).bytes >= known.bytes
        ):
            self.made(tensor)

    def _find(self, tensor: Tensor) -> _Unwritten | None:
        known = self._unwritten.get(private.storage_id(tensor))
        return known if known and known.address == _address(tensor) else None


def _elements(tensor: Tensor | Form) -> int:
    return tensor.numel() if isinstance(tensor, Tensor) else tensor.elements


def _address(tensor: Tensor) -> int:
    return tensor.data_ptr() - int(tensor.storage_offset()) * tensor.element_size()
