"""What a fit asks: how to keep a spec's peak under a budget, or its step on a card."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from gradcost.spec.document import check_document
from gradcost.spec.names import RefusalError
from gradcost.spec.root import Spec, parse_section
from gradcost.spec.section import Integer, Section, Size
from gradcost.spec.techniques.pipeline import Stages

RungName = Literal[
    "exact", "sliced", "compiled", "larger-batch", "mixed", "16-bit", "8-bit", "adafactor", "lora",
    "4-bit",
]  # fmt: skip


class Question(Section):
    spec: Spec
    # On `peak_bytes`, which for a pipeline is its fullest stage's. A card can do without.
    budget: Annotated[Size | None, Field(exclude_if=lambda budget: budget is None)] = None
    devices: Stages = 1
    max_batch: bool = False
    # How many of the best really run.
    runs: Annotated[Integer, Field(ge=0, le=32)] = 4
    # With a card: the only rung of the ladder that is searched.
    rung: Annotated[RungName | None, Field(exclude_if=lambda rung: rung is None)] = None

    @property
    def budget_bytes(self) -> int:
        """Or else the card's memory."""
        card = self.spec.card
        return self.budget or (card.memory_bytes if card else 0)

    @model_validator(mode="after")
    def _check_card(self) -> Self:
        card = self.spec.card
        if card is None and self.budget is None:
            raise RefusalError(
                "is missing. Give one, such as 24GB, or a card, such as gpu: rtx-4090.", "budget"
            )
        if card is None and self.rung:
            raise RefusalError("needs a card to fit on. Add one, as with --gpu rtx-4090.", "rung")
        if card and not card.has_bf16 and "bf16" in self.spec.precision:
            raise RefusalError(
                f"is {self.spec.precision}, but the card {card.name} has no bfloat16. "
                "Use amp-fp16, or remove it.",
                "spec",
                "precision",
            )
        return self

    @model_validator(mode="after")
    def _check_spec(self) -> Self:
        if self.spec.model.kind == "script":
            raise RefusalError(
                "is a script, whose step gradcost cannot change. Give a function that builds the "
                "model, as in model: {kind: python, factory: model.py:build}.",
                "spec",
                "model",
            )
        if not self.spec.strategy.can_estimate:
            raise RefusalError(
                f"is {self.spec.strategy.kind}, but fit searches only ordinary training steps. "
                "Remove it.",
                "spec",
                "strategy",
            )
        if self.max_batch and self.spec.batch_size is None:
            raise RefusalError(
                "is missing, so the batch cannot be changed. Have the factory take a batch_size, "
                "and give one.",
                "spec",
                "batch_size",
            )
        return self


def parse_question(document: object) -> Question:
    check_document(document)
    return parse_section(Question, document)
