"""What the routes' query parameters have in common."""

from typing import Annotated

from fastapi import Query, Request
from pydantic import AfterValidator, BeforeValidator

from gradcost.errors import RequestError
from gradcost.printable import UNSTORABLE
from gradcost.spec.names import advice, brief


def _storable(text: str) -> str:
    if UNSTORABLE.search(text):
        raise ValueError("holds a NUL. Remove it.")
    return text


def _cursor(text: str) -> str:
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise ValueError("is not a cursor. Pass the `next` of the page before, unchanged.")
    return text


# A form sends its empty fields too.
Blank = BeforeValidator(lambda text: None if text == "" else text)

Text = Annotated[str, AfterValidator(_storable)]
OptionalText = Annotated[Text | None, Blank]
Cursor = Annotated[
    Annotated[str, AfterValidator(_cursor)] | None,
    Blank,
    Query(description="The `next` of the page before."),
]


async def refuse_unknown(request: Request) -> None:
    """A misspelt filter would otherwise answer with everything."""
    known = [parameter.alias for parameter in request.scope["route"].dependant.query_params]
    for name in request.query_params.keys() - known:
        raise RequestError(f"{brief(name)} is no parameter of this route. {advice(name, known)}")
