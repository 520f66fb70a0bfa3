"""What the routes share."""

import asyncio
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Annotated

from fastapi import Depends, Request

from gradcost.schema.job import Job
from gradcost.service.broker import Broker
from gradcost.service.store import tokens
from gradcost.service.store.database import Database
from gradcost.service.store.submitting import Sender, submit_each
from gradcost.spec import Spec
from gradcost_api.batching import Batches
from gradcost_api.live_workers import LiveWorkers


@dataclass(frozen=True, kw_only=True)
class Context:
    database: Database
    broker: Broker
    sweep_seconds: float
    # Names that the Host header may have, besides loopback's. With None, any.
    allowed_hosts: Collection[str] | None = ()
    # Even while the database has none. Once it has one, they are always needed.
    needs_tokens: bool = False
    token_cache_seconds: float = tokens.CACHE_SECONDS
    # As in the settings.
    max_queued: int | None = None
    requests_per_minute: int | None = None
    # Under `gradcost up` no worker that allows code is to be expected, so such a job is refused.
    expects_code_workers: bool = True
    is_stopping: Callable[[], bool] = lambda: False

    @cached_property
    def intake(self) -> Batches[tuple[Spec, Sender], Job]:
        """Under load, many submissions share one transaction."""
        return Batches(partial(submit_each, self.database))

    @cached_property
    def uploading(self) -> asyncio.Lock:
        """One profile is read at a time, because that takes many times its size in memory."""
        return asyncio.Lock()

    @cached_property
    def live_workers(self) -> LiveWorkers:
        return LiveWorkers(self.database, self.broker)


async def _context(request: Request) -> Context:
    context: Context = request.app.state.context
    return context


Shared = Annotated[Context, Depends(_context)]
