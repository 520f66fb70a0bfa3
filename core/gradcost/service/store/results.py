"""Write and read what a job produced: its profile, trace and log."""

from typing import Any

import sqlalchemy as sa

from gradcost.profile import Profile
from gradcost.service.store import functions, history, jobs, tables
from gradcost.service.store.database import Database
from gradcost.service.store.tables import logs, profiles, traces


def save(connection: sa.Connection, job_id: str, profile: Profile, gzipped_trace: bytes) -> None:
    """In the transaction that has ended the job."""
    memory, document = profile.memory, profile.model_dump(mode="json", exclude={"functions"})
    figures = {"peak_bytes": memory.peak_bytes, "step_seconds": profile.time.step_seconds}
    headline = profiles.insert().values(
        job_id=job_id,
        format=profile.format,
        resident_bytes=memory.resident_bytes,
        step_peak_bytes=memory.step_peak_bytes,
        leak_bytes_per_step=memory.leak_bytes_per_step,
        document=document,
        **figures,
    )
    connection.execute(headline)
    connection.execute(traces.insert().values(job_id=job_id, gzipped_json=gzipped_trace))
    if rows := [{"job_id": job_id, **vars(function)} for function in profile.functions]:
        connection.execute(tables.functions.insert(), rows)
    update = tables.jobs.update().where(tables.jobs.c.id == job_id).values(figures)
    update = update.values(ran_on=profile.environment.device, simulated=profile.time.simulated)
    job = connection.execute(update.returning(tables.jobs)).one()
    if job.status == "succeeded":
        connection.execute(tables.history.insert(), history.row_of(job, document))


def save_log(connection: sa.Connection, job_id: str, text: str) -> None:
    connection.execute(logs.delete().where(logs.c.job_id == job_id))
    connection.execute(logs.insert().values(job_id=job_id, text=text))


def profile(database: Database, job_id: str) -> dict[str, Any]:
    """As plain data, exactly as it was saved."""
    rows = functions.rows(database, job_id, functions.Selection(), functions.Arrangement())
    return {**_stored(database, profiles.c.document, job_id), "functions": rows}


def parsed_profile(database: Database, job_id: str) -> Profile:
    return Profile.model_validate(profile(database, job_id))


def gzipped_trace(database: Database, job_id: str) -> bytes:
    jobs.require_profile(database, job_id)
    return bytes(_stored(database, traces.c.gzipped_json, job_id))


def log(database: Database, job_id: str) -> str:
    jobs.get(database, job_id)
    return database.scalar(sa.select(logs.c.text).where(logs.c.job_id == job_id)) or ""


def _stored(database: Database, column: sa.Column[Any], job_id: str) -> Any:
    found = database.scalar(sa.select(column).where(column.table.c.job_id == job_id))
    if found is None:  # It was deleted a moment ago.
        raise jobs.no_such(job_id)
    return found
