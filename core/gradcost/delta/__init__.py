"""Compare two profiles. `docs/reference/ci.md` defines every field."""

from gradcost.delta.causes import causes_of, edits_of
from gradcost.delta.chance import counted_bytes, spread_bytes
from gradcost.delta.context import differences_of, time_change
from gradcost.delta.patterns import pattern_of
from gradcost.delta.values import Cause, Change, Delta, Difference, PhaseChange, Side, TimeChange
from gradcost.profile import CATEGORIES, Profile, Site

__all__ = ["Cause", "Change", "Delta", "Difference", "TimeChange", "compare", "pattern_of"]


def compare(base: Profile, head: Profile) -> Delta:
    old, new = base.memory, head.memory
    sides: dict[Side, Profile] = {"base": base, "head": head}
    failed = {side: own for side, p in sides.items() if (own := p.memory.failed_request)}

    def causes(had: list[Site] | None, has: list[Site] | None) -> list[Cause]:
        return [] if had is None or has is None else causes_of(base, had, head, has)

    categories = dict.fromkeys([*CATEGORIES, *old.at_peak, *new.at_peak])
    needed = _known(old.needed_bytes, new.needed_bytes)
    return Delta(
        peak_bytes=Change.of(old.peak_bytes, new.peak_bytes),
        resident_bytes=Change.of(old.resident_bytes, new.resident_bytes),
        step_peak_bytes=Change.of(old.step_peak_bytes, new.step_peak_bytes),
        requested_peak_bytes=_known(old.requested_peak_bytes, new.requested_peak_bytes),
        leak_bytes_per_step=Change.of(old.leak_bytes_per_step, new.leak_bytes_per_step),
        at_peak={c: Change.of(old.at_peak.get(c, 0), new.at_peak.get(c, 0)) for c in categories},
        peak_phase=PhaseChange(
            base=old.peak_phase, head=new.peak_phase, moved=old.peak_phase != new.peak_phase
        ),
        step_seconds=time_change(base, head),
        causes=causes(old.at_peak_sites, new.at_peak_sites),
        leak_causes=causes(old.leak_sites, new.leak_sites),
        # A step that was cut short has not allocated all that it would have.
        edits=[] if failed else edits_of(base, head),
        differences=differences_of(base, head),
        garbage_bytes_per_step=_known(old.garbage_bytes_per_step, new.garbage_bytes_per_step),
        garbage_causes=causes(old.garbage_sites, new.garbage_sites),
        host_leak_bytes_per_step=_known(old.host_leak_bytes_per_step, new.host_leak_bytes_per_step),
        host_leak_causes=causes(old.host_leak_sites, new.host_leak_sites),
        spread_bytes=spread_bytes(old, new),
        counted_bytes=counted_bytes(old, new),
        estimated=[side for side, profile in sides.items() if profile.estimated],
        out_of_memory=failed,
        # A real allocator's reserve depends on its history, so only a replay's is compared.
        reserved_peak_bytes=needed and _known(old.reserved_peak_bytes, new.reserved_peak_bytes),
        needed_bytes=needed,
        fits_gpu=needed and {side: bool(p.memory.fits_gpu) for side, p in sides.items()},
    )


def _known(base: int | None, head: int | None) -> Change | None:
    return None if base is None or head is None else Change.of(base, head)
