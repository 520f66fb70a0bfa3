"""What a job's quantities cost, and how each parameter got them, in words."""

from collections import defaultdict

from gradcost.profile import QuantitiesSummary
from gradcost.report.strategies.hbp import cost_line
from gradcost.report.table import table
from gradcost.units import format_bytes


def quantities_headline(summary: QuantitiesSummary) -> str:
    budget = summary.step_budget_bytes
    work = (
        f"      {format_bytes(summary.results_bytes)} of results, from "
        f"{summary.backward_passes:,} backward passes over slices of {summary.slice_size}"
    )
    return f"{cost_line(summary)}\n{work}" + (f", within {format_bytes(budget)}" if budget else "")


def paths_table(summary: QuantitiesSummary) -> str:
    groups: dict[str, list[str]] = defaultdict(list)
    for row in summary.parameters:
        groups[row.path + ", no Kronecker factors" * bool(row.skipped)].append(row.parameter)
    rows = [(path, str(len(names)), names[0]) for path, names in groups.items()]
    return table(("Paths", "parameters", "the first"), "<><", rows)
