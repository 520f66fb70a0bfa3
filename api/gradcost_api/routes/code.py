"""Refuse users' code that the token may not send, that no worker will run, or that is missing."""

from gradcost.errors import GradcostError, NotFoundError, SpecError
from gradcost.service.store import bundles, workers
from gradcost.spec import Spec
from gradcost_api.context import Context
from gradcost_api.middleware.access import Caller


class _CodeError(GradcostError):
    kind = "code_not_allowed"


def check_code(context: Context, caller: Caller, spec: Spec) -> None:
    if spec.needs_code:
        require_code(context, caller, "A source bundle" if spec.source else "A python model")
    if spec.source:
        try:
            bundles.size(context.database, spec.source.bundle)
        except NotFoundError as error:
            raise SpecError(f"source.bundle: {error}") from None


def require_code(context: Context, caller: Caller, what: str) -> None:
    caller.require("code", what)
    if not (
        context.expects_code_workers or any(w.allow_code for w in workers.alive(context.database))
    ):
        raise _CodeError(
            f"{what} runs code on the worker, which this service does not allow. "
            "Start it with --allow-code, or measure here with gradcost run."
        )
