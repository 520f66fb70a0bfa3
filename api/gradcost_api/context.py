"""What the routes share."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request

from gradcost.broker import Broker
from gradcost.store.database import Database


@dataclass(frozen=True, kw_only=True)
class Context:
    database: Database
    broker: Broker
    sweep_seconds: float
    # Names that the Host header may have, besides loopback's.
    allowed_hosts: Collection[str] = ()
    # Under `gradcost up` no worker that allows code is to be expected, so such a job is refused.
    expects_code_workers: bool = True
    is_stopping: Callable[[], bool] = lambda: False


async def _context(request: Request) -> Context:
    context: Context = request.app.state.context
    return context


Shared = Annotated[Context, Depends(_context)]
