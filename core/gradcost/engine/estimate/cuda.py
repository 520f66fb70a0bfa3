"""Have CPU tensors take the paths that CUDA's would, where that changes what is kept.

From torch's source and documentation. benchmarks/published_peaks.py holds it against real GPUs.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.library import Library, fallthrough_kernel

from gradcost.engine.estimate.attention import attention
from gradcost.engine.estimate.values import can_be_real
from gradcost.engine.ops import private
from gradcost.spec.cards import CARDS, Card

_BLAS_LT_BYTES = 2**20

_aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)
# Of the ops that CUDA's autocast treats in another way than the CPU's: those that it narrows, those
# that it widens to their widest input, and those that it only asks for a result in float32. It
# runs the rest in float32.
_NARROWED = "addmv addr mv einsum chain_matmul gru_cell lstm_cell rnn_tanh_cell rnn_relu_cell"
_WIDENED = (
    "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"
)
_ASKED = "prod softmax log_softmax cumprod cumsum linalg_vector_norm linalg_matrix_norm sum norm"
_OF_OTHER_BACKENDS = ("aten::_thnn", "aten::_scaled_dot_product", "aten::_conv", "aten::cudnn")
RECURRENT_OPS = tuple(
    f"{family}.{form}"
    for family in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    for form in ("input", "data")
)


def workspace_bytes(has_backward: bool, card: Card | None = None) -> int:
    """cuBLAS has one for forward's thread, and one for backward's."""
    return (1 + has_backward) * (card or CARDS["h100-80gb"]).workspace_bytes + _BLAS_LT_BYTES


def register(library: Library, refuse: Callable[[str], object]) -> None:
    choices: dict[str, Callable[..., Any]] = {
        "dropout": _dropout,
        "scaled_dot_product_attention": attention,
        "rms_norm": _rms_norm,
        "softmax.int": partial(_softmax, _aten._softmax),
        "log_softmax.int": partial(_softmax, _aten._log_softmax),
    }
    for name, choose in choices.items():
        library.impl(name, partial(_unseen, choose), "AutogradCPU")
    for name in RECURRENT_OPS:
        reason = "only cuDNN knows how much a recurrent layer keeps"
        library.impl(name, lambda *_, reason=reason: refuse(reason), "AutogradCPU")
    for name in private.aten_names():
        on_cpu, on_cuda = (private.has_kernel(name, f"Autocast{kind}") for kind in ("CPU", "CUDA"))
        family = name.removeprefix("aten::").partition(".")[0]
        differs = not on_cpu or family in f"{_WIDENED} {_ASKED}".split()
        if on_cpu and not on_cuda:
            library.impl(name, fallthrough_kernel, "AutocastCPU")
        elif on_cuda and family == "binary_cross_entropy":
            library.impl(name, _banned, "AutocastCPU")
        elif on_cuda and differs and not name.startswith(_OF_OTHER_BACKENDS):
            library.impl(name, partial(_unseen, partial(_autocast, name)), "AutocastCPU")


def _unseen(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with private.without_torch_function():
        return function(*args, **kwargs)


def _autocast(name: str, *args: Any, **kwargs: Any) -> Any:
    op = private.op_named(name)
    family, dtype = op.overloadpacket.__name__, torch.float32
    dtypes = {a.dtype for a in args if isinstance(a, Tensor) and a.is_floating_point()}
    if family in _NARROWED.split() or (family in _WIDENED.split() and dtype not in dtypes):
        dtype = torch.get_autocast_dtype("cpu")

    def cast(given: Any) -> Any:
        if isinstance(given, list):
            return [cast(item) for item in given]
        is_eligible = isinstance(given, Tensor) and given.dtype in (*_HALVES, torch.float32)
        return given.to(dtype) if is_eligible else given

    with private.without_autocast():
        if family not in _ASKED.split():
            return op(*map(cast, args), **kwargs)
        has_dtype = any(isinstance(given, torch.dtype) for given in (*args, *kwargs.values()))
        if has_dtype or args[0].dtype not in _HALVES:
            return op(*args, **kwargs)
        if family == "norm":  # Its overloads that take a dtype have no defaults.
            defaults = [own.default_value for own in private.schema_of(op).arguments[len(args) :]]
            return op.overloadpacket(*args, *defaults, dtype=dtype)
        return op(*args, **kwargs | {"dtype": dtype})


def _banned(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(
        "On CUDA, torch refuses BCELoss and binary_cross_entropy under autocast, as unsafe. Use "
        "BCEWithLogitsLoss, and leave out the sigmoid before it."
    )


def _dropout(signal: Tensor, p: float, train: bool) -> Any:
    """One kernel, with a mask of one byte an element."""
    if train and 0 < p < 1 and signal.numel():
        return _aten.native_dropout(signal, p, train)[0]
    # torch's Python version of the op would copy it.
    if 0 <= p <= 1 and not (train and p and signal.numel()):
        return signal
    return _aten.dropout.default.decompose(signal, p, train)


def _softmax(kernel: Any, signal: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    """It reads float16 as it is, but not bfloat16. The CPU, which computes small ones, cannot."""
    is_direct = (signal.dtype, dtype) == (torch.float16, torch.float32)
    if is_direct and type(signal) is Tensor and not can_be_real(signal):
        return kernel(signal, dim, True)
    return kernel(signal if dtype is None else signal.to(dtype), dim, False)


def _rms_norm(signal: Tensor, shape: list[int], weight: Tensor | None = None, *_: Any) -> Any:
    """Its fused kernel keeps what a layer norm's does, but for a mean."""
    return torch.layer_norm(signal, shape, weight)
