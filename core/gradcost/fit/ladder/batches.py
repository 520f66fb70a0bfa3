"""The largest batch of one rung on the card, without accumulation."""

from collections.abc import Iterator
from functools import partial

from gradcost.fit.batches import largest
from gradcost.fit.ladder.estimates import Estimates
from gradcost.fit.ladder.ways import GAPS
from gradcost.fit.trials import Trial
from gradcost.spec.techniques.base import Changes
from gradcost.spec.techniques.checkpoint import BLOCKS
from gradcost.spec.techniques.chunked_loss import CHUNKED
from gradcost.spec.techniques.data_parallel import on_devices


def largest_batches(estimates: Estimates, changes: Changes, devices: int) -> Iterator[Trial]:
    """Plain, with a chunked loss, and with checkpoints too. Sizes count each device's samples."""
    spec = estimates.trials.spec
    if devices > 1 and spec.backward:
        sharded = changes | on_devices("fsdp", devices)
        can_shard = estimates.trials.spec_of(sharded | {"batch_size": devices})
        changes = sharded if can_shard else changes | on_devices("ddp", devices)
    else:
        devices = 1
    lean = changes | (CHUNKED if estimates.sizes.has_large_logits else {})
    start = max(1, (spec.batch_size or 1) // devices)
    for way in [changes, *[lean] * (lean != changes), *[lean | BLOCKS] * spec.backward]:
        smallest = estimates.trials.spec_of(way | {"batch_size": devices})
        size = 0
        if smallest and estimates.sizes.least_bytes(smallest) <= estimates.room_bytes:
            size = largest(partial(_load, estimates, way, devices), start, estimates.room_bytes)
        start = max(size, 1)
        if trial := estimates.of(way | {"batch_size": start * devices}):
            yield trial


def _load(estimates: Estimates, way: Changes, devices: int, size: int) -> int | None:
    """Reserved bytes move in jumps, so the peak steers. The verdict says on which side it is."""
    trial = estimates.of(way | {"batch_size": size * devices})
    if trial is None or trial.peak_bytes is None:
        return None
    load_bytes, room_bytes = int(GAPS * trial.peak_bytes), estimates.room_bytes
    return min(load_bytes, room_bytes) if estimates.fits(trial) else max(load_bytes, room_bytes + 1)
