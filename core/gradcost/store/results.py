"""Write and read what a job produced: its profile, functions, trace and log."""

from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from gradcost.errors import ConflictError
from gradcost.profile import Function, Kind, Phase, Profile
from gradcost.store import jobs
from gradcost.store.database import Database
from gradcost.store.tables import functions, logs, profiles, traces

_COLUMNS = [functions.c[name] for name in Function.model_fields]


@dataclass(frozen=True, kw_only=True)
class Selection:
    phase: Phase | None = None
    kind: Kind | None = None
    # This module and all inside it.
    module: str | None = None
    # A column, largest first. Without one, parents come before their children.
    sort: str | None = None
    limit: int | None = None
    offset: int = 0


def save(connection: sa.Connection, job_id: str, profile: Profile, gzipped_trace: bytes) -> None:
    memory = profile.memory
    headline = profiles.insert().values(
        job_id=job_id,
        format=profile.format,
        peak_bytes=memory.peak_bytes,
        resident_bytes=memory.resident_bytes,
        step_peak_bytes=memory.step_peak_bytes,
        leak_bytes_per_step=memory.leak_bytes_per_step,
        step_seconds=profile.time.step_seconds,
        document=profile.model_dump(mode="json", exclude={"functions"}),
    )
    connection.execute(headline)
    connection.execute(traces.insert().values(job_id=job_id, gzipped_json=gzipped_trace))
    if rows := [{"job_id": job_id, **vars(function)} for function in profile.functions]:
        connection.execute(functions.insert(), rows)


def save_log(connection: sa.Connection, job_id: str, text: str) -> None:
    connection.execute(logs.delete().where(logs.c.job_id == job_id))
    connection.execute(logs.insert().values(job_id=job_id, text=text))


def profile(database: Database, job_id: str) -> dict[str, Any]:
    """As plain data, exactly as it was saved."""
    rows = function_rows(database, job_id, Selection())
    with database.transaction() as connection:
        query = sa.select(profiles.c.document).where(profiles.c.job_id == job_id)
        return {**connection.execute(query).scalar_one(), "functions": rows}


def function_rows(database: Database, job_id: str, wanted: Selection) -> list[dict[str, Any]]:
    _require_profile(database, job_id)
    query = sa.select(*_COLUMNS).where(functions.c.job_id == job_id)
    for column in ("phase", "kind"):
        if (value := getattr(wanted, column)) is not None:
            query = query.where(functions.c[column] == value)
    if wanted.module:
        # Not LIKE, which ignores letter case on SQLite.
        start = sa.func.substr(functions.c.module + ".", 1, len(wanted.module) + 1)
        query = query.where(start == f"{wanted.module}.")
    if wanted.sort:
        query = query.order_by(functions.c[wanted.sort].desc())
    query = query.order_by(functions.c.id).limit(wanted.limit).offset(wanted.offset)
    with database.transaction() as connection:
        return [dict(row) for row in connection.execute(query).mappings()]


def gzipped_trace(database: Database, job_id: str) -> bytes:
    _require_profile(database, job_id)
    with database.transaction() as connection:
        query = sa.select(traces.c.gzipped_json).where(traces.c.job_id == job_id)
        return bytes(connection.execute(query).scalar_one())


def log(database: Database, job_id: str) -> str:
    jobs.get(database, job_id)
    with database.transaction() as connection:
        return connection.scalar(sa.select(logs.c.text).where(logs.c.job_id == job_id)) or ""


def _require_profile(database: Database, job_id: str) -> None:
    job = jobs.get(database, job_id)
    # A job has a peak exactly when it has a profile.
    if job.peak_bytes is None:
        way_out = "Its error and log say why." if job.error else ""
        way_out = way_out if job.finished else f"Wait with GET /v1/jobs/{job_id}?wait=60."
        raise ConflictError(f"Job {job_id} has no profile: it is {job.status}. {way_out}".strip())
