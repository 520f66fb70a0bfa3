"""`optimizer`: which of torch's updates the parameters, and with which implementation."""

from collections.abc import Iterator
from math import inf
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from gradcost.spec.names import RefusalError
from gradcost.spec.section import Number
from gradcost.spec.techniques.base import (
    Changes,
    Fields,
    Search,
    Snippet,
    Technique,
    needs_backward,
)

OptimizerName = Literal["none", "sgd", "adam", "adamw"]
Implementation = Literal["loop", "foreach", "fused"]


class _Kind(NamedTuple):
    # In `torch.optim`.
    class_name: str
    # The tensors that it keeps for each weight, without momentum.
    states: int


_KINDS = {"sgd": _Kind("SGD", 0), "adam": _Kind("Adam", 2), "adamw": _Kind("AdamW", 2)}
_FLAGS = {"fused": {"fused": True}, "loop": {"foreach": False}, "foreach": {"foreach": True}}


class Optimizer(Technique):
    name = "optimizer"

    kind: OptimizerName
    lr: Annotated[Number, Field(ge=0)] = 1e-3
    momentum: Annotated[Number, Field(ge=0)] = 0.0
    implementation: Implementation | None = None

    @model_validator(mode="after")
    def _check_momentum(self) -> Self:
        if self.momentum and self.kind != "sgd":
            raise RefusalError(f"is for sgd, not for {self.kind}. Remove it.", "momentum")
        return self

    @classmethod
    def of(cls, value: Any) -> Technique | None:
        return None if dict(value)["kind"] == "none" else super().of(value)

    @property
    def class_name(self) -> str:
        return _KINDS[self.kind].class_name

    @property
    def states(self) -> int:
        return 0 if self.kind == "none" else _KINDS[self.kind].states + bool(self.momentum)

    def implementation_on(self, device_kind: str) -> str | None:
        """The spec's choice, or torch's default there. They differ in their temporaries."""
        default = "foreach" if device_kind == "cuda" else "loop"
        return None if self.kind == "none" else self.implementation or default

    def keywords(self, implementation: str | None) -> dict[str, object]:
        momentum = {"momentum": self.momentum} if self.momentum else {}
        return {"lr": self.lr, **momentum, **_FLAGS.get(implementation or "", {})}

    def conflicts(self, spec: Fields) -> Iterator[RefusalError]:
        return needs_backward(spec, self.kind, "optimizer")

    def write(self, code: Snippet) -> None:
        options = ", ".join(f"{k}={v}" for k, v in self.keywords(self.implementation).items())
        made = f"torch.optim.{self.class_name}({code.owner}.parameters(), {options})"
        code.setup.append(f"optimizer = {made}")
        code.clear = "optimizer.zero_grad()"
        scaled = ["scaler.step(optimizer)", "scaler.update()"]
        code.update += scaled if code.is_scaled else ["optimizer.step()"]

    @classmethod
    def candidates(cls, search: Search, starts: list[Changes]) -> list[Changes]:
        """The implementation with the lowest peak is kept for all that follows."""
        own = search.spec.optimizer
        options = [{"optimizer": own.model_dump() | {"implementation": how}} for how in _FLAGS]

        def rank(option: Changes) -> tuple[float, float]:
            tried = search.predict(option)
            return (tried.peak_bytes, tried.cost) if tried and tried.peak_bytes else (inf, inf)

        return starts if own.kind == "none" else [s | min(options, key=rank) for s in starts]
