"""From the steps that were tracked to a profile's figures."""

import statistics
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from gradcost.engine.measure.advice import Saving, savings_of
from gradcost.engine.measure.history import History, TrackedStep
from gradcost.engine.measure.notes import notes_of
from gradcost.engine.measure.recorder.calls import Call
from gradcost.engine.measure.recorder.ledger import largest_sites
from gradcost.engine.measure.recorder.owners import Owners
from gradcost.engine.measure.recorder.wall import wall_seconds
from gradcost.engine.ops import estimating
from gradcost.profile import Function, Memory, Site, Time

Row = TypeVar("Row", Function, Site)


@dataclass(frozen=True, kw_only=True)
class Figures:
    """What a profile is made of, apart from the strategy's own part."""

    memory: Memory
    # In an estimate it is on the modelled clock, and does not reach the profile.
    time: Time
    calls: list[Call]
    functions: list[Function]
    notes: list[str]
    # Where the files that sources name were found, while they ran.
    paths: dict[str, Path] = field(default_factory=dict)
    savings: list[Saving] = field(default_factory=list)
    # Whether the step is the user's own code, which no field of a spec changes.
    is_of_loop: bool = False

    @property
    def step_seconds(self) -> float:
        assert self.time.step_seconds is not None
        return self.time.step_seconds


def figures_of(
    step: TrackedStep, history: History, owners: Owners, with_savings: bool = True
) -> Figures:
    analysis, samples = step.analysis, list(history.samples_seconds)
    if estimating.is_on():
        samples = [sum(call.self_cost_seconds for call in analysis.calls)]
    piles = history.piles()
    memory = _memory(step, history, [pile.site for pile in piles if pile.is_leak])
    if history.trace is not None and estimating.state is not None:
        memory = estimating.state.on_card(memory, history.trace)
    figures = Figures(
        calls=analysis.calls,
        functions=analysis.functions,
        memory=memory,
        paths=history.sources.paths,
        savings=savings_of(analysis, owners) if with_savings else [],
        is_of_loop=owners.is_of_loop,
        time=Time(
            step_seconds=statistics.median(samples) if samples else None,
            samples_seconds=samples,
            recorded_seconds=analysis.wall_ns / 1e9,
            wall_seconds=wall_seconds(analysis.calls, analysis.collectives_ns, analysis.wall_ns),
        ),
        notes=[*analysis.notes, *notes_of(step, history, memory, piles), *estimating.notes()],
    )
    return _as_shown(figures, owners) if owners.is_of_loop else figures


def _memory(step: TrackedStep, history: History, leaks: list[Site]) -> Memory:
    peak, counters = step.analysis.peak, step.counters
    garbage, on_host = history.garbage, history.host.sites()
    by_phase = peak.by_phase(step.analysis.calls)
    return Memory(
        peak_bytes=step.peak_bytes,
        # At the moment of a failure, less may be alive than at the start.
        resident_bytes=min(step.resident_bytes, step.peak_bytes),
        step_peak_bytes=max(0, peak.step_peak_bytes),
        requested_peak_bytes=counters and counters.requested_peak_bytes,
        reserved_peak_bytes=counters and counters.reserved_peak_bytes,
        peak_phase=peak.phase,
        at_peak=peak.by_category,
        at_peak_sites=step.analysis.at_peak_sites,
        timeline=peak.timeline,
        leak_bytes_per_step=sum(site.bytes for site in leaks),
        leak_sites=leaks,
        resident_samples_bytes=history.resident_samples_bytes,
        peak_by_phase={phase: step.resident_bytes + growth for phase, growth in by_phase.items()},
        peak_samples_bytes=list(history.peaks_bytes.values()),
        garbage_bytes_per_step=garbage.total(),
        garbage_sites=largest_sites(garbage),
        host_leak_bytes_per_step=sum(site.bytes for site in on_host),
        host_leak_sites=on_host,
    )


def _as_shown(figures: Figures, owners: Owners) -> Figures:
    def shown(rows: list[Row]) -> list[Row]:
        return [row.model_copy(update={"module": owners.shown(row.module)}) for row in rows]

    sites = {name: shown(own) for name, own in figures.memory if name.endswith("_sites")}
    return replace(
        figures,
        memory=figures.memory.model_copy(update=sites),
        functions=shown(figures.functions),
        calls=[replace(call, module=owners.shown(call.module)) for call in figures.calls],
    )
