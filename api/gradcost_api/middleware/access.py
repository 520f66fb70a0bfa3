"""Who is asking, and whether they may. Every route is guarded, unless it is listed as public."""

import asyncio
import math
import time
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request
from starlette.concurrency import run_in_threadpool

from gradcost.errors import AccessError, ForbiddenError, LimitError, StoreError
from gradcost.service.store import tokens
from gradcost.service.store.submitting import Sender
from gradcost.service.store.tokens import Scope, Token
from gradcost_api.context import Context

COOKIE = "gradcost_session"
PUBLIC = ("/healthz", "/readyz", "/static/{name}", "/signin", "/signout")

# Without tokens there is one user, who is limited only if the settings say so.
_MAX_QUEUED = 1000
_REQUESTS_PER_MINUTE = 3000
_MOST_REMEMBERED = 10_000


@dataclass(frozen=True)
class Caller:
    # None where the service has no tokens.
    token: Token | None
    max_queued: int | None

    def may(self, scope: Scope) -> bool:
        return self.token is None or self.token.allows(scope)

    def may_change(self, owner: str | None) -> bool:
        is_owner = self.token is not None and self.token.name == owner
        return self.may("submit" if is_owner else "admin")

    def require(self, scope: Scope, doing: str = "This request") -> None:
        if self.token and not self.may(scope):
            raise ForbiddenError(
                f"{doing} needs the scope {scope}, and the token {self.token.name} has "
                f"{', '.join(self.token.scopes)}. Ask the service's operator for a token with "
                "that scope."
            )

    def require_ownership(self, owner: str | None, what: str) -> None:
        if not self.may_change(owner):
            self.require("admin", f"Changing a {what} that is not yours")

    def sender(self, idempotency_key: str | None) -> Sender:
        owner = self.token.name if self.token else None
        return Sender(owner=owner, idempotency_key=idempotency_key, max_queued=self.max_queued)


class Buckets:
    """Limit how often someone asks: a minute's worth at once, and from then on at the rate."""

    def __init__(self) -> None:
        # When each one's bucket will be full again.
        self._full_at: dict[str, float] = {}

    def take(self, who: str, per_minute: int, now: float) -> float:
        """0 if the request may go ahead, or else the seconds until one may."""
        full_at = max(self._full_at.get(who, now), now) + 60 / per_minute
        if (early := full_at - now - 60) > 1e-6:
            return early
        self._full_at.pop(who, None)
        self._full_at[who] = full_at
        if len(self._full_at) > _MOST_REMEMBERED:
            del self._full_at[next(iter(self._full_at))]
        return 0


class Gate:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._tokens: dict[str, Token] = {}
        self._read_at = -math.inf
        self._reading: asyncio.Future[None] | None = None
        self._buckets = Buckets()

    async def admit(self, request: Request) -> Caller:
        context = self._context
        if not (await self._current() or context.needs_tokens):
            self._take("", context.requests_per_minute)
            return Caller(None, context.max_queued or None)
        scheme, _, secret = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            token = await self.token_of(request, secret)
        else:
            token = await self._of_session(request)
        self._take(token.id, self._rate)
        most = _MAX_QUEUED if context.max_queued is None else context.max_queued
        return Caller(token, most or None)

    async def token_of(self, request: Request, secret: str) -> Token:
        token = (await self._current()).get(tokens.digest_of(secret.strip()))
        if token is None or token.revoked_at:
            raise self._refusal(
                request,
                "This token is not valid here, or it was revoked. Check that it was copied "
                "whole, or ask the service's operator for a new one.",
            )
        return token

    @property
    def is_open(self) -> bool:
        """Whether anybody may do anything, as of the last request."""
        return not (self._tokens or self._context.needs_tokens)

    @property
    def _rate(self) -> int:
        given = self._context.requests_per_minute
        return _REQUESTS_PER_MINUTE if given is None else given

    async def _of_session(self, request: Request) -> Token:
        secret, token = request.cookies.get(COOKIE), None
        # Every browser says where a post comes from, and the guard has checked what it said.
        is_placed = request.method == "GET" or {"origin", "sec-fetch-site"} & {*request.headers}
        if secret and is_placed:
            token = await run_in_threadpool(tokens.of_session, self._context.database, secret)
        if token is None:
            raise self._refusal(
                request,
                "This service needs a token. Set GRADCOST_TOKEN, or send the header "
                "Authorization: Bearer TOKEN. Its operator makes one with gradcost token create.",
            )
        return token

    async def _current(self) -> dict[str, Token]:
        """All requests wait for one reading."""
        oldest = time.monotonic() - self._context.token_cache_seconds
        while self._read_at < oldest:
            if self._reading is None or self._reading.done():
                self._reading = asyncio.ensure_future(asyncio.to_thread(self._read))
            await asyncio.shield(self._reading)
        return self._tokens

    def _read(self) -> None:
        began = time.monotonic()
        try:
            self._tokens = tokens.by_digest(self._context.database)
        except StoreError:
            # The last ones serve until it is back, so that /metrics can say that it is away.
            if self._read_at == -math.inf:
                raise
        self._read_at = began

    def _refusal(self, request: Request, message: str) -> AccessError:
        self._take(f"from {request.client and request.client.host}", self._rate)
        return AccessError(message)

    def _take(self, who: str, per_minute: int | None) -> None:
        if per_minute and (seconds := self._buckets.take(who, per_minute, time.monotonic())):
            raise LimitError(
                f"You have reached the limit of {per_minute:,} requests a minute. Wait and try "
                "again, or ask the service's operator to raise GRADCOST_REQUESTS_PER_MINUTE.",
                seconds,
            )


async def authorize(request: Request) -> None:
    """Reading needs `read`, and all else `submit`. A route may ask for more."""
    if request.scope["route"].path not in PUBLIC:
        gate: Gate = request.app.state.gate
        caller = request.state.caller = await gate.admit(request)
        caller.require("read" if request.method == "GET" else "submit")


async def _caller(request: Request) -> Caller:
    caller: Caller = request.state.caller
    return caller


Asking = Annotated[Caller, Depends(_caller)]
