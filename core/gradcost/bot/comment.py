"""A verdict as a comment: the verdict, a table, the top causes, and the rest folded."""

from collections.abc import Callable, Iterable

from gradcost.bot.text import COLUMNS, all_differences, cells, compared, headline, profile_notes
from gradcost.bot.verdict import ACCEPTING_LABEL, Result, Verdict
from gradcost.report import markdown
from gradcost.report.changes import caveats, chance_sentence
from gradcost.report.markdown import Links, code

# GitHub refuses more than 65,536 characters.
MAX_COMMENT_BYTES = 60_000

_OPEN_ROWS = 15
_OPEN_SPECS = 3
_OPEN_CAUSES = 3
_FOLDED_CAUSES = 10
_MOST_NOTES = 5
_LONGEST_NOTE_BYTES = 600


def is_quiet(verdict: Verdict) -> bool:
    return not any(map(_is_news, verdict.results))


def _is_news(result: Result) -> bool:
    """A note that the base has too would put a comment on every pull request."""
    return result.outcome != "unchanged" or result.is_undecided or result.has_new_notes


def comment_of(verdict: Verdict, files_url: Callable[[str], str] | None = None) -> str:
    def links(side: str) -> str | None:
        if files_url is None or (side == "head" and verdict.is_dirty):
            return None
        return files_url(verdict.base_commit if side == "base" else verdict.measured_commit)

    changed = list(filter(_is_news, verdict.results))
    shown = (changed or verdict.results)[:_OPEN_ROWS]
    explained = [r for r in changed if r.error or (r.delta and r.outcome != "unchanged")]
    undecided = [result for result in changed if result.is_undecided]
    notes = [_note(note, names) for note, names in profile_notes(verdict).items()]
    top = [
        f"### {'✅' if verdict.passed else '❌'} {headline(verdict)}",
        verdict.key and f"For {code(' '.join(verdict.key.split()), 300)}.",
        markdown.differences_line(all_differences(verdict)),
        _table(map(_row, shown)),
        *(_causes(result, _OPEN_CAUSES, links) for result in explained[:_OPEN_SPECS]),
        *map(_title, undecided[:_OPEN_SPECS]),
        *(f"Note: {code(note, 300)}" for note in verdict.notes[:_MOST_NOTES]),
        *notes[:_MOST_NOTES],
    ]
    is_blocked = not verdict.accepted and any(r.outcome == "regressed" for r in changed)
    way_out = f" To accept the regression, add the label `{ACCEPTING_LABEL}`." * is_blocked
    footer = f"<sub>gradcost: {compared(verdict)}{way_out}</sub>"
    # What is kept back is for the folds' own words.
    budget = _Budget(MAX_COMMENT_BYTES - 1000 - _size(*top, footer))
    others = [result for result in verdict.results if not any(result is own for own in shown)]
    more_notes = budget.take(notes[_MOST_NOTES:], share=0.2)
    rows = budget.take(map(_row, others), share=0.7)
    details = budget.take(_details(result, links) for result in explained)
    folds = [
        _fold("Details", "\n\n".join(details), len(explained) - len(details)),
        _fold(f"Other specs ({len(others)})", _table(rows), len(others) - len(rows)),
        _fold("More notes", "\n\n".join(more_notes), len(notes[_MOST_NOTES:]) - len(more_notes)),
    ]
    return "\n\n".join(filter(None, [*top, *folds, footer])) + "\n"


class _Budget:
    def __init__(self, size: int) -> None:
        self._left = size

    def take(self, blocks: Iterable[str], share: float = 1.0) -> list[str]:
        """Whole blocks, from the first, while they fit."""
        kept, spare = [], self._left * (1 - share)
        for block in blocks:
            if self._left - _size(block) < spare:
                break
            self._left -= _size(block)
            kept.append(block)
        return kept


def _size(*blocks: str) -> int:
    return sum(len(block.encode()) + 2 for block in blocks)


def _row(result: Result) -> str:
    return f"| {' | '.join((code(result.name), *cells(result)))} |"


def _table(rows: Iterable[str]) -> str:
    body = "\n".join(rows)
    return body and f"{markdown.table(COLUMNS, '<<>>><', [])}\n{body}"


def _fold(title: str, body: str, left_out: int) -> str:
    rest = f"{left_out} more do not fit here. The CI job's log has them all." if left_out else ""
    return markdown.folded(title, "\n\n".join(filter(None, (body, rest)))) if body or rest else ""


def _note(note: str, names: list[str]) -> str:
    others = f" and {len(names) - 1} more" * (len(names) > 1)
    return f"Note on {code(names[0])}{others}: {code(note, _LONGEST_NOTE_BYTES)}"


def _title(result: Result) -> str:
    delta = result.delta
    sentences = caveats(delta) if delta else []
    if delta and result.is_undecided:
        sentences = [chance_sentence(delta)]
    return " ".join(filter(None, [f"**{code(result.name)}**", *sentences]))


def _causes(result: Result, most: int, links: Links) -> str:
    title, delta = _title(result), result.delta
    if delta is None:
        assert result.error is not None
        side = "head" if result.outcome == "head_failed" else "base"
        return f"{title} failed in the {side}: {code(result.error.message, 500)}"
    parts = [
        title,
        *markdown.leak_tables(delta, most, links),
        markdown.causes_table(delta.causes, most, links),
        markdown.edits_line(delta, most, links),
    ]
    return "\n\n".join(filter(None, parts))


def _details(result: Result, links: Links) -> str:
    totals = f"\n\n{markdown.totals_table(result.delta)}" if result.delta else ""
    return _causes(result, _FOLDED_CAUSES, links) + totals
