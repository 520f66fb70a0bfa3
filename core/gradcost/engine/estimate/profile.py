"""Predict a profile: run the strategy on untouched tensors, and keep its bytes but no time."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from gradcost.engine.estimate.addresses import shortage
from gradcost.engine.estimate.cuda import workspace_bytes
from gradcost.engine.estimate.session import EstimatedDevice, kernels_skipped
from gradcost.engine.estimate.step_time import NO_TIME, predicted_time
from gradcost.engine.measure.recorder.calls import Call
from gradcost.engine.ops import estimating
from gradcost.engine.out_of_memory import is_out_of_memory
from gradcost.errors import EstimateError
from gradcost.profile import Check, Function, Memory, Phase, Profile, Work
from gradcost.spec import Spec
from gradcost.units import format_bytes

_NO_CHECK = Check(passed=None, max_error=None, note="An estimate computes no gradient to check.")
_NO_CARD = (
    "This estimate includes {} for cuBLAS, as on an H100. It leaves out the CUDA context and the "
    "gaps in the allocator's cache. Name a card with --gpu to have them counted."
)
_CONVOLUTIONS = (
    "cuDNN's workspace is taken to be as large as a convolution's tensors, unless they are "
    "channels-last. cuDNN picks its own algorithm, and may take more or less."
)


@contextmanager
def estimate_session(spec: Spec) -> Iterator[EstimatedDevice]:
    is_cuda = spec.device == "cuda" or (spec.device == "auto" and torch.cuda.is_available())
    device = EstimatedDevice("cuda" if is_cuda else "cpu", spec.backward, spec.card)
    try:
        with kernels_skipped(device.target, __file__, device.card):
            assert estimating.state is not None
            estimating.state.expandable_segments = spec.expandable_segments
            yield device
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise EstimateError(f"The step cannot be estimated: {shortage()}") from error


def as_estimate(profile: Profile, calls: list[Call], sums_loss: bool | None) -> Profile:
    """Call it inside `estimate_session`."""
    state = estimating.state
    assert state is not None
    flops: Counter[Phase] = Counter()
    by_module: Counter[str] = Counter()
    for call in calls:
        flops[call.phase] += call.self_flops
        if call.self_flops and call.module is not None:
            by_module[call.module] += call.self_flops
    work = Work(
        flops=flops.total(),
        flops_by_phase=+flops,
        flops_by_module=by_module,
        relative_cost=profile.time.step_seconds or 0,
        has_batch_statistics=None if profile.spec.ranks else state.has_batch_statistics,
        sums_loss=sums_loss,
    )
    notes = list(profile.notes)
    if state.target == "cuda":
        if state.card is None:
            notes.append(_NO_CARD.format(format_bytes(workspace_bytes(profile.spec.backward))))
        notes += [_CONVOLUTIONS] * any(call.name == "aten::convolution" for call in calls)
    time, time_notes = predicted_time(profile, calls, state.card) if state.card else (NO_TIME, [])
    return profile.model_copy(
        update={
            "estimated": True,
            "environment": profile.environment.model_copy(update={"device": state.target}),
            "memory": untimed_memory(profile.memory),
            "ranks": profile.ranks
            and [
                rank.model_copy(update={"memory": untimed_memory(rank.memory)})
                for rank in profile.ranks
            ],
            "time": time,
            "work": work,
            "check": _NO_CHECK.model_copy(update={"adds_up": profile.check.adds_up}),
            "functions": untimed(profile.functions),
            "notes": notes + time_notes,
        }
    )


def untimed(functions: list[Function]) -> list[Function]:
    return [f.model_copy(update={"seconds": None, "self_seconds": None}) for f in functions]


def untimed_memory(memory: Memory) -> Memory:
    timeline = [moment.model_copy(update={"seconds": None}) for moment in memory.timeline]
    return memory.model_copy(update={"timeline": timeline})
