"""The parameters that choose jobs, functions and points, for the routes and the pages alike.

They are coroutines because FastAPI would give each plain function a trip to a thread.
"""

from typing import Annotated, Literal

from fastapi import Depends, Query
from pydantic import BeforeValidator

from gradcost.delta.threshold import FLOOR_BYTES, PERCENT
from gradcost.errors import RequestError
from gradcost.profile import Kind, Phase
from gradcost.schema.job import Status
from gradcost.service.store.functions import Selection
from gradcost.service.store.history import Query as HistoryQuery
from gradcost.service.store.listing import Filter
from gradcost.spec.names import brief
from gradcost_api.requests.parameters import Blank, OptionalText, Text

# What is copied from a page often brings a space with it.
Sought = Annotated[OptionalText, BeforeValidator(lambda text: text and text.strip())]
Module = Annotated[
    Sought, Query(description="A module and all inside it: its path, a pattern or its short name.")
]
Source = Annotated[Sought, Query(description="file:line")]


async def _jobs(
    name: OptionalText = None,
    search: Annotated[Sought, Query(description="A part of the job's name.")] = None,
    text: Annotated[Sought, Query(description="Words in its name, labels or spec.")] = None,
    model: OptionalText = None,
    status: Annotated[Status | None, Blank] = None,
    strategy: OptionalText = None,
    device: Annotated[Literal["cpu", "cuda", "auto"] | None, Blank] = None,
    owner: Annotated[Sought, Query(description="The name of a token.")] = None,
    sweep: Annotated[Sought, Query(description="A sweep's id.")] = None,
    label: Annotated[list[Text] | None, Query(max_length=64, description="key:value")] = None,
) -> Filter:
    return Filter(
        name=name,
        search=search,
        text=text,
        model=model,
        status=status,
        strategy=strategy,
        device=device,
        owner=owner,
        sweep_id=sweep,
        labels=[_label(text) for text in label or () if text.strip()],
    )


async def _functions_of_job(
    phase: Annotated[Phase | None, Blank] = None,
    kind: Annotated[Kind | None, Blank] = None,
    module: Module = None,
    name: Sought = None,
    source: Source = None,
    search: Annotated[Sought, Query(description="In name, module, source or code.")] = None,
) -> Selection:
    return Selection(phase=phase, kind=kind, module=module, name=name, source=source, search=search)


async def _functions_across_jobs(
    phase: Annotated[Phase | None, Blank] = None,
    module: Module = None,
    function: Annotated[Sought, Query(description="A function's name.")] = None,
    source: Source = None,
) -> Selection:
    return Selection(phase=phase, module=module, name=function, source=source)


FunctionsAcrossJobs = Annotated[Selection, Depends(_functions_across_jobs)]


async def _history_query(
    followed: FunctionsAcrossJobs,
    repository: OptionalText = None,
    branch: OptionalText = None,
    default_branch: Annotated[
        Sought, Query(description="The branch that another branch's first point is compared with.")
    ] = None,
    percent: Annotated[
        float, Query(ge=0, le=1e6, description="What counts as a change.")
    ] = PERCENT,
    floor_bytes: Annotated[int, Query(ge=0, le=2**53)] = FLOOR_BYTES,
) -> HistoryQuery:
    return HistoryQuery(
        repository=repository,
        branch=branch,
        percent=percent,
        floor_bytes=floor_bytes,
        default_branch=default_branch,
        followed=None if followed == Selection() else followed,
    )


def _label(text: str) -> tuple[str, str]:
    key, colon, value = text.partition(":")
    if not colon:
        raise RequestError(f"label: should be key:value, but is {brief(text)}.")
    return key, value


Jobs = Annotated[Filter, Depends(_jobs)]
FunctionsOfJob = Annotated[Selection, Depends(_functions_of_job)]
Points = Annotated[HistoryQuery, Depends(_history_query)]
