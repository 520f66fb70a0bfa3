"""How many of the card the spec's own numerics need."""

from math import ceil

from gradcost.fit.ladder.estimates import Estimates
from gradcost.fit.ladder.ways import GAPS
from gradcost.fit.trials import Trial
from gradcost.spec.techniques.base import Changes
from gradcost.spec.techniques.checkpoint import BLOCKS
from gradcost.spec.techniques.chunked_loss import CHUNKED
from gradcost.spec.techniques.data_parallel import on_devices

_MOST_CARDS = 4096
_MOST_ESTIMATES = 4


def fewest_cards(estimates: Estimates) -> Trial | None:
    """Under FSDP, on two or more. Else the last that was tried, which tells why none will do.

    Each card holds its share of the weights, gradients and state, and a rest that hardly depends
    on their number. So an estimate with too few tells the number, and another confirms it.
    """
    sizes, card, plain = estimates.sizes, estimates.card, estimates.trials.spec
    shared_bytes = sum(sizes.held(plain))
    lean = BLOCKS | (CHUNKED if sizes.has_large_logits else {})
    if (many := estimates.trials.spec_of(_on(estimates, _MOST_CARDS, lean))) is None:
        return None
    rest_bytes = GAPS * (sizes.guess_of_the_model(many) + sizes.guess_of_the_slice(many))
    # It errs on the low side, because a miss tells more than a fit.
    spare_bytes = max(estimates.room_bytes - rest_bytes, estimates.room_bytes / 2, 1)
    low = max(1, ceil(shared_bytes / max(estimates.room_bytes, 1)) - 1)
    count, found, last = ceil(GAPS * shared_bytes / spare_bytes), None, None
    has_missed = False
    for _ in range(_MOST_ESTIMATES * (1 + 2 * estimates.are_cheap)):
        count = min(max(count, low + 1), _MOST_CARDS)
        last = estimates.of(_on(estimates, count, lean))
        if last and last.predicted is None and lean:
            lean = {} if lean == BLOCKS else BLOCKS  # The model may have no head, or no blocks.
            continue
        if last is None or last.predicted is None or (gpu := last.predicted.memory.gpu) is None:
            break
        peak_bytes, needed_bytes = last.predicted.memory.peak_bytes, gpu.expandable_needed_bytes
        if not estimates.fits(last):
            low, has_missed = count, True
        else:
            found = last
            if has_missed and not estimates.are_cheap:
                break
            # On a card with room the cache grows freely, so only a miss tells the least it needs.
            needed_bytes = ceil(GAPS * peak_bytes) + gpu.context_bytes + gpu.communication_bytes
        over_bytes = max(needed_bytes - card.memory_bytes, peak_bytes - estimates.budget_bytes)
        share_bytes = shared_bytes / count - over_bytes / GAPS
        count = ceil(shared_bytes / share_bytes) if share_bytes > 0 else 4 * count
        if found and (estimates.are_cheap or not has_missed):
            count = min(count, found.devices - 1)
        if max(count, low + 1) >= (found.devices if found else _MOST_CARDS + 1):
            break
        if not found and share_bytes <= 0 and last.devices >= (plain.batch_size or 1):
            break
    return found or last


def _on(estimates: Estimates, count: int, lean: Changes) -> Changes:
    """With the smallest slices. Each card takes a sample at least, so the batch may grow."""
    changes = lean | on_devices("fsdp", count)
    if (samples := estimates.trials.spec.batch_size) is None:
        return changes
    return changes | {"batch_size": max(samples, count), "accumulate": max(1, samples // count)}
