"""The blocks that are alive on a device.

The allocator's own running total cannot be used: on a CPU it keeps the bytes of every block that
was freed while no profiler ran. So frees are matched to allocations by address, and a ledger that
is carried from one recording to the next knows the absolute total.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gradcost.engine.measure.recorder.calls import Call
from gradcost.engine.measure.recorder.owners import Claim
from gradcost.profile import Category, Site


@dataclass(slots=True, eq=False)
class Block:
    bytes: int
    category: Category
    module: str | None = None
    source: str | None = None
    function: str | None = None
    # The call that allocated it in the current recording, and the op in which that happened.
    call: Call | None = None
    op: object = None


class Origin(NamedTuple):
    category: Category
    module: str | None
    source: str | None
    function: str | None


class Ledger:
    def __init__(self) -> None:
        self.live: dict[int, Block] = {}
        # Memory that the allocator never reported: NumPy's, a mapped file's, another thread's.
        self.adopted: list[Block] = []

    def blocks(self) -> list[Block]:
        return [*self.live.values(), *self.adopted]

    def total_bytes(self) -> int:
        return sum(block.bytes for block in self.blocks())

    def assign(self, claims: Mapping[int, Claim]) -> None:
        for address, (category, module, _) in claims.items():
            if block := self.live.get(address):
                block.category, block.module = category, module

    def settle(self, claims: Mapping[int, Claim], storage_bytes: Mapping[int, int]) -> None:
        """Between steps: what no owner claims is `other`, and unreported storages are adopted."""
        # New blocks, because the last recording's figures still refer to the old ones.
        self.live = {
            address: Block(block.bytes, "other", block.module, block.source, block.function)
            for address, block in self.live.items()
        }
        self.assign(claims)
        sizes = {**storage_bytes, **{address: size for address, (_, _, size) in claims.items()}}
        sizes |= {address: block.bytes for address, block in self.live.items()}
        self.adopted = []
        covered = 0
        for address, size in sorted(sizes.items()):
            # A storage made from a NumPy view can lie inside another.
            new_bytes = address + size - max(address, covered)
            covered = max(covered, address + size)
            if new_bytes > 0 and address not in self.live:
                category, module, _ = claims.get(address, ("other", None, 0))
                self.adopted.append(Block(new_bytes, category, module))


def bytes_by_origin(blocks: Iterable[Block]) -> Counter[Origin]:
    totals: Counter[Origin] = Counter()
    for block in blocks:
        totals[Origin(block.category, block.module, block.source, block.function)] += block.bytes
    return totals


def largest_sites(totals: Counter[Origin]) -> list[Site]:
    # Ties go by name, because the order of addresses differs from process to process.
    ranked = sorted(totals.items(), key=lambda item: (-item[1], [name or "" for name in item[0]]))
    return [
        Site(category=category, module=module, source=source, function=function, bytes=count)
        for (category, module, source, function), count in ranked
        if count
    ]
