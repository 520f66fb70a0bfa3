"""The short report that a terminal shows."""

from collections.abc import Mapping
from typing import TypeVar

from gradcost.profile import Category, Check, Function, Profile, Site
from gradcost.report.strategies import report_of
from gradcost.report.table import inert, table
from gradcost.report.totals import Total, by_line, by_module, by_phase, module_title
from gradcost.units import format_bytes, format_flops, format_seconds

K = TypeVar("K")

_TOP = 8
_BAR = 30


def profile_text(profile: Profile) -> str:
    memory = profile.memory
    report, summary = report_of(profile)
    headline, details = (report.headline(summary), report.table(summary)) if report else ("", "")
    head = [_headline(profile)]
    if headline and profile.estimated:
        head.append(headline.replace(" measured", " estimated"))
    elif headline:
        head += [_phases(profile.functions), headline, _check(profile.check)]
    if profile.check.adds_up is not None:
        head.append(f"Slices {'add' if profile.check.adds_up else 'DO NOT add'} up to the batch")
    parts = [
        "\n".join(head),
        _composition(memory.at_peak),
        details,
        _leaks(memory.leak_sites),
        *_rankings(memory.at_peak_sites, profile.functions, profile.notes),
    ]
    return "\n\n".join(filter(None, parts))


def recording_text(
    at_peak: Mapping[Category, int], sites: list[Site], functions: list[Function], notes: list[str]
) -> str:
    seconds = sum(function.self_seconds or 0 for function in functions)
    used = sum(function.self_used_bytes for function in functions)
    headline = (
        f"Step peak {format_bytes(sum(at_peak.values()))}; "
        f"{format_bytes(used)} allocated in {format_seconds(seconds)}"
    )
    parts = [headline, _composition(at_peak), *_rankings(sites, functions, notes)]
    return "\n\n".join(filter(None, parts))


def _headline(profile: Profile) -> str:
    spec, memory = profile.spec, profile.memory
    environment = profile.environment
    setup = [
        spec.strategy.kind if spec.backward else "forward only",
        spec.batch_size and f"batch {spec.batch_size}",
        spec.precision,
        *(" ".join(other.words) for other in spec.techniques if other is not spec.strategy),
        spec.optimizer.kind != "none" and spec.optimizer.kind,
        f"{environment.device} ({environment.device_name})",
        f"torch {environment.torch}",
    ]
    lines = [
        f"{inert(spec.name)}: {', '.join(str(part) for part in setup if part)}",
        "",
        f"Peak  {format_bytes(memory.peak_bytes)}{', estimated,' * profile.estimated} in the "
        f"{memory.peak_phase} phase: "
        f"{format_bytes(memory.resident_bytes)} resident + "
        f"{format_bytes(memory.step_peak_bytes)} for the step",
        _step_line(profile),
        f"Leak  {format_bytes(memory.leak_bytes_per_step)} a step",
    ]
    if memory.requested_peak_bytes is not None and memory.reserved_peak_bytes is not None:
        lines.append(
            f"CUDA  {format_bytes(memory.requested_peak_bytes)} requested, "
            f"{format_bytes(memory.reserved_peak_bytes)} reserved"
        )
    return "\n".join(lines)


def _step_line(profile: Profile) -> str:
    if profile.work is not None:
        return f"Step  {format_flops(profile.work.flops)}. An estimate has no time"
    time = profile.time
    spread = " to ".join(format_seconds(pick(time.samples_seconds)) for pick in (min, max))
    return (
        f"Step  {format_seconds(time.step_seconds)}, "
        f"{'simulated, ' * time.simulated}the median of {len(time.samples_seconds)} ({spread})"
    )


def _phases(functions: list[Function]) -> str:
    shares = (f"{share:.0%} {phase}" for phase, share in by_phase(functions).items())
    return f"Time  {', '.join(shares)}"


def _check(check: Check) -> str:
    verdict = {True: "passed", False: "FAILED", None: "not run"}[check.passed]
    return f"Check {verdict}: {inert(check.note or '')}"


def _composition(at_peak: Mapping[Category, int]) -> str:
    peak = sum(at_peak.values())
    rows = [
        (category, format_bytes(count), f"{count / peak:.0%}", "#" * round(_BAR * count / peak))
        for category, count in sorted(at_peak.items(), key=lambda item: -item[1])
        if count
    ]
    return table(("At the peak", "bytes", "share", ""), "<>><", rows)


def _leaks(sites: list[Site]) -> str:
    rows = [
        (
            site.function or "-",
            format_bytes(site.bytes),
            module_title(site.module),
            site.source or "-",
        )
        for site in sites[:_TOP]
    ]
    return table(("Leaked by", "a step", "module", "source"), "<><<", rows)


def _rankings(sites: list[Site], functions: list[Function], notes: list[str]) -> list[str]:
    is_timed = all(function.seconds is not None for function in functions)
    modules = [
        (title, *_figures(total, is_timed)) for title, total in _top(by_module(functions, sites))
    ]
    lines = [
        (line.name, line.phase, *_figures(total, is_timed), line.where or "-")
        for line, total in _top(by_line(functions))
    ]
    figures = ("at peak", "time", "used")
    return [
        table(("Top modules", "count", *figures), "<>>>>", modules),
        table(("Top functions", "phase", "calls", *figures, "where"), "<<>>>><", lines),
        "\n".join(f"Note: {note}" for note in notes),
    ]


def _top(totals: Mapping[K, Total]) -> list[tuple[K, Total]]:
    """The rows with the largest share of either the peak or the time."""
    peak = sum(total.at_peak_bytes for total in totals.values()) or 1
    seconds = sum(total.seconds for total in totals.values()) or 1

    def share(row: tuple[K, Total]) -> float:
        return max(row[1].at_peak_bytes / peak, row[1].seconds / seconds)

    return sorted(totals.items(), key=share, reverse=True)[:_TOP]


def _figures(total: Total, is_timed: bool) -> tuple[str, ...]:
    return (
        str(total.count),
        format_bytes(total.at_peak_bytes),
        format_seconds(total.seconds if is_timed else None),
        format_bytes(total.used_bytes),
    )
