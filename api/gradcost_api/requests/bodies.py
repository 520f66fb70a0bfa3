"""Read a request's body, up to a limit."""

from typing import Annotated

from fastapi import Depends, Request
from starlette.requests import ClientDisconnect

from gradcost.errors import GradcostError, RequestError
from gradcost.spec.document import MAX_SPEC_BYTES
from gradcost.spec.names import brief

_SYNTAXES = {
    f"{family}/{prefix}{name}": "yaml" if name == "yml" else name
    for family in ("application", "text")
    for prefix in ("", "x-")
    for name in ("json", "yaml", "yml", "toml")
}


class _MediaTypeError(GradcostError):
    kind = "unsupported_media_type"


async def read_body(request: Request, most_bytes: int) -> bytes:
    """Stops reading once it is sure to be refused for its size."""
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > most_bytes:
                break
    except ClientDisconnect:
        raise RequestError(
            "The connection closed before the request's body was complete. Send it again."
        ) from None
    return bytes(body)


def require_json(request: Request) -> None:
    if _SYNTAXES.get(media_type := _media_type(request)) != "json":
        raise _MediaTypeError(
            f"The Content-Type is {brief(media_type)}. Send application/json, as in: "
            "curl -H 'Content-Type: application/json' --data-binary @FILE"
        )


def _media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


async def _document(request: Request) -> tuple[bytes, str]:
    media_type = _media_type(request)
    if media_type not in _SYNTAXES:
        raise _MediaTypeError(
            f"The Content-Type is {brief(media_type)}. Send application/json, application/yaml or "
            "application/toml, as in: curl -H 'Content-Type: application/yaml' --data-binary @FILE"
        )
    return await read_body(request, MAX_SPEC_BYTES), _SYNTAXES[media_type]


# The content and the syntax of a body that is written as specs are.
Document = Annotated[tuple[bytes, str], Depends(_document)]


def documented_body(schema: object, example: object) -> dict[str, object]:
    """For `openapi_extra`, because FastAPI itself reads only JSON."""
    body = {"schema": schema, "example": example}
    content = {f"application/{name}": body for name in ("json", "yaml", "toml")}
    return {"requestBody": {"required": True, "content": content}}
