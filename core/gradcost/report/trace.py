"""A profile as the file that Perfetto and chrome://tracing open."""

import gzip
import json
from collections.abc import Iterable, Iterator
from typing import Any

from gradcost.profile import Profile
from gradcost.report.events import Event, Slice, step_events
from gradcost.report.peak import fullest_rank
from gradcost.report.strategies import report_of


def trace_document(profile: Profile, calls: Iterable[Slice]) -> dict[str, Any]:
    report, summary = report_of(profile)
    if report and report.events:
        events = report.events(summary, calls)
    elif profile.ranks:
        events = _rank_events(profile, calls)
    else:
        events = step_events(1, profile.spec.name, calls, profile.memory)
    # An estimate has no time to lay anything along.
    return {"traceEvents": [] if profile.estimated else [*events], "displayTimeUnit": "ms"}


def gzipped_trace(profile: Profile, calls: Iterable[Slice]) -> bytes:
    text = json.dumps(trace_document(profile, calls), allow_nan=False)
    return gzip.compress(text.encode(), compresslevel=3)


def _rank_events(profile: Profile, calls: Iterable[Slice]) -> Iterator[Event]:
    """The calls are the fullest rank's. Each of the others has only its live bytes."""
    fullest = fullest_rank(profile)
    yield from step_events(1, f"{profile.spec.name}, rank {fullest}", calls, profile.memory)
    others = (rank for rank in profile.ranks or () if rank.rank != fullest)
    for process, rank in enumerate(others, 2):
        yield from step_events(process, f"rank {rank.rank}", [], rank.memory)
