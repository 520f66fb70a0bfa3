"""The routes that look up, list, cancel and delete jobs."""

import asyncio
import logging
import time
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from starlette.concurrency import run_in_threadpool

from gradcost.profile import Value
from gradcost.schema.answers import Direction, JobSort
from gradcost.schema.job import Job, precision_of
from gradcost.service.store import jobs, listing, retention
from gradcost.system.logs import fields
from gradcost_api.context import Shared
from gradcost_api.middleware.access import Asking
from gradcost_api.replies.listings import ALSO_CSV, Format, paged_reply
from gradcost_api.requests import filters
from gradcost_api.requests.parameters import Cursor, PageSize

router = APIRouter(tags=["jobs"])
logger = logging.getLogger(__name__)

_LONGEST_WAIT_SECONDS = 3600
_FROM_SPEC = ("batch_size", "precision", "labels")
_COLUMNS = (
    *("id", "name", "model", "strategy", "status", "ran_on", "peak_bytes", "step_seconds"),
    "simulated",
    "estimated",
    *("created_at", "started_at", "finished_at", "worker", "owner", "error_kind", *_FROM_SPEC),
    "uploaded",
)


class JobPage(Value):
    items: list[Job]
    next: str | None


@router.get("/v1/jobs", response_model=JobPage, responses=ALSO_CSV)
def list_jobs(
    request: Request,
    context: Shared,
    wanted: filters.Jobs,
    limit: PageSize,
    sort: JobSort = "created_at",
    order: Direction = "desc",
    cursor: Cursor = None,
    format: Format = "json",
) -> Response:
    """Newest first. A job has to match every filter, and `label` may be repeated."""

    def page(limit: int, cursor: str | None) -> dict[str, Any]:
        found, following = listing.page(context.database, wanted, limit, cursor, sort, order)
        items = [*map(_flat, found)] if format == "csv" else context.live_workers.explained(found)
        return {"items": items, "next": following}

    return paged_reply(request, format, page, _COLUMNS, limit, cursor)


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
    return (await run_in_threadpool(context.live_workers.explained, [job]))[0]


@router.post("/v1/jobs/{id}/cancel")
def cancel_job(context: Shared, caller: Asking, id: str) -> Job:
    """Takes a job off the queue, or kills its engine process."""
    caller.require_ownership(jobs.get(context.database, id).owner, "job")
    job = jobs.cancel(context.database, id)
    # A worker may have been keeping devices free for it.
    context.live_workers.wake()
    logger.info("cancelled", extra=fields(job=id, by=caller.token and caller.token.name))
    return job


@router.delete("/v1/jobs/{id}", status_code=204)
def delete_job(context: Shared, caller: Asking, id: str) -> None:
    """Of a job that has ended, with all that it measured."""
    caller.require_ownership(jobs.get(context.database, id).owner, "job")
    retention.delete(context.database, id)
    logger.info("deleted", extra=fields(job=id, by=caller.token and caller.token.name))


def _flat(job: Job) -> dict[str, Any]:
    extra = {
        "strategy": job.strategy_kind,
        "estimated": job.estimated,
        "error_kind": job.error and job.error.kind,
        "precision": precision_of(job.spec),
    }
    row = dict(job) | {key: job.spec[key] for key in _FROM_SPEC} | extra
    return {column: row[column] for column in _COLUMNS}
