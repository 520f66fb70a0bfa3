"""Keep a Hugging Face config to plain data that any store can hold.

A config can make transformers import a repository's code, or download a kernel and run it. What
only describes the published model, such as `auto_map`, stays in the spec for the engine to note.
The engine never shows it to transformers.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

from gradcost.spec.hub_names import is_surely_a_hub_name
from gradcost.spec.names import Place, RefusalError, brief

# Backbones that are built without loading anything: their depths, and whether of bottlenecks.
RESNETS = {
    "resnet18": ([2, 2, 2, 2], False),
    "resnet34": ([3, 4, 6, 3], False),
    "resnet50": ([3, 4, 6, 3], True),
    "resnet101": ([3, 4, 23, 3], True),
    "resnet152": ([3, 8, 36, 3], True),
}

_IMPLEMENTATIONS = {
    "attn_implementation": ("eager", "sdpa"),
    "experts_implementation": ("eager", "batched_mm", "grouped_mm"),
}
_FUSED = re.compile(r"flash[-_]att|^flex_attention$")
# What would fetch another repository, or read a file on the worker.
_LOADERS = {"backbone", "checkpoint_path", "pretrained", "kernel_config"}
# JSON has no such numbers, so transformers saves them as `{"__float__": "Infinity"}`.
_FLOAT = "__float__"
_FLOATS = {"Infinity": math.inf, "-Infinity": -math.inf, "NaN": math.nan}


def checked_config(config: dict[str, Any]) -> dict[str, Any]:
    if "model_type" not in config and "pretrained_cfg" in config:
        name = brief(config.get("architecture"))
        raise RefusalError(
            f"is missing, because this is a timm config. Use kind timm, with the name {name}.",
            "model_type",
        )
    if not isinstance(config.get("model_type"), str):
        raise RefusalError("is missing. Name the architecture, such as gpt2.", "model_type")
    if config["model_type"].startswith("timm"):
        raise RefusalError("wraps a timm model. Use a model of kind timm.", "model_type")
    return dict(_checked(config, ()))


def as_spec(document: object) -> object:
    """A config.json, an id or a URL by itself stands for the shortest spec of its model."""
    is_config = _is_config(document, unless="model")
    return {"model": document} if is_config or is_surely_a_hub_name(document) else document


def written_out(model: object) -> object:
    """In the place of a model, each of those stands for one of kind hf."""
    if is_surely_a_hub_name(model):
        return {"kind": "hf", "id": model}
    return {"kind": "hf", "config": model} if _is_config(model, unless="kind") else model


def _is_config(value: object, unless: str) -> bool:
    return isinstance(value, Mapping) and "model_type" in value and unless not in value


def is_fused(attention: object) -> bool:
    """Whether it names a kernel from outside torch, for which torch's own stands in."""
    return isinstance(attention, str) and bool(_FUSED.search(attention))


def with_floats(value: Any) -> Any:
    """Give a checked config its infinities back."""
    if isinstance(value, Mapping):
        if _FLOAT in value:
            return _FLOATS[value[_FLOAT]]
        return {key: with_floats(item) for key, item in value.items()}
    return [with_floats(item) for item in value] if isinstance(value, list) else value


def _checked(value: Any, place: Place) -> Any:
    if isinstance(value, list | tuple):
        return [_checked(item, (*place, index)) for index, item in enumerate(value)]
    if name := _float_name(value, place):
        return {_FLOAT: name}
    if not isinstance(value, Mapping):
        return value
    # A published config has notes of its own saving, and a private key can select code to run.
    public = {key: item for key, item in value.items() if not str(key).startswith("_")}
    for key in _IMPLEMENTATIONS:
        if value.get(f"_{key}") is not None:
            public.setdefault(key, value[f"_{key}"])
    for key, item in public.items():
        if fault := _fault(key, item, public):
            raise RefusalError(fault, *place, key)
    return {key: _checked(item, (*place, str(key))) for key, item in public.items()}


def _float_name(value: object, place: Place) -> str | None:
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    # YAML reads a pasted Infinity as text. A label may well be that word.
    is_label = "id2label" in place
    name = value.get(_FLOAT) if isinstance(value, Mapping) else None if is_label else value
    return name if isinstance(name, str) and name in _FLOATS else None


def _fault(key: str, value: object, siblings: Mapping[str, Any]) -> str | None:
    if key == "backbone" and isinstance(value, str):
        is_described = isinstance(siblings.get("backbone_config"), Mapping)
        if value in RESNETS or (is_described and siblings.get("model_type") != "timm_backbone"):
            return None
    if key in _LOADERS and value:
        return "would load another model or file. Describe it inline, or use a python factory."
    if key == "attn_implementation" and is_fused(value):
        return None
    if key in _IMPLEMENTATIONS and value not in (None, *_IMPLEMENTATIONS[key]):
        return f"should be {' or '.join(_IMPLEMENTATIONS[key])}, but is {brief(value)}."
    return None
