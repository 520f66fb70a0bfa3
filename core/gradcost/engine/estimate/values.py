"""Which tensors hold real values. One does until a kernel that should write it is left out."""

import inspect
import traceback

import torch
from torch import Tensor

from gradcost.engine.ops import private
from gradcost.engine.ops.forms import Form, frozen
from gradcost.engine.ops.storage_table import StorageTable

# The most elements that are computed. Labels and positions are integers, and so are most masks.
_MOST_FLOATS = 2**16
_MOST_ELEMENTS = 2**22
# Files whose numbers decide no shape. An initialiser draws again for as long as some weight is out
# of bounds, and Adafactor scales its update by two norms.
_MAY_READ = {torch.nn.init.__file__, inspect.getfile(torch.optim.Adafactor.__init__)}


def is_small(tensor: Tensor | Form) -> bool:
    is_float = tensor.dtype.is_floating_point or tensor.dtype.is_complex
    return tensor.numel() <= (_MOST_FLOATS if is_float else _MOST_ELEMENTS)


def can_be_real(tensor: Tensor | Form) -> bool:
    return tensor.numel() <= _MOST_ELEMENTS


def is_harmless_read() -> bool:
    """Whether the code that is now reading a value can do with a wrong one."""
    return any(frame.f_code.co_filename in _MAY_READ for frame, _ in traceback.walk_stack(None))


class Values:
    def __init__(self) -> None:
        # Of each storage, the bytes up to the end of what was left unwritten.
        self._unwritten = StorageTable[int]()

    def are_real(self, tensor: Tensor) -> bool:
        return can_be_real(tensor) and not self.are_lost(tensor)

    def are_lost(self, tensor: Tensor) -> bool:
        return private.storage_id(tensor) in self._unwritten

    def lose(self, tensor: Tensor) -> None:
        key = private.storage_id(tensor)
        reach = int(tensor.storage_offset()) * tensor.element_size() + frozen(tensor).bytes
        self._unwritten.put(key, tensor, max(reach, self._unwritten.get(key) or 0))

    def overwritten(self, tensor: Tensor) -> None:
        lost_bytes = self._unwritten.get(key := private.storage_id(tensor))
        is_dense = not tensor.storage_offset() and tensor.nbytes == frozen(tensor).bytes
        if lost_bytes is not None and is_dense and tensor.nbytes >= lost_bytes:
            self._unwritten.discard(key)
