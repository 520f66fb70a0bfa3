"""The table of cards, and what an estimate says of one."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gradcost.profile import GpuMemory, Profile
from gradcost.report.table import table
from gradcost.spec.cards import Card, Dtype
from gradcost.units import format_bytes

_DTYPES: tuple[Dtype, ...] = ("fp32", "tf32", "fp16", "bf16")
_LEGEND = (
    "Memory is what CUDA reports, rates are dense TFLOP/s, and the link is to another card,\n"
    "in one direction. --json gives the source of each figure."
)
_NO_OPTIMIZER = "No optimizer is counted. To count one, add --set optimizer=adamw"


class Verdict(NamedTuple):
    card: str
    fits: bool
    is_close: bool
    needs: str
    # Each is a line.
    details: list[str]

    @property
    def words(self) -> str:
        return "Too close to call" if self.is_close else "Fits" if self.fits else "Does not fit"


def verdict_of(profile: Profile) -> Verdict | None:
    """Of an estimate for a card."""
    memory, card = profile.memory, profile.spec.card
    gpu, needed, reserved = memory.gpu, memory.needed_bytes, memory.reserved_peak_bytes
    if card is None or gpu is None or needed is None or reserved is None:
        return None
    parts = {
        "reserved" + " in expandable segments" * gpu.expandable_segments: reserved,
        "context": gpu.context_bytes,
        "for NCCL": gpu.communication_bytes,
        "margin": gpu.margin_bytes,
    }
    total = " + ".join(f"{format_bytes(count)} {word}" for word, count in parts.items() if count)
    fits = bool(memory.fits_gpu)
    return Verdict(
        card=card.name,
        fits=fits,
        is_close=gpu.too_close_to_call,
        needs=f"needs {format_bytes(needed)} of {format_bytes(gpu.card_bytes)}",
        details=[total, *_remarks(gpu, fits), *optimizer_notes(profile)],
    )


def optimizer_notes(profile: Profile) -> list[str]:
    """Without an optimizer, a model would seem to fit in half of what its training needs."""
    spec = profile.spec
    may_name_one = spec.backward and spec.optimizer.kind == "none" and spec.model.kind != "script"
    # A factory may bring an optimizer of its own.
    has_update = any(function.phase == "optimizer" for function in profile.functions)
    return [_NO_OPTIMIZER] * (may_name_one and not has_update)


def _remarks(gpu: GpuMemory, fits: bool) -> Iterator[str]:
    if gpu.too_close_to_call:
        yield "It fits with little to spare" if fits else "It fits only without the margin"
    if fits and gpu.retries:
        yield "The card fills up, so torch has to release its cache and try again"
    if not fits and gpu.expandable_needed_bytes <= gpu.card_bytes:
        yield "It fits with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"


def cards_text(cards: Sequence[Card]) -> str:
    header = ("Card", "memory", "context", "cuBLAS", "bandwidth", *_DTYPES, "link", "capability")
    rows = [
        (
            card.name,
            *map(format_bytes, (card.memory_bytes, card.context_bytes, card.workspace_bytes)),
            _rate(card.bandwidth_bytes_per_second, 1e9, " GB/s"),
            *(_rate(card.flops_per_second.get(dtype), 1e12) for dtype in _DTYPES),
            _rate(card.interconnect_bytes_per_second, 1e9, " GB/s"),
            "{}.{}".format(*card.capability),
        )
        for card in cards
    ]
    return f"{table(header, '<' + '>' * (len(header) - 1), rows)}\n\n{_LEGEND}"


def _rate(rate: float | None, unit: float, suffix: str = "") -> str:
    return "-" if rate is None else f"{rate / unit:,.0f}{suffix}"
