"""One training step: forward, loss, backward and the optimizer."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from gradcost.engine.measure.recorder import scope
from gradcost.engine.models import Workload
from gradcost.engine.training.optimizers import make_optimizer
from gradcost.engine.training.slices import Slice, slices_of
from gradcost.errors import SpecError
from gradcost.spec import Spec

CASTS = {"fp64": torch.float64, "bf16": torch.bfloat16}
AUTOCASTS = {"amp-bf16": torch.bfloat16, "amp-fp16": torch.float16}


class Step:
    """The plain strategy. It keeps nothing longer than `loss_fn(model(x), y).backward()` does."""

    def __init__(self, workload: Workload, spec: Spec, device: torch.device) -> None:
        self.workload = workload = workload.placed(device, CASTS.get(spec.precision))
        if spec.eval_mode:
            workload.model.eval()
        self.optimizer = make_optimizer(spec.optimizer, workload.modules(), device)
        self._backward = spec.backward
        self._device = device
        self._autocast_dtype = AUTOCASTS.get(spec.precision)
        self.slices = slices_of(workload, spec.accumulate, spec.batch_size)
        # The usual first scale of 2^16 overflows, and a step that overflows skips its optimizer.
        scaled = spec.precision == "amp-fp16" and self.optimizer is not None
        self._scaler = torch.GradScaler(device.type, init_scale=1.0) if scaled else None

    def __call__(self, before_update: Callable[[], None] | None = None) -> None:
        for piece in self.slices:
            if self._backward:
                self._differentiate(piece)
            else:
                with scope("forward"), torch.no_grad(), self._autocast():
                    piece.workload.forward()
        if before_update is not None:
            before_update()
        self.update()

    def update(self) -> None:
        if self.optimizer is not None:
            with scope("optimizer", phase="optimizer"):
                self._update(self.optimizer)

    def results(self) -> dict[str, Tensor]:
        """What `--tensors` saves. It is asked for right before the update."""
        parameters = self.workload.model.named_parameters()
        return {f"grad/{name}": p.grad for name, p in parameters if p.grad is not None}

    def loss(self, piece: Slice) -> Tensor:
        with self._autocast():
            with scope("forward"):
                output = piece.workload.forward()
            with scope("loss"):
                loss = piece.workload.loss_of(output)
                del output
                loss = loss if piece.weight == 1 else loss * piece.weight
                return loss if self._scaler is None else self._scaler.scale(loss)

    def clear_gradients(self) -> None:
        self.workload.clear_gradients()

    def anywhere(self, condition: bool) -> bool:
        """Whether it holds in any of the processes that run this step together."""
        return condition

    def line_up(self) -> None:
        """Wait for those processes."""

    def notes(self) -> list[str]:
        notes = list(self.workload.notes)
        if self._scaler is not None and self._scaler.get_scale() < 1:
            notes.append(
                "Gradients overflowed in float16, so some steps skipped their optimizer, and its "
                "time and bytes may be missing. Use amp-bf16."
            )
        return notes

    def _differentiate(self, piece: Slice) -> None:
        loss = self.loss(piece)
        if not loss.requires_grad:
            raise SpecError(
                "backward: the loss depends on no trainable parameter. "
                "Set backward to false to measure the forward pass alone."
            )
        with scope("backward", phase="backward"):
            loss.backward()

    def _update(self, optimizer: torch.optim.Optimizer) -> None:
        if self._scaler is None:
            optimizer.step()
        else:
            self._scaler.step(optimizer)
            self._scaler.update()

    def _autocast(self) -> AbstractContextManager[object]:
        if self._autocast_dtype is None:
            return nullcontext()
        return torch.autocast(self._device.type, self._autocast_dtype)
