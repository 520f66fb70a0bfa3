"""The `quantities` strategy of a job."""

from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from gradcost.engine.curvature.forward import laid_out_like
from gradcost.engine.curvature.samples.budget import Slicing, least_size, needs_of, unsliced
from gradcost.engine.curvature.samples.check import check_quantities
from gradcost.engine.curvature.samples.compute import WAY_OUT, compute, require_running_statistics
from gradcost.engine.curvature.samples.results import QuantityResults
from gradcost.engine.out_of_memory import unless_out_of_memory
from gradcost.engine.techniques.forecast import require_time, with_progress
from gradcost.engine.training.job import Job, Measure, Outcome, Part, part_in
from gradcost.engine.training.step import Proceed, Step
from gradcost.engine.verify.compare import NO_ROOM_TO_CHECK
from gradcost.errors import BudgetError
from gradcost.profile import ParameterPath, QuantitiesSummary
from gradcost.spec.techniques.budget import budget_bytes
from gradcost.spec.techniques.curvature import Quantities
from gradcost.units import format_bytes


class QuantitiesPart(Part[Quantities]):
    retains_graph = True

    def prepare(self, step: Step) -> None:
        require_running_statistics(step.workload.model)
        self._slicing: Slicing = self.plan or unsliced(step.workload)
        self._results: dict[str, Tensor] = {}

    def gradients(self, step: Step, proceed: Proceed) -> None:
        asked = self.section
        if step.is_saving or step.reads_gradients:
            asked = asked.model_copy(update={"names": [*dict.fromkeys([*asked.names, "grad"])]})
        with step.around_forward():
            results = compute(step.workload, asked, self._slicing)
        self._results = results.tensors()
        self.results_bytes = sum({t.data_ptr(): t.nbytes for t in self._results.values()}.values())
        # The last results, without their tensors.
        self.outline: QuantityResults = replace(results, _values={}, loss=torch.empty(0))
        self._loss = results.loss
        is_fused = step.optimizer is not None and step.optimizer.defaults.get("fused")
        for name, parameter in (
            step.workload.model.named_parameters() if step.reads_gradients else ()
        ):
            if results.paths.get(name, "unused") != "unused":
                gradient = results["grad"][name].to(parameter.dtype)
                parameter.grad = laid_out_like(parameter, gradient) if is_fused else gradient

    def results(self, step: Step) -> dict[str, Tensor]:
        return self._results

    def update(self, step: Step, proceed: Proceed) -> None:
        """The results live until the step ends, as they would in the user's loop."""
        proceed()
        self._results = {}
        del self._loss

    def run(self, job: Job, proceed: Measure) -> Outcome:
        with with_progress(job) as reporting:
            return self._run(reporting, proceed)

    def _run(self, job: Job, proceed: Measure) -> Outcome:
        plain_cost, budget = cache(partial(unless_out_of_memory, job.plain_cost)), None
        if self.section.step_budget is not None:
            plain = plain_cost()
            budget, slicing = self._within(self.section.step_budget, job.step(), plain)
            job = job.planned(self.section, slicing)
        require_time(job, job.step(), WAY_OUT)
        job.progress("checking the quantities against autograd")
        check = unless_out_of_memory(
            partial(check_quantities, job.workload_to_check(), self.section)
        )
        plain = plain_cost()
        outcome = proceed(job)
        summary = _summary(outcome, plain, budget)
        error = _over_budget(outcome.figures.memory.step_peak_bytes, summary)
        return replace(outcome, check=check or NO_ROOM_TO_CHECK, summary=summary, error=error)

    def _within(
        self, asked: int | str, step: Step, plain: tuple[float, int] | None
    ) -> tuple[int, Slicing]:
        """At least one sample: a job measures, so it can try what no prediction vouches for."""
        plain_bytes = plain[1] if plain else needs_of(step.workload, ["grad"]).plain_peak_bytes
        budget, whole = budget_bytes(asked, plain_bytes), unsliced(step.workload)
        with step.around_forward():
            size, tile = needs_of(step.workload, self.section.names).largest_slicing(budget, whole)
        return budget, Slicing(max(size, least_size(whole, self.section)), tile)


def _summary(
    outcome: Outcome, plain: tuple[float, int] | None, budget: int | None
) -> QuantitiesSummary:
    part, measured = part_in(outcome.step, QuantitiesPart), outcome.figures
    return QuantitiesSummary(
        parameters=[
            ParameterPath(parameter=name, path=path, skipped=part.outline.skipped.get(name))
            for name, path in part.outline.paths.items()
        ],
        slice_size=part.outline.slice_size,
        backward_passes=part.outline.backward_passes,
        results_bytes=part.results_bytes,
        step_budget_bytes=budget,
        plain_step_seconds=plain[0] if plain else None,
        plain_step_peak_bytes=plain[1] if plain else None,
        time_multiple=measured.step_seconds / plain[0] if plain else None,
        peak_multiple=measured.memory.step_peak_bytes / plain[1] if plain else None,
    )


def _over_budget(peak_bytes: int, summary: QuantitiesSummary) -> BudgetError | None:
    if summary.step_budget_bytes is None or peak_bytes <= summary.step_budget_bytes:
        return None
    return BudgetError(
        f"step_budget is {format_bytes(summary.step_budget_bytes)}, but the step peaked at "
        f"{format_bytes(peak_bytes)} in slices of {summary.slice_size}. The results alone take "
        f"{format_bytes(summary.results_bytes)}. Use a larger budget, or ask for fewer quantities.",
        peak_bytes,
    )
