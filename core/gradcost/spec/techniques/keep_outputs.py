"""`keep_outputs`: hold the model's output as `out = model(x)` in a loop does."""

from gradcost.spec.techniques.base import Technique


class KeepOutputs(Technique):
    name = "keep_outputs"

    @classmethod
    def of(cls, value: bool) -> Technique | None:
        return cls() if value else None

    @property
    def words(self) -> list[str]:
        return ["keeping outputs"]
