"""What a job that is a fit asks, and what it found."""

from typing import Any

import sqlalchemy as sa

from gradcost.errors import NotFoundError
from gradcost.service.store.database import Database
from gradcost.service.store.jobs import could_be_id
from gradcost.service.store.tables import fits
from gradcost.spec.names import brief


def get(database: Database, job_id: str) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The question without its spec, which is the job's, and the answer once there is one."""
    query = sa.select(fits.c.question, fits.c.answer).where(fits.c.job_id == job_id)
    with database.statement() as connection:
        row = connection.execute(query).first() if could_be_id(job_id) else None
    if row is None:
        raise NotFoundError(
            f"There is no fit {brief(job_id)}. GET /v1/jobs?strategy=fit lists them."
        )
    return row.question, row.answer
