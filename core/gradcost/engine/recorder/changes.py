"""Book the allocator's events to the ledger and to the calls that caused them."""

from typing import NamedTuple

import torch

from gradcost.engine.recorder import private
from gradcost.engine.recorder.calls import Call
from gradcost.engine.recorder.ledger import Block, Ledger
from gradcost.profile import Category, Phase

_FORWARD = ("forward", "recompute")


class Place(NamedTuple):
    """Where in the program an event happened."""

    module: str | None
    source: str | None
    phase: Phase
    # The outermost torch call that is running, if any.
    op: object = None


class Change(NamedTuple):
    time_ns: int
    phase: Phase
    block: Block
    bytes: int


class Changes:
    def __init__(self, device: torch.device, ledger: Ledger, reserved_bytes: int | None) -> None:
        self.ledger = ledger
        self.resident = ledger.blocks()
        self.log: list[Change] = []
        self.unseen_frees = 0
        self.other_devices: set[torch.device] = set()
        self._device = device
        self._reserved_bytes = reserved_bytes
        self._growth_bytes = self._high_water_bytes = 0

    def concerns_device(self, fields: private.Event) -> bool:
        if fields.device == self._device:
            return True
        self.other_devices.add(fields.device)
        return False

    def allocate(self, fields: private.Event, time_ns: int, call: Call, place: Place) -> None:
        size, address = fields.alloc_size, fields.ptr
        if address in self.ledger.live:
            self.unseen_frees += 1
            self.free(fields, time_ns, place)
        category: Category = "activations" if place.phase in _FORWARD else "temporary"
        block = Block(size, category, place.module, place.source, call.name, call, place.op)
        self.ledger.live[address] = block
        self.log.append(Change(time_ns, place.phase, block, size))
        self._growth_bytes += size
        call.self_used_bytes += size
        call.self_acquired_bytes += self._acquired(fields)

    def free(self, fields: private.Event, time_ns: int, place: Place) -> None:
        block = self.ledger.live.pop(fields.ptr, None)
        if block is None:  # Older than the ledger.
            return
        if block.op is not None and block.op is place.op:
            block.category = "temporary"
        self._growth_bytes -= block.bytes
        self.log.append(Change(time_ns, place.phase, block, -block.bytes))

    def _acquired(self, fields: private.Event) -> int:
        if self._reserved_bytes is None:
            grown = max(0, self._growth_bytes - self._high_water_bytes)
            self._high_water_bytes += grown
            return grown
        before, self._reserved_bytes = self._reserved_bytes, fields.total_reserved
        return max(0, int(fields.total_reserved) - before)
