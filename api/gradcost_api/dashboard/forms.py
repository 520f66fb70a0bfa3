"""Fill a form, and read what it has posted."""

import hashlib
from typing import Annotated
from urllib.parse import parse_qsl

from fastapi import Depends, Request
from pydantic import BaseModel

from gradcost.errors import RequestError, SpecTooLargeError
from gradcost.report.spec_text import spec_yaml
from gradcost.schema.experiment import off_its_branch
from gradcost.schema.job import Job, is_script
from gradcost.spec.document import MAX_SPEC_BYTES
from gradcost_api.replies.pages import new_nonce
from gradcost_api.requests.bodies import read_body

# A browser writes one byte as up to three.
_MOST_BYTES = 3 * MAX_SPEC_BYTES + 4096


async def _posted(request: Request) -> dict[str, str]:
    body = await read_body(request, _MOST_BYTES)
    if len(body) > _MOST_BYTES:
        raise SpecTooLargeError("The form is too large. A spec may have 1 MiB.")
    try:
        return dict(parse_qsl(body.decode(), keep_blank_values=True, max_num_fields=500))
    except ValueError:
        raise RequestError(
            "The form's data could not be read. Reload the page, and send the form again."
        ) from None


Posted = Annotated[dict[str, str], Depends(_posted)]


def idempotency_key(posted: dict[str, str], asked: BaseModel) -> str:
    """A form that is sent again, as after a lost reply, makes no second job."""
    text = (posted.get("nonce") or new_nonce()) + asked.model_dump_json()
    return f"form-{hashlib.sha256(text.encode()).hexdigest()[:32]}"


def spec_to_edit(job: Job) -> str:
    """A name that tells of the strategy would not follow a change, nor is the result a commit's."""
    suffix = "" if is_script(job.spec) else f"-{job.spec['strategy']['kind']}"
    is_made_up = job.sweep_id or job.spec["name"] == f"{job.model}{suffix}"
    return spec_yaml(off_its_branch(job.spec) | ({"name": None} if is_made_up else {}))
