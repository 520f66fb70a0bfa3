"""The route that shows the workers."""

from fastapi import APIRouter

from gradcost.job import Worker
from gradcost.profile import Value
from gradcost.store import workers
from gradcost_api.context import Shared

router = APIRouter(tags=["service"])


class WorkerList(Value):
    items: list[Worker]


@router.get("/v1/workers")
def list_workers(context: Shared) -> WorkerList:
    """The workers that are alive and taking jobs."""
    return WorkerList(items=workers.alive(context.database))
