"""The blocks of a model, by the names of its parameters."""

from collections.abc import Iterator, Mapping

from gradcost.engine.curvature.blocks.base import Block, bytes_of
from gradcost.profile import BlockSummary, HbpMethod
from gradcost.report.strategies.hbp import blocks_table, method_line
from gradcost.spec.names import advice


class Blocks(Mapping[str, Block]):
    """What `hbp` returns: a block for each trainable parameter, in `named_parameters` order."""

    def __init__(self, blocks: dict[str, Block], method: HbpMethod, reason: str) -> None:
        self._blocks = blocks
        self.method, self.reason = method, reason

    def __getitem__(self, name: str) -> Block:
        if name not in self._blocks:
            raise KeyError(f"{name!r} is no trainable parameter. {advice(str(name), self._blocks)}")
        return self._blocks[name]

    def __contains__(self, name: object) -> bool:
        return name in self._blocks

    def __iter__(self) -> Iterator[str]:
        return iter(self._blocks)

    def __len__(self) -> int:
        return len(self._blocks)

    @property
    def bytes(self) -> int:
        """All that the blocks keep alive. What several share counts once."""
        return bytes_of(tensor for block in self.values() for tensor in block.tensors())

    def summaries(self) -> list[BlockSummary]:
        return [
            BlockSummary(
                parameter=name,
                module=name.rpartition(".")[0],
                size=block.size,
                form=block.form,
                sub_blocks=block.sub_blocks,
                bytes=block.bytes,
            )
            for name, block in self.items()
        ]

    def __str__(self) -> str:
        table = blocks_table(self.summaries(), most_rows=len(self))
        return f"{table}\n\n{method_line(self.method, self.reason)}"
