"""`data_parallel` in a job.

The engine's own process plays one rank of a fake process group. There the other techniques plan and
compile, with one rank's memory and without anybody to wait for. An estimate is measured there too.
A real job is measured in the ranks' processes, which are given the plans.
"""

import gc
import statistics
from dataclasses import replace
from functools import partial

import torch

from gradcost.engine.ops import estimating
from gradcost.engine.ranks.fake import as_rank
from gradcost.engine.techniques.data_parallel.private import shapes_left_to_dtensor
from gradcost.engine.techniques.data_parallel.rank import RankReport, RankRequest, run_rank
from gradcost.engine.techniques.data_parallel.reference import Reference, write_reference
from gradcost.engine.techniques.data_parallel.step import RankPart, Seat
from gradcost.engine.training.job import Job, Measure, Outcome, part_in
from gradcost.errors import JobFailedError
from gradcost.profile import Rank, Time
from gradcost.system.cgroups import usable_cores
from gradcost.units import format_bytes

_ESTIMATED = (
    "These are the figures of the rank with the highest peak, of {} ranks. It sends {} in each "
    "step."
)
_NO_STATE = (
    "zero1 shards the optimizer's state, but the spec has no optimizer, so these figures are "
    "those of ddp. Set optimizer to see what zero1 saves."
)
_SHARED_CORES = (
    "The {} ranks shared {} cores. So a step's time is the processor time of the busiest rank, "
    "which leaves out its waiting."
)


class DataParallelPart(RankPart):
    def run(self, job: Job, proceed: Measure) -> Outcome:
        outcome = (self._estimated if estimating.is_on() else self._on_ranks)(job, proceed)
        is_idle = self.section.kind == "zero1" and job.spec.optimizer.kind == "none"
        return replace(outcome, notes=outcome.notes + [_NO_STATE] * is_idle)

    def _estimated(self, job: Job, proceed: Measure) -> Outcome:
        count = self.section.devices
        rank = _fullest(job, count) if self.section.kind == "zero1" else 0

        def measure(planned: Job) -> Outcome:
            seat = replace(planned.plans[self.section.name], is_measured=True)
            outcome = planned.planned(self.section, seat).measure()
            sent_bytes = part_in(outcome.step, RankPart).sent_bytes
            return replace(
                outcome,
                ranks=[Rank(rank=rank, memory=outcome.figures.memory, sent_bytes=sent_bytes)],
                notes=[_ESTIMATED.format(count, format_bytes(sent_bytes))] * (count > 1),
            )

        with as_rank(rank, count), shapes_left_to_dtensor():
            return proceed(replace(job.planned(self.section, Seat()), measurer=measure))

    def _on_ranks(self, job: Job, proceed: Measure) -> Outcome:
        assert job.ranks is not None
        devices = _devices(job, self.section.devices)
        job.progress("running the unsharded model")
        reference = write_reference(job, job.ranks.folder / "reference.safetensors")
        measure = partial(self._measured, devices, reference)
        job = replace(job.planned(self.section, Seat(shares=reference.shares)), measurer=measure)
        with as_rank(0, self.section.devices):
            return proceed(job).with_finding(reference.finding)

    def _measured(self, devices: list[str], reference: Reference, job: Job) -> Outcome:
        assert job.ranks is not None
        # Only now is nothing left that holds this process's model.
        gc.collect()
        torch.cuda.empty_cache()
        asked = RankRequest(
            request=job.request,
            parts=job.parts,
            plans={name: plan for name, plan in job.plans.items() if name != self.section.name},
            devices=devices,
            shares=reference.shares,
            reference=None if reference.obstacle else job.ranks.folder / "reference.safetensors",
        )
        work, patience = partial(run_rank, asked), self.section.timeout_seconds
        reports: list[RankReport] = job.ranks.run(
            work, job.request, 0, job.progress, "Rank", patience
        )
        ranks = [Rank(rank=n, memory=own.figures.memory) for n, own in enumerate(reports)]
        fullest = max(ranks, key=lambda rank: rank.memory.peak_bytes)
        figures, cores = reports[fullest.rank].figures, usable_cores() // job.spec.threads
        is_crowded = job.device.torch.type == "cpu" and len(ranks) > max(cores, 1)
        return Outcome(
            figures=replace(figures, time=_busiest(figures.time, reports))
            if is_crowded
            else figures,
            built=reports[0].built,
            check=reference.verdict([each for own in reports for each in own.differences]),
            ranks=ranks,
            notes=[_SHARED_CORES.format(len(ranks), usable_cores())] * is_crowded,
            error=_over_limit(job, fullest),
        )


def _devices(job: Job, count: int) -> list[str]:
    if job.device.torch.type == "cpu":
        return ["cpu"] * count
    if (gpus := torch.cuda.device_count()) < count:
        raise JobFailedError(
            f"data_parallel.devices: is {count}, but each rank needs a GPU of its own, and this "
            f"job has {gpus}. Add estimate: true, or use fewer devices.",
            "unmeasurable",
        )
    return [f"cuda:{rank}" for rank in range(count)]


def _fullest(job: Job, count: int) -> int:
    """ZeRO-1 gives each parameter, from the largest down, to the rank that has least so far."""
    parameters = job.up_to("lora").step().workload.model.parameters()
    sizes = sorted((p.numel() for p in parameters if p.requires_grad), reverse=True)
    loads = [0] * min(count, len(sizes) or 1)
    for size in sizes:
        loads[loads.index(min(loads))] += size
    return loads.index(max(loads))


def _busiest(time: Time, reports: list[RankReport]) -> Time:
    samples = [*map(max, zip(*(own.busy_seconds for own in reports), strict=True))]
    changes = {"samples_seconds": samples, "step_seconds": statistics.median(samples)}
    return time.model_copy(update=changes | {"simulated": True})


def _over_limit(job: Job, fullest: Rank) -> JobFailedError | None:
    limit, peak_bytes = job.spec.memory_limit, fullest.memory.peak_bytes
    if limit is None or peak_bytes <= limit:
        return None
    return JobFailedError(
        f"Rank {fullest.rank} needs {format_bytes(peak_bytes)}, but memory_limit is "
        f"{format_bytes(limit)}. Use more devices or a smaller batch, or set data_parallel.kind "
        "to fsdp.",
        "out_of_memory",
    )
