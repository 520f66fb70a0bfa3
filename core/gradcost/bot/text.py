"""A verdict for a terminal, and the sentences that the comment shares with that."""

from collections import Counter
from typing import get_args

from gradcost.bot.verdict import Outcome, Result, Verdict
from gradcost.delta import Difference
from gradcost.report.changes import signed, time_words, with_share
from gradcost.report.delta_text import delta_text, differences_table
from gradcost.report.table import inert, table
from gradcost.units import format_bytes

WORDS: dict[Outcome, str] = {
    "head_failed": "failed",
    "regressed": "regressed",
    "base_failed": "failed in the base",
    "improved": "improved",
    "new": "new",
    "removed": "removed",
    "unchanged": "unchanged",
}
COLUMNS = ("Spec", "Outcome", "Base", "Head", "Change", "Time")


def headline(verdict: Verdict) -> str:
    counts = Counter(result.outcome for result in verdict.results)
    if counts.keys() <= {"unchanged"}:
        return "Memory is unchanged"
    state = "Memory check passed" if verdict.passed else "Memory check failed"
    words = WORDS | ({"regressed": "regressed (accepted)"} if verdict.accepted else {})
    parts = (
        f"{counts[outcome]} {words[outcome]}" for outcome in get_args(Outcome) if counts[outcome]
    )
    return f"{state}: {', '.join(parts)}"


def cells(result: Result) -> tuple[str, ...]:
    """All the columns but the name."""
    delta, extras = result.delta, []
    if "max_peak" in result.reasons:
        extras.append(f"over {format_bytes(result.max_peak_bytes or 0)}")
    if delta and delta.leak_bytes_per_step.change:
        extras.append(f"leak {signed(delta.leak_bytes_per_step.change)} a step")
    return (
        ", ".join([WORDS[result.outcome], *extras]),
        format_bytes(delta.peak_bytes.base) if delta else "",
        "" if result.peak_bytes is None else format_bytes(result.peak_bytes),
        with_share(delta.peak_bytes) if delta else "",
        time_words(delta) if delta else "",
    )


def all_differences(verdict: Verdict) -> list[Difference]:
    """Each once, the environment's first."""
    found = {repr(d): d for r in verdict.results if r.delta for d in r.delta.differences}
    return sorted(found.values(), key=lambda difference: difference.field.startswith("spec"))


def compared(verdict: Verdict) -> str:
    head = verdict.head_commit[:7] + " with uncommitted changes" * verdict.is_dirty
    return f"Peak bytes of {head} against {verdict.base_commit[:7]}."


def verdict_text(verdict: Verdict) -> str:
    parts = [
        f"{headline(verdict)}\n{compared(verdict)}",
        differences_table(all_differences(verdict)),
        table(COLUMNS, "<<>>><", [(result.name, *cells(result)) for result in verdict.results]),
        *map(_details, verdict.results),
        "\n".join(f"Note: {inert(note)}" for note in verdict.notes),
    ]
    return "\n\n".join(filter(None, parts))


def _details(result: Result) -> str:
    title = f"== {inert(result.name)} =="
    if result.error:
        side = "head" if result.outcome == "head_failed" else "base"
        return f"{title}\nThe {side} failed ({result.error.kind}): {inert(result.error.message)}"
    if result.delta is None or result.outcome == "unchanged":
        return ""
    return f"{title}\n{delta_text(result.delta.model_copy(update={'differences': []}))}"
