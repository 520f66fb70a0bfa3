"""What the routes' query parameters have in common."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from fastapi import Depends, Query, Request
from pydantic import AfterValidator, BeforeValidator

from gradcost.errors import RequestError
from gradcost.spec.names import advice, brief
from gradcost.system.printable import UNSTORABLE


def _storable(text: str) -> str:
    if UNSTORABLE.search(text):
        raise ValueError("holds a NUL character. Remove it.")
    return text


# A form sends its empty fields too.
Blank = BeforeValidator(lambda text: None if text == "" else text)

Text = Annotated[str, AfterValidator(_storable)]
OptionalText = Annotated[Text | None, Blank]
Cursor = Annotated[OptionalText, Query(description="The `next` of the page before.")]
Limit = Annotated[int, Query(ge=1, le=500)]
Per = Annotated[Literal["step", "sample"] | None, Blank]


async def _page_size(
    limit: Limit = 50,
    whole: Annotated[
        bool, Query(alias="all", description="Every row as one file, whatever the limit.")
    ] = False,
) -> int | None:
    return None if whole else limit


# None asks for all the rows.
PageSize = Annotated[int | None, Depends(_page_size)]


async def refuse_unknown(request: Request) -> None:
    """A misspelt filter would otherwise answer with everything."""
    if request.scope["query_string"]:
        known = list(dict.fromkeys(_names(request.scope["route"].dependant)))
        for name in request.query_params.keys() - known:
            raise RequestError(
                f"{brief(name)} is no parameter of this route. {advice(name, known)}"
            )


def _names(dependant: Any) -> Iterator[str]:
    for inner in dependant.dependencies:
        yield from _names(inner)
    yield from (parameter.alias for parameter in dependant.query_params)
