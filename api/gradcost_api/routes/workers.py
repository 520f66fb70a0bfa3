"""The route that shows the workers."""

from fastapi import APIRouter

from gradcost.profile import Value
from gradcost.schema.job import Status, WorkerState
from gradcost.service.store import listing, workers
from gradcost_api.context import Shared

router = APIRouter(tags=["service"])


class Workers(Value):
    items: list[WorkerState]
    jobs: dict[Status, int]


@router.get("/v1/workers")
def list_workers(context: Shared) -> Workers:
    """The workers that are alive, each with its running jobs, and the count of jobs by status."""
    return Workers(
        items=workers.states(context.database), jobs=listing.count_by_status(context.database)
    )
