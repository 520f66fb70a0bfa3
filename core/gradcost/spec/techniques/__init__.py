"""The techniques that a spec combines, in the one order in which they are applied."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from gradcost.spec.section import by_kind
from gradcost.spec.techniques.accumulation import Accumulation
from gradcost.spec.techniques.base import Technique
from gradcost.spec.techniques.checkpoint import Checkpoint, Plain
from gradcost.spec.techniques.chunked_loss import ChunkedLoss
from gradcost.spec.techniques.clip_norm import ClipNorm
from gradcost.spec.techniques.compile import Compile
from gradcost.spec.techniques.curvature import Hbp, Quantities
from gradcost.spec.techniques.data_parallel import DataParallel
from gradcost.spec.techniques.keep_outputs import KeepOutputs
from gradcost.spec.techniques.lora import Lora
from gradcost.spec.techniques.optimizer import InBackward, LighterOptimizer, Optimizer
from gradcost.spec.techniques.pipeline import Pipeline
from gradcost.spec.techniques.precision import Precision
from gradcost.spec.techniques.quantize import Quantize

_STRATEGIES = (Plain, Checkpoint, Hbp, Quantities, Pipeline)
Strategy = Annotated[
    Plain | Checkpoint | Hbp | Quantities | Pipeline,
    Field(discriminator="kind"),
    BeforeValidator(by_kind(*_STRATEGIES)),
]

# By the spec's field. A field that has several holds the one that its `kind` names.
ORDER: dict[str, tuple[type[Technique], ...]] = {
    "precision": (Precision,),
    "quantize": (Quantize,),
    "lora": (Lora,),
    "chunked_loss": (ChunkedLoss,),
    "keep_outputs": (KeepOutputs,),
    "accumulate": (Accumulation,),
    "strategy": _STRATEGIES,
    "compile": (Compile,),
    "data_parallel": (DataParallel,),
    "clip_norm": (ClipNorm,),
    "optimizer": (Optimizer,),
}
# `fit` begins with what costs nothing, and each goes on from what those before it leave open.
SEARCH_ORDER = (
    Optimizer,
    Plain,
    Pipeline,
    Precision,
    LighterOptimizer,
    Lora,
    Quantize,
    ChunkedLoss,
    Compile,
    DataParallel,
    Accumulation,
    InBackward,
    Checkpoint,
)


def techniques_of(fields: Mapping[str, Any]) -> dict[str, Technique]:
    """By field, of a spec or of one as it is stored. A newer service's may have unknown kinds."""
    found = {}
    for field, kinds in ORDER.items():
        if (value := fields.get(field)) is not None:
            name = dict(value)["kind"] if kinds[1:] else kinds[0].name
            kind = next((kind for kind in kinds if kind.name == name), kinds[0])
            found[field] = kind.of(value)
    return {field: technique for field, technique in found.items() if technique is not None}


def devices_of(fields: Mapping[str, Any]) -> int:
    return max(1, *(technique.ranks for technique in techniques_of(fields).values()))


def extras_of(fields: Mapping[str, Any]) -> list[str]:
    return sorted({extra for own in techniques_of(fields).values() for extra in own.extras})


def can_estimate(fields: Mapping[str, Any]) -> bool:
    return all(technique.can_estimate for technique in techniques_of(fields).values())


def strategy_title(fields: Mapping[str, Any]) -> str:
    """Such as `checkpoint 50% in 4 slices`, `plain, LoRA 16` or `pipeline 2×8 1f1b`."""
    techniques = techniques_of(fields)
    words = [dict(fields["strategy"])["kind"], *["forward"] * (not fields["backward"])]
    words += techniques.pop("strategy").words
    others = ", ".join(" ".join(other.words) for other in techniques.values() if other.words)
    joint = " " if others.startswith(("in ", "with ")) else ", "
    return joint.join(filter(None, [" ".join(words), others]))
