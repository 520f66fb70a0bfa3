"""Requests to the service, sent again for as long as that is safe and may help."""

import logging
import random
import time
from contextlib import suppress
from typing import Any

import httpx

from gradcost.errors import ServiceError, SettingError
from gradcost.system.redaction import redacted

_LOOPBACK = ("127.0.0.1", "localhost", "::1")
# The service has not acted on these. After a proxy's two, it may have.
_REFUSED_FOR_NOW = (429, 503)
_LOST_ON_THE_WAY = (502, 504)

logger = logging.getLogger(__name__)


class Connection:
    def __init__(self, url: str, token: str | None, patience_seconds: float) -> None:
        try:
            parsed = httpx.URL(url)
        except httpx.InvalidURL:
            parsed = httpx.URL()
        self.url = redacted(url)
        if parsed.scheme not in ("http", "https") or not parsed.host:
            raise SettingError(f"The URL {self.url!r} should be like http://127.0.0.1:8000.")
        self._patience_seconds = patience_seconds
        self._has_answered = False
        self.http = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {header(token, 'The token')}"} if token else None,
            timeout=httpx.Timeout(60, connect=10),
            # A proxy's loopback is not this machine's.
            trust_env=parsed.host not in _LOOPBACK,
        )

    def request(
        self, method: str, path: str, deadline: float | None = None, **options: Any
    ) -> httpx.Response:
        """Gives up after its patience, or at the `deadline` on the monotonic clock."""
        has_key = "idempotency-key" in httpx.Headers(options.get("headers"))
        is_repeatable = method in ("GET", "PUT") or has_key or path.endswith("/cancel")
        pause, give_up_at = 0.1, None
        while True:
            reply, error = self._try(method, path, options)
            if error is None:
                assert reply is not None
                return reply
            # Where nothing ever listened, a wrong URL is likelier than a restart.
            is_lost = error.status in _LOST_ON_THE_WAY or (reply is None and self._has_answered)
            if not (error.status in _REFUSED_FOR_NOW or (is_lost and is_repeatable)):
                raise error
            asked = reply.headers.get("retry-after", "") if reply is not None else ""
            wait = (int(asked) if asked.isdecimal() else pause) + random.Random().uniform(0, 0.1)
            if give_up_at is None:
                give_up_at = time.monotonic() + self._patience_seconds
                if error.kind == "queue_full" and wait < self._patience_seconds:
                    logger.warning("%s Trying again for %g s.", error, self._patience_seconds)
            if time.monotonic() + wait > min(give_up_at, deadline or give_up_at):
                raise error
            time.sleep(wait)
            pause = min(2 * pause, 2)

    def unreachable(self, cause: Exception) -> ServiceError:
        return ServiceError(
            f"No gradcost service answers at {self.url} ({cause}). "
            "Start one with `gradcost up`, or set GRADCOST_URL."
        )

    def _try(
        self, method: str, path: str, options: dict[str, Any]
    ) -> tuple[httpx.Response | None, ServiceError | None]:
        try:
            reply = self.http.request(method, path, **options)
        except httpx.TransportError as error:
            self._has_answered |= not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            return None, self.unreachable(error)
        self._has_answered = True
        if reply.is_success:
            return reply, None
        with suppress(ValueError, KeyError, TypeError):
            refusal = reply.json()["error"]
            return reply, ServiceError(refusal["message"], refusal["kind"], reply.status_code)
        message = (
            f"{self.url} answered {reply.status_code} {reply.reason_phrase}, and the reply is not "
            "gradcost's. Check the URL, and any proxy in front of the service."
        )
        return reply, ServiceError(message, status=reply.status_code)


def header(value: str, what: str) -> str:
    if not (value.isascii() and value.isprintable()) or value != value.strip():
        raise SettingError(f"{what} should be printable ASCII, with no space at either end.")
    return value
