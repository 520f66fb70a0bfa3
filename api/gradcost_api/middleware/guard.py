"""Keep other sites' pages in the user's browser from reaching the API.

Binding to loopback does not: a page can post to it, or point its own name at 127.0.0.1. Nor does
a sign-in, whose cookie the browser sends along.
"""

import re
from collections.abc import Collection

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from gradcost.spec.names import brief
from gradcost_api.replies.errors import refusal

_LOOPBACK = ("localhost", "127.0.0.1", "[::1]")


class Guard:
    def __init__(self, app: ASGIApp, allowed_hosts: Collection[str] | None) -> None:
        self._app = app
        self._hosts = None if allowed_hosts is None else {*_LOOPBACK, *map(_name, allowed_hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refused = self._refusal(Request(scope)) if scope["type"] == "http" else None
        await (refused or self._app)(scope, receive, send)

    def _refusal(self, request: Request) -> Response | None:
        host = request.headers.get("host", "").lower()
        if self._hosts is not None and _name(host) not in self._hosts:
            message = (
                f"The service does not answer to the host name {brief(host)}. To allow that name, "
                "start the service with --allow-host NAME."
            )
            return refusal(request, "invalid_host", message)
        if _is_cross_site(request, host):
            origin = brief(request.headers.get("origin", "another site"))
            return refusal(
                request,
                "cross_site",
                f"The request was refused, because it came from a page of {origin}. Other sites "
                "may only link to this service. Open the dashboard itself.",
            )
        return None


def _is_cross_site(request: Request, host: str) -> bool:
    headers, is_reading = request.headers, request.method == "GET"
    # Browsers send this to loopback and over HTTPS. It stays true behind a proxy, unlike the Host.
    if site := headers.get("sec-fetch-site"):
        is_a_link = is_reading and headers.get("sec-fetch-dest") == "document"
        return site not in ("same-origin", "none") and not is_a_link
    origin = headers.get("origin")
    return origin is not None and not is_reading and origin.lower().partition("://")[2] != host


def _name(host: str) -> str:
    return re.sub(r":\d+$", "", host.lower())
