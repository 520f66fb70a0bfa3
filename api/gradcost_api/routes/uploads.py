"""The route that stores a profile which was measured elsewhere."""

import logging

from fastapi import APIRouter, Request, Response
from starlette.concurrency import run_in_threadpool

from gradcost.schema.job import Job
from gradcost.service.store.submitting import store_upload
from gradcost.service.uploads.reading import MAX_PROFILE_BYTES, check_size, read_upload
from gradcost.system.logs import fields
from gradcost_api.context import Shared
from gradcost_api.middleware.access import Asking
from gradcost_api.replies.listings import json_reply
from gradcost_api.requests.bodies import read_body, require_json
from gradcost_api.routes.submit import IdempotencyKey

router = APIRouter(tags=["jobs"])
logger = logging.getLogger(__name__)

_PROFILE = {"application/json": {"schema": {"$ref": "#/components/schemas/Profile"}}}


@router.post(
    "/v1/profiles",
    status_code=201,
    response_model=Job,
    openapi_extra={"requestBody": {"required": True, "content": _PROFILE}},
)
async def upload_profile(
    request: Request, context: Shared, caller: Asking, idempotency_key: IdempotencyKey = None
) -> Response:
    """Store a profile as a job that has ended. Nothing is run, whatever its spec names."""
    require_json(request)
    check_size(int(request.headers.get("content-length", 0)))
    body = await read_body(request, MAX_PROFILE_BYTES)
    check_size(len(body))

    def store() -> Job:
        return store_upload(context.database, *read_upload(body), caller.sender(idempotency_key))

    async with context.uploading:
        job = await run_in_threadpool(store)
    logger.info("uploaded", extra=fields(job=job.id, owner=job.owner))
    return json_reply(job, 201, Location=f"/v1/jobs/{job.id}")
