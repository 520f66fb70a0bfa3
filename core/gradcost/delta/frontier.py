"""Compare many jobs: which of them no other beats in both peak and time."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from gradcost.schema.answers import Frontier, FrontierItem

_UNTIMED = "Estimates are left out of the frontier, because they have no measured step time."


def frontier_of(
    items: Sequence[FrontierItem], per: Literal["step", "sample"] | None = None
) -> Frontier:
    """Steps on batches of different sizes are compared by the sample, unless `per` says not to."""
    timed = [r for r in items if r.status == "succeeded" and r.step_seconds is not None]
    sizes = {item.batch_size for item in timed}
    per = per or ("sample" if len(sizes) > 1 and None not in sizes else "step")
    costs = {
        item.job_id: (item.peak_bytes or 0, seconds)
        for item in timed
        if (seconds := seconds_of(item, per)) is not None
    }
    best = unbeaten(costs.values())
    items = [r.model_copy(update={"on_frontier": costs.get(r.job_id) in best}) for r in items]
    untimed = [_UNTIMED] * any(item.estimated for item in items)
    return Frontier(per=per, items=items, notes=[*_notes(timed, per), *untimed])


def unbeaten(costs: Iterable[tuple[int, float]]) -> set[tuple[int, float]]:
    """The pairs of peak and time for which no other pair is as low in both."""
    best: set[tuple[int, float]] = set()
    for cost in sorted(costs):
        if all(cost[1] < seconds for _, seconds in best):
            best.add(cost)
    return best


def seconds_of(item: FrontierItem, per: str) -> float | None:
    if per == "step" or item.step_seconds is None:
        return item.step_seconds
    return item.step_seconds / item.batch_size if item.batch_size else None


def _notes(timed: Sequence[FrontierItem], per: str) -> Iterator[str]:
    if len({item.model for item in timed}) > 1:
        yield "These jobs are of different models, so their figures are not comparable."
    if len({item.environment for item in timed}) > 1:
        yield (
            "These jobs ran in different environments, which can change memory and time even for "
            "the same spec."
        )
    sizes = {item.batch_size for item in timed}
    if per == "step" and len(sizes) > 1:
        yield "The batches differ in size, so the steps do different amounts of work."
    if per == "sample" and None in sizes:
        yield (
            "Jobs whose spec has no batch_size are left out, because their time per sample is "
            "unknown."
        )
