"""A checkpoint plan in words."""

from collections import Counter, defaultdict
from typing import NamedTuple

from gradcost.delta import pattern_of
from gradcost.profile import CheckpointSummary, ModulePlan
from gradcost.report.table import table
from gradcost.report.totals import module_title
from gradcost.units import format_bytes

_TOP = 8


class PlanTotal(NamedTuple):
    title: str
    modules: int
    kept_bytes: int
    dropped_bytes: int
    recomputed_ops: int


def plan_text(summary: CheckpointSummary) -> str:
    parts = [
        plan_headline(summary),
        plan_table(summary),
        "\n".join(f"Note: {note}" for note in summary.notes),
    ]
    return "\n\n".join(filter(None, parts))


def plan_headline(summary: CheckpointSummary) -> str:
    budget, plain = summary.step_budget_bytes, summary.plain_peak_bytes
    aim = f"policy {summary.policy}" if budget is None else f"budget {format_bytes(budget)}"
    peaks = [f"step peak {format_bytes(summary.measured_peak_bytes)} measured"]
    if summary.predicted_peak_bytes is not None:
        peaks.append(f"{format_bytes(summary.predicted_peak_bytes)} predicted")
    if plain is not None:
        peaks.append(f"{format_bytes(plain)} plain")
    if summary.method == "blocks":
        work = f"{len(summary.modules)} whole blocks run again"
    elif summary.method == "compile":
        work = shares_text(summary)
    elif summary.recomputed_ops:
        work = (
            f"{summary.recomputed_ops} ops run again, of {summary.forward_ops}: "
            f"about {summary.extra_forwards:.2f} of a forward pass"
        )
    else:
        work = "nothing is recomputed"
    return f"Plan  {aim}: {', '.join(peaks)}\n      {work}"


def shares_text(summary: CheckpointSummary) -> str:
    counts = Counter(row.share or 0 for row in summary.modules)
    if [row.module for row in summary.modules] == [""]:
        return f"the compiled model keeps up to {min(counts):.0%} of its activations"
    parts = ", ".join(
        f"{count} keep{'s' * (count == 1)} up to {share:.0%}"
        for share, count in sorted(counts.items())
    )
    return f"of {counts.total()} compiled blocks, {parts} of the activations beyond their inputs"


def plan_table(summary: CheckpointSummary) -> str:
    lines = [
        (title, str(count), format_bytes(kept), format_bytes(dropped), str(ops))
        for title, count, kept, dropped, ops in plan_totals(summary)[:_TOP]
    ]
    return table(("Plan by module", "count", "kept", "dropped", "ops again"), "<>>>>", lines)


def plan_totals(summary: CheckpointSummary) -> list[PlanTotal]:
    """Modules that differ only in an index are summed. The largest come first."""
    families: dict[str | None, list[ModulePlan]] = defaultdict(list)
    for row in summary.modules if summary.recomputed_ops else ():
        families[row.module and pattern_of(row.module)].append(row)
    totals = [
        PlanTotal(
            module_title(pattern if len(rows) > 1 else rows[0].module),
            len(rows),
            sum(row.kept_bytes or 0 for row in rows),
            sum(row.dropped_bytes or 0 for row in rows),
            sum(row.recomputed_ops or 0 for row in rows),
        )
        for pattern, rows in families.items()
    ]
    return sorted(totals, key=lambda total: -total.kept_bytes - total.dropped_bytes)
