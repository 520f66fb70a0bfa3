"""`precision`: cast the model and its batch, or run the forward pass under autocast."""

from typing import Literal, NamedTuple

from gradcost.spec.techniques.base import Changes, Fields, Search, Snippet, Technique

PrecisionName = Literal["fp32", "fp64", "bf16", "fp16", "amp-bf16", "amp-fp16"]


class _Kind(NamedTuple):
    # The names of torch's dtypes.
    cast: str | None
    autocast: str | None
    # What `fit` offers instead.
    lower: tuple[PrecisionName, ...] = ()


_KINDS: dict[PrecisionName, _Kind] = {
    "fp64": _Kind("float64", None, ("fp32", "bf16")),
    "fp32": _Kind(None, None, ("amp-bf16", "bf16")),
    "bf16": _Kind("bfloat16", None),
    "fp16": _Kind("float16", None),
    "amp-bf16": _Kind(None, "bfloat16", ("bf16",)),
    "amp-fp16": _Kind(None, "float16", ("bf16",)),
}


class Precision(Technique):
    name = "precision"

    kind: PrecisionName

    @classmethod
    def of(cls, value: PrecisionName) -> "Precision":
        return cls.model_construct(kind=value)

    @property
    def cast(self) -> str | None:
        return _KINDS[self.kind].cast

    @property
    def autocast(self) -> str | None:
        return _KINDS[self.kind].autocast

    @property
    def underflows(self) -> bool:
        return "float16" in (self.cast, self.autocast)

    def scales_loss(self, spec: Fields) -> bool:
        return self.autocast == "float16" and spec.optimizer.kind != "none"

    def changed_numerics(self, own: Fields) -> str | None:
        return None if self.kind == own.precision else "A lower precision adds rounding error."

    def write(self, code: Snippet) -> None:
        code.setup += [f"model.to(torch.{self.cast})"] * bool(self.cast)
        if self.autocast:
            code.around.append(
                autocast := f'torch.autocast("{code.device}", torch.{self.autocast})'
            )
            code.example = f"{autocast}({code.example})"
        if self.scales_loss(code.spec):
            code.setup.append(f'scaler = torch.GradScaler("{code.device}")')
            code.is_scaled, code.backward = True, ["scaler.scale(loss).backward()"]

    @classmethod
    def candidates(cls, search: Search, starts: list[Changes]) -> list[Changes]:
        lower = _KINDS[search.spec.precision].lower
        return starts + [start | {"precision": kind} for kind in lower for start in starts]
