"""Plan a pipeline job, have its stages measure it, and gather what they report."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from gradcost.engine.job import Bench, Verdict
from gradcost.engine.ranks.group import RankGroup
from gradcost.engine.techniques.pipeline.job import check, summary
from gradcost.engine.techniques.pipeline.job.batch import fingerprint, strategy_of
from gradcost.engine.techniques.pipeline.job.messages import (
    RankRequest,
    StageReport,
    packed,
    reference_file,
    tensors_file,
)
from gradcost.engine.techniques.pipeline.job.planning import Layout, Planner
from gradcost.engine.techniques.pipeline.job.reference import Reference, write_reference
from gradcost.engine.training.loop import Figures
from gradcost.errors import JobFailedError
from gradcost.profile import Check
from gradcost.spec import Spec
from gradcost.system.cgroups import usable_cores
from gradcost.units import format_bytes

_TOO_LARGE = Check(
    passed=None,
    max_error=None,
    note="The unsplit model does not fit in the job's memory, so there is nothing to compare with.",
)
_OTHER_DRAWS = Check(
    passed=None,
    max_error=None,
    note="The model draws from Python's or NumPy's random numbers, so no two runs can be compared.",
)


@dataclass(frozen=True, kw_only=True)
class _Plan:
    asked: RankRequest
    # By the number of stages.
    layouts: dict[int, Layout]
    reference: Reference | None
    resolved: dict[str, Any]
    is_training: bool
    notes: list[str]


def spawn_ranks(spec: Spec, folder: Path | None = None, is_untouched: bool = False) -> RankGroup:
    return RankGroup(strategy_of(spec).stages, folder, is_untouched)


def run_pipeline(bench: Bench) -> tuple[Figures, Verdict]:
    spec = bench.request.spec
    stages = strategy_of(spec).stages
    with ExitStack() as stack:
        ranks = bench.ranks or stack.enter_context(spawn_ranks(spec))
        devices, turns = _devices(bench, stages)
        plan = _plan(bench, ranks.folder, devices)
        # Only now is nothing left that holds this process's model.
        gc.collect()
        torch.cuda.empty_cache()
        reports = ranks.run(plan.asked, turns, bench.progress)
        if file := bench.request.tensors_file:
            _merge_tensors([tensors_file(ranks.folder, stage) for stage in range(stages)], file)
    gathered = summary.Gathered(
        plan.layouts, stages, reports, is_simulated=turns < stages or spec.estimate
    )
    figures = Figures(
        memory=reports[gathered.fullest].memory,
        time=gathered.time,
        calls=gathered.calls,
        functions=gathered.functions,
        resolved=plan.resolved,
        is_training=plan.is_training,
        notes=[
            *(() if spec.estimate else _notes(bench, gathered, turns)),
            *plan.notes,
            *gathered.notes,
        ],
    )
    verdict = Verdict(
        check=_check(plan.reference, reports),
        strategy=gathered.summary.model_dump(),
        error=_over_limit(spec, gathered.fullest, figures.memory.peak_bytes),
    )
    return figures, verdict.with_totals(plan.reference.totals if plan.reference else None)


def _over_limit(spec: Spec, stage: int, peak_bytes: int) -> JobFailedError | None:
    if spec.memory_limit is None or spec.estimate or peak_bytes <= spec.memory_limit:
        return None
    return JobFailedError(
        f"Stage {stage} needs {format_bytes(peak_bytes)}, but memory_limit is "
        f"{format_bytes(spec.memory_limit)}. Use more stages, or balance them by size.",
        "out_of_memory",
    )


def _devices(bench: Bench, stages: int) -> tuple[list[str], int]:
    """Each stage's device, and how many stages can compute at once undisturbed."""
    if bench.device.torch.type == "cpu":
        return ["cpu"] * stages, max(1, usable_cores() // bench.request.spec.threads)
    if (gpus := torch.cuda.device_count()) >= stages:
        return [f"cuda:{stage}" for stage in range(stages)], stages
    return [f"cuda:{stage % gpus}" for stage in range(stages)], 1


def _plan(bench: Bench, folder: Path, devices: list[str]) -> _Plan:
    spec = bench.request.spec
    strategy = strategy_of(spec)
    bench.progress("exporting the model")
    planner = Planner(bench.request, bench.device)
    workload, first = planner.workload, planner.programs.first
    own_fingerprint = fingerprint(workload)
    layouts = {}
    for count in dict.fromkeys([strategy.stages, *(() if spec.estimate else strategy.predict)]):
        if count == strategy.stages or planner.has_room(count):
            bench.progress(f"dry run of {count} {'stages' if count > 1 else 'stage'}")
            layouts[count] = planner.layout(count)
    asked = RankRequest(
        request=bench.request,
        devices=devices,
        cuts=layouts[strategy.stages].cuts,
        variants=packed(planner.programs.variants),
        fingerprint=own_fingerprint,
    )
    file, device, reference = reference_file(folder), bench.device.torch, None
    if not spec.estimate:
        bench.progress("running the unsplit model")
        reference = write_reference(
            workload, planner.programs, planner.weighting, spec, device, file
        )
    notes = [*workload.notes, *first.notes, *(reference.notes if reference else ())]
    if first.export_error:
        notes.append(f"The model is cut only between its children, because {first.export_error}.")
    return _Plan(
        asked=asked,
        layouts=layouts,
        reference=reference,
        resolved=workload.resolved,
        is_training=workload.model.training,
        notes=notes,
    )


def _check(reference: Reference | None, reports: list[StageReport]) -> Check:
    if reference is None:
        return _TOO_LARGE
    differences = [difference for report in reports for difference in report.differences]
    verdict = check.verdict(differences, reference.names, reference.dtype)
    return _OTHER_DRAWS if verdict.passed is False and reference.has_drawn else verdict


def _notes(bench: Bench, gathered: summary.Gathered, turns: int) -> Iterator[str]:
    if gathered.is_simulated:
        room = f"cores for {turns}" if bench.device.torch.type == "cpu" else "fewer GPUs"
        yield (
            f"There are {gathered.stages} stages, but {room}. They took turns, so bytes and "
            "functions are measured, but the step's time, the idle times and the timeline are "
            "simulated from the measured tasks. The time of `wait` means nothing."
        )
    if gathered.link is None and len(gathered.layouts) + gathered.stages > 2:
        yield "No link between two devices could be measured, so simulated transfers take no time."
    for count, layout in gathered.layouts.items():
        if layout.forecast is None:
            yield f"There is no prediction for {count} stages: one of them did not fit here."


def _merge_tensors(files: list[Path], merged: Path) -> None:
    from safetensors.torch import load_file, save_file

    save_file({key: t for file in files for key, t in load_file(file).items()}, merged)
