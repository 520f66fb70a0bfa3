"""The route that takes a spec."""

import logging
from typing import Annotated

from fastapi import APIRouter, Header, Request, Response
from starlette.concurrency import run_in_threadpool

from gradcost.schema.job import Job, Worker
from gradcost.spec import Spec
from gradcost.spec.document import MAX_SPEC_BYTES
from gradcost.spec.reader import load_spec
from gradcost.system.logs import fields
from gradcost_api.context import Context, Shared
from gradcost_api.middleware.access import Asking, Caller
from gradcost_api.replies.listings import json_reply
from gradcost_api.replies.waiting import explained
from gradcost_api.requests.bodies import documented_body, read_body, syntax_of
from gradcost_api.requests.parameters import Text
from gradcost_api.routes.code import check_code

router = APIRouter(tags=["jobs"])
logger = logging.getLogger(__name__)

IdempotencyKey = Annotated[Text | None, Header(min_length=1, max_length=255)]

SPEC = {"$ref": "#/components/schemas/Spec"}
EXAMPLE = {"model": {"kind": "zoo", "name": "gpt"}, "optimizer": "adamw"}


@router.post(
    "/v1/jobs", status_code=202, response_model=Job, openapi_extra=documented_body(SPEC, EXAMPLE)
)
async def submit_job(
    request: Request, context: Shared, caller: Asking, idempotency_key: IdempotencyKey = None
) -> Response:
    """Queue a spec. Sent again with the same `Idempotency-Key`, it gives the same job."""
    syntax, body = syntax_of(request), await read_body(request, MAX_SPEC_BYTES)

    def read() -> tuple[Spec, list[Worker]]:
        # The workers are asked for first, so that nothing can fail once the job is stored.
        return load_spec(body, syntax), context.live_workers.recent()

    spec, alive = await run_in_threadpool(read)
    (job,) = explained([await accept(context, caller, spec, idempotency_key)], lambda: alive)
    return json_reply(job, 202, Location=f"/v1/jobs/{job.id}")


async def accept(context: Context, caller: Caller, spec: Spec, idempotency_key: str | None) -> Job:
    if spec.needs_code:
        await run_in_threadpool(check_code, context, caller, spec)
    job = await context.intake.do((spec, caller.sender(idempotency_key)))
    context.live_workers.wake()
    logger.info("accepted", extra=fields(job=job.id, owner=job.owner))
    return job
