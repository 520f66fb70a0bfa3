"""The words and figures of a delta, which the terminal's report and the Markdown one share."""

import json
from typing import NamedTuple

from gradcost.delta import Cause, Change, Delta, Difference
from gradcost.delta.values import Figure
from gradcost.units import format_bytes, format_seconds

_LONGEST_VALUE = 80


class Leak(NamedTuple):
    """One kind of leak in a delta."""

    word: str
    change: Change
    counted_bytes: int
    causes: list[Cause]

    @property
    def title(self) -> str:
        return f"{self.word.capitalize()}, a step"

    @property
    def remark(self) -> str:
        return ", which may be noise" * bool(self.change.change and not self.counted_bytes)


def leaks(delta: Delta) -> list[Leak]:
    """The kinds that both sides have a figure for. A change that does not count has no causes."""
    kinds: list[tuple[str, Figure, list[Cause]]] = [
        ("leak", "leak_bytes_per_step", delta.leak_causes),
        ("garbage", "garbage_bytes_per_step", delta.garbage_causes),
        ("host leak", "host_leak_bytes_per_step", delta.host_leak_causes),
    ]
    found = [
        Leak(word, change, delta.counted(figure), causes)
        for word, figure, causes in kinds
        if (change := getattr(delta, figure))
    ]
    return [leak._replace(causes=[]) if leak.remark else leak for leak in found]


def signed(count: int) -> str:
    return f"+{format_bytes(count)}" if count > 0 else format_bytes(count)


def with_share(change: Change) -> str:
    if not (change.change and change.base):
        return signed(change.change)
    return f"{signed(change.change)} ({change.change / change.base:+.1%})"


def total_rows(delta: Delta) -> list[tuple[str, str, str, str]]:
    """The peak always, and the others where they changed."""
    totals = {
        "peak": delta.peak_bytes,
        "requested peak": delta.requested_peak_bytes,
        "resident": delta.resident_bytes,
        "step peak": delta.step_peak_bytes,
        **{f"{category} at the peak": change for category, change in delta.at_peak.items()},
    }
    rows = [
        (title, format_bytes(change.base), format_bytes(change.head), with_share(change))
        for title, change in totals.items()
        if change and (change.change or title == "peak")
    ]
    for leak in leaks(delta):
        if (change := leak.change).change:
            sides = format_bytes(change.base), format_bytes(change.head)
            rows.append((f"{leak.word} a step", *sides, with_share(change) + leak.remark))
    if (time := delta.step_seconds) is None:
        return rows
    return [
        *rows,
        ("step time", format_seconds(time.base), format_seconds(time.head), time_words(delta)),
    ]


def time_words(delta: Delta) -> str:
    time = delta.step_seconds
    if time is None:
        return "none: estimated"
    if time.verdict == "unclear" or not time.base:
        return "no clear change"
    return f"{time.verdict} ({time.change / time.base:+.0%})"


def phase_sentence(delta: Delta) -> str:
    phase = delta.peak_phase
    moved = (
        f"The peak moved from the {phase.base} phase to the {phase.head} phase, "
        "so the causes compare two different moments."
    )
    return moved if phase.moved else ""


def chance_sentence(delta: Delta) -> str:
    change, counted = (
        (delta.requested_peak_bytes or delta.peak_bytes).change,
        delta.counted("peak_bytes"),
    )
    if delta.spread_bytes is None:
        longer = (
            "The peak changed only in steps that one side alone recorded, which does not count."
        )
        return longer if change and not counted else ""
    start = (
        f"Steps differ by chance: their peaks are up to {format_bytes(delta.spread_bytes)} apart."
    )
    if counted == change:
        return start + " The change in the peak is more than chance explains." * bool(change)
    if counted:
        return (
            f"{start} So only the change in what every step holds counts, such as weights and "
            f"optimizer state: {signed(counted)}."
        )
    return f"{start} Chance could explain the change in the peak, so it gets no verdict."


def unseen_edits(delta: Delta, most: int) -> list[Cause]:
    """The edited lines that allocate more, and are not among the first `most` causes."""
    seen = {cause.source for cause in delta.causes[:most]}
    unseen = {edit.source: edit for edit in reversed(delta.edits) if edit.source not in seen}
    is_worse = delta.counted("peak_bytes") > 0 or any(k.counted_bytes > 0 for k in leaks(delta))
    return sorted(unseen.values(), key=lambda edit: -edit.change_bytes)[: 3 * is_worse]


def line_remark(cause: Cause) -> str:
    return " (in the base)" if cause.side == "base" else " (edited)" * cause.is_edited


def values_of(difference: Difference) -> list[str]:
    texts = (v if isinstance(v, str) else json.dumps(v) for v in (difference.base, difference.head))
    return [t if len(t) <= _LONGEST_VALUE else f"{t[: _LONGEST_VALUE - 3]}..." for t in texts]
