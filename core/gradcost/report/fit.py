"""A fit for a terminal."""

import re

from gradcost.report.ladder import ladder_text
from gradcost.report.listings import bytes_cell, seconds_cell
from gradcost.report.table import inert, table
from gradcost.schema.answers import Candidate, Fit
from gradcost.units import format_bytes


def fit_text(fit: Fit) -> str:
    if fit.ladder:
        return ladder_text(fit)
    notes = "\n".join(inert(note) for note in fit.notes)
    reasons = " ".join(row.changes_numerics or "" for row in fit.alternatives)
    changes = dict.fromkeys(re.split(r"(?<=\.) ", reasons))
    errors = [inert(f"{row.title}: {row.error}") for row in fit.candidates if row.error]
    parts = [
        fit_headline(fit),
        notes,
        _table("Candidates", fit.candidates),
        "* No other candidate has both a lower predicted peak and a lower cost."
        * any(row.on_frontier for row in fit.candidates),
        "\n".join(errors),
        _table("These change the numerics", fit.alternatives),
        " ".join(changes),
        (fit.snippet or "").rstrip(),
        (fit.accelerate_config or "").rstrip(),
    ]
    return "\n\n".join(filter(None, parts))


def fit_headline(fit: Fit) -> str:
    budget, best = format_bytes(fit.budget_bytes), fit.best
    if best is None:
        unless = " without changing the numerics" * any(row.fits for row in fit.alternatives)
        known = " that could be estimated" * any(row.peak_bytes is None for row in fit.candidates)
        known = " that was tried within the time limit" if fit.timed_out else known
        return f"Nothing{known} fits in {budget}{unless}."
    if best.measured_peak_bytes is None:
        return f"Best in {budget}: {best.title}, at about {bytes_cell(best.peak_bytes)}."
    return (
        f"Best in {budget}: {best.title}, at {bytes_cell(best.measured_peak_bytes)} and "
        f"{seconds_cell(best.step_seconds, best.simulated)} a step."
    )


def _table(title: str, rows: list[Candidate]) -> str:
    cells = [
        (
            row.title,
            "yes" if row.fits else "?" if row.peak_bytes is None else "no",
            bytes_cell(row.peak_bytes, True),
            "-" if row.relative_cost is None else f"~{row.relative_cost:.2f}",
            "*" * row.on_frontier,
            bytes_cell(row.measured_peak_bytes),
            seconds_cell(row.step_seconds, row.simulated),
        )
        for row in rows
    ]
    return table((title, "fits", "peak", "cost", "", "measured", "step"), "<<>><>>", cells, 90)
