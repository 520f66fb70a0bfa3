"""The `hbp` strategy of a job."""

import gc
from collections.abc import Callable

import torch
from torch import Tensor

from gradcost.engine.curvature.backprop import backpropagate, evaluate_for
from gradcost.engine.curvature.check import check_blocks, spec_for_check
from gradcost.engine.curvature.evaluation import Evaluation
from gradcost.engine.curvature.forward import laid_out_like
from gradcost.engine.curvature.newton import passes_for_step, take_step
from gradcost.engine.job import Bench, Verdict
from gradcost.engine.measure.recorder import claim_gradients, scope, span_for_module
from gradcost.engine.models import Workload, build_workload
from gradcost.engine.out_of_memory import unless_out_of_memory
from gradcost.engine.training.loop import Measurement
from gradcost.engine.training.step import Step
from gradcost.engine.verify.compare import NO_ROOM_TO_CHECK
from gradcost.profile import BlockSummary, Check, HbpSummary
from gradcost.spec import Spec
from gradcost.spec.strategies import Hbp

_ONE_PRODUCT = (
    "Exact blocks do their work when they are used. The step builds them, and multiplies the first "
    "one by its gradient. Each further product costs about as much as that one, or less."
)


class HbpStep(Step):
    def __init__(self, workload: Workload, spec: Spec, device: torch.device) -> None:
        super().__init__(workload, spec, device)
        assert isinstance(spec.strategy, Hbp)
        self._strategy = spec.strategy
        self.losses: list[float] = []

    def __call__(self, before_update: Callable[[], None] | None = None) -> None:
        if not self._strategy.newton:
            super().__call__(before_update)
            return
        passes = passes_for_step(self.evaluation(), self._strategy, self._strategy)
        self._show(passes.gradients)
        if before_update is not None:
            self._show({name: span.gradient() for name, span in passes.spans.items()})
            before_update()
        # As in `NewtonCG`, each is freed when its direction is found.
        self.workload.model.zero_grad()
        take_step(self.workload.model, passes, self._strategy)
        self.losses.append(float(passes.loss))

    def evaluation(self) -> Evaluation:
        with self._autocast():
            return evaluate_for(self.workload, self._strategy)

    def _differentiate(self, _: object) -> None:
        passes = backpropagate(self.evaluation(), self._strategy, with_gradients=True)
        self._show(passes.gradients)
        if self._strategy.exact:
            name = next(name for name in passes.blocks if name in passes.gradients)
            with span_for_module("exact product", name.rpartition(".")[0], "curvature"):
                passes.blocks[name].multiply(passes.gradients[name])

    def _show(self, gradients: dict[str, Tensor]) -> None:
        """Put them where the optimizer, the recorder and `--tensors` look."""
        with scope("backward", phase="backward"):
            for name, parameter in self.workload.model.named_parameters():
                if name in gradients:
                    parameter.grad = laid_out_like(parameter, gradients[name])
        claim_gradients()


def run_hbp(bench: Bench) -> tuple[Measurement, Verdict]:
    strategy = bench.request.spec.strategy
    assert isinstance(strategy, Hbp)
    # First, so that a model which is refused is refused at once.
    bench.progress("running a first Hessian pass")
    blocks, blocks_bytes = _summarised(bench, strategy)
    bench.progress("checking the blocks against autograd")
    check = unless_out_of_memory(lambda: _check(bench, strategy)) or NO_ROOM_TO_CHECK
    plain_seconds, plain_peak_bytes = bench.plain_cost()
    gc.collect()
    measured = bench.measure(HbpStep)
    assert isinstance(measured.step, HbpStep)
    summary = HbpSummary(
        blocks=blocks,
        blocks_bytes=blocks_bytes,
        plain_step_seconds=plain_seconds,
        plain_step_peak_bytes=plain_peak_bytes,
        time_multiple=measured.time.step_seconds / plain_seconds,
        peak_multiple=measured.memory.step_peak_bytes / plain_peak_bytes,
        losses=measured.step.losses if strategy.newton else None,
    )
    notes = [_ONE_PRODUCT] if strategy.exact and not strategy.newton else []
    return measured, Verdict(check=check, strategy=summary.model_dump(), notes=notes)


def _built(bench: Bench, spec: Spec) -> HbpStep:
    return HbpStep(build_workload(bench.request), spec, bench.device.torch)


def _summarised(bench: Bench, strategy: Hbp) -> tuple[list[BlockSummary], int]:
    blocks = backpropagate(_built(bench, bench.request.spec).evaluation(), strategy).blocks
    return blocks.summaries(), blocks.bytes


def _check(bench: Bench, strategy: Hbp) -> Check:
    workload = _built(bench, spec_for_check(bench.request.spec)).workload
    return check_blocks(workload, strategy, bench.device.torch)
