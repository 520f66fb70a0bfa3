"""The ways to run a step."""

from typing import Annotated, Literal

from pydantic import BeforeValidator

from gradcost.spec.section import Section, by_kind


class Plain(Section):
    """Ordinary autograd."""

    kind: Literal["plain"] = "plain"


Strategy = Annotated[Plain, BeforeValidator(by_kind(Plain))]
