"""Follow a name over time, in a table of small rows, so that no profile has to be opened.

A point is held against the one before it with the same repository, branch and environment. That one
is never of an edited tree. It is looked up when it is read, because an older commit may be measured
after a newer one.
"""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

import sqlalchemy as sa

from gradcost.delta.threshold import FLOOR_BYTES, PERCENT, direction_of
from gradcost.profile import Environment
from gradcost.schema.answers import History, Point, Series, Trend
from gradcost.service.store.cursors import beyond, cursor_at, place_of
from gradcost.service.store.database import Database
from gradcost.service.store.tables import history

# What a spec may change, and still ask for the same step. The device is in the environment.
_ASIDE = (
    "name",
    "labels",
    "source",
    "steps",
    "device",
    "time_limit_seconds",
    "memory_limit",
    "priority",
    "needs",
)
_LABELS = ("repository", "branch", "commit")

_earlier, _previous = history.alias("earlier"), history.alias("previous")
_PREVIOUS_NUMBER = (
    sa.select(_earlier.c.number)
    .where(_earlier.c.series == history.c.series, ~_earlier.c.dirty)
    .where(sa.tuple_(_earlier.c.at, _earlier.c.number) < sa.tuple_(history.c.at, history.c.number))
    .order_by(_earlier.c.at.desc(), _earlier.c.number.desc())
    .limit(sa.literal_column("1"))
    .correlate(history)
    .scalar_subquery()
)
_POINTS = (
    sa.select(
        *(history.c[name] for name in Point.model_fields if name in history.c),
        history.c.number,
        history.c.gated_peak_bytes,
        _previous.c.job_id.label("previous_job_id"),
        (history.c.peak_bytes - _previous.c.peak_bytes).label("peak_change_bytes"),
        _previous.c.gated_peak_bytes.label("previous_gated_bytes"),
        _previous.c.leak_bytes_per_step.label("previous_leak_bytes"),
        (history.c.spec_digest == _previous.c.spec_digest).label("is_same_spec"),
    )
    .select_from(history.outerjoin(_previous, _previous.c.number == _PREVIOUS_NUMBER))
    .order_by(history.c.at.desc(), history.c.number.desc())
)


@dataclass(frozen=True, kw_only=True)
class Query:
    """Which points of a name to follow, and how far a peak has to move to count."""

    repository: str | None = None
    branch: str | None = None
    percent: float = PERCENT
    floor_bytes: int = FLOOR_BYTES


def row_of(job: sa.Row[Any], document: dict[str, Any]) -> dict[str, Any]:
    """`job` is the row of a job that has succeeded, and `document` its profile."""
    labels, memory, time = job.spec["labels"], document["memory"], document["time"]
    # The optimizer's implementation follows from the spec, which is compared by itself.
    environment = _canonical(document["environment"] | {"optimizer_implementation": None})
    line = [job.name, labels.get("repository"), labels.get("branch"), environment]
    return {
        "number": job.number,
        "job_id": job.id,
        "name": job.name,
        "at": _committed(labels) or job.finished_at,
        **{key: labels.get(key) for key in _LABELS},
        "dirty": labels.get("dirty") == "true",
        "estimated": document["estimated"],
        "simulated": time.get("simulated", False),
        "peak_bytes": memory["peak_bytes"],
        "gated_peak_bytes": memory["requested_peak_bytes"] or memory["peak_bytes"],
        "leak_bytes_per_step": memory["leak_bytes_per_step"],
        "step_seconds": time["step_seconds"],
        "series": _digest(_canonical([*line, document["estimated"]])),
        "spec_digest": _digest(_canonical({k: v for k, v in job.spec.items() if k not in _ASIDE})),
        "environment": environment,
    }


def page(
    database: Database, name: str, asked: Query, limit: int, cursor: str | None = None
) -> History:
    """Newest first."""
    given = {"name": name, "repository": asked.repository, "branch": asked.branch}
    query = _POINTS.where(*(history.c[k] == v for k, v in given.items() if v is not None))
    if cursor:
        number, at = place_of(cursor, datetime, needs_value=True)
        query = query.where(beyond([history.c.at, history.c.number], [at, number], True))
    rows = database.dicts(query.limit(limit + 1))
    environments = {}
    for row in rows[:limit]:
        row["environment"], environment = environment_of(row["environment"])
        environments[row["environment"]] = environment
        row["trend"] = _trend(row, asked.percent, asked.floor_bytes)
    last = rows[limit - 1] if rows[limit:] else None
    following = cursor_at(last["number"], last["at"]) if last else None
    return History.model_validate(
        {"items": rows[:limit], "next": following, "environments": environments}
    )


def names(database: Database, limit: int = 500) -> list[Series]:
    """The most recent first."""
    last_at = sa.func.max(history.c.at).label("last_at")
    query = sa.select(history.c.name, sa.func.count().label("jobs"), last_at)
    query = query.group_by(history.c.name).order_by(last_at.desc()).limit(limit)
    return [Series(**row) for row in database.dicts(query)]


def branches(database: Database, name: str, limit: int = 200) -> list[str]:
    """The most recent first."""
    query = sa.select(history.c.branch).where(history.c.name == name, history.c.branch != "")
    query = query.group_by(history.c.branch).order_by(sa.func.max(history.c.at).desc())
    return database.scalars(query.limit(limit))


@lru_cache(256)
def environment_of(text: str) -> tuple[str, Environment]:
    """A stored environment, and its key."""
    return _digest(text)[:8], Environment.model_validate_json(text)


def _trend(row: dict[str, Any], percent: float, floor_bytes: int) -> Trend:
    if row["previous_job_id"] is None:
        return "first"
    if not row["is_same_spec"]:
        return "spec_changed"
    peak = direction_of(row["previous_gated_bytes"], row["gated_peak_bytes"], percent, floor_bytes)
    leak = row["leak_bytes_per_step"] - row["previous_leak_bytes"]
    if peak > 0 or leak > 0:
        return "regressed"
    return "improved" if peak < 0 or leak < 0 else "unchanged"


def _committed(labels: dict[str, str]) -> datetime | None:
    with suppress(KeyError, ValueError, OverflowError):
        moment = datetime.fromisoformat(labels["committed_at"])
        moment = moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
        return moment if 1970 <= moment.year < 9999 else None
    return None


def _canonical(value: object) -> str:
    return json.dumps(value, sort_keys=True)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
