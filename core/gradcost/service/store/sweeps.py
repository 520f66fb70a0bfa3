"""Several jobs' peaks and times side by side: those of a sweep, or any that are named."""

from collections.abc import Sequence
from typing import Any, Literal

import sqlalchemy as sa

from gradcost.delta.frontier import frontier_of
from gradcost.delta.titles import outline, titles_of
from gradcost.errors import NotFoundError
from gradcost.schema.answers import FrontierItem, Sweep
from gradcost.schema.job import (
    UNFINISHED,
    Worker,
    is_cut_short,
    is_estimate,
    is_script,
    precision_of,
    step_title,
)
from gradcost.service.store import workers
from gradcost.service.store.batches import each_row
from gradcost.service.store.database import Database
from gradcost.service.store.history import environment_of
from gradcost.service.store.jobs import as_id, cancel_where, no_such
from gradcost.service.store.lanes import demand_in
from gradcost.service.store.tables import history, jobs, sweeps
from gradcost.spec.names import brief


def get(database: Database, sweep_id: str, per: Literal["step", "sample"] | None = None) -> Sweep:
    if not (found := database.dicts(sa.select(sweeps).where(sweeps.c.id == as_id(sweep_id)))):
        raise NotFoundError(
            f"There is no sweep {brief(sweep_id)}. Each job of a sweep has the sweep's id in its "
            "field sweep_id."
        )
    items = _items(database, jobs.c.sweep_id == sweep_id)
    finished = all(item.status not in UNFINISHED for item in items)
    return Sweep(**found[0], **dict(frontier_of(items, per)), finished=finished)


def cancel(database: Database, sweep_id: str) -> None:
    cancel_where(database, jobs.c.sweep_id == sweep_id)


def items_of(database: Database, job_ids: Sequence[str]) -> list[FrontierItem]:
    """In the order given, each once."""
    found = _items(database, jobs.c.id.in_([as_id(job_id) for job_id in job_ids]))
    by_id = {item.job_id: item for item in found}
    for job_id in job_ids:
        if job_id not in by_id:
            raise no_such(job_id)
    return [by_id[job_id] for job_id in dict.fromkeys(job_ids)]


def _items(database: Database, condition: sa.ColumnElement[bool]) -> list[FrontierItem]:
    joined = jobs.outerjoin(history, history.c.number == jobs.c.number)
    query = sa.select(jobs, history.c.environment).select_from(joined)
    alive = workers.alive(database)
    items, specs, environments = [], [], []
    for row in each_row(database, query.where(condition).order_by(jobs.c.number)):
        items.append(_item(row, alive))
        specs.append(outline(row.spec))
        environments.append(dict(environment_of(row.environment)[1]) if row.environment else {})
    titles = zip(items, titles_of(specs, environments), strict=True)
    return [item.model_copy(update={"title": title or item.name}) for item, title in titles]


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
        strategy="fit" if row.kind == "fit" else step_title(row.spec),
        batch_size=samples,
        precision=precision_of(row.spec),
        optimizer=None if is_script(row.spec) else row.spec["optimizer"]["kind"],
        environment=row.environment and environment_of(row.environment)[0],
        estimated=is_estimate(row.spec, row.peak_bytes, seconds),
        simulated=row.simulated,
        peak_bytes=row.peak_bytes,
        step_seconds=seconds,
        samples_per_second=samples / seconds if samples and seconds else None,
        uploaded=row.uploaded,
        cut_short=is_cut_short(row.spec, row.peak_bytes, row.error_kind),
    )
