"""The queue as lanes: the jobs with one owner, priority and demand, oldest first.

Whatever a worker's choice depends on is the same along a lane, so it need only see each lane's
first job. An index leads from one of those to the next, however many jobs wait behind them.
"""

import json
from functools import lru_cache
from typing import Any, NamedTuple

import sqlalchemy as sa

from gradcost.service.placement import Demand
from gradcost.service.store.database import Database

_HEADS = sa.text("""
WITH RECURSIVE heads(number) AS (
    SELECT (SELECT number FROM jobs WHERE status = 'queued' ORDER BY lane, number LIMIT 1)
    UNION ALL
    SELECT (
        SELECT number FROM jobs
        WHERE status = 'queued' AND lane > (SELECT lane FROM jobs WHERE number = heads.number)
        ORDER BY lane, number LIMIT 1
    )
    FROM heads WHERE number IS NOT NULL
)
SELECT number, lost_leases, lane FROM jobs WHERE number IN (SELECT number FROM heads)
""")


class Head(NamedTuple):
    number: int
    lost_leases: int
    owner: str | None
    priority: int
    demand: Demand


def lane_of(spec: dict[str, Any], owner: str | None, fit_devices: int | None = None) -> str:
    demand = Demand.of(spec, fit_devices).model_dump(exclude_defaults=True)
    return json.dumps([owner, spec.get("priority", 0), demand])


def heads(database: Database) -> list[Head]:
    return [Head(row.number, row.lost_leases, *_read(row.lane)) for row in database.rows(_HEADS)]


def demand_in(lane: str) -> Demand:
    return _read(lane)[2]


@lru_cache(1024)
def _read(lane: str) -> tuple[str | None, int, Demand]:
    owner, priority, demand = json.loads(lane)
    return owner, priority, Demand.model_validate(demand)
