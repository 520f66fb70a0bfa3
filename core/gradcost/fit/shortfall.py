"""Say why nothing fits, and what would do."""

from collections.abc import Iterator
from math import ceil

from gradcost.fit.search import Search
from gradcost.fit.trials import Trial
from gradcost.spec.techniques import SEARCH_ORDER
from gradcost.spec.techniques.base import Changes
from gradcost.spec.techniques.pipeline import MOST_STAGES
from gradcost.units import format_bytes, format_least_bytes


def shortfall(search: Search, exact: list[Trial]) -> tuple[dict[str, int], list[str]]:
    """The least budget and count of devices, and the words."""
    budget, parts = search.budget_bytes, search.fixed_parts
    named = {name: f"the {name} ({format_bytes(count)})" for name, count in parts.items() if count}
    if alone := [named[name] for name, count in parts.items() if count > budget]:
        words = [f"On one device, each of these alone is over the budget: {_listed(alone)}."]
    elif sum(parts.values()) > budget:
        words = [
            f"On one device, these together are over the budget: {_listed([*named.values()])}."
        ]
    else:
        words = [
            f"There is room for {_listed([*named.values()])}, but not for the activations too."
        ]
    lowest = min(exact, key=lambda trial: trial.peak_bytes or 2**63)
    least = {"least_budget_bytes": lowest.peak_bytes or 0}
    words.append(
        f"The smallest budget that would work is {lowest.peak_bytes:,} bytes "
        f"({format_least_bytes(lowest.peak_bytes or 0)})."
    )
    first = max(search.devices + 1, ceil(sum(parts.values()) / budget))
    if devices := _least_devices(search, first):
        least["least_devices"] = devices
        option = next(own for own, fits in _tried_on(search, devices) if fits)
        way = "FSDP" if "data_parallel" in option else "A pipeline"
        words.append(f"{way} on {devices} devices would fit the budget that you gave.")
    return least, words


def _least_devices(search: Search, first: int) -> int | None:
    """`first` is the fewest that could hold the weights, if they were shared out evenly."""
    low, found = first - 1, None
    for count in (first, ceil(1.5 * first), 3 * first):
        fits = _fits_on(search, count) if count <= MOST_STAGES else None
        if fits is not False:
            found = count if fits else None
            break
        low = count
    while found and found - low > 1:
        middle = (low + found) // 2
        low, found = (low, middle) if _fits_on(search, middle) else (middle, found)
    return found


def _fits_on(search: Search, devices: int) -> bool | None:
    """None if the model cannot be spread over so many."""
    verdict = None
    for _, fits in _tried_on(search, devices):
        if fits:
            return True
        verdict = verdict if fits is None else False
    return verdict


def _tried_on(search: Search, devices: int) -> Iterator[tuple[Changes, bool | None]]:
    for option in filter(None, (own.smallest_on(search, devices) for own in SEARCH_ORDER)):
        yield option, search.fits(search.start | option, keep=False)


def _listed(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]])) or "the model"
