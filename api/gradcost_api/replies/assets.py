"""Serve the scripts and styles. A URL holds its file's digest, so browsers keep it for good."""

import gzip
import hashlib
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from fastapi import APIRouter, Request, Response

from gradcost.errors import NotFoundError
from gradcost.report.html.templating import STATIC, chart_library, packaged
from gradcost.spec.names import brief

router = APIRouter()

_OURS = [*STATIC.iterdir(), *(Path(__file__).parents[1] / "static").iterdir()]
_FILES: dict[str, Callable[[], Path]] = {
    **{file.name: file.absolute for file in _OURS},
    "plotly.js": chart_library,
    "swagger.js": partial(packaged, "fastapi_offline", "static/swagger-ui-bundle.js"),
    "swagger.css": partial(packaged, "fastapi_offline", "static/swagger-ui.css"),
}
_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}


@cache
def asset_url(name: str) -> str:
    return f"/static/{name}?v={hashlib.sha256(_FILES[name]().read_bytes()).hexdigest()[:12]}"


def takes_gzip(request: Request) -> bool:
    return "gzip" in request.headers.get("accept-encoding", "")


@router.get("/static/{name}")
def get_asset(request: Request, name: str) -> Response:
    if name not in _FILES:
        raise NotFoundError(f"There is no file {brief(name)}.")
    is_current = f"{request.url.path}?{request.url.query}" == asset_url(name)
    headers = {
        "Cache-Control": "public, max-age=31536000, immutable" if is_current else "no-cache",
        "Vary": "Accept-Encoding",
        "X-Content-Type-Options": "nosniff",
    }
    if takes_gzip(request):
        headers["Content-Encoding"] = "gzip"
    content = _gzipped(name) if takes_gzip(request) else _FILES[name]().read_bytes()
    return Response(content, headers=headers, media_type=_TYPES[Path(name).suffix])


@cache
def _gzipped(name: str) -> bytes:
    return gzip.compress(_FILES[name]().read_bytes(), 3)
