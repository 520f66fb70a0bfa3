"""What a strategy is given in a job, and what it hands back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from gradcost.engine.measure import Measurement, Progress, measure
from gradcost.engine.models import Workload, build_workload
from gradcost.engine.recorder.devices import Device
from gradcost.engine.step import Step
from gradcost.errors import GradcostError
from gradcost.profile import Check
from gradcost.spec import Spec
from gradcost.wire import Request


@dataclass(frozen=True)
class Bench:
    request: Request
    device: Device
    progress: Progress

    def measure(self, make_step: Callable[[Workload, Spec, torch.device], Step]) -> Measurement:
        """Build the model afresh, from its seed, and measure its step."""
        request, file = self.request, self.request.tensors_file

        def build() -> Step:
            return make_step(build_workload(request), request.spec, self.device.torch)

        save = partial(_save_gradients, file) if file else None
        return measure(build, self.device, request.spec.steps, self.progress, save)


@dataclass(frozen=True, kw_only=True)
class Verdict:
    check: Check
    # The profile's field of that name.
    strategy: dict[str, Any]
    notes: list[str] = field(default_factory=list)
    # It fails the job, which keeps its profile.
    error: GradcostError | None = None


def _save_gradients(file: Path, step: Step) -> None:
    from safetensors.torch import save_file

    gradients = {
        # A copy, because safetensors refuses tensors that share a storage.
        f"grad/{name}": parameter.grad.to_dense().to("cpu", copy=True).contiguous()
        for name, parameter in step.workload.model.named_parameters()
        if parameter.grad is not None
    }
    save_file(gradients, file)
