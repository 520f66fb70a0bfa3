"""The `quantities` strategy of a job."""

import gc
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from gradcost.engine.curvature.check import spec_for_check
from gradcost.engine.curvature.forward import laid_out_like
from gradcost.engine.curvature.samples.budget import Slicing, least_size, needs_of, unsliced
from gradcost.engine.curvature.samples.check import check_quantities
from gradcost.engine.curvature.samples.compute import compute, require_running_statistics
from gradcost.engine.curvature.samples.results import QuantityResults
from gradcost.engine.job import Bench, Verdict
from gradcost.engine.models import Workload, build_workload
from gradcost.engine.out_of_memory import unless_out_of_memory
from gradcost.engine.training.loop import Measurement
from gradcost.engine.training.step import Step
from gradcost.engine.verify.compare import NO_ROOM_TO_CHECK
from gradcost.errors import BudgetError
from gradcost.profile import ParameterPath, QuantitiesSummary
from gradcost.spec import Spec
from gradcost.spec.strategies import Quantities, budget_bytes
from gradcost.units import format_bytes


class QuantitiesStep(Step):
    def __init__(
        self, workload: Workload, spec: Spec, device: torch.device, slicing: Slicing | None = None
    ) -> None:
        super().__init__(workload, spec, device)
        assert isinstance(spec.strategy, Quantities)
        require_running_statistics(self.workload.model)
        self._strategy, self._slicing = spec.strategy, slicing or unsliced(self.workload)
        self._saved: dict[str, Tensor] = {}
        # The last results, without their tensors.
        self.outline: QuantityResults | None = None
        self.results_bytes = 0

    def __call__(self, before_update: Callable[[], None] | None = None) -> None:
        strategy = self._strategy
        # What is saved and what an optimizer reads both have the gradient.
        if before_update is not None or self.optimizer is not None:
            strategy = strategy.model_copy(
                update={"names": [*dict.fromkeys([*strategy.names, "grad"])]}
            )
        with self._autocast():
            results = compute(self.workload, strategy, self._slicing)
        tensors = results.tensors()
        self.results_bytes = sum({t.data_ptr(): t.nbytes for t in tensors.values()}.values())
        self.outline = replace(results, _values={}, loss=torch.empty(0))
        if before_update is not None:
            self._saved = tensors
            before_update()
            self._saved = {}
        if self.optimizer is not None:
            is_fused = self.optimizer.defaults.get("fused")
            for name, parameter in self.workload.model.named_parameters():
                if results.paths.get(name, "unused") != "unused":
                    gradient = results["grad"][name].to(parameter.dtype)
                    parameter.grad = laid_out_like(parameter, gradient) if is_fused else gradient
            self.update()

    def results(self) -> dict[str, Tensor]:
        return self._saved

    def slicing_within(self, budget: int) -> Slicing:
        """At least one sample: a job measures, so it can try what no prediction vouches for."""
        with self._autocast():
            needs = needs_of(self.workload, self._strategy.names)
        size, tile = needs.largest_slicing(budget, self._slicing)
        return Slicing(max(size, least_size(self._slicing, self._strategy)), tile)


def run_quantities(bench: Bench) -> tuple[Measurement, Verdict]:
    spec = bench.request.spec
    strategy = spec.strategy
    assert isinstance(strategy, Quantities)
    bench.progress("checking the quantities against autograd")
    scratch = _built(bench, spec_for_check(spec))
    check = unless_out_of_memory(partial(check_quantities, scratch.workload, strategy))
    del scratch
    plain = unless_out_of_memory(bench.plain_cost)
    budget, slicing = None, None
    if strategy.step_budget is not None:
        scratch = _built(bench, spec)
        plain_bytes = plain[1] if plain else needs_of(scratch.workload, ["grad"]).plain_peak_bytes
        budget = budget_bytes(strategy.step_budget, plain_bytes)
        slicing = scratch.slicing_within(budget)
        del scratch
    gc.collect()
    measured = bench.measure(partial(QuantitiesStep, slicing=slicing))
    summary = _summary(measured, plain, budget)
    verdict = Verdict(
        check=check or NO_ROOM_TO_CHECK,
        strategy=summary.model_dump(),
        error=_over_budget(measured.memory.step_peak_bytes, summary),
    )
    return measured, verdict


def _built(bench: Bench, spec: Spec) -> QuantitiesStep:
    return QuantitiesStep(build_workload(bench.request), spec, bench.device.torch)


def _summary(
    measured: Measurement, plain: tuple[float, int] | None, budget: int | None
) -> QuantitiesSummary:
    step = measured.step
    assert isinstance(step, QuantitiesStep) and step.outline is not None
    return QuantitiesSummary(
        parameters=[
            ParameterPath(parameter=name, path=path, skipped=step.outline.skipped.get(name))
            for name, path in step.outline.paths.items()
        ],
        slice_size=step.outline.slice_size,
        backward_passes=step.outline.backward_passes,
        results_bytes=step.results_bytes,
        step_budget_bytes=budget,
        plain_step_seconds=plain[0] if plain else None,
        plain_step_peak_bytes=plain[1] if plain else None,
        time_multiple=measured.time.step_seconds / plain[0] if plain else None,
        peak_multiple=measured.memory.step_peak_bytes / plain[1] if plain else None,
    )


def _over_budget(peak_bytes: int, summary: QuantitiesSummary) -> BudgetError | None:
    if summary.step_budget_bytes is None or peak_bytes <= summary.step_budget_bytes:
        return None
    return BudgetError(
        f"step_budget is {format_bytes(summary.step_budget_bytes)}, but the step peaked at "
        f"{format_bytes(peak_bytes)} in slices of {summary.slice_size}. The results alone take "
        f"{format_bytes(summary.results_bytes)}. Use a larger budget, or ask for less.",
        peak_bytes,
    )
