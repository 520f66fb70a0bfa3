"""A profile as the file that Perfetto and chrome://tracing open."""

from collections.abc import Iterable
from typing import Any

from gradcost.profile import Profile
from gradcost.report.events import Slice, step_events
from gradcost.report.strategies import report_of


def trace_document(profile: Profile, calls: Iterable[Slice]) -> dict[str, Any]:
    report, summary = report_of(profile)
    if report and report.events:
        events = report.events(summary, calls)
    else:
        events = step_events(1, profile.spec.name, calls, profile.memory)
    # An estimate has no time to lay anything along.
    return {"traceEvents": [] if profile.estimated else [*events], "displayTimeUnit": "ms"}
