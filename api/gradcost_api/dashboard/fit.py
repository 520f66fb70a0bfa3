"""The page that asks for a fit, and its answer on its job's page."""

from collections import defaultdict
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse

from gradcost.errors import ConflictError, GradcostError
from gradcost.report import ladder
from gradcost.report.fit import fit_headline
from gradcost.report.html.candidates import candidates_chart
from gradcost.schema.answers import Fit
from gradcost.schema.job import is_script
from gradcost.service.store import jobs
from gradcost.spec.cards import CARDS
from gradcost.spec.fit import Question, parse_question
from gradcost.spec.reader import load_spec
from gradcost_api.context import Shared
from gradcost_api.dashboard.examples import EXAMPLES
from gradcost_api.dashboard.forms import Posted, idempotency_key, spec_to_edit
from gradcost_api.middleware.access import Asking
from gradcost_api.replies.errors import public_message, status_of
from gradcost_api.replies.pages import page
from gradcost_api.requests.parameters import OptionalText
from gradcost_api.routes.fits import accept_fit

router = APIRouter()

_FIELDS = ("budget", "devices", "runs", "max_batch")
_EXAMPLE = {"spec": EXAMPLES["gpt"].spec, "budget": "40MB"}
# The form's field, by the path in the question that an error names.
_BESIDE_A_SPEC = {name: name for name in _FIELDS} | {"spec.gpu": "card"}
_OF_A_MODEL = {
    "spec.model.id": "model",
    "spec.model.seq_len": "seq_len",
    "spec.batch_size": "batch_size",
    "spec.gpu": "gpu",
    "devices": "cards",
}


@router.get("/fit")
def fit_page(
    request: Request, context: Shared, origin: Annotated[OptionalText, Query(alias="from")] = None
) -> Response:
    posted = _EXAMPLE
    if origin:
        job = jobs.get(context.database, origin)
        if is_script(job.spec):
            raise ConflictError(
                f"Job {job.id} measured a script, which gradcost runs unchanged. A fit needs a "
                "spec that names a model, so that gradcost can try other settings."
            )
        asked = jobs.get_fit(context.database, origin)[0] if job.kind == "fit" else {}
        posted = {
            "spec": spec_to_edit(job),
            **{k: str(v) for k, v in asked.items() if v is not False},
        }
    return _page(request, posted, {}, has_spec=bool(origin))


@router.post("/fit")
def submit(request: Request, context: Shared, caller: Asking, posted: Posted) -> Response:
    is_by_model = "model" in posted
    # A key of the spec's may be named like a field of the form, and its fault is still the spec's.
    fields = _OF_A_MODEL if is_by_model else {}
    try:
        if is_by_model:
            question = _about_a_model(posted)
        else:
            spec = load_spec(posted.get("spec", "").encode()).model_dump(mode="json")
            fields = _BESIDE_A_SPEC
            spec |= {"gpu": card, "device": "cuda"} if (card := posted.get("card")) else {}
            question = parse_question({"spec": spec, **_given(posted, *_FIELDS)})
        job = accept_fit(context, caller, question, idempotency_key(posted, question))
    except GradcostError as error:
        faults = defaultdict(list)
        for line in public_message(error).splitlines():
            path, _, fault = line.partition(": ")
            name = fields.get(path, "model" if is_by_model else "spec")
            faults[name].append(fault if path in fields else line)
        shown = _EXAMPLE | posted if is_by_model else posted
        return _page(request, shown, dict(faults), not is_by_model, status_of(error.kind))
    return RedirectResponse(f"/jobs/{job.id}", 303)


def _about_a_model(posted: dict[str, str]) -> Question:
    model = {"kind": "hf", "id": posted["model"], **_given(posted, "seq_len")}
    spec = {"model": model, "gpu": posted.get("gpu", ""), **_given(posted, "batch_size")}
    return parse_question({"spec": spec, "devices": posted.get("cards", "").strip() or None})


def _given(posted: dict[str, str], *names: str) -> dict[str, str]:
    return {name: text for name in names if (text := posted.get(name, "").strip())}


def _page(
    request: Request,
    posted: dict[str, str],
    faults: dict[str, list[str]],
    has_spec: bool,
    status: int = 200,
) -> Response:
    """With a spec of the user's own, the form for a spec comes first."""
    values = {"posted": posted, "faults": faults, "has_spec": has_spec}
    return page(request, "fit.html", status, cards=[*CARDS.values()], **values)


def answer_view(fit: Fit) -> dict[str, Any]:
    """What the page of a fit's job shows."""
    if not fit.ladder:
        return {"answer": fit, "headline": fit_headline(fit), "chart": candidates_chart(fit)}
    return {
        "answer": fit,
        "headline": ladder.ladder_headline(fit),
        "cards_needed": ladder.cards_needed(fit),
        "lines": ladder.lines_of(fit),
        "legend": ladder.LEGEND,
        "verdict_of": ladder.verdict_of,
        "figures_of": ladder.figures_of,
    }
