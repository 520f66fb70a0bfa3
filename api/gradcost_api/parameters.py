"""Types of query parameters that several routes take."""

from typing import Annotated

from fastapi import Query
from pydantic import AfterValidator, BeforeValidator

from gradcost.printable import UNSTORABLE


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
