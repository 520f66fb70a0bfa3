"""The strategies `hbp` and `quantities`: curvature and per-sample gradients."""

from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, ValidationError, WrapValidator, model_serializer, model_validator

from gradcost.spec.names import RefusalError, brief, spelled
from gradcost.spec.section import Count, Number, Section
from gradcost.spec.techniques.base import Fields, Technique, needs_backward
from gradcost.spec.techniques.budget import StepBudget, budget_words
from gradcost.spec.techniques.precision import Precision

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


# All that pydantic reads as false.
_NO = ("false", "f", "no", "n", "off", "0", "0.0")


class Curvature(Section):
    """Which blocks Hessian backpropagation gives."""

    mode: Mode = "ggn"
    exact: bool = False
    average_input_jacobian: bool = True
    average_parameter_jacobian: bool = True
    sub_blocks: Count = 1
    # Whether exact blocks are taken where the recursion is not defined, or would not fit.
    fallback: Annotated[bool, Field(exclude_if=bool)] = True

    @classmethod
    def _respelled(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """A typed `exact: false` is a choice. A stored spec has it too, with all other defaults."""
        is_written_out = cls.model_fields.keys() - {"fallback"} <= fields.keys()
        if str(fields.get("exact")).lower() in _NO and not is_written_out:
            fields.setdefault("fallback", False)
        return fields

    @property
    def may_fall_back(self) -> bool:
        """The two flags are for the recursion, so setting one asks for it."""
        return self.fallback and self.average_input_jacobian and self.average_parameter_jacobian


def _alpha(given: object, validate: Callable[[object], object]) -> object:
    try:
        return validate(given.strip().lower() if isinstance(given, str) else given)
    except ValidationError:
        raise ValueError(
            f"should be auto or a number from 0 to 1, but is {brief(given)}."
        ) from None


class NewtonStep(Section):
    """Solve [alpha I + (1 - alpha) B] d = -g for each block, and add lr times d."""

    lr: Annotated[Number, Field(ge=0)] = 0.1
    alpha: Annotated[
        Annotated[Number, Field(ge=0, le=1)] | Literal["auto"], WrapValidator(_alpha)
    ] = 0.02
    cg_tolerance: Annotated[Number, Field(ge=0, lt=1)] = 1e-3
    cg_iterations: Annotated[Count, Field(le=100_000)] = 50


class _OnTheGraph(Technique):
    """It reads the values of the whole batch's autograd graph."""

    can_estimate = False

    def conflicts(self, spec: Fields) -> Iterator[RefusalError]:
        yield from needs_backward(spec, self.name, "strategy")
        if spec.accumulate > 1:
            yield RefusalError(
                f"is {spec.accumulate}, but the strategy {self.name} takes the batch as a whole. "
                "Remove it.",
                "accumulate",
            )
        if Precision.of(spec.precision).underflows:
            yield RefusalError(
                f"is {spec.precision}, in which the curvature of the strategy {self.name} "
                "underflows. Use fp32, bf16 or amp-bf16.",
                "precision",
            )


class Hbp(_OnTheGraph, NewtonStep, Curvature):
    """Hessian backpropagation after the backward pass, and a Newton step if `newton` is set."""

    name = "hbp"

    kind: Literal["hbp"] = "hbp"
    newton: bool = False

    @model_validator(mode="after")
    def _check_step(self) -> Self:
        for name, field in NewtonStep.model_fields.items():
            if not self.newton and getattr(self, name) != field.default:
                raise RefusalError("is for the Newton step. Set newton to true.", name)
        return self

    @model_serializer(mode="wrap")
    def _without_open_choices(self, dump: Callable[[Self], dict[str, Any]]):  # type: ignore[no-untyped-def]
        """`auto` chooses what was not given, so writing the defaults out would choose for it."""
        fields = dump(self)
        if self.alpha == "auto":
            for name in Curvature.model_fields.keys() - self.model_fields_set:
                fields.pop(name, None)
        return fields

    @property
    def words(self) -> list[str]:
        is_open = self.alpha == "auto" and "mode" not in self.model_fields_set
        words = [self.mode] * (not is_open) + [k for k in ("exact", "newton") if getattr(self, k)]
        words += ["auto"] * (self.alpha == "auto")
        words += [f"{self.sub_blocks} sub-blocks"] * (self.sub_blocks > 1)
        words += ["input unaveraged"] * (not self.average_input_jacobian)
        return words + ["parameter unaveraged"] * (not self.average_parameter_jacobian)

    def conflicts(self, spec: Fields) -> Iterator[RefusalError]:
        yield from super().conflicts(spec)
        if self.newton and spec.optimizer.kind != "none":
            yield RefusalError(
                f"is {spec.optimizer.kind}, but strategy.newton updates the parameters too. "
                "Remove one of the two.",
                "optimizer",
            )
        if self.newton and spec.clip_norm:
            yield RefusalError(
                f"is {spec.clip_norm:g}, but strategy.newton steps by the curvature, and never "
                "holds the whole gradient. Remove one of the two.",
                "clip_norm",
            )


class Quantities(_OnTheGraph):
    """Per-sample gradients, curvature diagonals and Kronecker factors."""

    name = "quantities"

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

    @property
    def words(self) -> list[str]:
        return ["+".join(self.names), *budget_words(self.step_budget)]

    def remedies(self, spec: Fields) -> list[str]:
        return ["a step_budget that fits"]
