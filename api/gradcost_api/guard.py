"""Keep web pages in the user's browser from reaching the API.

Binding to loopback does not: a page can post to it, or point its own name at 127.0.0.1.
"""

import re
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from gradcost.spec.names import brief
from gradcost_api.errors import refusal

_LOOPBACK = ("localhost", "127.0.0.1", "[::1]")


class Guard:
    def __init__(self, app: ASGIApp, allowed_hosts: Collection[str]) -> None:
        self._app = app
        self._hosts = {*_LOOPBACK, *(_name(host) for host in allowed_hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refused = self._refusal(scope) if scope["type"] == "http" else None
        await (refused or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if _name(host) not in self._hosts:
            message = f"The Host {brief(host)} is not this service's. Add it with --allow-host."
            return refusal("invalid_host", message)
        if origin and scope["method"] != "GET" and origin.lower().partition("://")[2] != host:
            return refusal("cross_site", f"A page of {brief(origin)} may not change anything here.")
        return None


def _name(host: str) -> str:
    return re.sub(r":\d+$", "", host.lower())
