"""What the GPU kernel of an op has to do, in the figures that its time depends on."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradcost.engine.ops import private
from gradcost.engine.ops.costs import GATHERS, moved_bytes
from gradcost.engine.ops.forms import Call, Form, Number, frozen
from gradcost.engine.ops.traits import OVERWRITING

# What the family of a collective begins with.
COLLECTIVE = "collective "
_DTYPES = {torch.float64: "fp64", torch.float16: "fp16", torch.bfloat16: "bf16"}
_MATRIX_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")
# Of their first argument they touch only as much as the others have.
_SCATTERING = ("index_put_", "_index_put_impl_", "index_add_", "index_copy_", "scatter_add_")
_FUSED_OPTIMIZERS = ("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_")
# With the place of the signal, which the weight follows.
_CONVOLUTIONS = {"convolution": 0, "convolution_backward": 1}
# What tensor cores load at once.
_LOADED_BYTES = 16
# What a kernel that loads one element at a time computes meanwhile.
_ELEMENT_FLOPS = 8


class Kernel(NamedTuple):
    family: str
    # What it reads and writes. Of a collective, what one rank sends.
    moved_bytes: int
    # Of its largest tensor.
    elements: int = 0
    flops: int = 0
    # Of a product's factors, as in a card's rates.
    dtype: str = "fp32"
    # Of a product: the batch, the rows, the columns and the summed axis.
    # Of a convolution or a batch norm: its channels. Of a collective: its ranks.
    sizes: tuple[int, ...] = ()
    # Whether the layouts or dtypes of its tensors keep it off the fast path.
    is_irregular: bool = False


def kernel_of(call: Call, outputs: Sequence[Form], flops: int) -> Kernel:
    family, inputs = call.family, call.inputs
    if "out" in call.names or family in OVERWRITING:
        inputs = [form for n, form in enumerate(inputs) if all(o.argument != n for o in outputs)]
    tensors = _touched(call, inputs, list(outputs))
    kernel = Kernel(
        family=family,
        moved_bytes=sum(map(moved_bytes, tensors)),
        elements=max(map(Form.numel, tensors), default=0),
        flops=flops // 2 if flops and _is_causal(call) else flops,
        dtype=_dtype(family, inputs[0]) if flops else "fp32",
    )
    if family.removesuffix("_") in _MATRIX_PRODUCTS:
        return _product(kernel, inputs[-2], inputs[-1], outputs)
    if family in _CONVOLUTIONS:
        return _convolution(kernel, *inputs[_CONVOLUTIONS[family] :][:2])
    if "batch_norm" in family and _is_channels_first(inputs[0]):
        return kernel._replace(sizes=(inputs[0].shape[1],))
    is_pointwise = family == "copy_" or torch.Tag.pointwise in call.op.tags
    return kernel._replace(is_irregular=is_pointwise and _differ(tensors))


def fused_kernel(tensors: Sequence[Tensor]) -> Kernel:
    """One that torch.compile has written."""
    forms = [frozen(tensor) for tensor in tensors]
    return Kernel("fused", sum(map(moved_bytes, forms)), max(map(Form.numel, forms), default=0))


def _touched(call: Call, inputs: list[Form], outputs: list[Form]) -> list[Form]:
    """A tensor that is both read and written is there twice."""
    family = call.family
    if family in GATHERS:
        return outputs * 2
    if family in _SCATTERING:
        return inputs[1:] * 2
    if family.startswith("nll_loss"):
        # It picks one score from each row, and in backward writes them all.
        return outputs if family.endswith("backward") else inputs[1:]
    if family in _FUSED_OPTIMIZERS:
        # It writes all that it reads, but for the gradients.
        return inputs + inputs[len(call.args[0]) :]
    return inputs + outputs


def _product(kernel: Kernel, left: Form, right: Form, outputs: Sequence[Form]) -> Kernel:
    sizes = (prod(left.shape[:-2]), left.shape[-2], right.shape[-1], left.shape[-1])
    steps = (max(form.strides[-2:]) * form.dtype.itemsize for form in (left, right, *outputs))
    is_unaligned = any(step % _LOADED_BYTES for step in steps)
    return kernel._replace(dtype=_dtype("mm", left), sizes=sizes, is_irregular=is_unaligned)


def _convolution(kernel: Kernel, signal: Form, weight: Form) -> Kernel:
    if weight.shape[1] == 1 < signal.shape[1]:
        # A depthwise one is no matrix product.
        return kernel._replace(elements=kernel.flops // _ELEMENT_FLOPS, flops=0, is_irregular=True)
    return kernel._replace(sizes=(weight.shape[0],), is_irregular=_is_channels_first(signal))


def _is_channels_first(signal: Form) -> bool:
    return len(signal.shape) > 2 and signal.strides[1] != 1


def _differ(forms: Sequence[Form]) -> bool:
    def layout(form: Form) -> object:
        steps = tuple(step for size, step in zip(form.shape, form.strides, strict=True) if size > 1)
        return form.numel(), steps, form.dtype.is_floating_point and form.dtype

    layouts = {layout(form) for form in forms if form.shape}
    return len(layouts) > 1


def _is_causal(call: Call) -> bool:
    """Such attention skips the scores above the diagonal."""
    if "attention" not in call.family:
        return False
    names = (argument.name for argument in private.schema_of(call.op).arguments)
    given = dict(zip(names, call.args, strict=False))
    given |= zip(call.names, call.keywords, strict=True)
    return given.get("is_causal") == Number(bool, True)


def _dtype(family: str, factor: Form) -> str:
    if factor.dtype in _DTYPES:
        return _DTYPES[factor.dtype]
    backends: Any = torch.backends
    library = backends.cudnn.conv if family.startswith("convolution") else backends.cuda.matmul
    return "tf32" if library.fp32_precision == "tf32" else "fp32"
