"""Plan a pipeline job, have its stages measure it, and gather what they report."""

import gc
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from gradcost.engine.measure.figures import Figures
from gradcost.engine.ranks.join import fingerprint
from gradcost.engine.slicing.check import Finding, finding_of
from gradcost.engine.techniques.pipeline.job import check, summary
from gradcost.engine.techniques.pipeline.job.batch import Unsplit
from gradcost.engine.techniques.pipeline.job.messages import (
    RankRequest,
    StageReport,
    packed,
    reference_file,
    tensors_file,
)
from gradcost.engine.techniques.pipeline.job.planning import Layout, Planner
from gradcost.engine.techniques.pipeline.job.reference import Reference, write_reference
from gradcost.engine.techniques.pipeline.job.stage import run_stage
from gradcost.engine.training.job import Built, Job, Measure, Outcome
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
    finding: Finding
    built: Built
    notes: list[str]


class PipelinePart(Unsplit):
    def run(self, job: Job, proceed: Measure) -> Outcome:
        """The stages measure, and this process does not."""
        spec, stages, ranks = job.spec, self.section.stages, job.ranks
        assert ranks is not None
        devices, turns = _devices(job, stages)
        plan = _plan(job, ranks.folder, devices)
        # Only now is nothing left that holds this process's model.
        gc.collect()
        torch.cuda.empty_cache()
        work = partial(run_stage, plan.asked)
        reports = ranks.run(work, job.request, turns, job.progress, "Stage")
        if file := job.request.tensors_file:
            _merge_tensors([tensors_file(ranks.folder, stage) for stage in range(stages)], file)
        is_simulated = turns < stages or spec.estimate
        gathered = summary.Gathered(plan.layouts, stages, reports, is_simulated)
        notes = [] if spec.estimate else [*_notes(job, gathered, turns)]
        figures = Figures(
            memory=reports[gathered.fullest].memory,
            time=gathered.time,
            calls=gathered.calls,
            functions=gathered.functions,
            notes=notes + plan.notes + gathered.notes,
        )
        return Outcome(
            figures=figures,
            built=plan.built,
            check=_check(plan.reference, reports),
            summary=summary.without_times(gathered.summary) if spec.estimate else gathered.summary,
            error=_over_limit(spec, gathered.fullest, figures.memory.peak_bytes),
        ).with_finding(plan.finding)


def _over_limit(spec: Spec, stage: int, peak_bytes: int) -> JobFailedError | None:
    if spec.memory_limit is None or spec.estimate or peak_bytes <= spec.memory_limit:
        return None
    return JobFailedError(
        f"Stage {stage} needs {format_bytes(peak_bytes)}, but memory_limit is "
        f"{format_bytes(spec.memory_limit)}. Use more stages, or balance them by size.",
        "out_of_memory",
    )


def _devices(job: Job, stages: int) -> tuple[list[str], int]:
    """Each stage's device, and how many stages can compute at once undisturbed."""
    if job.device.torch.type == "cpu":
        return ["cpu"] * stages, max(1, usable_cores() // job.spec.threads)
    if (gpus := torch.cuda.device_count()) >= stages:
        return [f"cuda:{stage}" for stage in range(stages)], stages
    return [f"cuda:{stage % gpus}" for stage in range(stages)], 1


def _plan(job: Job, folder: Path, devices: list[str]) -> _Plan:
    spec = job.spec
    job.progress("exporting the model")
    planner = Planner(job)
    strategy = planner.part.section
    workload, first = planner.workload, planner.programs.first
    own_fingerprint = fingerprint(workload)
    layouts = {}
    for count in dict.fromkeys([strategy.stages, *(() if spec.estimate else strategy.predict)]):
        if count == strategy.stages or planner.has_room(count):
            job.progress(f"dry run of {count} {'stages' if count > 1 else 'stage'}")
            layouts[count] = planner.layout(count)
    asked = RankRequest(
        request=job.request,
        parts=job.parts,
        weights=planner.weights.values,
        devices=devices,
        cuts=layouts[strategy.stages].cuts,
        variants=packed(planner.programs.variants),
        fingerprint=own_fingerprint,
    )
    reference = None
    if not spec.estimate:
        job.progress("running the unsplit model")
        reference = write_reference(planner, reference_file(folder))
    notes = [*workload.notes, *first.notes]
    if first.export_error:
        notes.append(f"The model is cut only between its children, because {first.export_error}.")
    return _Plan(
        asked=asked,
        layouts=layouts,
        reference=reference,
        finding=(reference and reference.finding) or finding_of(planner.weights),
        built=Built.of(workload)._replace(sums_loss=None),
        notes=notes,
    )


def _check(reference: Reference | None, reports: list[StageReport]) -> Check:
    if reference is None:
        return _TOO_LARGE
    differences = [difference for report in reports for difference in report.differences]
    verdict = check.verdict(differences, reference.names, reference.dtypes)
    return _OTHER_DRAWS if verdict.passed is False and reference.has_drawn else verdict


def _notes(job: Job, gathered: summary.Gathered, turns: int) -> Iterator[str]:
    if gathered.is_simulated:
        room = f"cores for {turns}" if job.device.torch.type == "cpu" else "fewer GPUs"
        yield (
            f"There are {gathered.stages} stages, but {room}. They took turns, so bytes and "
            "functions are measured, but the step's time, the idle times and the timeline are "
            "simulated from the measured tasks. Ignore the time of the function `wait`."
        )
    if gathered.link is None and len(gathered.layouts) + gathered.stages > 2:
        yield "No link between two devices could be measured, so simulated transfers take no time."
    for count, layout in gathered.layouts.items():
        if layout.forecast is None:
            yield f"There is no prediction for {count} stages: one of them did not fit here."


def _merge_tensors(files: list[Path], merged: Path) -> None:
    from safetensors.torch import load_file, save_file

    save_file({key: t for file in files for key, t in load_file(file).items()}, merged)
