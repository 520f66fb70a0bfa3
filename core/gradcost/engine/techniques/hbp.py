"""The `hbp` strategy of a job."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from gradcost.engine.curvature.adaptive import AdaptiveNewton
from gradcost.engine.curvature.backprop import WAY_OUT, Passes, backpropagate, evaluate_for
from gradcost.engine.curvature.check import check_blocks
from gradcost.engine.curvature.forward import laid_out_like
from gradcost.engine.curvature.newton import limits_of, passes_for_step, take_step
from gradcost.engine.curvature.pace import untimed
from gradcost.engine.measure.recorder import claim_gradients, scope, span_for_module
from gradcost.engine.out_of_memory import unless_out_of_memory
from gradcost.engine.techniques.forecast import require_time, with_progress
from gradcost.engine.training.job import Job, Measure, Outcome, Part, part_in
from gradcost.engine.training.step import Proceed, Step
from gradcost.engine.verify.compare import NO_ROOM_TO_CHECK
from gradcost.profile import BlockSummary, HbpSummary
from gradcost.spec.techniques.curvature import Curvature, Hbp

_ONE_PRODUCT = (
    "{} do their work when they are used. The step builds them, and multiplies the first "
    "one by its gradient. Each further product costs about as much as that one, or less."
)
_FEWER_PRODUCTS = " Fewer cg_iterations shorten each solve."


class _Choice(NamedTuple):
    """What a first pass has found out."""

    curvature: Curvature
    reason: str
    blocks: list[BlockSummary]
    blocks_bytes: int
    # Whether the blocks put off their work until they are used.
    are_deferred: bool


class HbpPart(Part[Hbp]):
    retains_graph = True

    def prepare(self, step: Step) -> None:
        section = self.section
        self.losses: list[float] = []
        self.choice: _Choice | None = self.plan
        self._passes: Passes | None = None
        self.adaptive = None
        if section.alpha == "auto":
            self.adaptive = AdaptiveNewton(section, section.lr, around=step.around_forward)

    def gradients(self, step: Step, proceed: Proceed) -> None:
        passes = self._backpropagated(step)
        if self.choice is None:
            self.choice = self._choice_of(passes)
        _show(step, passes.gradients)
        if self.section.newton:
            self._passes = passes
            if step.is_saving:
                _show(step, {name: span.gradient() for name, span in passes.spans.items()})
        elif self.choice.are_deferred:
            name = next(name for name in passes.blocks if name in passes.gradients)
            title = f"{passes.blocks.method} product"
            with span_for_module(title, name.rpartition(".")[0], "curvature"):
                passes.blocks[name].multiply(passes.gradients[name])

    def update(self, step: Step, proceed: Proceed) -> None:
        passes, self._passes = self._passes, None
        if passes is not None:
            # As in `NewtonCG`, each is freed when its direction is found.
            step.workload.model.zero_grad()
            if self.adaptive:
                self.adaptive.step(step.workload, passes, limits_of(self.section))
            else:
                take_step(step.workload.model, passes, self.section)
            self.losses.append(float(passes.loss))
        proceed()

    def run(self, job: Job, proceed: Measure) -> Outcome:
        with with_progress(job) as reporting:
            return self._run(reporting, proceed)

    def _run(self, job: Job, proceed: Measure) -> Outcome:
        # First, so that a model which is refused is refused at once.
        choice = self._chosen(job)
        job, curvature = job.planned(self.section, choice), choice.curvature
        job.progress("checking the blocks against autograd")
        check = unless_out_of_memory(
            lambda: check_blocks(job.workload_to_check(), curvature, job.device.torch)
        )
        plain_seconds, plain_peak_bytes = job.plain_cost()
        outcome = proceed(job)
        part = part_in(outcome.step, HbpPart)
        summary = HbpSummary(
            blocks=choice.blocks,
            blocks_bytes=choice.blocks_bytes,
            plain_step_seconds=plain_seconds,
            plain_step_peak_bytes=plain_peak_bytes,
            time_multiple=outcome.figures.step_seconds / plain_seconds,
            peak_multiple=outcome.figures.memory.step_peak_bytes / plain_peak_bytes,
            losses=part.losses if self.section.newton else None,
            method="exact" if curvature.exact else "recursion",
            reason=choice.reason,
        )
        notes = [*outcome.notes, *_notes(self.section, choice, part.adaptive)]
        return replace(outcome, check=check or NO_ROOM_TO_CHECK, summary=summary, notes=notes)

    def _chosen(self, job: Job) -> _Choice:
        job.progress("running a first Hessian pass")
        step = job.step()
        require_time(job, step, WAY_OUT + _FEWER_PRODUCTS * self.section.newton)
        choice = part_in(step, HbpPart).choice
        assert choice is not None
        return choice

    def _backpropagated(self, step: Step) -> Passes:
        if self.adaptive:
            return self.adaptive.passes(step.workload)
        curvature = self.choice.curvature if self.choice else self.section
        with step.around_forward():
            evaluation = evaluate_for(step.workload, curvature)
        if self.section.newton:
            return passes_for_step(evaluation, curvature, self.section)
        return backpropagate(evaluation, curvature, with_gradients=True)

    def _choice_of(self, passes: Passes) -> _Choice:
        blocks, adaptive = passes.blocks, self.adaptive
        curvature = (adaptive and adaptive.curvature) or self.section
        settled = curvature.model_copy(
            update={"exact": blocks.method == "exact", "fallback": False}
        )
        with untimed():
            summaries, blocks_bytes = blocks.summaries(), blocks.bytes
        reason = adaptive.reason if adaptive else blocks.reason
        return _Choice(settled, reason, summaries, blocks_bytes, passes.are_deferred)


def _notes(section: Hbp, choice: _Choice, adaptive: AdaptiveNewton | None) -> Iterator[str]:
    curvature = choice.curvature
    if not section.newton and choice.are_deferred:
        yield _ONE_PRODUCT.format("Exact blocks" if curvature.exact else "These blocks")
    if adaptive and adaptive.damping is not None:
        names = () if curvature.exact else ("average_input_jacobian", "average_parameter_jacobian")
        flags = "".join(f", {name}: {str(getattr(curvature, name)).lower()}" for name in names)
        yield (
            f"alpha: auto ran in mode {curvature.mode}{flags}. It ended with a step size of "
            f"{adaptive.step_size:.2g} and a damping of {adaptive.damping:.2g}."
        )


def _show(step: Step, gradients: dict[str, Tensor]) -> None:
    """Put them where the optimizer, the recorder and `--tensors` look."""
    with scope("backward", phase="backward"):
        for name, parameter in step.workload.model.named_parameters():
            if name in gradients:
                parameter.grad = laid_out_like(parameter, gradients[name])
    claim_gradients()
