"""The layers that a spec may name, with torch.nn's names and arguments.

The table is written out because the API validates specs without importing torch.
A test holds it against the signatures in torch.nn.
"""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from gradcost.spec.section import Count, Integer, Number

_Sizes = Count | list[Count]
_Offsets = Integer | list[Integer]
_Share = Annotated[Number, Field(ge=0, le=1)]

_ARGUMENTS: list[tuple[Any, str]] = [
    (
        Count,
        "in_features out_features in_channels out_channels groups num_features num_groups "
        "num_channels num_embeddings embedding_dim input_size hidden_size num_layers d_model "
        "nhead dim_feedforward num_parameters upscale_factor downscale_factor",
    ),
    (Count | None, "divisor_override"),
    (Integer, "dim start_dim end_dim proj_size index"),
    (Integer | None, "padding_idx start stop"),
    (Count, "step"),
    (_Sizes, "kernel_size dilation normalized_shape"),
    (_Sizes | None, "stride size"),
    (Count | list[Count | None], "output_size"),
    (_Offsets, "output_padding"),
    (_Offsets | Literal["same", "valid"], "padding"),
    (list[Integer], "dims unflattened_size"),
    (
        bool,
        "bias inplace affine track_running_stats elementwise_affine ceil_mode count_include_pad "
        "batch_first bidirectional norm_first sparse scale_grad_by_freq",
    ),
    (bool | None, "align_corners"),
    (
        Number,
        "alpha beta threshold value negative_slope min_val max_val lambd lower upper init "
        "norm_type layer_norm_eps factor k",
    ),
    (Number | None, "eps momentum max_norm"),
    (Number | list[Number] | None, "scale_factor"),
    (_Share, "p dropout"),
    (Literal["zeros", "reflect", "replicate", "circular"], "padding_mode"),
    (Literal["tanh", "relu"], "nonlinearity"),
    (Literal["relu", "gelu"], "activation"),
    (Literal["none", "tanh"], "approximate"),
    (Literal["nearest", "nearest-exact", "linear", "bilinear", "bicubic", "trilinear"], "mode"),
]

_CONV = "in_channels out_channels kernel_size | stride padding dilation groups bias padding_mode"
_NORM = "num_features | eps momentum affine track_running_stats"
_RECURRENT = "input_size hidden_size | num_layers bias batch_first dropout bidirectional"

# Layers, then "required | optional" arguments. `#` stands for each of 1, 2 and 3.
_SIGNATURES = {
    "Linear": "in_features out_features | bias",
    "Conv#d": _CONV,
    "ConvTranspose#d": f"{_CONV} output_padding",
    "Embedding": "num_embeddings embedding_dim | padding_idx max_norm norm_type "
    "scale_grad_by_freq sparse",
    "RNN": f"{_RECURRENT} nonlinearity",
    "LSTM": f"{_RECURRENT} proj_size",
    "GRU": _RECURRENT,
    "TransformerEncoderLayer": "d_model nhead | dim_feedforward dropout activation "
    "layer_norm_eps batch_first norm_first bias",
    "BatchNorm#d InstanceNorm#d": _NORM,
    "LayerNorm": "normalized_shape | eps elementwise_affine bias",
    "RMSNorm": "normalized_shape | eps elementwise_affine",
    "GroupNorm": "num_groups num_channels | eps affine",
    "LocalResponseNorm": "size | alpha beta k",
    "MaxPool#d": "kernel_size | stride padding dilation ceil_mode",
    "AvgPool1d": "kernel_size | stride padding ceil_mode count_include_pad",
    "AvgPool2d AvgPool3d": "kernel_size | stride padding ceil_mode count_include_pad "
    "divisor_override",
    "AdaptiveAvgPool#d AdaptiveMaxPool#d": "output_size |",
    "ZeroPad#d ReflectionPad#d ReplicationPad#d CircularPad#d": "padding |",
    "ConstantPad#d": "padding value |",
    "Dropout Dropout#d AlphaDropout": "| p inplace",
    "ReLU ReLU6 SELU SiLU Mish Hardswish Hardsigmoid": "| inplace",
    "Identity Sigmoid LogSigmoid Tanh Tanhshrink Softsign": "|",
    "ELU CELU": "| alpha inplace",
    "LeakyReLU": "| negative_slope inplace",
    "RReLU": "| lower upper inplace",
    "PReLU": "| num_parameters init",
    "GELU": "| approximate",
    "Softplus": "| beta threshold",
    "Hardtanh": "| min_val max_val inplace",
    "Hardshrink Softshrink": "| lambd",
    "Threshold": "threshold value | inplace",
    "GLU Softmax Softmin LogSoftmax": "| dim",
    "Flatten": "| start_dim end_dim",
    "Unflatten": "dim unflattened_size |",
    "Upsample": "| size scale_factor mode align_corners",
    "PixelShuffle": "upscale_factor |",
    "PixelUnshuffle": "downscale_factor |",
    "Permute": "dims |",
    "Scale": "factor |",
    "Slice": "dim | start stop step index",
}

# Each container, and the key that lists its children.
CONTAINERS = {"Sequential": "layers", "Parallel": "branches"}


@dataclass(frozen=True)
class Signature:
    required: tuple[str, ...]
    types: dict[str, Any]


def _table() -> dict[str, Signature]:
    types = {name: annotation for annotation, names in _ARGUMENTS for name in names.split()}
    table: dict[str, Signature] = {}
    for layers, arguments in _SIGNATURES.items():
        required, optional = (part.split() for part in arguments.split("|"))
        signature = Signature(tuple(required), {name: types[name] for name in required + optional})
        for layer in layers.split():
            table |= {layer.replace("#", rank): signature for rank in "123"}
    return table


LAYERS = _table()
