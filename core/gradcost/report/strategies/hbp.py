"""Curvature blocks and their cost in words."""

from gradcost.profile import BlockSummary, HbpMethod, HbpSummary, QuantitiesSummary
from gradcost.report.table import table
from gradcost.units import format_bytes, format_seconds

_TOP = 8
_MOST_LOSSES = 10
_METHODS = {"recursion": "By the averaged recursion", "exact": "Exact blocks"}


def cost_line(summary: HbpSummary | QuantitiesSummary) -> str:
    if summary.plain_step_seconds is None or summary.plain_step_peak_bytes is None:
        return "Cost  unknown, because the plain step to compare with does not fit in memory"
    return (
        f"Cost  {summary.time_multiple:.2f}× the time of a plain step "
        f"({format_seconds(summary.plain_step_seconds)}), and {summary.peak_multiple:.2f}× its "
        f"step peak ({format_bytes(summary.plain_step_peak_bytes)})"
    )


def method_line(method: HbpMethod, reason: str) -> str:
    return f"{_METHODS[method]}. {reason}"


def cost_headline(summary: HbpSummary) -> str:
    lines = [
        cost_line(summary),
        f"      {len(summary.blocks)} blocks keep {format_bytes(summary.blocks_bytes)}",
    ]
    if summary.method:
        lines.append(f"      {method_line(summary.method, summary.reason or '')}")
    if summary.losses:
        losses = [f"{loss:.4g}" for loss in summary.losses]
        if len(losses) > _MOST_LOSSES:
            losses[_MOST_LOSSES - 2 : -1] = ["..."]
        lines.append(f"Loss  {', '.join(losses)}")
    return "\n".join(lines)


def blocks_table(blocks: list[BlockSummary], most_rows: int = _TOP) -> str:
    """The largest blocks, in the model's order."""
    largest = sorted(blocks, key=lambda block: (-block.bytes, -block.size))[:most_rows]
    shown = {block.parameter for block in largest}
    rows = [
        (
            block.parameter,
            block.form + (f" in {block.sub_blocks}" if block.sub_blocks > 1 else ""),
            f"{block.size:,}",
            format_bytes(block.bytes),
        )
        for block in blocks
        if block.parameter in shown
    ]
    if len(blocks) > len(rows):
        rows.append((f"and {len(blocks) - len(rows)} more", "", "", ""))
    return table(("Blocks", "form", "size", "keeps"), "<<>>", rows)
