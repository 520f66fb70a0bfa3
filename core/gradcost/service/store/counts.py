"""Counts of the jobs, for the metrics and the workers' page."""

from datetime import datetime
from typing import get_args

import sqlalchemy as sa

from gradcost.schema.job import Status
from gradcost.service.store.database import Database
from gradcost.service.store.tables import jobs


def by_status(database: Database) -> dict[Status, int]:
    query = sa.select(jobs.c.status, sa.func.count()).group_by(jobs.c.status)
    with database.statement() as connection:
        return dict.fromkeys(get_args(Status), 0) | dict(connection.execute(query).all())


def failures_by_kind(database: Database) -> dict[str, int]:
    query = sa.select(jobs.c.error_kind, sa.func.count()).where(jobs.c.status == "failed")
    with database.statement() as connection:
        return dict(connection.execute(query.group_by(jobs.c.error_kind)).all())


def oldest_queued(database: Database) -> datetime | None:
    query = sa.select(sa.func.min(jobs.c.created_at)).where(jobs.c.status == "queued")
    with database.statement() as connection:
        oldest: datetime | None = connection.scalar(query)
    return oldest
