"""The route that takes a spec, and the checks that every submission passes."""

import logging
from typing import Annotated

from fastapi import APIRouter, Header, Response
from starlette.concurrency import run_in_threadpool

from gradcost.errors import GradcostError, NotFoundError, SpecError
from gradcost.schema.job import Job, Worker
from gradcost.service.store import bundles, workers
from gradcost.spec import Spec
from gradcost.spec.reader import load_spec
from gradcost.system.logs import fields
from gradcost_api.context import Context, Shared
from gradcost_api.live_workers import explained
from gradcost_api.middleware.access import Asking, Caller
from gradcost_api.replies.listings import json_reply
from gradcost_api.requests.bodies import Document, documented_body
from gradcost_api.requests.parameters import Text

router = APIRouter(tags=["jobs"])
logger = logging.getLogger(__name__)

IdempotencyKey = Annotated[Text | None, Header(min_length=1, max_length=255)]

SPEC = {"$ref": "#/components/schemas/Spec"}
EXAMPLE = {"model": {"kind": "zoo", "name": "gpt"}, "optimizer": "adamw"}


class _CodeError(GradcostError):
    kind = "code_not_allowed"


@router.post(
    "/v1/jobs", status_code=202, response_model=Job, openapi_extra=documented_body(SPEC, EXAMPLE)
)
async def submit_job(
    context: Shared, caller: Asking, document: Document, idempotency_key: IdempotencyKey = None
) -> Response:
    """Queue a spec. Sent again with the same `Idempotency-Key`, it gives the same job."""

    def read() -> tuple[Spec, list[Worker]]:
        # The workers are asked for first, so that nothing can fail once the job is stored.
        return load_spec(*document), context.live_workers.recent()

    spec, alive = await run_in_threadpool(read)
    job = explained(await accept(context, caller, spec, idempotency_key), alive)
    return json_reply(job, 202, Location=f"/v1/jobs/{job.id}")


async def accept(context: Context, caller: Caller, spec: Spec, idempotency_key: str | None) -> Job:
    if spec.needs_code:
        await run_in_threadpool(check_code, context, caller, spec)
    job = await context.intake.do((spec, caller.sender(idempotency_key)))
    context.live_workers.wake()
    logger.info("accepted", extra=fields(job=job.id, owner=job.owner))
    return job


def check_code(context: Context, caller: Caller, spec: Spec) -> None:
    """Refuse code that the token may not send, that no worker will run, or that is missing."""
    if spec.needs_code:
        require_code(
            context, caller, "A source bundle" if spec.source else f"A {spec.model.kind} model"
        )
    if spec.source:
        try:
            bundles.size(context.database, spec.source.bundle)
        except NotFoundError as error:
            raise SpecError(f"source.bundle: {error}") from None


def require_code(context: Context, caller: Caller, what: str) -> None:
    caller.require("code", what)
    if not (
        context.expects_code_workers or any(w.allow_code for w in workers.alive(context.database))
    ):
        raise _CodeError(
            f"{what} runs code on the worker, which this service does not allow. "
            "Start it with --allow-code, or measure here with gradcost run."
        )
