"""The routes for a spec across a grid of strategies and batch sizes."""

import logging

from fastapi import APIRouter, Request, Response

from gradcost.schema.answers import FrontierItem, Sweep
from gradcost.service.store import submitting, sweeps
from gradcost.spec.reader import load
from gradcost.spec.sweep import parse_grid
from gradcost.system.logs import fields
from gradcost_api.context import Shared
from gradcost_api.middleware.access import Asking
from gradcost_api.replies.listings import ALSO_CSV, Format, json_reply, listing_reply
from gradcost_api.requests.bodies import Document, documented_body
from gradcost_api.requests.parameters import Per
from gradcost_api.routes.submit import EXAMPLE, SPEC, IdempotencyKey, check_code

router = APIRouter(prefix="/v1/sweeps", tags=["sweeps"])
logger = logging.getLogger(__name__)

_GRID = {
    "type": "object",
    "required": ["spec"],
    "additionalProperties": False,
    "properties": {
        "spec": SPEC,
        "strategies": {"type": "array", "items": {"type": ["string", "object"]}},
        "batch_sizes": {"type": "array", "items": {"type": "integer", "minimum": 1}},
        "name": {"type": "string"},
    },
}
_EXAMPLE = {"spec": EXAMPLE, "strategies": ["plain", "checkpoint"], "batch_sizes": [4, 8]}


@router.post(
    "", status_code=202, response_model=Sweep, openapi_extra=documented_body(_GRID, _EXAMPLE)
)
def submit_sweep(
    context: Shared, caller: Asking, document: Document, idempotency_key: IdempotencyKey = None
) -> Response:
    """Queue one job for each strategy at each batch size: all of them, or none."""
    grid = load(*document, parse_grid)
    check_code(context, caller, grid.spec)
    sender = caller.sender(idempotency_key)
    sweep_id = submitting.submit_sweep(context.database, grid.title, grid.specs(), sender)
    context.live_workers.wake()
    sweep = sweeps.get(context.database, sweep_id)
    for item in sweep.items:
        logger.info("accepted", extra=fields(job=item.job_id, owner=sweep.owner, sweep=sweep.id))
    return json_reply(sweep, 202, Location=f"/v1/sweeps/{sweep.id}")


@router.get("/{id}", response_model=Sweep, responses=ALSO_CSV)
def get_sweep(
    request: Request, context: Shared, id: str, per: Per = None, format: Format = "json"
) -> Response:
    """Its jobs by peak and time, as far as they have run."""
    sweep = sweeps.get(context.database, id, per)
    return listing_reply(request, format, sweep, FrontierItem)


@router.post("/{id}/cancel")
def cancel_sweep(context: Shared, caller: Asking, id: str) -> Sweep:
    """Cancels those of its jobs that have not ended."""
    caller.require_ownership(sweeps.get(context.database, id).owner, "sweep")
    sweeps.cancel(context.database, id)
    context.live_workers.wake()
    return sweeps.get(context.database, id)
