"""One stage's share of a job's step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, distributed, nn

from gradcost.engine.models import Workload
from gradcost.engine.techniques.pipeline.cutting import Cutting
from gradcost.engine.techniques.pipeline.job import check
from gradcost.engine.techniques.pipeline.job.batch import (
    LossTaker,
    microbatches_of,
    modes_of,
    strategy_of,
)
from gradcost.engine.techniques.pipeline.job.messages import Rank
from gradcost.engine.techniques.pipeline.job.stopwatch import Stopwatch
from gradcost.engine.techniques.pipeline.nests import take_apart
from gradcost.engine.techniques.pipeline.runtime.runner import Runner
from gradcost.engine.techniques.pipeline.runtime.sums import anywhere
from gradcost.engine.techniques.pipeline.runtime.transport import is_nccl
from gradcost.engine.techniques.pipeline.shell import mirror
from gradcost.engine.techniques.pipeline.weighting import Weighting, warning_of
from gradcost.engine.training.step import Step
from gradcost.engine.verify.compare import Difference
from gradcost.engine.verify.determinism import deterministic
from gradcost.engine.verify.state import buffers_spared
from gradcost.profile import Lap, Task
from gradcost.spec import Optimizer, Spec


def tensors_read(workload: Workload, cutting: Cutting, stage: int, stages: int) -> list[Tensor]:
    """The tensors of the batch that a stage needs."""
    inputs = take_apart(workload.inputs)[1]
    parts = [p for key in cutting.programs.variants for p in cutting.parts(key)[stage::stages]]
    read = [inputs[part.program.inputs.index(value)] for part in parts for value in part.inputs]
    read += take_apart(workload.target)[1] if stage == stages - 1 else []
    return list({id(tensor): tensor for tensor in read}.values())


class StageStep(Step):
    def __init__(
        self,
        workload: Workload,
        cutting: Cutting,
        weighting: Weighting,
        spec: Spec,
        device: torch.device,
        rank: Rank,
    ) -> None:
        """It frees all that other stages hold."""
        self._held = cutting.held_by(rank.stage, rank.stages)
        self._is_last = rank.stage == rank.stages - 1
        read = {id(t) for t in tensors_read(workload, cutting, rank.stage, rank.stages)}
        cutting.keep(rank.stage, rank.stages, device)
        mirror(shell := nn.Module(), cutting.state, self._held)
        own = Workload(model=shell, inputs=(), loss=workload.loss if self._is_last else None)
        is_trained = any(parameter.requires_grad for parameter in own.modules().parameters())
        idle = {} if is_trained else {"optimizer": Optimizer(kind="none")}
        super().__init__(own, spec.model_copy(update=idle), device)
        self.workload = replace(workload, loss=own.loss).with_tensors(
            lambda t: (
                t.detach().to(device if id(t) in read else "meta").requires_grad_(t.requires_grad)
            )
        )
        # Of each step so far.
        self.steps: list[tuple[float, float, list[Lap]]] = []
        self.sent_bytes = 0
        self._cutting, self._spec, self._rank = cutting, spec, rank
        self._pieces = microbatches_of(self.workload, spec)
        self._losses = LossTaker(self._pieces, weighting, device)
        self._runner: Runner | None = None

    def __call__(self, before_update: Callable[[], None] | None = None) -> None:
        runner = self._runner = self._runner or self._new_runner()
        stopwatch = Stopwatch(self._rank.stage, self._device)

        @contextmanager
        def around(task: Task, part: int | None, microbatch: int | None) -> Iterator[None]:
            with self._rank.turn:
                with stopwatch.lap(task, part, microbatch):
                    yield
                if self._device.type == "cuda" and not is_nccl(self._device):
                    # The stages share a GPU, and the turn is not over until its kernels are.
                    torch.cuda.synchronize(self._device)

        self._run(runner, around)
        self.sent_bytes = runner.sent_bytes
        if before_update is not None:
            before_update()
        if self.optimizer is not None:
            with around("optimizer", None, None):
                self.update()
        self.steps.append(stopwatch.stop())

    def anywhere(self, condition: bool) -> bool:
        return anywhere(condition, range(self._rank.stages), self._device)

    def notes(self) -> list[str]:
        weights = self._losses.weights
        return [warning_of(weights)] if weights and weights.doubt else []

    def line_up(self) -> None:
        distributed.barrier()

    def differences(self) -> list[Difference]:
        """From the reference, in a step of its own that leaves nothing behind."""
        state = self._cutting.state
        with buffers_spared(state.model, with_attributes=True):
            with deterministic(state.model, self._device):
                last = self._run(self._new_runner(), None, keeps_output=True)
            with_buffers = not strategy_of(self._spec).deferred_batch_norm
            results = check.results_of(state, self._held, with_buffers)
            with torch.set_grad_enabled(self._spec.backward):
                results |= check.end_results(self.workload, last) if self._is_last else {}
            found = check.differences(results, self._rank.reference_file)
        self.clear_gradients()
        return found

    def _new_runner(self) -> Runner:
        return Runner(self._cutting, self._device)

    def _run(self, runner: Runner, around: Any, keeps_output: bool = False) -> Any:
        """On the last stage it gives the loss, or without backward the last output if asked."""
        microbatches, losses = [piece.inputs for piece in self._pieces], self._losses()
        flow = strategy_of(self._spec)
        with modes_of(self._spec).entered(self._device):
            if self._spec.backward:
                runner.run(flow, microbatches, losses.finish, losses.collect, around)
                return losses.total
            kept: dict[int, Any] = {}
            wanted = len(microbatches) - 1 if keeps_output else None
            runner.run(
                flow,
                microbatches,
                lambda i, out: out if i == wanted else None,
                kept.__setitem__,
                around,
            )
            return kept.get(len(microbatches) - 1)
