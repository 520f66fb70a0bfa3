"""Decide a spec's outcome from what its two sides measured."""

from dataclasses import dataclass
from typing import Any

from gradcost.bot.config import Gate
from gradcost.bot.verdict import Outcome, Result
from gradcost.delta import Delta, compare
from gradcost.delta.threshold import direction_of
from gradcost.profile import Profile
from gradcost.schema.job import Failure


@dataclass(frozen=True)
class Measured:
    """A profile, or why there is none."""

    profile: Profile | None = None
    failure: Failure | None = None
    job_id: str | None = None


def judged(
    name: str, path: str, base: Measured | None, head: Measured | None, gate: Gate
) -> Result:
    """A side is None where it does not have the spec."""
    sides = {side: own for side, own in (("base", base), ("head", head)) if own}
    known: dict[str, Any] = {
        "name": name,
        "path": path,
        "loaded": {s: sorted(m.profile.files.values()) for s, m in sides.items() if m.profile},
        "jobs": {side: own.job_id for side, own in sides.items() if own.job_id},
    }
    if head is None:
        return Result(outcome="removed", **known)
    if head.profile is None:
        return Result(outcome="head_failed", error=head.failure, **known)
    memory = head.profile.memory
    delta = compare(base.profile, head.profile) if base and base.profile else None
    direction = _direction(delta, gate) if delta else 0
    limits = {
        "peak": direction > 0,
        "max_peak": _gated_peak(head.profile) > (gate.max_peak or float("inf")),
        "leak": bool(delta and delta.leak_bytes_per_step.change > 0 and not gate.allow_leaks),
    }
    outcome: Outcome = "improved" if direction < 0 else "unchanged"
    if any(limits.values()):
        outcome = "regressed"
    elif delta is None:
        outcome = "new" if base is None else "base_failed"
    elif delta.leak_bytes_per_step.change < 0:
        outcome = "improved"
    known |= {"reasons": [reason for reason, is_passed in limits.items() if is_passed]}
    known |= {"peak_bytes": memory.peak_bytes, "max_peak_bytes": gate.max_peak}
    return Result(outcome=outcome, delta=delta, error=base.failure if base else None, **known)


def _gated_peak(profile: Profile) -> int:
    """A GPU's blocks depend on its cache's history. The bytes that were asked for do not."""
    return profile.memory.requested_peak_bytes or profile.memory.peak_bytes


def _direction(delta: Delta, gate: Gate) -> int:
    peak = delta.requested_peak_bytes or delta.peak_bytes
    return direction_of(peak.base, peak.head, gate.percent, gate.floor)
