"""A pipeline's stages, and what other numbers of devices would give."""

from collections.abc import Iterable, Iterator

from gradcost.profile import Lap, PipelineSummary
from gradcost.report.events import Event, Slice, naming, step_events
from gradcost.report.table import table
from gradcost.units import format_bytes, format_seconds

# Perfetto wants thread numbers that no other process has.
_FIRST_LANE = 1000


def pipeline_headline(summary: PipelineSummary) -> str:
    count = len(summary.stages)
    cut = (
        f"Split {count} {'stages' if count > 1 else 'stage'}, {summary.microbatches} micro-batches "
        f"by {summary.schedule}"
    )
    if summary.samples_per_second is None:
        return cut
    return (
        f"{cut}: {summary.samples_per_second:,.1f} samples a second, "
        f"a bubble of {summary.bubble:.0%}{' (both simulated)' * summary.simulated}"
    )


def stages_tables(summary: PipelineSummary) -> str:
    stages = [
        (
            str(stage.index),
            format_bytes(stage.memory.peak_bytes),
            format_bytes(stage.parameter_bytes),
            format_seconds(stage.busy_seconds),
            format_seconds(stage.idle_seconds),
            format_bytes(stage.sent_bytes),
            _span(stage.modules),
        )
        for stage in summary.stages
    ]
    predictions = [
        (
            str(prediction.devices),
            f"{prediction.batch_size} in {prediction.microbatches}",
            format_seconds(prediction.step_seconds),
            f"{prediction.samples_per_second:,.1f}",
            f"{prediction.bubble:.0%}",
            format_bytes(prediction.peak_bytes),
        )
        for prediction in summary.predictions
    ]
    tables = [
        table(
            ("Stage", "peak", "parameters", "busy", "idle", "sent", "modules"), "<>>>>><", stages
        ),
        table(
            ("Predicted for devices", "batch", "step", "samples/s", "bubble", "peak"),
            "<>>>>>",
            predictions,
        ),
    ]
    return "\n\n".join(filter(None, tables))


def _span(modules: list[str]) -> str:
    return f"{modules[0]} ... {modules[-1]}" if len(modules) > 2 else ", ".join(modules) or "-"


def pipeline_events(summary: PipelineSummary, calls: Iterable[Slice]) -> Iterator[Event]:
    """The micro-batches of a timed step, and below them each stage's recorded step."""
    title = f"micro-batches by {summary.schedule}{' (simulated)' * summary.simulated}"
    yield naming("process", 1, _FIRST_LANE, title)
    for stage in summary.stages:
        yield naming("thread", 1, _FIRST_LANE + stage.index, f"stage {stage.index}")
    yield from map(_lap, summary.timeline)
    by_stage: list[list[Slice]] = []
    for call in calls:
        if call.depth == 0:
            by_stage.append([])
        else:
            by_stage[-1].append(call)
    # An uploaded profile has no calls.
    for stage, own in zip(summary.stages, by_stage or [[] for _ in summary.stages], strict=True):
        yield from step_events(2 + stage.index, f"stage {stage.index}, recorded", own, stage.memory)


def _lap(lap: Lap) -> Event:
    start, end = (round(seconds * 1e6) for seconds in (lap.start_seconds, lap.end_seconds))
    return {
        "pid": 1,
        "tid": _FIRST_LANE + lap.stage,
        "ph": "X",
        "name": lap.task if lap.microbatch is None else f"{lap.task} {lap.microbatch}",
        "cat": "microbatch",
        "ts": start,
        "dur": end - start,
        "args": {"stage": lap.stage, "part": lap.part, "microbatch": lap.microbatch},
    }
