"""`clip_norm`: scale the gradients down to a norm before the update."""

from collections.abc import Iterator

from gradcost.spec.names import RefusalError
from gradcost.spec.techniques.base import Fields, Snippet, Technique, needs_backward


class ClipNorm(Technique):
    name = "clip_norm"

    max_norm: float

    @classmethod
    def of(cls, value: float) -> Technique:
        return cls.model_construct(max_norm=value)

    @property
    def words(self) -> list[str]:
        return [f"clipped to {self.max_norm:g}"]

    def conflicts(self, spec: Fields) -> Iterator[RefusalError]:
        return needs_backward(spec, f"{self.max_norm:g}", "clip_norm")

    def write(self, code: Snippet) -> None:
        code.update += ["scaler.unscale_(optimizer)"] * code.is_scaled
        code.update.append(code.clip.format(self.max_norm))
