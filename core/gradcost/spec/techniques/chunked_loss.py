"""`chunked_loss`: take the cross-entropy a few tokens at a time, without the whole logits."""

from collections.abc import Iterator
from functools import partial
from math import ceil

from gradcost.spec.names import RefusalError
from gradcost.spec.techniques.base import (
    Changes,
    Fields,
    Search,
    Snippet,
    Technique,
    Tried,
    Way,
    needs_backward,
)
from gradcost.spec.techniques.checkpoint import Checkpoint, Plain

# Every chunk reads the whole weight and its gradient, so a wider model needs more rows to be fast.
FEWEST_ROWS, _MOST_ROWS, _WIDTH_A_ROW = 128, 512, 8
_FEWEST_CHUNKS = 4

CHUNKED: Changes = {"chunked_loss": True}
# Of the step's peak or its room. A smaller saving is not worth a change to the user's code.
_LEAST_SAVING = 0.05
_NEED_LOGITS = {
    "pipeline": "its stages run exported graphs, which always compute the whole logits",
    "hbp": "it needs the logits, for the Hessian of the loss",
    "quantities": "it needs the logits, for each sample's gradient",
}


class ChunkedLoss(Technique):
    name = "chunked_loss"

    @classmethod
    def of(cls, value: bool) -> Technique | None:
        return cls() if value else None

    @property
    def words(self) -> list[str]:
        return ["with a chunked loss"]

    def conflicts(self, spec: Fields) -> Iterator[RefusalError]:
        yield from needs_backward(spec, "true", "chunked_loss")
        if reason := _NEED_LOGITS.get(spec.strategy.kind):
            yield RefusalError(
                f"is true, but the strategy is {spec.strategy.kind}, and {reason}. "
                "Remove one of the two.",
                "chunked_loss",
            )

    def write(self, code: Snippet) -> None:
        code.setup.append("chunked = gradcost.chunked_loss(model)")
        code.around.append("chunked")
        code.example = f"chunked({code.example})"

    @classmethod
    def candidates(cls, search: Search, starts: list[Changes]) -> list[Changes]:
        """It repeats no work, so where it saves enough it is kept for all that follows."""
        # The last has the smallest weights, behind which the logits may have been hidden.
        if not (_saves(search, starts[0]) or _saves(search, starts[-1])):
            return starts
        chunked = [start | CHUNKED if _saves(search, start) else start for start in starts]
        for start in chunked:
            search.predict(start)
        return chunked

    @classmethod
    def ways_to_grow(cls, search: Search) -> Iterator[Way]:
        def chunked(way: Way, start: Changes, is_final: bool) -> Tried | None:
            return way(start | CHUNKED, is_final)

        if _saves(search, {}):
            for way in (*Plain.ways_to_grow(search), *Checkpoint.ways_to_grow(search)):
                yield partial(chunked, way)


def usual_chunk_rows(rows: int, width: int) -> int:
    return min(max(width // _WIDTH_A_ROW, FEWEST_ROWS), _MOST_ROWS, ceil(rows / _FEWEST_CHUNKS))


def _saves(search: Search, start: Changes) -> bool:
    whole, chunked = (search.predict(changes, keep=False) for changes in (start, start | CHUNKED))
    if not (whole and whole.peak_bytes and chunked and chunked.peak_bytes):
        return False
    step_bytes = min(whole.peak_bytes, search.budget_bytes) - whole.resident_bytes
    return whole.peak_bytes - chunked.peak_bytes > max(0, _LEAST_SAVING * step_bytes)
