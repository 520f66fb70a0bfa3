"""Look up and cancel a group of jobs."""

from typing import Literal

import sqlalchemy as sa

from gradcost.delta.frontier import frontier_of
from gradcost.errors import NotFoundError
from gradcost.schema.answers import Sweep
from gradcost.schema.job import UNFINISHED
from gradcost.service.store import frontier as stored_frontier
from gradcost.service.store.database import Database
from gradcost.service.store.jobs import could_be_id, ending
from gradcost.service.store.tables import jobs, sweeps
from gradcost.spec.names import brief


def get(database: Database, sweep_id: str, per: Literal["step", "sample"] | None = None) -> Sweep:
    with database.statement() as connection:
        query = sa.select(sweeps).where(sweeps.c.id == sweep_id)
        row = connection.execute(query).mappings().first() if could_be_id(sweep_id) else None
    if row is None:
        raise NotFoundError(f"There is no sweep {brief(sweep_id)}. A job has its own as sweep_id.")
    found = stored_frontier.where(database, jobs.c.sweep_id == sweep_id)
    finished = all(item.status not in UNFINISHED for item in found)
    return Sweep(**row, **dict(frontier_of(found, per)), finished=finished)


def cancel(database: Database, sweep_id: str) -> None:
    update = jobs.update().where(jobs.c.sweep_id == sweep_id, jobs.c.status.in_(UNFINISHED))
    with database.transaction() as connection:
        connection.execute(update.values(ending("cancelled")))
