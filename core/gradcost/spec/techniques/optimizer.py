"""`optimizer`: what updates the parameters, with which implementation, and when."""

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
from gradcost.spec.techniques.lora import weights_matter
from gradcost.spec.techniques.precision import Precision

OptimizerName = Literal[
    "none", "sgd", "adam", "adamw", "adamw-8bit", "adafactor", "muon", "rmsprop"
]
Implementation = Literal["loop", "foreach", "fused"]

_FLAGS = {"fused": {"fused": True}, "loop": {"foreach": False}, "foreach": {"foreach": True}}


class _Kind(NamedTuple):
    # As it is imported.
    path: str
    # Roughly what it keeps for each weight, in copies of that weight and without momentum.
    states: int
    implementations: tuple[str, ...] = (*_FLAGS,)
    default_on_cuda: str = "foreach"


_KINDS = {
    "sgd": _Kind("torch.optim.SGD", 0),
    "adam": _Kind("torch.optim.Adam", 2),
    "adamw": _Kind("torch.optim.AdamW", 2),
    "adamw-8bit": _Kind("bitsandbytes.optim.AdamW8bit", 1, ()),
    "adafactor": _Kind("torch.optim.Adafactor", 0, ("loop", "foreach"), "loop"),
    # The path and the implementation are for the parameters that Muon does not take.
    "muon": _Kind("torch.optim.AdamW", 1),
    "rmsprop": _Kind("torch.optim.RMSprop", 1, ("loop", "foreach")),
}
_WITH_MOMENTUM = ("sgd", "rmsprop")
# What `fit` offers in place of an optimizer with two states.
_LIGHTER = ("adamw-8bit", "adafactor")

_MUON_TAKES = [
    "# Muon takes the hidden layers' matrices, and AdamW the rest.",
    'head = getattr(model, "get_output_embeddings", lambda: None)()',
    "kinds = torch.nn.Embedding, torch.nn.EmbeddingBag",
    "tables = {m.weight for m in model.modules() if isinstance(m, kinds) or m is head}",
    "matrices = {p for p in trained if p.ndim == 2} - tables",
]


class Optimizer(Technique):
    name = "optimizer"

    kind: OptimizerName
    lr: Annotated[Number, Field(ge=0)] = 1e-3
    momentum: Annotated[Number, Field(ge=0)] = 0.0
    implementation: Implementation | None = None
    # Left out where it is not set, so that an older service takes the spec.
    in_backward: Annotated[bool, Field(exclude_if=lambda early: not early)] = False

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        if self.momentum and self.kind not in _WITH_MOMENTUM:
            raise RefusalError(
                f"is for {' and '.join(_WITH_MOMENTUM)}, not for {self.kind}. Remove it.",
                "momentum",
            )
        if self.kind == "none":
            if self.in_backward:
                raise RefusalError("needs an optimizer, but kind is none. Name one.", "in_backward")
        elif self.implementation not in (None, *(known := _KINDS[self.kind].implementations)):
            way_out = f"Use {' or '.join(known)}." if known else "It has only one. Remove it."
            raise RefusalError(
                f"is {self.implementation}, which {self.kind} lacks. {way_out}", "implementation"
            )
        return self

    @classmethod
    def of(cls, value: Any) -> Technique | None:
        return None if dict(value)["kind"] == "none" else super().of(value)

    @property
    def path(self) -> str:
        return _KINDS[self.kind].path

    @property
    def states(self) -> int:
        return 0 if self.kind == "none" else _KINDS[self.kind].states + bool(self.momentum)

    @property
    def has_fused(self) -> bool:
        return self.kind != "none" and "fused" in _KINDS[self.kind].implementations

    @property
    def extras(self) -> list[str]:
        return ["quantize"] * (self.kind == "adamw-8bit")

    @property
    def words(self) -> list[str]:
        return ["updated in backward"] * self.in_backward

    def implementation_on(self, device_kind: str) -> str | None:
        """The spec's choice, or torch's default there. They differ in their temporaries."""
        if self.kind == "none" or not (kind := _KINDS[self.kind]).implementations:
            return None
        return self.implementation or (kind.default_on_cuda if device_kind == "cuda" else "loop")

    def keywords(self, implementation: str | None) -> dict[str, object]:
        momentum = {"momentum": self.momentum} if self.momentum else {}
        return {"lr": self.lr, **momentum, **_FLAGS.get(implementation or "", {})}

    def conflicts(self, spec: Fields) -> Iterator[RefusalError]:
        yield from needs_backward(spec, self.kind, "optimizer")
        if self.kind == "adamw-8bit" and spec.precision == "fp64":
            yield RefusalError(
                "is fp64, but the optimizer adamw-8bit takes at most 32 bits. Use fp32 or bf16.",
                "precision",
            )
        for obstacle in _needing_whole_gradients(spec) if self.in_backward else ():
            yield RefusalError(
                f"is true, which updates each weight at once, but {obstacle}. "
                "Remove one of the two.",
                "optimizer",
                "in_backward",
            )

    def changed_numerics(self, own: Fields) -> str | None:
        is_own = self.kind == own.optimizer.kind
        return None if is_own else f"The optimizer {self.kind} makes different updates."

    def write(self, code: Snippet) -> None:
        if self.extras:
            code.imports.append(self.path.partition(".")[0])
        options = ", ".join(f"{k}={v}" for k, v in self.keywords(self.implementation).items())
        if self.in_backward or self.kind == "muon":
            self._write_several(code, options)
        else:
            made = code.optimizer.format(self.path, f"{code.owner}.parameters()", options)
            code.setup.append(f"optimizer = {made}")
            code.clear = "optimizer.zero_grad()"
            code.update += _stepping(code)
        code.update += ["scaler.update()"] * code.is_scaled

    def _write_several(self, code: Snippet, options: str) -> None:
        code.setup.append(f"trained = [p for p in {code.owner}.parameters() if p.requires_grad]")
        code.setup += _MUON_TAKES * (self.kind == "muon")
        makers = {"not in": f"{self.path}({{}}, {options})"}
        makers |= {"in": f"torch.optim.Muon({{}}, lr={self.lr})"}
        if self.in_backward:
            muon = f"{makers['in']} if p in matrices else " * (self.kind == "muon")
            made = (muon + makers["not in"]).replace("{}", "[p]")
            code.setup += [
                f"optimizers = {{p: {made} for p in trained}}",
                "def update(p):",
                "    optimizers[p].step()",
                "    p.grad = None",
                "for p in trained:",
                "    p.register_post_accumulate_grad_hook(update)",
            ]
            return
        code.setup.append("optimizers = []")
        for test, maker in makers.items():
            code.setup.append(f"if own := [p for p in trained if p {test} matrices]:")
            code.setup.append(f"    optimizers.append({maker.format('own')})")
        each = "for optimizer in optimizers:"
        if code.owner != "model":
            code.clear = "torch.nn.ParameterList(trained).zero_grad()"
        # Clipping has unscaled one `optimizer`.
        code.update = [
            part
            for line in code.update
            for part in ([each, f"    {line}"] if "(optimizer)" in line else [line])
        ]
        code.update += [each, *(f"    {line}" for line in _stepping(code))]

    @classmethod
    def candidates(cls, search: Search, starts: list[Changes]) -> list[Changes]:
        """The implementation with the lowest peak is kept for all that follows."""
        own = search.spec.optimizer
        known = () if own.kind == "none" else _KINDS[own.kind].implementations
        options = [{"optimizer": own.model_dump() | {"implementation": how}} for how in known]

        def rank(option: Changes) -> tuple[float, float]:
            tried = search.predict(option)
            return (tried.peak_bytes, tried.cost) if tried and tried.peak_bytes else (inf, inf)

        return [start | min(options, key=rank, default={}) for start in starts]


class LighterOptimizer(Technique):
    """Only for `fit`: optimizers that keep less, as alternatives of one estimate each."""

    @classmethod
    def candidates(cls, search: Search, starts: list[Changes]) -> list[Changes]:
        own = search.spec.optimizer
        if own.states > 1 and not search.spec.lora and weights_matter(search):
            kept = {"lr": own.lr, "in_backward": own.in_backward}
            for kind in _LIGHTER:
                search.predict(starts[0] | {"optimizer": kept | {"kind": kind}})
        return starts


class InBackward(Technique):
    """Only for `fit`: it keeps the numerics, and is handed on if it is not enough by itself."""

    @classmethod
    def candidates(cls, search: Search, starts: list[Changes]) -> list[Changes]:
        own = search.spec.optimizer
        if own.kind == "none" or own.in_backward or not weights_matter(search):
            return starts
        early = [
            start | {"optimizer": start.get("optimizer", own.model_dump()) | {"in_backward": True}}
            for start in starts
            if search.is_exact(start)
        ]
        return [*starts, *(start for start in early if search.fits(start) is False)]


def _stepping(code: Snippet) -> list[str]:
    return ["scaler.step(optimizer)" if code.is_scaled else "optimizer.step()"]


def _needing_whole_gradients(spec: Fields) -> Iterator[str]:
    if spec.accumulate > 1:
        yield f"accumulate has to add up the gradients of {spec.accumulate} slices"
    if spec.clip_norm:
        yield "clip_norm needs the norm of all gradients first"
    if Precision.of(spec.precision).scales_loss(spec):
        yield f"the precision {spec.precision} has to see all gradients first"
    if spec.strategy.kind not in ("plain", "checkpoint"):
        yield f"the strategy {spec.strategy.kind} needs the weights unchanged for further passes"
    elif spec.lora and spec.lora.dora and getattr(spec.strategy, "policy", "blocks") != "blocks":
        yield "a checkpoint plan needs the old weights to recompute the norms of lora.dora"
