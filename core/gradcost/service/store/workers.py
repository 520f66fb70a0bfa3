"""Which workers are alive, what they have, and what they are doing."""

import sqlalchemy as sa

from gradcost.schema.job import Job, Worker, WorkerState
from gradcost.service.store.database import Database
from gradcost.service.store.jobs import SELECT_JOBS, job_of
from gradcost.service.store.tables import jobs, workers


def announce(database: Database, worker: Worker, lease_seconds: float) -> None:
    row = worker.model_dump() | {
        "seen_at": database.now(),
        "lease_ends": database.now() + lease_seconds,
    }
    with database.statement() as connection:
        renewal = workers.update().where(workers.c.id == worker.id).values(row)
        if not connection.execute(renewal).rowcount:
            connection.execute(workers.insert().values(row))


def withdraw(database: Database, worker_id: str) -> None:
    with database.statement() as connection:
        connection.execute(workers.delete().where(workers.c.id == worker_id))


def alive(database: Database) -> list[Worker]:
    with database.statement() as connection:
        return [
            Worker.model_validate(row) for row in connection.execute(_alive(database)).mappings()
        ]


def states(database: Database) -> list[WorkerState]:
    silence = (database.now() - workers.c.seen_at).label("heartbeat_age_seconds")
    with database.statement() as connection:
        found = connection.execute(_alive(database).add_columns(silence)).mappings().all()
        query = SELECT_JOBS.where(jobs.c.status == "running").order_by(jobs.c.number)
        running: list[Job] = [job_of(row) for row in connection.execute(query)]
    return [
        WorkerState(**row, jobs=[job for job in running if job.worker == row["id"]])
        for row in found
    ]


def forget_lapsed(database: Database) -> list[str]:
    delete = workers.delete().where(workers.c.lease_ends < database.now()).returning(workers.c.id)
    with database.statement() as connection:
        return list(connection.scalars(delete))


def _alive(database: Database) -> sa.Select[tuple[object, ...]]:
    return sa.select(workers).where(workers.c.lease_ends >= database.now()).order_by(workers.c.id)
