"""The routes for source bundles. What was uploaded cannot be read back."""

from typing import Annotated

from fastapi import APIRouter, Path, Request
from starlette.concurrency import run_in_threadpool

from gradcost.errors import BundleError
from gradcost.profile import Value
from gradcost.schema import bundle
from gradcost.service.store import bundles
from gradcost.spec.source import DIGEST
from gradcost_api.context import Context, Shared
from gradcost_api.middleware.access import Asking
from gradcost_api.requests.bodies import read_body
from gradcost_api.routes.submit import require_code

router = APIRouter(prefix="/v1/bundles/{digest}", tags=["bundles"])

Digest = Annotated[str, Path(pattern=DIGEST, description="The zip's SHA-256, in hexadecimal.")]

_BYTES = {"schema": {"type": "string", "format": "binary"}}
_ZIP = {"application/zip": _BYTES, "application/octet-stream": _BYTES}


class Bundle(Value):
    digest: str
    bytes: int


@router.get("")
def get_bundle(context: Shared, digest: Digest) -> Bundle:
    """Whether the service has it already."""
    return Bundle(digest=digest, bytes=bundles.size(context.database, digest))


@router.put("", openapi_extra={"requestBody": {"required": True, "content": _ZIP}})
async def put_bundle(request: Request, context: Shared, caller: Asking, digest: Digest) -> Bundle:
    """Store a zip of source files, which a spec can then name as its `source`."""
    await run_in_threadpool(require_code, context, caller, "A source bundle")
    content = await read_body(request, bundle.MAX_BUNDLE_BYTES)
    await run_in_threadpool(_save, context, digest, content)
    return Bundle(digest=digest, bytes=len(content))


def _save(context: Context, digest: str, content: bytes) -> None:
    bundle.check_size(len(content))
    if (found := bundle.digest_of(content)) != digest:
        raise BundleError(f"The body's SHA-256 is {found}, and not {digest}. Send it again.")
    bundle.names_in(content)
    bundles.save(context.database, digest, content)
