"""Keep a Hugging Face config to plain data.

A config can make transformers import a repository's code, or download a kernel and run it.
"""

from collections.abc import Mapping
from typing import Any

from gradcost.spec.names import Place, RefusalError, brief

_IMPLEMENTATIONS = {
    "attn_implementation": ("eager", "sdpa"),
    "experts_implementation": ("eager", "batched_mm", "grouped_mm"),
}
_CODE = "would run code from a model's repository, which gradcost never does."
_REFUSED = {
    "auto_map": _CODE,
    "custom_pipelines": _CODE,
    "trust_remote_code": _CODE,
    "quantization_config": "would be ignored, because the model is built with random weights.",
}
# What would make a backbone fetch another repository, or read a file on the worker.
_LOADERS = {"backbone", "use_pretrained_backbone", "checkpoint_path", "pretrained", "kernel_config"}


def checked_config(config: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(config.get("model_type"), str):
        raise RefusalError("is missing. Name the architecture, such as gpt2.", "model_type")
    if config["model_type"].startswith("timm"):
        raise RefusalError("wraps a timm model. Use a model of kind timm.", "model_type")
    _check(config, ())
    return config


def without_private_keys(value: Any) -> Any:
    """Hub configs carry notes of their own saving, such as `_name_or_path`."""
    if isinstance(value, Mapping):
        public = (key for key in value if not key.startswith("_"))
        return {key: without_private_keys(value[key]) for key in public}
    return [without_private_keys(item) for item in value] if isinstance(value, list) else value


def _check(value: object, place: Place) -> None:
    if isinstance(value, list):
        for index, item in enumerate(value):
            _check(item, (*place, index))
    elif isinstance(value, Mapping):
        for key, item in value.items():
            if fault := _fault(str(key), item):
                raise RefusalError(fault, *place, str(key))
            _check(item, (*place, str(key)))


def _fault(key: str, value: object) -> str | None:
    if key.startswith("_"):
        return "keys that start with an underscore can select code to run. Remove it."
    if key in _REFUSED and value is not None:
        return f"{_REFUSED[key]} Give a config without it, or use a python factory."
    if key in _LOADERS and value:
        return "would load another model or file. Describe it inline, or use a python factory."
    if key in _IMPLEMENTATIONS and value not in (None, *_IMPLEMENTATIONS[key]):
        return f"should be {' or '.join(_IMPLEMENTATIONS[key])}, but is {brief(value)}."
    return None
