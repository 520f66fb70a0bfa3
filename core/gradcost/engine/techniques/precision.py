"""`precision`: put the model on its device in its dtype, and turn on autocast and loss scaling."""

from contextlib import AbstractContextManager, nullcontext

import torch

from gradcost.engine.ops import estimating
from gradcost.engine.training.job import Part
from gradcost.engine.training.step import Step
from gradcost.spec.techniques.precision import Precision

_SKIPPED = (
    "Gradients overflowed in float16, so some steps skipped their optimizer, and its time and "
    "bytes may be missing. Use amp-bf16."
)
_NOT_FINITE = (
    "Some weights became infinite or NaN in float16. The memory figures still hold, but the times "
    "may not. With Adam that is usual, since its epsilon rounds to zero. Use bf16 or amp-fp16 to "
    "train."
)


class PrecisionPart(Part[Precision]):
    def prepare(self, step: Step) -> None:
        self._device, cast = step.device, self.section.cast
        home = torch.device("cpu") if any(p.builds_on_host for p in step.plugins) else step.device
        # In one move, so that the device never holds the model in a wider dtype.
        step.workload = step.workload.placed(home, getattr(torch, cast) if cast else None)
        if self.section.scales_loss(step.spec):
            # The usual first scale of 2^16 overflows, and such a step skips its optimizer.
            step.scaler = torch.GradScaler(step.device.type, init_scale=1.0)

    def around_forward(self) -> AbstractContextManager[object]:
        dtype = self.section.autocast
        return torch.autocast(self._device.type, getattr(torch, dtype)) if dtype else nullcontext()

    def notes(self, step: Step) -> list[str]:
        if self.section.cast == "float16" and step.optimizer and not estimating.is_on():
            weights = (p for group in step.optimizer.param_groups for p in group["params"])
            return [] if all(weight.isfinite().all() for weight in weights) else [_NOT_FINITE]
        return [_SKIPPED] if step.scaler is not None and step.scaler.get_scale() < 1 else []
