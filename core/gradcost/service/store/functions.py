"""Query the functions of one job, or the same functions across jobs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa

from gradcost.errors import RequestError
from gradcost.profile import Function, Kind, Phase
from gradcost.schema.answers import GROUP_FIELDS, SUMMED, Direction, FunctionsInJob, Grouping
from gradcost.service.store import jobs, listing
from gradcost.service.store.database import Database
from gradcost.service.store.tables import functions

_ROWS = sa.select(*(functions.c[name] for name in Function.model_fields))
# Postgres sums integers as decimals.
_SUMS = {
    name: sa.cast(sa.func.sum(functions.c[name]), functions.c[name].type).label(name)
    for name in SUMMED
}
_COUNT = sa.func.count().label("functions")


@dataclass(frozen=True, kw_only=True)
class Selection:
    phase: Phase | None = None
    kind: Kind | None = None
    # This module and all inside it.
    module: str | None = None
    name: str | None = None
    source: str | None = None
    # A part of the name, the module or the source, in any letter case.
    search: str | None = None

    def conditions(self) -> Iterator[sa.ColumnElement[bool]]:
        for column in ("phase", "kind", "name", "source"):
            if (value := getattr(self, column)) is not None:
                yield functions.c[column] == value
        if self.module:
            # Not LIKE, which ignores letter case on SQLite.
            start = sa.func.substr(functions.c.module + ".", 1, len(self.module) + 1)
            yield start == f"{self.module}."
        if self.search:
            texts = (functions.c[column] for column in GROUP_FIELDS.values())
            yield sa.or_(*(text.icontains(self.search, autoescape=True) for text in texts))


@dataclass(frozen=True, kw_only=True)
class Arrangement:
    group: Grouping | None = None
    # Without one, rows come in the order of the call tree, and groups in that of their first row.
    sort: str | None = None
    order: Direction = "desc"
    limit: int | None = None
    offset: int = 0


def rows(
    database: Database, job_id: str, wanted: Selection, arranged: Arrangement
) -> list[dict[str, Any]]:
    query, figure, first = _shaped(arranged)
    query = query.where(functions.c.job_id == jobs.as_id(job_id), *wanted.conditions())
    if figure is not None:
        query = query.order_by(figure.desc() if arranged.order == "desc" else figure)
    query = query.order_by(first).limit(arranged.limit).offset(arranged.offset)
    if not (found := database.dicts(query)):
        jobs.require_profile(database, job_id)
    return found


def across_jobs(
    database: Database, among: listing.Filter, wanted: Selection, limit: int, cursor: str | None
) -> tuple[list[FunctionsInJob], str | None]:
    """One row for each job that succeeded, newest first."""
    if among.status not in (None, "succeeded"):
        raise RequestError(f"status: is {among.status}, and only jobs that succeeded are summed.")
    found, following = listing.page(database, replace(among, status="succeeded"), limit, cursor)
    sums = sums_by_job(database, [job.id for job in found], wanted)
    absent = {"functions": 0, **dict.fromkeys(SUMMED)}
    totals = [
        FunctionsInJob(
            name=job.name,
            created_at=job.created_at,
            commit=job.spec["labels"].get("commit"),
            **sums.get(job.id, absent | {"job_id": job.id}),
        )
        for job in found
    ]
    return totals, following


def sums_by_job(
    database: Database, job_ids: list[str], wanted: Selection
) -> dict[str, dict[str, Any]]:
    """A job that has none of these functions is left out."""
    query = (
        sa.select(functions.c.job_id, _COUNT, *_SUMS.values())
        .where(functions.c.job_id.in_(job_ids), *wanted.conditions())
        .group_by(functions.c.job_id)
    )
    return {row["job_id"]: row for row in database.dicts(query)}


def _shaped(
    arranged: Arrangement,
) -> tuple[sa.Select[Any], sa.ColumnElement[Any] | None, sa.ColumnElement[Any]]:
    """What to select, what to sort it by, and what settles a tie."""
    sort = arranged.sort
    if arranged.group is None:
        return _ROWS, functions.c[sort] if sort else None, functions.c.id
    if sort and sort not in _SUMS:
        raise RequestError(
            f"sort: {sort} includes a function's children, so a group has no sum of it. "
            f"Use self_{sort}."
        )
    key = functions.c[GROUP_FIELDS[arranged.group]]
    query = sa.select(key.label("key"), _COUNT, *_SUMS.values()).group_by(key)
    return query, _SUMS[sort] if sort else None, sa.func.min(functions.c.id)
