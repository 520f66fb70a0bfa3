"""Several jobs' peaks and times, side by side."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from gradcost.schema.answers import FrontierItem
from gradcost.schema.job import Worker
from gradcost.service.store import jobs as single
from gradcost.service.store import workers
from gradcost.service.store.database import Database
from gradcost.service.store.history import environment_of
from gradcost.service.store.lanes import demand_in
from gradcost.service.store.tables import history, jobs
from gradcost.spec.techniques import strategy_title

_RIVALS = sa.select(jobs, history.c.environment).outerjoin(
    history, history.c.number == jobs.c.number
)


def of_jobs(database: Database, job_ids: Sequence[str]) -> list[FrontierItem]:
    """In the order given, each once."""
    found = where(database, jobs.c.id.in_(list(filter(single.could_be_id, job_ids))))
    by_id = {item.job_id: item for item in found}
    for job_id in job_ids:
        if job_id not in by_id:
            raise single.no_such(job_id)
    return [by_id[job_id] for job_id in dict.fromkeys(job_ids)]


def where(database: Database, condition: sa.ColumnElement[bool]) -> list[FrontierItem]:
    with database.statement() as connection:
        rows = connection.execute(_RIVALS.where(condition).order_by(jobs.c.number)).all()
    alive = workers.alive(database) if any(row.status == "queued" for row in rows) else []
    return [_item(row, alive) for row in rows]


def _item(row: sa.Row[Any], alive: list[Worker]) -> FrontierItem:
    samples, seconds = row.spec["batch_size"], row.step_seconds
    return FrontierItem(
        job_id=row.id,
        name=row.name,
        status=row.status,
        error_kind=row.error_kind,
        progress=demand_in(row.lane).why_it_waits(alive)
        if row.status == "queued"
        else row.progress,
        model=row.model,
        strategy="fit" if row.kind == "fit" else strategy_title(row.spec),
        batch_size=samples,
        precision=row.spec["precision"],
        optimizer=row.spec["optimizer"]["kind"],
        environment=row.environment and environment_of(row.environment)[0],
        estimated=row.peak_bytes is not None and row.step_seconds is None,
        simulated=row.simulated,
        peak_bytes=row.peak_bytes,
        step_seconds=seconds,
        samples_per_second=samples / seconds if samples and seconds else None,
    )
