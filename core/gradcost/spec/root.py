"""The spec as a whole: its top-level fields, their defaults and the rules between them."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, model_validator

from gradcost.errors import SpecError
from gradcost.spec.arguments import fault_of
from gradcost.spec.cards import Card
from gradcost.spec.commit_time import NEW_INPUT, check_commit_time
from gradcost.spec.document import check_document
from gradcost.spec.gpu import Gpu, card_of
from gradcost.spec.hf_config import as_spec
from gradcost.spec.models import (
    LayersModel,
    Model,
    PythonModel,
    ScriptModel,
    TimmModel,
    TorchvisionModel,
)
from gradcost.spec.names import RefusalError, dotted
from gradcost.spec.needs import Needs
from gradcost.spec.section import Count, Integer, Number, Section, Size
from gradcost.spec.source import Source
from gradcost.spec.spellings import respelled
from gradcost.spec.techniques import Strategy, extras_of, techniques_of
from gradcost.spec.techniques.base import Technique
from gradcost.spec.techniques.checkpoint import Plain
from gradcost.spec.techniques.compile import CompileSetting
from gradcost.spec.techniques.data_parallel import OptionalDataParallel
from gradcost.spec.techniques.lora import OptionalLora
from gradcost.spec.techniques.optimizer import Optimizer
from gradcost.spec.techniques.precision import PrecisionName
from gradcost.spec.techniques.quantize import QuantizeName

S = TypeVar("S", bound=Section)

MAX_NAME = 200
_MAX_FAULTS = 10
_LEAST_MEMORY_BYTES = 10**8
# Enough for a leak in every tenth step to show three times.
SCRIPT_STEPS = 30
MAX_STEPS = 10_000
# What a step that gradcost does not write decides for itself.
_OF_THE_STEP = (
    "strategy",
    "optimizer",
    "accumulate",
    "precision",
    "eval_mode",
    "backward",
    "keep_outputs",
    "clip_norm",
    "chunked_loss",
    "lora",
    "quantize",
    "compile",
    "data_parallel",
)


def _as_text(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float) else value


def _roomy(limit_bytes: int) -> int:
    if limit_bytes < _LEAST_MEMORY_BYTES:
        raise ValueError(f"is {limit_bytes:,} bytes, too little to run torch in. Use 100M or more.")
    return limit_bytes


Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME), BeforeValidator(_as_text)]
LabelKey = Annotated[str, Field(pattern=r"^[^:]{1,100}$")]
LabelValue = Annotated[str, Field(max_length=400), BeforeValidator(_as_text)]


class Spec(Section):
    """A model, and how to run its step. Validation fills in the defaults."""

    name: Name = ""
    model: Model
    batch_size: Count | None = None
    loss: Literal["cross_entropy", "mse"] | None = None
    reduction: Literal["mean", "sum"] | None = None
    strategy: Strategy = Plain()
    optimizer: Optimizer = Optimizer(kind="none")
    accumulate: Annotated[Count, Field(le=10_000)] = 1
    precision: PrecisionName = "fp32"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    threads: Annotated[Count, Field(le=1024)] = 1
    eval_mode: bool = False
    backward: bool = True
    seed: Annotated[Integer, Field(ge=0)] = 0
    steps: Annotated[Count, Field(le=MAX_STEPS)] = 5
    estimate: bool = False
    time_limit_seconds: Annotated[Number, Field(gt=0)] | None = None
    memory_limit: Annotated[Size, AfterValidator(_roomy)] | None = None
    labels: Annotated[
        dict[LabelKey, LabelValue], Field(max_length=64), AfterValidator(check_commit_time)
    ] = {}
    # These are left out where they are not set, so that an older service takes the spec.
    keep_outputs: Annotated[bool, Field(exclude_if=lambda keeps: not keeps)] = False
    clip_norm: Annotated[
        Annotated[Number, Field(gt=0)] | None, Field(exclude_if=lambda norm: not norm)
    ] = None
    chunked_loss: Annotated[bool, Field(exclude_if=lambda is_on: not is_on)] = False
    lora: Annotated[OptionalLora, Field(exclude_if=lambda lora: lora is None)] = None
    quantize: Annotated[QuantizeName | None, Field(exclude_if=lambda kind: kind is None)] = None
    compile: Annotated[CompileSetting, Field(exclude_if=lambda setting: not setting)] = False
    data_parallel: Annotated[OptionalDataParallel, Field(exclude_if=lambda own: not own)] = None
    gpu: Annotated[Gpu | None, Field(exclude_if=lambda gpu: gpu is None)] = None
    expandable_segments: Annotated[bool, Field(exclude_if=lambda is_on: not is_on)] = False
    priority: Annotated[Integer, Field(ge=-100, le=100, exclude_if=lambda rank: not rank)] = 0
    needs: Annotated[Needs | None, Field(exclude_if=lambda needs: needs is None)] = None
    source: Annotated[Source | None, Field(exclude_if=lambda source: source is None)] = None

    @property
    def needs_code(self) -> bool:
        return isinstance(self.model, PythonModel | ScriptModel) or self.source is not None

    @property
    def card(self) -> Card | None:
        """The figures of `gpu`."""
        return None if self.gpu is None else card_of(self.gpu)

    @property
    def step_fields(self) -> list[str]:
        """Those by which it shapes the step."""
        return self._changed(*_OF_THE_STEP)

    def _changed(self, *names: str) -> list[str]:
        return [name for name in names if getattr(self, name) != Spec.model_fields[name].default]

    @property
    def techniques(self) -> list[Technique]:
        """Those that it turns on, in the order in which they are applied."""
        return [*techniques_of(vars(self)).values()]

    @property
    def extras(self) -> list[str]:
        """Those of the package that its techniques need."""
        return extras_of(vars(self))

    @property
    def ranks(self) -> int:
        """The processes that its techniques start. With none, the engine's own runs the step."""
        needing = (t for t in self.techniques if not (self.estimate and t.is_estimated_alone))
        return max(technique.ranks for technique in needing)

    @property
    def has_default_name(self) -> bool:
        """Also once it was stored or sent, which writes the default out."""
        return self.name == self.default_name(self.strategy.kind)

    def default_name(self, kind: str) -> str:
        title = self.model.title[: MAX_NAME - 20]
        return title if isinstance(self.model, ScriptModel) else f"{title}-{kind}"

    @classmethod
    def _respelled(cls, fields: dict[str, Any]) -> dict[str, Any]:
        fields = respelled(fields)
        if isinstance(fields.get("model"), Mapping):
            model = fields["model"] = dict(fields["model"])
            for key in {"loss", "reduction"} & model.keys():
                if fields.get(key) is not None:
                    raise RefusalError("is also at the top level. Keep one.", "model", key)
                fields[key] = model.pop(key)
        return fields

    @model_validator(mode="after")
    def _complete(self) -> Self:
        defaults: dict[str, object] = {
            "name": self.default_name(self.strategy.kind),
            "batch_size": None if isinstance(self.model, PythonModel | ScriptModel) else 8,
        }
        self._complete_gpu()
        if isinstance(self.model, ScriptModel):
            self._complete_script()
        if isinstance(self.model, LayersModel | TimmModel | TorchvisionModel):
            defaults |= {"loss": "cross_entropy", "reduction": "mean"}
        elif self.loss or self.reduction:
            raise RefusalError(
                f"a model of kind {self.model.kind} brings its own loss. Remove it.",
                "loss" if self.loss else "reduction",
            )
        # Through `__dict__`, because the instance is already frozen.
        self.__dict__.update({k: v for k, v in defaults.items() if not getattr(self, k)})
        self._check_combination()
        return self

    def _complete_gpu(self) -> None:
        if self.gpu is not None and self.device == "cpu":
            raise RefusalError("is cpu, but gpu asks for an estimate on CUDA. Keep one.", "device")
        if self.gpu is not None:
            self.__dict__.update(estimate=True, device="cuda")
        elif self.expandable_segments:
            raise RefusalError(
                "has an effect only on an estimate for a GPU. Add one, as in gpu: h100-80gb.",
                "expandable_segments",
            )

    def _complete_script(self) -> None:
        if self.estimate and self.device != "cuda":
            raise RefusalError(
                "is true, but a script is estimated only for a GPU. Name one, as with --gpu "
                "rtx-4090.",
                "estimate",
            )
        for name in self._changed(*_OF_THE_STEP, "batch_size", "seed"):
            raise RefusalError(
                "has no effect on a script, which runs as it is. Remove it, and use the script's "
                "own arguments.",
                name,
            )
        if "steps" not in self.model_fields_set and not self.estimate:
            self.__dict__["steps"] = SCRIPT_STEPS

    def _check_combination(self) -> None:
        for field, technique in techniques_of(vars(self)).items():
            if self.estimate and not technique.can_estimate:
                raise RefusalError(
                    f"{'asks for an estimate' if self.gpu else 'is true'}, but the {field} "
                    f"{technique.name} needs values, which an estimate does not compute. "
                    "Remove it.",
                    "gpu" if self.gpu else "estimate",
                )
            for conflict in technique.conflicts(self):
                raise conflict
        if (
            isinstance(self.model, PythonModel)
            and self.batch_size
            and "batch_size" in self.model.args
        ):
            raise RefusalError("is also in model.args. Keep one.", "batch_size")


def parse_spec(document: object) -> Spec:
    """Validate plain data as a spec. Each line of the error starts with a field's path."""
    check_document(document)
    return parse_section(Spec, as_spec(document))


def parse_section(section: type[S], fields: object) -> S:
    """Also for a library function's keywords, which get the spec's rules and errors."""
    try:
        return section.model_validate(fields, context=NEW_INPUT)
    except ValidationError as error:
        raise SpecError("\n".join(map(_line, error.errors()[:_MAX_FAULTS]))) from None


def _line(error: Mapping[str, Any]) -> str:
    cause = error.get("ctx", {}).get("error")
    place = (*error["loc"], *getattr(cause, "place", ()))
    if place[-1:] == ("[key]",):
        return f"{dotted(place[:-1])}: a label's key must have 1 to 100 characters and no colon."
    return f"{dotted(place)}: {fault_of(error)}"
