"""Find out what a kernel would give, and what it would take on the way, without running it.

torch's meta kernels tell shapes, and know nothing of workspace. So on a CPU a call that is small
enough really runs, once, on zeros. A larger one runs on two rows and on three, and is
extrapolated. All this happens on a thread that neither the recorder nor any mode can see.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradcost.engine.estimate.extrapolation import along_a_line, smaller_calls, with_storages
from gradcost.engine.estimate.workspaces import cuda_workspace_bytes
from gradcost.engine.ops import estimating, private
from gradcost.engine.ops.costs import seconds_of
from gradcost.engine.ops.flops import flops_of
from gradcost.engine.ops.forms import Call, Form, described, leaves, on_meta
from gradcost.engine.ops.gpu_seconds import has_rates, lone_seconds
from gradcost.engine.ops.gpu_work import Kernel, kernel_of
from gradcost.engine.verify.generators import RandomState

# What one trial may take. They bound an estimate's own memory and time.
TRIAL_BYTES = 128 * 10**6
_TRIAL_FLOPS = 5e9
# These have a workspace as large as their tensors, which nothing else tells.
_CONVOLUTIONS = ("convolution", "convolution_backward")
_RECURRENT = ("mkldnn_rnn_layer", "mkldnn_rnn_layer_backward")
_MORE_FOR_THESE = 4
# These begin by making their inputs contiguous.
_COPYING = ("softmax", "layer_norm", "group_norm", "nll_loss")
_FUSED = ("_native_multi_head_attention", "_transformer_encoder_layer_fwd")
_MATRIX_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "_grouped_mm")
# And these take nothing worth counting.
_FRUGAL = (
    *("flash_attention", "embedding", "copy_", "fill_", "zero_", "cat", "sum", "mean"),
    *("_fused_", "_amp_", "normal_", "uniform_", "bernoulli_"),
)
_MISSING = (
    "gradcost could not find out how much temporary memory the kernel of {} takes, so the peak "
    "may be off."
)
_GUESSED = (
    "A convolution is too large to try even on three samples, so its workspace is a guess. "
    "On small models, such guesses have put the peak 12% too low."
)
_NO_BF16 = (
    "The {} has no bfloat16 units. torch emulates them slowly and without fused attention, and "
    "some libraries refuse to. Use amp-fp16 or fp16 on this card."
)


class UnknownError(Exception):
    """The message says what about the op cannot be told."""


@dataclass(frozen=True, kw_only=True)
class Prediction:
    # With a Form for each tensor.
    result: Any
    workspace_bytes: int
    flops: int
    cost_seconds: float
    # Only for a card whose rates are known.
    kernel: Kernel | None


class KernelModel:
    def __init__(self, target: str, notes: set[str]) -> None:
        self._target, self._notes = target, notes
        self._known: dict[Call, Prediction] = {}
        self._thread = ThreadPoolExecutor(1, "kernel_model")

    def predict(self, call: Call) -> Prediction:
        if (prediction := self._known.get(call)) is None:
            prediction = self._known[call] = self._thread.submit(self._predict, call).result()
        return prediction

    def close(self) -> None:
        self._thread.shutdown()

    def _predict(self, call: Call) -> Prediction:
        try:
            result, flops = _by_shapes(call)
        except Exception as error:
            # A trial on zeros would not show a shape that depends on values.
            if private.schema_of(call.op).returns:
                is_absent = isinstance(error, NotImplementedError)
                reason = "torch has no rule for its shapes" if is_absent else str(error)
                raise UnknownError(reason.partition("\n")[0][:300]) from None
            result, workspace_bytes, flops = None, 0, 0
        else:
            workspace_bytes = 0
            # A trial would hand raw pointers to C, and those kernels have no workspace.
            if self._target == "cpu" and call.op.namespace != "bitsandbytes":
                result, workspace_bytes = _on_a_cpu(call, result, flops, self._notes)
            elif self._target == "cuda":
                workspace_bytes = _on_cuda(call, result, flops, self._notes)
        inputs, outputs = call.inputs, list(leaves(result, Form))
        seconds = seconds_of(
            call.family,
            inputs,
            outputs,
            self._target,
            flops=flops,
            is_half=any(form.dtype in (torch.float16, torch.bfloat16) for form in inputs + outputs),
            is_random=torch.Tag.nondeterministic_seeded in call.op.tags,
        )
        kernel = None
        if (card := estimating.state and estimating.state.card) and has_rates(card):
            kernel = kernel_of(call, outputs, flops)
            seconds = lone_seconds(kernel, card)
        return Prediction(
            result=result,
            workspace_bytes=workspace_bytes,
            flops=flops,
            cost_seconds=seconds,
            kernel=kernel,
        )


def _on_cuda(call: Call, result: Any, flops: int, notes: set[str]) -> int:
    """The workspace."""
    card = estimating.state.card if estimating.state else None
    if flops and card and not card.has_bf16 and call.inputs[0].dtype == torch.bfloat16:
        notes.add(_NO_BF16.format(card.name))
    # Its pointwise kernels convert as they read.
    copied_bytes = 0 if torch.Tag.pointwise in call.op.tags else _copied_bytes(call)
    return cuda_workspace_bytes(call, result) + copied_bytes


def _on_a_cpu(call: Call, result: Any, flops: int, notes: set[str]) -> tuple[Any, int]:
    """The result, and the workspace."""
    family = call.family
    if "embedding_bag" in family:
        notes.add(_MISSING.format("embedding_bag"))
    if _is_affordable(call, result, flops):
        with suppress(Exception):  # Zeros are not valid for every op.
            return _tried(call)
    # An op such as arange is given its size as a number, and would resize a smaller `out` to it.
    if "out" in call.names and len(call.inputs) == 1:
        return result, 0
    # A plain product chooses another kernel for few rows, and has next to no workspace.
    is_plain_product = family in _MATRIX_PRODUCTS and not _copied_bytes(call)
    # Attention's workspace is a line in the batch, but not in the positions of one sample.
    is_one_sample = family in _FUSED and call.args[0].shape[0] == 1
    is_in_rows = not (
        is_plain_product or is_one_sample or family in _RECURRENT or "flash" in family
    )
    for rows, calls in smaller_calls(call) if is_in_rows else ():
        with suppress(Exception):  # The reading may be wrong.
            if all(_is_affordable(small, *_by_shapes(small)) for small in calls):
                (two, at_two), (three, at_three) = map(_tried, calls)
                return with_storages(result, two, three, rows), along_a_line(at_two, at_three, rows)
    if family in (*_RECURRENT, *_FUSED):
        raise UnknownError(
            "only running it tells how much temporary memory it takes, and it is too large to run"
        )
    if family in _CONVOLUTIONS:
        notes.add(_GUESSED)
        # oneDNN copies a convolution's tensors into a layout of its own.
        made_bytes = _new_bytes(result) * (family == "convolution")
        return result, sum(form.bytes for form in call.inputs) + made_bytes
    is_known = torch.Tag.pointwise in call.op.tags or is_plain_product
    if not (is_known or any(word in family for word in (*_COPYING, *_FRUGAL))):
        notes.add(_MISSING.format(family))
    return result, _copied_bytes(call)


def _is_affordable(call: Call, result: Any, flops: int) -> bool:
    more = _MORE_FOR_THESE if call.family in (*_CONVOLUTIONS, *_RECURRENT) else 1
    size = sum(form.bytes for form in call.inputs) + _new_bytes(result) + _grown_bytes(call, result)
    if call.family in _FUSED:  # Its scores.
        samples, positions, _ = call.args[0].shape
        heads = call.args[4 if call.family == _FUSED[0] else 2]
        size += samples * heads.value * positions**2 * call.args[0].dtype.itemsize
    return size <= more * TRIAL_BYTES and flops <= more**2 * _TRIAL_FLOPS


def _by_shapes(call: Call) -> tuple[Any, int]:
    result, args, kwargs = on_meta(call)
    return described(result, args, kwargs), flops_of(call.op, args, kwargs, result)


def _tried(call: Call) -> tuple[Any, int]:
    def zeros(form: Form) -> Tensor:
        return torch.zeros(form.span, dtype=form.dtype).as_strided(form.shape, form.strides)

    args, kwargs = call.arguments(zeros)
    with RandomState([torch.default_generator]):
        result, peak_bytes = private.peak_bytes_of(lambda: call.op(*args, **kwargs))
    forms = described(result, args, kwargs)
    return forms, 0 if "out" in kwargs else max(0, peak_bytes - _new_bytes(forms))


def _copied_bytes(call: Call) -> int:
    """What a CPU kernel converts before it begins: to another dtype, or to no gaps."""
    if torch.Tag.pointwise in call.op.tags:
        floats = [f for f in call.inputs if f.shape and f.dtype.is_floating_point]
        widest = max((form.dtype.itemsize for form in floats), default=0)
        return sum(form.numel() * widest for form in floats if form.dtype.itemsize < widest)
    if call.family in _MATRIX_PRODUCTS:
        odd = [f for f in call.inputs[-2:] if 1 not in (*f.strides[-2:], *f.shape[-2:])]
        return sum(form.numel() * form.dtype.itemsize for form in odd)
    if any(word in call.family for word in _COPYING):
        return sum(f.numel() * f.dtype.itemsize for f in call.inputs if not _is_contiguous(f))
    return 0


def _is_contiguous(form: Form) -> bool:
    return torch.empty_strided(form.shape, form.strides, device="meta").is_contiguous()


def _new_bytes(result: Any) -> int:
    return sum(form.storage_bytes for form in leaves(result, Form) if form.argument is None)


def _grown_bytes(call: Call, result: Any) -> int:
    """An `out` may come empty, and be resized by the op."""
    inputs, forms = call.inputs, leaves(result, Form)
    return sum(f.bytes - inputs[f.argument].bytes for f in forms if f.argument is not None)
