"""Check the keyword arguments of a layer or a zoo model against a table of types."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from pydantic import TypeAdapter, ValidationError

from gradcost.spec.names import Place, RefusalError, brief, refuse_unknown_keys


def checked_arguments(
    given: Mapping[str, Any], types: Mapping[str, Any], place: Place
) -> dict[str, Any]:
    refuse_unknown_keys(given, types, *place)
    checked = {}
    for name, value in given.items():
        try:
            checked[name] = _adapter(types[name]).validate_python(value)
        except ValidationError as error:
            fault = fault_of(error.errors()[0] | {"input": value})
            raise RefusalError(fault, *place, name) from None
    return checked


def fault_of(error: Mapping[str, Any]) -> str:
    """One of pydantic's errors, as the end of a sentence that starts with the field's path."""
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    if error["type"] == "missing":
        return "is missing."
    return f"{error['msg'].removeprefix('Input ')}, but is {brief(error['input'])}."


@cache
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation)
