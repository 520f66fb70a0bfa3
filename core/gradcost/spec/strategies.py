"""The ways to run a step."""

import re
from fractions import Fraction
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, model_validator

from gradcost.spec.names import RefusalError, brief, spelled
from gradcost.spec.section import Count, Number, Section, by_kind
from gradcost.units import parse_size

Policy = Literal["memory", "speed", "tarjan", "collection"]
Mode = Literal["ggn", "hessian", "clip", "abs"]
Quantity = Literal[
    "grad",
    "batch_grad",
    "batch_l2",
    "sum_grad_squared",
    "variance",
    "diag_ggn",
    "diag_ggn_mc",
    "batch_diag_ggn",
    "diag_hessian",
    "batch_diag_hessian",
    "sqrt_ggn",
    "kfac",
    "kflr",
    "kfra",
]

_SHARE = re.compile(r"(\d{1,6}(\.\d{0,12})?|\.\d{1,12})\s*%")


def _budget(given: object) -> int | str:
    """Bytes, or a share as it is stored: `50%`."""
    if isinstance(given, str | int | float) and not isinstance(given, bool):
        if (share := _SHARE.fullmatch(str(given).strip())) and Fraction(share[1]):
            return f"{share[1]}%"
        is_fraction = isinstance(given, float) and 0 < given <= 1
        if not (is_fraction or "%" in str(given)) and 0 < (size := parse_size(given)) <= 2**62:
            return size
    raise ValueError(
        "should be a size such as 2GiB, or a share of the plain step such as 50%, "
        f"above zero, but is {brief(given)}."
    )


StepBudget = Annotated[int | str, BeforeValidator(_budget)]


def budget_bytes(budget: int | str, plain_peak_bytes: int) -> int:
    return (
        budget if isinstance(budget, int) else int(Fraction(budget[:-1]) * plain_peak_bytes / 100)
    )


class Plain(Section):
    """Ordinary autograd."""

    kind: Literal["plain"] = "plain"


class Checkpoint(Section):
    """Drop values in forward and recompute them in backward, by a policy or to a budget."""

    kind: Literal["checkpoint"] = "checkpoint"
    policy: Policy | None = None
    keep: Annotated[list[str], Field(min_length=1)] | None = None
    step_budget: StepBudget | None = None

    @classmethod
    def _respelled(cls, fields: dict[str, Any]) -> dict[str, Any]:
        keep = fields.get("keep")
        keep = [keep] if isinstance(keep, str | int) else keep
        if isinstance(keep, list | tuple):
            for place, name in enumerate(keep):
                if isinstance(name, float):
                    raise RefusalError(f"was read as the number {name}. Quote it.", "keep", place)
            # The children of a Sequential have numbers for names.
            fields["keep"] = [str(name) if type(name) is int else name for name in keep]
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
            raise RefusalError(f"is for the policy collection, not {self.policy}.", "keep")
        return self


class Curvature(Section):
    """Which blocks Hessian backpropagation gives."""

    mode: Mode = "ggn"
    exact: bool = False
    average_input_jacobian: bool = True
    average_parameter_jacobian: bool = True
    sub_blocks: Count = 1


class NewtonStep(Section):
    """Solve [alpha I + (1 - alpha) B] d = -g for each block, and add lr times d."""

    lr: Annotated[Number, Field(ge=0)] = 0.1
    alpha: Annotated[Number, Field(ge=0, le=1)] = 0.02
    cg_tolerance: Annotated[Number, Field(ge=0, lt=1)] = 1e-3
    cg_iterations: Annotated[Count, Field(le=100_000)] = 50


class Hbp(NewtonStep, Curvature):
    """Hessian backpropagation after the backward pass, and a Newton step if `newton` is set."""

    kind: Literal["hbp"] = "hbp"
    newton: bool = False

    @model_validator(mode="after")
    def _check_step(self) -> Self:
        for name, field in NewtonStep.model_fields.items():
            if not self.newton and getattr(self, name) != field.default:
                raise RefusalError("is for the Newton step. Set newton to true.", name)
        return self


class Quantities(Section):
    """Per-sample gradients, curvature diagonals and Kronecker factors."""

    kind: Literal["quantities"] = "quantities"
    names: Annotated[list[Quantity], Field(min_length=1)]
    mc_samples: Annotated[Count, Field(le=1_000_000)] = 1
    step_budget: StepBudget | None = None

    @classmethod
    def _respelled(cls, fields: dict[str, Any]) -> dict[str, Any]:
        names = fields.get("names")
        names = [names] if isinstance(names, str) else names
        if isinstance(names, list | tuple | set | frozenset):
            valid = get_args(Quantity)
            known = (spelled(name, valid, "quantity", "names", i) for i, name in enumerate(names))
            fields["names"] = list(dict.fromkeys(known))
        return fields


Strategy = Annotated[
    Plain | Checkpoint | Hbp | Quantities,
    Field(discriminator="kind"),
    BeforeValidator(by_kind(Plain, Checkpoint, Hbp, Quantities)),
]
