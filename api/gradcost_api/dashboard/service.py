"""The pages about the service itself: its workers, and its routes."""

from typing import Any

from fastapi import APIRouter, Request, Response

from gradcost.service.store import listing
from gradcost_api.context import Shared
from gradcost_api.live_workers import explained
from gradcost_api.replies.pages import page
from gradcost_api.routes.service import list_workers

router = APIRouter()

_SHOWN_OF_QUEUE = 25


@router.get("/workers")
def workers_page(request: Request, context: Shared) -> Response:
    listed, queued = list_workers(context), listing.Filter(status="queued")
    oldest, _ = listing.page(context.database, queued, _SHOWN_OF_QUEUE, order="asc")
    queue = [explained(job, listed.items) for job in oldest]
    return page(request, "workers.html", listed=listed, queue=queue)


@router.get("/docs")
def docs_page(request: Request) -> Response:
    return page(request, "docs.html")


@router.get("/openapi.json")
def openapi_document(request: Request) -> dict[str, Any]:
    document: dict[str, Any] = request.app.openapi()
    schemes = {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}}
    # The empty choice is for a service that has no tokens.
    security: list[dict[str, Any]] = [{"token": []}, {}]
    return document | {"components": document["components"] | schemes, "security": security}
