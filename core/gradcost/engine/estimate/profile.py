"""Predict a profile: run the strategy on untouched tensors, and keep its bytes but no time."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gradcost.engine.estimate.session import EstimatedDevice, kernels_skipped
from gradcost.engine.ops import estimating
from gradcost.engine.out_of_memory import is_out_of_memory
from gradcost.engine.training.loop import Figures, Measurement
from gradcost.engine.training.slices import sums_loss
from gradcost.errors import EstimateError
from gradcost.profile import Check, Function, Memory, Phase, PipelineSummary, Profile, Time, Work
from gradcost.spec import Spec
from gradcost.units import format_bytes

_NO_TIME = Time(step_seconds=None, samples_seconds=[], recorded_seconds=None)
_NO_CHECK = Check(passed=None, max_error=None, note="An estimate computes no gradient to check.")
_UNVERIFIED = (
    "Estimates for CUDA are unverified: none has been held against a GPU. This one includes {} for "
    "cuBLAS, as on an H100. The CUDA context and the gaps in the allocator's cache come on top."
)
_CONVOLUTIONS = (
    "cuDNN's workspace for convolutions is not included, and can be as large as a layer."
)


def estimated_device(spec: Spec) -> EstimatedDevice:
    found = "cuda" if spec.device == "auto" and torch.cuda.is_available() else "cpu"
    return EstimatedDevice("cuda" if spec.device == "cuda" else found, spec.backward)


@contextmanager
def estimate_session(spec: Spec) -> Iterator[EstimatedDevice]:
    device = estimated_device(spec)
    try:
        with kernels_skipped(device.target, __file__):
            yield device
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise EstimateError(
            "The step cannot be estimated: this system does not give out that much address space, "
            "even untouched. Lift `ulimit -v` if it is set, or use a smaller batch."
        ) from error


def as_estimate(profile: Profile, measured: Figures, device: EstimatedDevice) -> Profile:
    """Call it inside `estimate_session`."""
    calls, state = measured.calls, estimating.state
    assert state is not None
    step = measured.step if isinstance(measured, Measurement) else None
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
        has_batch_statistics=state.has_batch_statistics if step else None,
        sums_loss=sums_loss(step.workload) if step else None,
    )
    notes = list(profile.notes)
    if device.target == "cuda":
        notes.append(_UNVERIFIED.format(format_bytes(device.workspace_bytes)))
        notes += [_CONVOLUTIONS] * any(call.name == "aten::convolution" for call in calls)
    return profile.model_copy(
        update={
            "estimated": True,
            "environment": profile.environment.model_copy(update={"device": device.target}),
            "memory": _untimed_memory(profile.memory),
            "time": _NO_TIME,
            "work": work,
            "check": _NO_CHECK,
            "strategy": _untimed_strategy(profile.strategy),
            "functions": _untimed(profile.functions),
            "notes": notes,
        }
    )


def _untimed(functions: list[Function]) -> list[Function]:
    return [f.model_copy(update={"seconds": None, "self_seconds": None}) for f in functions]


def _untimed_memory(memory: Memory) -> Memory:
    timeline = [moment.model_copy(update={"seconds": None}) for moment in memory.timeline]
    return memory.model_copy(update={"timeline": timeline})


def _untimed_strategy(strategy: dict[str, Any]) -> dict[str, Any]:
    if strategy["kind"] != "pipeline":
        return strategy
    summary = PipelineSummary.model_validate(strategy)
    stages = [
        stage.model_copy(
            update={
                "memory": _untimed_memory(stage.memory),
                "functions": _untimed(stage.functions),
                **dict.fromkeys(("busy_seconds", "idle_seconds")),
            }
        )
        for stage in summary.stages
    ]
    untimed: dict[str, Any] = {
        "bubble": None,
        "samples_per_second": None,
        "timeline": [],
        "simulated": False,
    }
    return summary.model_copy(update={"stages": stages, **untimed}).model_dump()
