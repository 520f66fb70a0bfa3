"""Turn a config's plain data into transformers' object, less all that would load or run more."""

from typing import Any

from torch import nn

from gradcost.errors import SpecError
from gradcost.spec.hf_config import RESNETS, is_fused, with_floats
from gradcost.spec.names import advice, nearest

_CODE = ("auto_map", "custom_pipelines", "trust_remote_code")
# The spec's precision decides the dtype, and not the published weights.
_LEFT_OUT = (*_CODE, "quantization_config", "dtype", "torch_dtype")
_BACKBONE = ("backbone", "backbone_kwargs", "use_timm_backbone", "use_pretrained_backbone")
# Read by transformers, though no config class has them as attributes of its own.
_ALWAYS_KNOWN = {
    "attn_implementation",
    "experts_implementation",
    "num_labels",
    "rope_theta",
    "rope_scaling",
    "decoder_start_token_id",
    "pad_token_id",
}


def config_of(transformers: Any, given: dict[str, Any]) -> Any:
    fields = _buildable(with_floats(given))
    fields["model_type"] = _model_type(transformers, given)
    try:
        config = transformers.AutoConfig.for_model(**fields)
        # Some detectors name a backbone by default.
        if name := _resnet_name(config):
            config = transformers.AutoConfig.for_model(**_buildable(fields | {"backbone": name}))
    except Exception as error:  # Each config class validates in its own way.
        reason = " ".join(str(error).split())
        raise SpecError(f"model.config: {given['model_type']} refuses it: {reason}") from None
    return config


def unread_keys(config: Any, given: dict[str, Any]) -> list[str]:
    """transformers accepts any key, so a misspelt size would silently build the default model."""
    try:
        default = type(config)()
    except Exception:  # A config that is made of others has no default.
        return []
    known = {*vars(default), *config.attribute_map, "model_type", *_BACKBONE} | _ALWAYS_KNOWN
    unread = [key for key in given if key not in known and key in vars(config)]
    free = sorted(key for key in known - given.keys() if not key.startswith("_"))
    # A published one keeps the keys of older releases, which can look like slips.
    is_published = "architectures" in given or "transformers_version" in given
    for index, key in enumerate(unread):
        if meant := nearest(key, free, cutoff=0.85):
            if not is_published:
                raise SpecError(f"model.config.{key}: unknown key. Did you mean {meant!r}?")
            unread[index] = f"{key} (it has {meant})"
    note = (
        f"{type(config).__name__} declares no {', '.join(unread)}, which may have no effect. "
        "Check the spelling in model.config."
    )
    return [note] if unread else []


def what_was_left_out(given: dict[str, Any], model: nn.Module) -> list[str]:
    notes, parts = [], _parts(given)
    if any(part.get(key) for part in parts for key in _CODE):
        notes.append(
            "The config names code in the model's repository, which gradcost never runs. "
            f"This is transformers' own {type(model).__name__}."
        )
    for quantized in [
        part["quantization_config"] for part in parts if part.get("quantization_config")
    ][:1]:
        method = quantized.get("quant_method") if isinstance(quantized, dict) else None
        notes.append(
            f"The published weights are quantized{f' with {method}' if method else ''}, and "
            "quantization_config is not followed: the spec's precision decides the dtype. "
            "For frozen 4-bit weights, set quantize to nf4."
        )
    for asked in [
        part["attn_implementation"] for part in parts if is_fused(part.get("attn_implementation"))
    ][:1]:
        notes.append(f"The config asks for {asked}. {_attention_that_ran(model)}")
    for name in [part["backbone"] for part in parts if part.get("backbone") in RESNETS][:1]:
        notes.append(f"The backbone {name} is built as transformers' own ResNet of that depth.")
    return notes


def untie_head(given: dict[str, Any], model: nn.Module) -> None:
    """transformers 5 ties the head of the T5 family whatever the config says.

    `from_pretrained` unties it again on finding both weights in the files, as those of Flan-T5
    have. Built from the config alone, such a model would lack one matrix of the vocabulary's size.
    """
    asked = [part.get("tie_word_embeddings") for part in _parts(given)]
    if False not in asked or True in asked:
        return
    head = getattr(model, "lm_head", None)
    tables = (own.weight for own in model.modules() if isinstance(own, nn.Embedding))
    if isinstance(head, nn.Linear) and any(head.weight is table for table in tables):
        head.weight = nn.Parameter(head.weight.detach().clone())


def stop_layerdrop(model: nn.Module) -> list[str]:
    """An estimate has one step, whose peak would be that of the layers it happened to draw."""
    holders = [own for part in model.modules() for own in (part, getattr(part, "config", part))]
    rates = [
        (holder, name)
        for holder in holders
        for name, rate in getattr(holder, "__dict__", {}).items()
        if name.endswith("layerdrop") and rate
    ]
    for holder, name in rates:
        setattr(holder, name, 0.0)
    note = (
        "The config's LayerDrop skips layers at random. An estimate turns it off, so its "
        "figures are those of the largest step, in which every layer runs."
    )
    return [note] if rates else []


def _attention_that_ran(model: Any) -> str:
    if model.config._attn_implementation == "sdpa":
        return (
            "torch's scaled_dot_product_attention (sdpa) ran in its place. That is fused too, "
            "except with attention dropout on a CPU."
        )
    return (
        f"Eager attention ran in its place, since {type(model).__name__} has no sdpa. "
        "That keeps the attention scores, so it takes more memory."
    )


def _model_type(transformers: Any, given: dict[str, Any]) -> str:
    model_type, known = str(given["model_type"]), list(transformers.CONFIG_MAPPING.keys())
    names = given.get("architectures") or []
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise SpecError("model.config.architectures: should be a list of the names of classes.")
    own = {name.lower() for name in transformers.__all__}
    is_own = not names or any(name.lower() in own for name in names)
    if given.get("auto_map") and not (model_type in known and is_own):
        also = ", remove auto_map to measure its own" if model_type in known else ""
        raise SpecError(
            f"model.config.auto_map: transformers {transformers.__version__} has no "
            f"{model_type if is_own else names[0]!r}, and gradcost never runs code from a model's "
            f"repository. Upgrade transformers{also}, or load the model in a python factory."
        )
    if model_type not in known:
        raise SpecError(
            f"model.config.model_type: transformers {transformers.__version__} has no "
            f"{model_type!r}. {advice(model_type, known)}"
        )
    return model_type


def _buildable(value: Any) -> Any:
    if isinstance(value, list):
        return [_buildable(item) for item in value]
    if not isinstance(value, dict):
        return value
    config = {key: _buildable(item) for key, item in value.items() if key not in _LEFT_OUT}
    if is_fused(config.get("attn_implementation")):
        # transformers then takes sdpa if the model has it.
        del config["attn_implementation"]
    if config.get("model_type") == "timm_backbone" and config.get("backbone") in RESNETS:
        return _resnet(config["backbone"], config.get("out_indices"))
    if config.get("backbone") or config.get("use_pretrained_backbone"):
        stages = (config.get("backbone_kwargs") or {}).get("out_indices")
        if config.get("backbone") in RESNETS and not config.get("backbone_config"):
            config["backbone_config"] = _resnet(config["backbone"], stages)
        config |= dict(zip(_BACKBONE, (None, None, False, False), strict=True))
    return config


def _resnet(name: str, stages: list[int] | None) -> dict[str, Any]:
    """transformers would ask timm for it, or the Hub."""
    depths, is_bottleneck = RESNETS[name]
    return {
        "model_type": "resnet",
        "depths": depths,
        "layer_type": "bottleneck" if is_bottleneck else "basic",
        "hidden_sizes": [width * (4 if is_bottleneck else 1) for width in (64, 128, 256, 512)],
        "out_indices": stages or [1, 2, 3, 4],
    }


def _resnet_name(config: Any) -> str | None:
    holders = (config, getattr(config, "backbone_config", None))
    names = (getattr(holder, "backbone", None) for holder in holders)
    return next((name for name in names if name in RESNETS), None)


def _parts(config: dict[str, Any]) -> list[dict[str, Any]]:
    inner = (part for value in config.values() if isinstance(value, dict) for part in _parts(value))
    return [config, *inner]
