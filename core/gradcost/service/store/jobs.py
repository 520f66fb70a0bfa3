"""What users do with jobs: look them up, and cancel them."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from gradcost.errors import ConflictError, NotFoundError
from gradcost.schema.job import UNFINISHED, Failure, Job, Status
from gradcost.service.store.database import Database
from gradcost.service.store.tables import fits, jobs
from gradcost.spec.names import brief

_PLAIN = [name for name in Job.model_fields if name in jobs.c]
_ERROR = [f"error_{name}" for name in Failure.model_fields]

SELECT_JOBS = sa.select(*(jobs.c[name] for name in (*_PLAIN, *_ERROR, "number")))


def get(database: Database, job_id: str) -> Job:
    if not (found := database.rows(SELECT_JOBS.where(jobs.c.id == as_id(job_id)))):
        raise no_such(job_id)
    return job_of(found[0])


def existing(database: Database, job_ids: Iterable[str]) -> list[str]:
    return database.scalars(sa.select(jobs.c.id).where(jobs.c.id.in_([*map(as_id, job_ids)])))


def get_fit(database: Database, job_id: str) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The question without its spec, which is the job's, and the answer once there is one."""
    if not (found := database.rows(sa.select(fits).where(fits.c.job_id == as_id(job_id)))):
        raise NotFoundError(
            f"There is no fit {brief(job_id)}. GET /v1/jobs?strategy=fit lists them."
        )
    return found[0].question, found[0].answer


def as_id(text: str) -> str:
    """What is no id may hold a NUL, which Postgres refuses even to compare."""
    return text if text.isalnum() else ""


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
        raise ConflictError(
            f"Job {job_id} has no profile: its status is {job.status}. {way_out}".strip()
        )


def cancel(database: Database, job_id: str) -> Job:
    """A worker that runs the job finds out at its next heartbeat."""
    cancel_where(database, jobs.c.id == as_id(job_id))
    job = get(database, job_id)
    if job.status != "cancelled":
        raise ConflictError(f"Job {job_id} has already {job.status}, so it cannot be cancelled.")
    return job


def cancel_where(database: Database, condition: sa.ColumnElement[bool]) -> None:
    unfinished = jobs.update().where(condition, jobs.c.status.in_(UNFINISHED))
    database.write(unfinished.values(ending("cancelled")))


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
