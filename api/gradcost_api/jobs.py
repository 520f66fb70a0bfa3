"""The routes that look up, list and cancel jobs."""

import asyncio
import time
from typing import Annotated

from fastapi import APIRouter, Query
from starlette.concurrency import run_in_threadpool

from gradcost.errors import RequestError
from gradcost.job import Job, Status
from gradcost.profile import Value
from gradcost.spec.names import brief
from gradcost.store import jobs, workers
from gradcost_api.context import Shared
from gradcost_api.parameters import Blank, Cursor, OptionalText, Text
from gradcost_api.waiting import explained

router = APIRouter(tags=["jobs"])

_LONGEST_WAIT_SECONDS = 3600


class JobPage(Value):
    items: list[Job]
    next: str | None


@router.get("/v1/jobs")
def list_jobs(
    context: Shared,
    name: OptionalText = None,
    status: Annotated[Status | None, Blank] = None,
    strategy: OptionalText = None,
    label: Annotated[list[Text] | None, Query(max_length=64, description="key:value")] = None,
    limit: Annotated[int, Query(ge=1, le=500)] = 50,
    cursor: Cursor = None,
) -> JobPage:
    """Newest first. A job has to match every filter, and `label` may be repeated."""
    labels = [_label(text) for text in label or () if text]
    wanted = jobs.Filter(name=name, status=status, strategy=strategy, labels=labels)
    found, before = jobs.page(context.database, wanted, limit, int(cursor) if cursor else None)
    alive = workers.alive(context.database) if any(j.status == "queued" for j in found) else []
    items = [explained(job, alive) for job in found]
    return JobPage(items=items, next=None if before is None else str(before))


@router.get("/v1/jobs/{id}")
async def get_job(
    context: Shared, id: str, wait: Annotated[float, Query(ge=0, allow_inf_nan=False)] = 0
) -> Job:
    """With `wait`, answers when the job ends or after that many seconds, an hour at most."""
    start = time.monotonic()
    wait = min(wait, _LONGEST_WAIT_SECONDS)
    while True:
        job = await run_in_threadpool(jobs.get, context.database, id)
        waited = time.monotonic() - start
        if job.finished or waited >= wait or context.is_stopping():
            break
        # Often while the job may be a short one, and seldom once it is not.
        await asyncio.sleep(min(max(0.025, waited / 40), 0.5, wait - waited))
    if job.status != "queued":
        return job
    return explained(job, await run_in_threadpool(workers.alive, context.database))


@router.post("/v1/jobs/{id}/cancel")
def cancel_job(context: Shared, id: str) -> Job:
    """Takes a job off the queue, or kills its engine process."""
    return jobs.cancel(context.database, id)


def _label(text: str) -> tuple[str, str]:
    key, colon, value = text.partition(":")
    if not colon:
        raise RequestError(f"label: should be key:value, but is {brief(text)}.")
    return key, value
