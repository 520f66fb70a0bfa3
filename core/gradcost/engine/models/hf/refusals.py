"""Say which model failed inside transformers, and what to do instead.

The user wrote none of that code, so a traceback through it would not help them.
"""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gradcost.engine.ops.faults import is_own_bug
from gradcost.engine.out_of_memory import is_out_of_memory
from gradcost.errors import GradcostError, MissingExtraError, SpecError
from gradcost.spec import HfModel
from gradcost.wire import Request

_LONGEST_CAUSE = 400


@contextmanager
def refused_by_name(request: Request) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        model = request.spec.model
        is_explained = isinstance(error, GradcostError) or is_out_of_memory(error)
        if (
            is_explained
            or is_own_bug(error)
            or not isinstance(model, HfModel)
            or not _place_of(error)
        ):
            raise
        name = (model.config or request.hub_config or {})["model_type"]
        if isinstance(error, ImportError):
            raise MissingExtraError(
                f"{name} needs a library that is not installed. {cause_of(error)}"
            ) from None
        raise SpecError(
            f"model: {name} does not run with this config and a random batch: {cause_of(error)}. "
            "Check the config's sizes. If they are right, the batch that gradcost made may not "
            "suit this model, so give it its own batch in a python factory."
        ) from None


def cause_of(error: BaseException) -> str:
    text = " ".join(str(error).split())[:_LONGEST_CAUSE].rstrip(".")
    place = _place_of(error)
    is_telling = place and not place.startswith(Path(__file__).name)
    return f"{type(error).__name__}: {text}{f', at {place}' if is_telling else ''}"


def _place_of(error: BaseException) -> str | None:
    """The last line that builds or runs the model, unless a technique's code ran after it."""
    for frame, line in reversed([*traceback.walk_tb(error.__traceback__)]):
        module = frame.f_globals.get("__name__", "")
        if module.startswith(("transformers.", __package__)):
            return f"{Path(frame.f_code.co_filename).name}:{line}"
        if module.startswith("gradcost.engine.techniques"):
            return None
    return None
