"""`compile`: run the model through `torch.compile`, as a whole or block by block."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import BeforeValidator, StrictBool

from gradcost.spec.names import RefusalError, brief
from gradcost.spec.techniques.base import Changes, Fields, Search, Snippet, Technique

_ONE_DERIVATIVE = "needs the autograd graph of each op, which compiled code does not have"
_STRATEGIES = {
    "hbp": _ONE_DERIVATIVE,
    "quantities": _ONE_DERIVATIVE,
    "pipeline": "runs the model's ops one by one, in stages",
}
_POLICIES = (None, "blocks", "memory")
# `fit` leaves a smaller step alone, because estimating compiled code takes seconds.
_LEAST_STEP_BYTES = 64 * 10**6
# Fusing ops seldom leaves less than this share of what a step allocates beyond its gradients.
_LEAST_SHARE_LEFT = 0.5


def _setting(given: object) -> object:
    if isinstance(given, bool) or given == "blocks":
        return given
    raise ValueError(f"should be true, false or blocks, but is {brief(given)}.")


CompileSetting = Annotated[StrictBool | Literal["blocks"], BeforeValidator(_setting)]


class Compile(Technique):
    name = "compile"

    blocks: bool

    @classmethod
    def of(cls, value: bool | str) -> Technique | None:
        return cls.model_construct(blocks=value == "blocks") if value else None

    @property
    def words(self) -> list[str]:
        return ["compiled by blocks" if self.blocks else "compiled"]

    def conflicts(self, spec: Fields) -> Iterator[RefusalError]:
        given, strategy = "blocks" if self.blocks else "true", spec.strategy
        if reason := _STRATEGIES.get(strategy.kind):
            yield RefusalError(
                f"is {given}, but the strategy {strategy.kind} {reason}. Remove one of the two.",
                "compile",
            )
        if strategy.kind == "checkpoint" and (reason := policy_conflict(strategy.policy)):
            yield RefusalError(f"is {given}, but {reason}", "compile")

    def is_split_in(self, spec: Fields) -> bool:
        """Whether it was asked for as a whole, and the blocks' weights are sharded."""
        parallel = getattr(spec, "data_parallel", None)
        return bool(parallel and parallel.shards_weights and not self.blocks)

    def changed_numerics(self, own: Fields) -> str | None:
        change = "Compiled code rounds differently, and draws different dropout masks."
        return None if own.compile else change

    def write(self, code: Snippet) -> None:
        # A checkpoint plan is made for the compiled model.
        plans = [index for index, line in enumerate(code.setup) if line.startswith("plan = ")]
        blocks = ", blocks=True" * (self.blocks or self.is_split_in(code.spec))
        line = f"gradcost.compile_model(model{blocks})"
        code.setup.insert(min(plans, default=len(code.setup)), line)

    @classmethod
    def candidates(cls, search: Search, starts: list[Changes]) -> list[Changes]:
        """One estimate, where compiling may be enough by itself. Equal blocks share its cost."""
        plain = search.predict(starts[0], keep=False) if starts else None
        if plain is not None and plain.peak_bytes is not None and not search.spec.compile:
            own_bytes = plain.peak_bytes - search.fixed_bytes
            room_bytes = search.budget_bytes - search.fixed_bytes
            if own_bytes >= _LEAST_STEP_BYTES and _LEAST_SHARE_LEFT <= room_bytes / own_bytes < 1:
                search.predict(starts[0] | {"compile": "blocks"})
        return starts


def policy_conflict(policy: str | None) -> str | None:
    if policy in _POLICIES:
        return None
    return (
        f"the checkpoint policy {policy} chooses among single ops, which compiled code fuses. "
        "Give a step_budget, or the policy blocks."
    )
