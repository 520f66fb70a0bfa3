"""How each strategy's part of a profile is shown. Its page is in `html/templates/strategies/`."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from gradcost.profile import (
    CheckpointSummary,
    HbpSummary,
    PipelineSummary,
    Profile,
    QuantitiesSummary,
    Value,
)
from gradcost.report.events import Event, Slice
from gradcost.report.strategies import checkpoint, hbp, pipeline, quantities


class Report(NamedTuple):
    summary: type[Value]
    # For a terminal: a few lines, and a table.
    headline: Callable[[Any], str]
    table: Callable[[Any], str]
    # Where the step runs in several processes: what one is called, and the trace of them all.
    rank: str | None = None
    events: Callable[[Any, Iterable[Slice]], Iterable[Event]] | None = None


_REPORTS = {
    "checkpoint": Report(CheckpointSummary, checkpoint.plan_headline, checkpoint.plan_table),
    "hbp": Report(HbpSummary, hbp.cost_headline, lambda found: hbp.blocks_table(found.blocks)),
    "quantities": Report(QuantitiesSummary, quantities.quantities_headline, quantities.paths_table),
    "pipeline": Report(
        PipelineSummary,
        pipeline.pipeline_headline,
        pipeline.stages_tables,
        "stage",
        pipeline.pipeline_events,
    ),
}


def report_of(profile: Profile) -> tuple[Report | None, Any]:
    """And the strategy's summary. A plain step has neither."""
    report = _REPORTS.get(profile.strategy["kind"])
    return report, report and report.summary.model_validate(with_nans(profile.strategy))


def summary_kind(kind: str) -> type[Value] | None:
    return _REPORTS[kind].summary if kind in _REPORTS else None


def with_nans(summary: dict[str, Any]) -> dict[str, Any]:
    """A Newton step can diverge, and JSON has null for a loss that is not finite."""
    if not isinstance(losses := summary.get("losses"), list):
        return summary
    return summary | {"losses": [math.nan if loss is None else loss for loss in losses]}
