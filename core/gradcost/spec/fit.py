"""What a fit asks: how to keep a spec's peak under a budget."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from gradcost.spec.document import check_document
from gradcost.spec.names import RefusalError
from gradcost.spec.root import Spec, parse_section
from gradcost.spec.section import Integer, Section, Size
from gradcost.spec.techniques.pipeline import Stages


class Question(Section):
    spec: Spec
    # On `peak_bytes`, which for a pipeline is its fullest stage's.
    budget: Size
    devices: Stages = 1
    max_batch: bool = False
    # How many of the best really run.
    runs: Annotated[Integer, Field(ge=0, le=32)] = 4

    @model_validator(mode="after")
    def _check_spec(self) -> Self:
        if self.spec.model.kind == "script":
            raise RefusalError(
                "is a script, whose step gradcost cannot change. Give a factory, of kind python.",
                "spec",
                "model",
            )
        if not self.spec.strategy.can_estimate:
            raise RefusalError(
                f"is {self.spec.strategy.kind}, and a fit is for an ordinary step. Remove it.",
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
