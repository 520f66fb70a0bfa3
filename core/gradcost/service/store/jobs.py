"""What users do with jobs: look them up, and cancel them."""

from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from gradcost.errors import ConflictError, NotFoundError
from gradcost.schema.job import UNFINISHED, Failure, Job, Status
from gradcost.service.store.database import Database
from gradcost.service.store.tables import jobs
from gradcost.spec.names import brief

_PLAIN = [name for name in Job.model_fields if name in jobs.c]
_ERROR = [f"error_{name}" for name in Failure.model_fields]

SELECT_JOBS = sa.select(*(jobs.c[name] for name in (*_PLAIN, *_ERROR, "number")))


def get(database: Database, job_id: str) -> Job:
    with database.statement() as connection:
        query = SELECT_JOBS.where(jobs.c.id == job_id)
        row = connection.execute(query).first() if could_be_id(job_id) else None
    if row is None:
        raise no_such(job_id)
    return job_of(row)


def could_be_id(text: str) -> bool:
    """What is no id may hold a NUL, which Postgres refuses even to compare."""
    return text.isalnum()


def no_such(job_id: str) -> NotFoundError:
    return NotFoundError(f"There is no job {brief(job_id)}. GET /v1/jobs lists them.")


def require_profile(database: Database, job_id: str) -> None:
    job = get(database, job_id)
    if job.kind == "fit":
        raise ConflictError(f"Job {job_id} is a fit, and has no profile. See /v1/fits/{job_id}.")
    # A job has a peak exactly when it has a profile.
    if job.peak_bytes is None:
        way_out = "Its error and log say why." if job.error else ""
        way_out = way_out if job.finished else f"Wait with GET /v1/jobs/{job_id}?wait=60."
        raise ConflictError(f"Job {job_id} has no profile: it is {job.status}. {way_out}".strip())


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


def job_of(row: sa.Row[Any]) -> Job:
    """From a row of `SELECT_JOBS`."""
    fields = dict(zip(_PLAIN, row, strict=False))
    kind, message, traceback, _ = row[len(_PLAIN) :]
    fields["error"] = kind and Failure(kind=kind, message=message, traceback=traceback)
    return Job.model_validate(fields)
