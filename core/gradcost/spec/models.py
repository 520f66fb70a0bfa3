"""The ways to say which model a job measures."""

import re
import shlex
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from gradcost.spec.arguments import checked_arguments
from gradcost.spec.hf_config import checked_config, written_out
from gradcost.spec.hub_names import hub_id
from gradcost.spec.layers import Layer, checked_layers, every_layer
from gradcost.spec.names import RefusalError, brief, spelled
from gradcost.spec.section import Count, Number, Section, by_kind
from gradcost.spec.zoo_table import ZOO

Task = Literal[
    "causal-lm", "masked-lm", "seq2seq", "sequence-classification", "token-classification",
    "question-answering", "multiple-choice", "image-classification", "video-classification",
    "object-detection", "semantic-segmentation", "universal-segmentation", "depth-estimation",
    "contrastive", "image-text-to-text", "speech-seq2seq", "ctc", "transducer",
    "audio-classification", "text-to-speech", "time-series-classification",
    "time-series-forecasting", "pretraining",
]  # fmt: skip
Shape = Annotated[
    list[Count],
    Field(max_length=8),
    BeforeValidator(lambda given: [given] if isinstance(given, int) else given),
]

_TASK_SYNONYMS = {
    "sequence-to-sequence": "seq2seq",
    "seq2seq-lm": "seq2seq",
    "text-classification": "sequence-classification",
    "text-generation": "causal-lm",
    "fill-mask": "masked-lm",
    "text2text-generation": "seq2seq",
    "summarization": "seq2seq",
    "translation": "seq2seq",
    "text-to-audio": "text-to-speech",
    "ner": "token-classification",
    "zero-shot-image-classification": "contrastive",
    "image-to-text": "image-text-to-text",
    "vision-language": "image-text-to-text",
    "audio-text-to-text": "speech-seq2seq",
}
_LIBRARY_NAME = re.compile(r"\w[\w.-]{0,150}", re.ASCII)
_FACTORY = re.compile(r"(.+\.py|\w+(\.\w+)*):\w+(\.\w+)*")
_SHELL_WORDS = frozenset(["&&", "||", "|", ";", ">", ">>", "<", "2>&1"])
_LOADS_WEIGHTS = re.compile(r"pretrained|^weights|checkpoint_path|cache_dir")


class LayersModel(Section):
    kind: Literal["layers"] = "layers"
    layers: Annotated[list[Layer], BeforeValidator(checked_layers)]
    input_shape: Shape
    input_dtype: Literal["float32", "float64", "int32", "int64"] = "float32"

    @classmethod
    def _respelled(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if fields.get("input_dtype") is None:
            for layer in every_layer(fields.get("layers")):
                if isinstance(layer, dict) and "num_embeddings" in layer:
                    return fields | {"input_dtype": "int64"}
        return fields

    @property
    def title(self) -> str:
        return "layers"


class ZooModel(Section):
    kind: Literal["zoo"] = "zoo"
    name: Annotated[str, BeforeValidator(lambda name: spelled(name, ZOO, "model"))]
    args: dict[str, Any] = {}

    @field_validator("args")
    @classmethod
    def _check_args(cls, args: dict[str, Any], info: Any) -> dict[str, Any]:
        if "batch_size" in args:
            raise RefusalError("belongs at the top level of the spec. Move it there.", "batch_size")
        name = info.data.get("name")
        return checked_arguments(args, ZOO[name], ()) if name else args

    @property
    def title(self) -> str:
        return self.name


class HfModel(Section):
    kind: Literal["hf"] = "hf"
    id: Annotated[str, Field(max_length=1000), AfterValidator(hub_id)] | None = None
    config: Annotated[dict[str, Any], AfterValidator(checked_config)] | None = None
    task: Task | None = None
    seq_len: Count | None = None
    # These are left out where they are not set, so that an older service takes the spec.
    image_size: Annotated[Count | None, Field(exclude_if=lambda side: not side)] = None
    audio_seconds: Annotated[
        Annotated[Number, Field(gt=0, le=86_400)] | None, Field(exclude_if=lambda time: not time)
    ] = None

    @classmethod
    def _respelled(cls, fields: dict[str, Any]) -> dict[str, Any]:
        task = _TASK_SYNONYMS.get(str(fields.get("task")).lower().replace("_", "-"))
        return fields | {"task": task} if task else fields

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if (self.id is None) == (self.config is None):
            raise RefusalError("needs an id or an inline config, and only one of them.")
        return self

    @property
    def title(self) -> str:
        return self.id.rpartition("/")[2] if self.id else str((self.config or {})["model_type"])


class _LibraryModel(Section):
    name: str
    args: dict[str, Any] = {}
    input_shape: Shape | None = None

    @model_validator(mode="after")
    def _refuse_loading(self) -> Self:
        if not _LIBRARY_NAME.fullmatch(self.name):
            raise RefusalError(
                f"should be an architecture, such as resnet18, but is {brief(self.name)}.", "name"
            )
        for key, value in self.args.items():
            if _LOADS_WEIGHTS.search(key) and value:
                raise RefusalError(
                    "would load weights. Random weights cost the same, so remove it.", "args", key
                )
        return self

    @property
    def title(self) -> str:
        return self.name


class TimmModel(_LibraryModel):
    kind: Literal["timm"] = "timm"


class TorchvisionModel(_LibraryModel):
    kind: Literal["torchvision"] = "torchvision"


class PythonModel(Section):
    kind: Literal["python"] = "python"
    factory: Annotated[str, Field(max_length=1000)]
    args: dict[str, Any] = {}

    @field_validator("factory")
    @classmethod
    def _check_factory(cls, factory: str) -> str:
        if not _FACTORY.fullmatch(factory):
            raise ValueError(
                "should be package.module:function or path/file.py:function, "
                f"but is {brief(factory)}."
            )
        return factory

    @property
    def title(self) -> str:
        return self.factory.rpartition("/")[2]


def _as_words(given: object) -> object:
    if isinstance(given, str):
        given = shlex.split(given)
        for word in _SHELL_WORDS.intersection(given):
            raise ValueError(
                f"has {word}, but the command runs without a shell. Write [bash, -c, '...']."
            )
    if not isinstance(given, list | tuple):
        return given
    for index, word in enumerate(given):
        # `1.10` and `no` have lost their spelling by now.
        if type(word) not in (str, int):
            raise RefusalError(f"was read as {brief(word)}, and not as text. Quote it.", index)
    words = [str(word) for word in given]
    return ["python", *words] if words and words[0].endswith(".py") else words


class ScriptModel(Section):
    kind: Literal["script"] = "script"
    command: Annotated[
        list[str], Field(min_length=1, max_length=10_000), BeforeValidator(_as_words)
    ]

    @property
    def title(self) -> str:
        """Its file or its module, which stay the same when a flag changes."""
        words = self.command
        named = (
            w
            for before, w in zip(["", *words], words, strict=False)
            if before == "-m" or w.endswith((".py", ".sh"))
        )
        return PurePosixPath(next(named, words[0])).name or "script"


_KINDS = (LayersModel, ZooModel, HfModel, TimmModel, TorchvisionModel, PythonModel, ScriptModel)
Model = Annotated[
    LayersModel | ZooModel | HfModel | TimmModel | TorchvisionModel | PythonModel | ScriptModel,
    Field(discriminator="kind"),
    BeforeValidator(by_kind(*_KINDS)),
    BeforeValidator(written_out),
]
