"""Answer every refusal as `{"error": {"kind", "message"}}`, or in a browser as a page."""

import logging
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import quote, urlsplit

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, RedirectResponse
from starlette.exceptions import HTTPException

from gradcost.errors import AccessError, DiskFullError, GradcostError, LimitError, StoreError
from gradcost.profile import Value
from gradcost.schema.job import Failure
from gradcost.spec.arguments import fault_of
from gradcost.system.printable import printable
from gradcost_api.replies.pages import is_for_a_person, is_route, page, url

_STATUS = {
    "invalid_host": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "code_not_allowed": 403,
    "cross_site": 403,
    "not_found": 404,
    "method_not_allowed": 405,
    "conflict": 409,
    "too_large": 413,
    "unsupported_media_type": 415,
    "invalid_bundle": 422,
    "invalid_profile": 422,
    "invalid_spec": 422,
    "invalid_request": 422,
    "rate_limited": 429,
    "queue_full": 429,
    "unavailable": 503,
    "disk_full": 507,
}
_HEADERS = {"unauthorized": {"WWW-Authenticate": "Bearer"}, "unavailable": {"Retry-After": "2"}}
# A sentence that tells a program which route to call.
_ABOUT_A_ROUTE = re.compile(r"(?<=\.) [\w ]*(GET|PUT|See) [\w ]*/v1/[^\s.]*[\w ]*\.")

logger = logging.getLogger(__name__)


class Refusal(Value):
    error: Failure


def status_of(kind: str) -> int:
    return _STATUS.get(kind, 500)


def public_message(error: GradcostError) -> str:
    if not isinstance(error, StoreError):
        return printable(str(error))
    # Where the database lives is for the operator's eyes only.
    logger.warning("%s", error)
    if isinstance(error, DiskFullError):
        return (
            "The database cannot be written: its disk or quota is full. What it held before is "
            "safe. Free some space there, and try again."
        )
    return "The database cannot be used right now. Try again shortly."


def refusal(
    request: Request, kind: str, message: str, headers: Mapping[str, str] | None = None
) -> Response:
    error = {"kind": kind, "message": printable(message)}
    if not is_for_a_person(request):
        return JSONResponse({"error": error}, status_of(kind), headers)
    error["message"] = _ABOUT_A_ROUTE.sub("", error["message"])
    reply = page(request, "error.html", status_of(kind), error=error)
    reply.headers.update(headers or {})
    return reply


def _headers(error: GradcostError) -> dict[str, str]:
    if isinstance(error, LimitError):
        return {"Retry-After": str(math.ceil(error.retry_seconds))}
    return _HEADERS.get(error.kind, {})


def _to_signin(request: Request) -> Response:
    """It leads back to the page that was asked for, or that had the form or the download."""
    path, query, is_form = quote(request.scope["path"]), request.url.query, request.method != "GET"
    if is_form or is_route(request):
        path, query = "", ""
        with suppress(ValueError):
            _, _, path, query, _ = urlsplit(request.headers.get("referer", ""))
    following = f"{path}?{query}".removesuffix("?")
    return RedirectResponse(url("/signin", next=following, unsent="true" * is_form), 303)


def add_handlers(app: FastAPI) -> None:
    @app.exception_handler(GradcostError)
    async def ours(request: Request, error: GradcostError) -> Response:
        if isinstance(error, AccessError) and is_for_a_person(request):
            return _to_signin(request)
        return refusal(request, error.kind, public_message(error), _headers(error))

    @app.exception_handler(RequestValidationError)
    async def bad_parameter(request: Request, error: RequestValidationError) -> Response:
        # FastAPI's own reply echoes the input, and fails with a 500 when that is NaN.
        faults = (f"{fault['loc'][1]}: {fault_of(fault)}" for fault in error.errors())
        return refusal(request, "invalid_request", "\n".join(faults))

    @app.exception_handler(Exception)
    async def our_fault(request: Request, error: Exception) -> Response:
        message = (
            f"The API failed with an unexpected {type(error).__name__}, which is probably a bug "
            "in gradcost. The API's own output has the traceback."
        )
        return refusal(request, "internal_error", message)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        kind = {404: "not_found", 405: "method_not_allowed"}.get(error.status_code)
        path = request.scope["path"][:200]
        message = f"{error.detail}: {request.method} {path}. The page /docs lists the routes."
        if is_for_a_person(request) and request.method == "GET":
            message = f"There is no page {path}."
        return refusal(request, kind or "invalid_request", message, error.headers)
