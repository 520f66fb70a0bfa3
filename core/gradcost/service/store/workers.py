"""Which workers are alive, what they have, and what they are doing."""

import sqlalchemy as sa

from gradcost.schema.job import Worker, WorkerState
from gradcost.service.store.database import Database
from gradcost.service.store.jobs import SELECT_JOBS, job_of
from gradcost.service.store.tables import jobs, workers


def announce(database: Database, worker: Worker, lease_seconds: float) -> None:
    row = worker.model_dump() | {
        "seen_at": database.now(),
        "lease_ends": database.now() + lease_seconds,
    }
    if not database.write(workers.update().where(workers.c.id == worker.id).values(row)):
        database.write(workers.insert().values(row))


def withdraw(database: Database, worker_id: str) -> None:
    database.write(workers.delete().where(workers.c.id == worker_id))


def alive(database: Database) -> list[Worker]:
    return [Worker(**row) for row in database.dicts(_alive(database))]


def states(database: Database) -> list[WorkerState]:
    silence = (database.now() - workers.c.seen_at).label("heartbeat_age_seconds")
    found = database.dicts(_alive(database).add_columns(silence))
    query = SELECT_JOBS.where(jobs.c.status == "running").order_by(jobs.c.number)
    running = [job_of(row) for row in database.rows(query)]
    return [
        WorkerState(**row, jobs=[job for job in running if job.worker == row["id"]])
        for row in found
    ]


def forget_lapsed(database: Database) -> list[str]:
    lapsed = workers.delete().where(workers.c.lease_ends < database.now())
    return database.scalars(lapsed.returning(workers.c.id))


def _alive(database: Database) -> sa.Select[tuple[object, ...]]:
    return sa.select(workers).where(workers.c.lease_ends >= database.now()).order_by(workers.c.id)
