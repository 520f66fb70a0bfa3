"""The built-in models and their arguments. A test holds the table against their factories."""

from typing import Annotated, Any

from pydantic import Field

from gradcost.spec.section import Count, Number

_TRANSFORMER = {
    "layers": Count,
    "width": Count,
    "seq_len": Count,
    "vocab": Count,
    "dropout": Annotated[Number, Field(ge=0, le=1)],
}

ZOO: dict[str, dict[str, Any]] = {
    "chain": {"n": Count, "residual": bool},
    "cifar_3c3d": {"classes": Count},
    "deep_mlp": {"layers": Count, "width": Count},
    "gpt": {**_TRANSFORMER, "heads": Count},
    "gpt2": _TRANSFORMER,
    "resnet56": {},
    "resnet101": {"size": Count, "classes": Count},
    "sigmoid_mlp": {},
    "unet": {"size": Count},
}
