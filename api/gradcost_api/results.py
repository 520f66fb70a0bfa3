"""The routes that give what a job produced."""

import gzip
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response
from fastapi.responses import JSONResponse, PlainTextResponse

from gradcost.profile import Function, Kind, Phase, Profile, Value
from gradcost.store import results
from gradcost_api.context import Shared
from gradcost_api.parameters import Blank, Cursor, OptionalText

router = APIRouter(prefix="/v1/jobs/{id}", tags=["results"])

Figure = Literal[
    "calls",
    "seconds",
    "self_seconds",
    "used_bytes",
    "self_used_bytes",
    "acquired_bytes",
    "self_acquired_bytes",
    "at_peak_bytes",
    "self_at_peak_bytes",
]


class FunctionPage(Value):
    items: list[Function]
    next: str | None


@router.get("/profile", response_model=Profile)
def get_profile(context: Shared, id: str) -> Response:
    """All that the job measured."""
    return JSONResponse(results.profile(context.database, id))


@router.get("/functions", response_model=FunctionPage)
def get_functions(
    context: Shared,
    id: str,
    phase: Annotated[Phase | None, Blank] = None,
    kind: Annotated[Kind | None, Blank] = None,
    module: OptionalText = None,
    sort: Annotated[Figure | None, Blank] = None,
    limit: Annotated[int | None, Query(ge=1, le=1_000_000)] = None,
    cursor: Cursor = None,
) -> Response:
    """All of them, unless `limit` is given. `module` includes the modules inside it."""
    offset = min(int(cursor or 0), 2**31 - 1)
    wanted = results.Selection(
        phase=phase, kind=kind, module=module, sort=sort, limit=limit and limit + 1, offset=offset
    )
    rows = results.function_rows(context.database, id, wanted)
    following = str(offset + limit) if limit and len(rows) > limit else None
    return JSONResponse({"items": rows[:limit], "next": following})


@router.get("/trace")
def get_trace(context: Shared, id: str) -> Response:
    """The recorded step, as a file that Perfetto opens."""
    trace = gzip.decompress(results.gzipped_trace(context.database, id))
    headers = {"Content-Disposition": f'attachment; filename="gradcost-{id}.json"'}
    return Response(trace, media_type="application/json", headers=headers)


@router.get("/log", response_class=PlainTextResponse)
def get_log(context: Shared, id: str) -> Response:
    """What the engine process has printed so far."""
    headers = {"X-Content-Type-Options": "nosniff"}
    return PlainTextResponse(results.log(context.database, id), headers=headers)
