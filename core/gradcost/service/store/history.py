"""Follow a name over time, in a table of small rows, so that few profiles have to be opened.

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

from gradcost.delta.chance import counted_bytes
from gradcost.delta.threshold import FLOOR_BYTES, PERCENT, directions_of
from gradcost.delta.values import Figure
from gradcost.profile import Environment, Memory
from gradcost.schema.answers import History, Point, Series, Trend
from gradcost.service.store.cursors import beyond, cursor_at, place_of
from gradcost.service.store.database import Database
from gradcost.service.store.tables import history, jobs, profiles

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
        sa.select(jobs.c.uploaded)
        .where(jobs.c.number == history.c.number)
        .scalar_subquery()
        .label("uploaded"),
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
    environments, counted = {}, _counted(database, rows[:limit])
    for row in rows[:limit]:
        row["environment"], environment = environment_of(row["environment"])
        environments[row["environment"]] = environment
        row["trend"] = _trend(row, counted.get(row["job_id"]), asked)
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


def _counted(database: Database, rows: list[dict[str, Any]]) -> dict[str, dict[Figure, int]]:
    """By job, for the points that the table's own figures cannot settle."""
    judged = [row for row in rows if row["is_same_spec"]]
    leaking = _with_other_leaks(database, _ids(judged))
    doubtful = [row for row in judged if any(_changes(row).values()) or _ids([row]) & leaking]
    memories = _memories(database, _ids(doubtful))
    return {
        row["job_id"]: counted_bytes(memories[row["previous_job_id"]], memories[row["job_id"]])
        for row in doubtful
        # A job may have been deleted a moment ago.
        if _ids([row]) <= memories.keys()
    }


def _ids(rows: list[dict[str, Any]]) -> set[str]:
    return {row[key] for row in rows for key in ("job_id", "previous_job_id")}


def _with_other_leaks(database: Database, ids: set[str]) -> set[str]:
    """Garbage and the host's leak have no column. Only a user's code makes them."""
    if not ids:
        return set()
    with_code = sa.select(jobs.c.id).where(jobs.c.id.in_(ids), jobs.c.needs_code)
    names = ("garbage_bytes_per_step", "host_leak_bytes_per_step")
    figures = (profiles.c.document["memory", name] for name in names)
    query = sa.select(profiles.c.job_id, *figures).where(profiles.c.job_id.in_(with_code))
    return {job_id for job_id, *leaks in database.rows(query) if any(leaks)}


def _memories(database: Database, ids: set[str]) -> dict[str, Memory]:
    query = sa.select(profiles.c.job_id, profiles.c.document["memory"])
    rows = database.rows(query.where(profiles.c.job_id.in_(ids))) if ids else []
    return {job_id: Memory.model_validate(memory | {"timeline": []}) for job_id, memory in rows}


def _changes(row: dict[str, Any]) -> dict[Figure, int]:
    return {
        "peak_bytes": row["gated_peak_bytes"] - row["previous_gated_bytes"],
        "leak_bytes_per_step": row["leak_bytes_per_step"] - row["previous_leak_bytes"],
    }


def _trend(row: dict[str, Any], counted: dict[Figure, int] | None, asked: Query) -> Trend:
    if row["previous_job_id"] is None:
        return "first"
    if not row["is_same_spec"]:
        return "spec_changed"
    peak, leak = directions_of(
        row["previous_gated_bytes"], counted or _changes(row), asked.percent, asked.floor_bytes
    )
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
