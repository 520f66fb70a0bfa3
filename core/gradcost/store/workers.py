"""Which workers are alive, so that they can be woken and a waiting job can say why it waits."""

import sqlalchemy as sa

from gradcost.job import Worker
from gradcost.store.database import Database
from gradcost.store.tables import workers


def announce(database: Database, worker: Worker, lease_seconds: float) -> None:
    lease = {"lease_ends": database.now() + lease_seconds}
    with database.transaction() as connection:
        renewal = workers.update().where(workers.c.id == worker.id).values(lease)
        if not connection.execute(renewal).rowcount:
            connection.execute(workers.insert().values(**worker.model_dump(), **lease))


def withdraw(database: Database, worker_id: str) -> None:
    with database.transaction() as connection:
        connection.execute(workers.delete().where(workers.c.id == worker_id))


def alive(database: Database) -> list[Worker]:
    query = sa.select(workers).where(workers.c.lease_ends >= database.now()).order_by(workers.c.id)
    with database.transaction() as connection:
        return [Worker.model_validate(row) for row in connection.execute(query).mappings()]


def forget_lapsed(database: Database) -> list[str]:
    delete = workers.delete().where(workers.c.lease_ends < database.now()).returning(workers.c.id)
    with database.transaction() as connection:
        return list(connection.scalars(delete))
