"""Spec in, profile out."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from gradcost.engine.environment import describe
from gradcost.engine.measure import Progress, measure
from gradcost.engine.models import Workload, build_workload, import_libraries
from gradcost.engine.recorder.calls import Call
from gradcost.engine.recorder.devices import Device, device_for
from gradcost.engine.step import Step
from gradcost.profile import FORMAT, Check, Profile
from gradcost.spec import Spec
from gradcost.wire import Request

_STRATEGIES: dict[str, Callable[[Workload, Spec, torch.device], Step]] = {"plain": Step}

_NO_CHECK = Check(
    passed=None, max_error=None, note="Plain autograd is what other strategies are held against."
)
_LEFT_IN_EVAL = (
    "The factory returned the model in eval mode, so dropout and batch statistics are off. "
    "Call model.train() in it to measure training."
)


@dataclass(frozen=True)
class Result:
    profile: Profile
    calls: list[Call]


def device_of(spec: Spec) -> Device:
    if spec.device == "auto":
        return device_for("cuda" if torch.cuda.is_available() else "cpu")
    return device_for(spec.device)


def run(request: Request, progress: Progress = lambda _: None) -> Result:
    spec = request.spec
    device = device_of(spec)
    import_libraries(spec)
    torch.set_num_threads(spec.threads)

    def build() -> Step:
        return _STRATEGIES[spec.strategy.kind](build_workload(request), spec, device.torch)

    save = partial(_save_gradients, request.tensors_file) if request.tensors_file else None
    measured = measure(build, device, spec.steps, progress, save)
    workload = measured.step.workload
    left_in_eval = not (workload.model.training or spec.eval_mode) and spec.backward
    profile = Profile(
        format=FORMAT,
        spec=spec.model_copy(update={"model": spec.model.model_copy(update=workload.resolved)}),
        environment=describe(spec, device),
        estimated=False,
        memory=measured.memory,
        time=measured.time,
        check=_NO_CHECK,
        strategy={"kind": spec.strategy.kind},
        notes=measured.notes + [_LEFT_IN_EVAL] * left_in_eval,
        functions=measured.analysis.functions,
    )
    return Result(profile, measured.analysis.calls)


def _save_gradients(file: Path, step: Step) -> None:
    from safetensors.torch import save_file

    gradients = {
        # A copy, because safetensors refuses tensors that share a storage.
        f"grad/{name}": parameter.grad.to_dense().to("cpu", copy=True).contiguous()
        for name, parameter in step.workload.model.named_parameters()
        if parameter.grad is not None
    }
    save_file(gradients, file)
