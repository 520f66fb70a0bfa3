"""Delete finished jobs, and what only they needed. Their results go with them, by cascade."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

import sqlalchemy as sa

from gradcost.errors import ConflictError
from gradcost.schema.job import UNFINISHED
from gradcost.service.store.database import Database
from gradcost.service.store.jobs import get
from gradcost.service.store.tables import bundles, jobs, sweeps

# Few at a time, so that no heartbeat waits long for SQLite's one lock.
_BATCH = 20
# A bundle is uploaded before the job that names it.
_BUNDLE_GRACE = timedelta(days=1)
_IS_FINISHED = jobs.c.status.not_in(UNFINISHED)


def delete(database: Database, job_id: str) -> None:
    job = get(database, job_id)
    if not job.finished:
        raise ConflictError(
            f"Job {job_id} is {job.status}, so it cannot be deleted. Cancel it first."
        )
    delete_all(database, [job_id])


def expired(
    database: Database, older_than: timedelta | None, keep: int, per_name: bool = False
) -> list[str]:
    """The finished jobs that ended so long ago and are not among the newest `keep`."""
    rank = sa.func.row_number().over(
        partition_by=jobs.c.name if per_name else None,
        order_by=(jobs.c.created_at.desc(), jobs.c.number.desc()),
    )
    ranked = sa.select(jobs.c.id, jobs.c.finished_at, rank.label("rank")).where(_IS_FINISHED)
    finished = ranked.subquery()
    query = sa.select(finished.c.id).where(finished.c.rank > keep)
    if older_than is not None:
        query = query.where(finished.c.finished_at < datetime.now(UTC) - older_than)
    return database.scalars(query.order_by(finished.c.rank.desc()))


def delete_all(database: Database, job_ids: Sequence[str]) -> int:
    deleted = 0
    for start in range(0, len(job_ids), _BATCH):
        batch = jobs.delete().where(jobs.c.id.in_(job_ids[start : start + _BATCH]), _IS_FINISHED)
        with database.transaction() as connection:
            groups = connection.scalars(batch.returning(jobs.c.sweep_id)).all()
            is_empty = ~sa.exists().where(jobs.c.sweep_id == sweeps.c.id)
            connection.execute(sweeps.delete().where(sweeps.c.id.in_({*groups} - {None}), is_empty))
        deleted += len(groups)
    return deleted


def delete_unused_bundles(database: Database) -> int:
    is_unused = bundles.c.digest.not_in(sa.select(jobs.c.bundle).where(jobs.c.bundle.is_not(None)))
    is_old = bundles.c.created_at < datetime.now(UTC) - _BUNDLE_GRACE
    return database.write(bundles.delete().where(is_old, is_unused))
