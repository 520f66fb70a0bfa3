"""The `hbp` strategy of a job."""

from dataclasses import replace

from torch import Tensor

from gradcost.engine.curvature.backprop import Passes, backpropagate, evaluate_for
from gradcost.engine.curvature.check import check_blocks
from gradcost.engine.curvature.evaluation import Evaluation
from gradcost.engine.curvature.forward import laid_out_like
from gradcost.engine.curvature.newton import passes_for_step, take_step
from gradcost.engine.measure.recorder import claim_gradients, scope, span_for_module
from gradcost.engine.out_of_memory import unless_out_of_memory
from gradcost.engine.training.job import Job, Measure, Outcome, Part, part_in
from gradcost.engine.training.step import Proceed, Step
from gradcost.engine.verify.compare import NO_ROOM_TO_CHECK
from gradcost.profile import BlockSummary, HbpSummary
from gradcost.spec.techniques.curvature import Hbp

_ONE_PRODUCT = (
    "Exact blocks do their work when they are used. The step builds them, and multiplies the first "
    "one by its gradient. Each further product costs about as much as that one, or less."
)


class HbpPart(Part[Hbp]):
    retains_graph = True

    def prepare(self, step: Step) -> None:
        self.losses: list[float] = []
        self._passes: Passes | None = None

    def gradients(self, step: Step, proceed: Proceed) -> None:
        section = self.section
        if section.newton:
            self._passes = passes_for_step(self._evaluation(step), section, section)
            _show(step, self._passes.gradients)
            if step.is_saving:
                _show(step, {name: span.gradient() for name, span in self._passes.spans.items()})
            return
        passes = backpropagate(self._evaluation(step), section, with_gradients=True)
        _show(step, passes.gradients)
        if section.exact:
            name = next(name for name in passes.blocks if name in passes.gradients)
            with span_for_module("exact product", name.rpartition(".")[0], "curvature"):
                passes.blocks[name].multiply(passes.gradients[name])

    def update(self, step: Step, proceed: Proceed) -> None:
        passes, self._passes = self._passes, None
        if passes is not None:
            # As in `NewtonCG`, each is freed when its direction is found.
            step.workload.model.zero_grad()
            take_step(step.workload.model, passes, self.section)
            self.losses.append(float(passes.loss))
        proceed()

    def run(self, job: Job, proceed: Measure) -> Outcome:
        section = self.section
        # First, so that a model which is refused is refused at once.
        job.progress("running a first Hessian pass")
        blocks, blocks_bytes = self._summarised(job.step())
        job.progress("checking the blocks against autograd")
        check = unless_out_of_memory(
            lambda: check_blocks(job.workload_to_check(), section, job.device.torch)
        )
        plain_seconds, plain_peak_bytes = job.plain_cost()
        outcome = proceed(job)
        summary = HbpSummary(
            blocks=blocks,
            blocks_bytes=blocks_bytes,
            plain_step_seconds=plain_seconds,
            plain_step_peak_bytes=plain_peak_bytes,
            time_multiple=outcome.figures.step_seconds / plain_seconds,
            peak_multiple=outcome.figures.memory.step_peak_bytes / plain_peak_bytes,
            losses=part_in(outcome.step, HbpPart).losses if section.newton else None,
        )
        notes = outcome.notes + [_ONE_PRODUCT] * (section.exact and not section.newton)
        return replace(outcome, check=check or NO_ROOM_TO_CHECK, summary=summary, notes=notes)

    def _evaluation(self, step: Step) -> Evaluation:
        with step.around_forward():
            return evaluate_for(step.workload, self.section)

    def _summarised(self, step: Step) -> tuple[list[BlockSummary], int]:
        blocks = backpropagate(self._evaluation(step), self.section).blocks
        return blocks.summaries(), blocks.bytes


def _show(step: Step, gradients: dict[str, Tensor]) -> None:
    """Put them where the optimizer, the recorder and `--tensors` look."""
    with scope("backward", phase="backward"):
        for name, parameter in step.workload.model.named_parameters():
            if name in gradients:
                parameter.grad = laid_out_like(parameter, gradients[name])
    claim_gradients()
