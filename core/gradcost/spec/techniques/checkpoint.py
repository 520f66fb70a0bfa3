"""The strategies `plain` and `checkpoint`: keep all that backward needs, or recompute some."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from gradcost.spec.names import RefusalError, module_names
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
from gradcost.spec.techniques.budget import StepBudget, budget_words

Policy = Literal["memory", "speed", "tarjan", "collection", "blocks"]

BLOCKS: Changes = {"strategy": {"kind": "checkpoint", "policy": "blocks"}}


class Plain(Technique):
    """Ordinary autograd."""

    name = "plain"

    kind: Literal["plain"] = "plain"

    def remedies(self, spec: Fields) -> list[str]:
        return ["checkpoint to a step_budget that fits"] * spec.backward

    @classmethod
    def ways_to_grow(cls, search: Search) -> Iterator[Way]:
        yield search.predict


class Checkpoint(Technique):
    """Drop values in forward and recompute them in backward, by a policy or to a budget."""

    name = "checkpoint"

    kind: Literal["checkpoint"] = "checkpoint"
    policy: Policy | None = None
    keep: Annotated[list[str], Field(min_length=1)] | None = None
    step_budget: StepBudget | None = None

    @classmethod
    def _respelled(cls, fields: dict[str, Any]) -> dict[str, Any]:
        keep = fields.get("keep")
        keep = [keep] if isinstance(keep, str | int) else keep
        if isinstance(keep, list | tuple):
            fields["keep"] = module_names(keep, "keep")
        return fields

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.step_budget is not None:
            for field in ("policy", "keep"):
                if getattr(self, field) is not None:
                    raise RefusalError("is given, and so is step_budget. Keep one.", field)
            return self
        # Through `__dict__`, because the instance is already frozen.
        self.__dict__["policy"] = self.policy or ("collection" if self.keep else "memory")
        if self.policy == "collection" and not self.keep:
            raise RefusalError("is missing. Name the modules whose outputs are kept.", "keep")
        if self.policy != "collection" and self.keep:
            raise RefusalError(
                f"is for the policy collection, not {self.policy}. Remove one of the two.", "keep"
            )
        return self

    @property
    def words(self) -> list[str]:
        return [*budget_words(self.step_budget or self.policy), *(self.keep or ())]

    def conflicts(self, spec: Fields) -> Iterator[RefusalError]:
        return needs_backward(spec, self.kind, "strategy")

    def remedies(self, spec: Fields) -> list[str]:
        return Plain().remedies(spec)

    def write(self, code: Snippet) -> None:
        options = f'policy="{self.policy}"' + f", keep={self.keep}" * bool(self.keep)
        if self.step_budget is not None:
            is_share = isinstance(self.step_budget, str)
            options = (
                f"step_budget={repr(self.step_budget) if is_share else f'{self.step_budget:_}'}"
            )
        options += f", accumulate={code.spec.accumulate}" * bool(code.loop)
        options += ", optimizer_in_backward=True" * code.spec.optimizer.in_backward
        code.setup.append(f"plan = gradcost.plan_checkpoints(model, {code.example}, {options})")
        code.around.insert(0, "plan")

    @classmethod
    def candidates(cls, search: Search, starts: list[Changes]) -> list[Changes]:
        for start in starts if search.spec.backward else ():
            _within_budget(search, start)
        return starts

    @classmethod
    def ways_to_grow(cls, search: Search) -> Iterator[Way]:
        def way(start: Changes, is_final: bool) -> Tried | None:
            if is_final:
                return _within_budget(search, start)
            return search.predict(start | {"strategy": {"kind": cls.name, "step_budget": 1}}, False)

        yield from [way] * search.spec.backward


def _within_budget(search: Search, start: Changes) -> Tried | None:
    """To the part of the budget that the step has, or else as low as it goes."""
    plain = search.predict(start, keep=False)
    if plain is None or plain.peak_bytes is None:
        return None
    room = max(1, search.budget_bytes - plain.resident_bytes)
    return search.predict(start | {"strategy": {"kind": "checkpoint", "step_budget": room}})
