"""Find the memory behind a tensor. Views share a storage, so a storage is what gets counted."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from gradcost.engine.recorder import private

_META = torch.device("meta")


class Storage(NamedTuple):
    device: torch.device
    address: int
    bytes: int
    element_bytes: int


def storages_of(tensor: torch.Tensor) -> Iterator[Storage]:
    for part in private.dense_parts(tensor):
        try:
            storage = part.untyped_storage()
            device, size = storage.device, storage.nbytes()
            if device == _META or not size:
                continue
            address = storage.data_ptr()
        except (RuntimeError, ValueError):  # Lazy parameters and functorch's wrappers own none.
            continue
        yield Storage(device, address, size, part.element_size())
