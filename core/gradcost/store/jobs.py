"""What users do with jobs: submit, look up, list and cancel."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import IntegrityError

from gradcost.errors import ConflictError, NotFoundError
from gradcost.job import UNFINISHED, Failure, Job, Status
from gradcost.spec import Spec
from gradcost.spec.names import brief
from gradcost.store.database import Database
from gradcost.store.tables import jobs, labels, profiles

_JOBS = sa.select(jobs, profiles.c.peak_bytes, profiles.c.step_seconds).outerjoin(profiles)


@dataclass(frozen=True, kw_only=True)
class Filter:
    name: str | None = None
    status: Status | None = None
    strategy: str | None = None
    labels: Sequence[tuple[str, str]] = ()


def submit(database: Database, spec: Spec, idempotency_key: str | None = None) -> Job:
    """With a key that was used before, returns the job that it made then."""
    job_id, document = secrets.token_hex(8), spec.model_dump(mode="json")
    insert = jobs.insert().values(
        id=job_id,
        idempotency_key=idempotency_key,
        name=spec.name,
        strategy=spec.strategy.kind,
        device=spec.device,
        needs_code=spec.needs_code,
        status="queued",
        attempt=0,
        lost_leases=0,
        created_at=datetime.now(UTC),
        spec=document,
    )
    try:
        with database.transaction() as connection:
            connection.execute(insert)
            if spec.labels:
                rows = [{"job_id": job_id, "key": k, "value": v} for k, v in spec.labels.items()]
                connection.execute(labels.insert(), rows)
            return _job(connection.execute(_JOBS.where(jobs.c.id == job_id)).one())
    except IntegrityError:
        if idempotency_key is None:
            raise
        return _earlier(database, idempotency_key, document)


def get(database: Database, job_id: str) -> Job:
    with database.transaction() as connection:
        # What is no id may hold a NUL, which Postgres refuses even to compare.
        query = _JOBS.where(jobs.c.id == job_id)
        row = connection.execute(query).first() if job_id.isalnum() else None
    if row is None:
        raise NotFoundError(f"There is no job {brief(job_id)}. GET /v1/jobs lists them.")
    return _job(row)


def page(
    database: Database, wanted: Filter, limit: int, before: int | None = None
) -> tuple[list[Job], int | None]:
    """Newest first, and the `before` of the next page. New jobs do not shift the pages."""
    query = _JOBS.order_by(jobs.c.number.desc()).limit(limit + 1)
    for column in ("name", "status", "strategy"):
        if (value := getattr(wanted, column)) is not None:
            query = query.where(jobs.c[column] == value)
    for key, value in wanted.labels:
        labelled = sa.select(labels.c.job_id).where(labels.c.key == key, labels.c.value == value)
        query = query.where(jobs.c.id.in_(labelled))
    if before is not None:
        query = query.where(jobs.c.number < sa.literal(before, sa.BigInteger))
    with database.transaction() as connection:
        rows = connection.execute(query).all()
    return [_job(row) for row in rows[:limit]], rows[limit - 1].number if rows[limit:] else None


def cancel(database: Database, job_id: str) -> Job:
    """A worker that runs the job finds out at its next heartbeat."""
    get(database, job_id)
    with database.transaction() as connection:
        update = jobs.update().where(jobs.c.id == job_id, jobs.c.status.in_(UNFINISHED))
        connection.execute(update.values(ending("cancelled")))
    job = get(database, job_id)
    if job.status != "cancelled":
        raise ConflictError(f"Job {job_id} has already {job.status}, so it cannot be cancelled.")
    return job


def ending(status: Status, failure: Failure | None = None) -> dict[str, Any]:
    """The columns of a job that ends now."""
    error = {f"error_{key}": value for key, value in failure or ()}
    now = datetime.now(UTC)
    return {"status": status, "finished_at": now, "lease_ends": None, "progress": None, **error}


def _earlier(database: Database, idempotency_key: str, document: dict[str, Any]) -> Job:
    with database.transaction() as connection:
        job = _job(connection.execute(_JOBS.where(jobs.c.idempotency_key == idempotency_key)).one())
    if job.spec != document:
        raise ConflictError(
            f"This Idempotency-Key made job {job.id}, from another spec. Use a new key."
        )
    return job


def _job(row: sa.Row[Any]) -> Job:
    error = row.error_kind and Failure(
        kind=row.error_kind, message=row.error_message, traceback=row.error_traceback
    )
    return Job.model_validate({**row._mapping, "error": error})
