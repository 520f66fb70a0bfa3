"""Answer with a list of rows, as JSON or as CSV."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from fastapi import Request, Response
from pydantic import BaseModel
from pydantic_core import to_json, to_jsonable_python

from gradcost.report.spreadsheet import csv_text

Format = Literal["json", "csv"]

# For a route's `responses`.
ALSO_CSV: dict[int | str, dict[str, Any]] = {200: {"content": {"text/csv": {}}}}


def json_reply(document: object, status: int = 200, **headers: str) -> Response:
    """FastAPI would validate the document once more, which costs more than the query."""
    return Response(to_json(document), status, headers, media_type="application/json")


def listing_reply(
    request: Request, format: Format, listing: BaseModel | dict[str, Any], item: type[BaseModel]
) -> Response:
    """All of it as JSON, or its `items` as CSV, with a column for each field of `item`."""
    if format == "json":
        return json_reply(listing)
    parts = dict(listing)
    return csv_reply(request, item.model_fields, parts["items"], parts.get("next"))


def csv_reply(
    request: Request,
    columns: Iterable[str],
    rows: Iterable[BaseModel | Mapping[str, Any]],
    following: str | None = None,
) -> Response:
    name = request.url.path.rpartition("/")[2]
    headers = {"Content-Disposition": f'attachment; filename="gradcost-{name}.csv"'}
    if following:
        url = request.url.include_query_params(cursor=following)
        headers["Link"] = f'<{url.path}?{url.query}>; rel="next"'
    text = csv_text(list(columns), to_jsonable_python(list(rows)))
    # Without the byte-order mark, Excel reads it in the machine's code page.
    return Response(text.encode("utf-8-sig"), headers=headers, media_type="text/csv")
