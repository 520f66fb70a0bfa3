"""The life of a stage's process: join the others, build the model, keep its share, measure."""

import gc
import os
import statistics
import sys
import time
from datetime import timedelta
from functools import partial

import torch
from torch import distributed

from gradcost.engine.estimate.addresses import widen_heap
from gradcost.engine.estimate.profile import estimate_session
from gradcost.engine.job import save_results
from gradcost.engine.measure.recorder.devices import Device, device_for
from gradcost.engine.models import import_libraries
from gradcost.engine.models.seeding import seed_everything
from gradcost.engine.out_of_memory import cap_memory, process_limit, start_threads
from gradcost.engine.techniques.pipeline.cutting import Cutting, Programs
from gradcost.engine.techniques.pipeline.job.batch import (
    HOST,
    built_on_host,
    fingerprint,
    microbatches_of,
    modes_of,
)
from gradcost.engine.techniques.pipeline.job.messages import (
    Rank,
    RankRequest,
    StageReport,
    tensors_file,
    unpacked,
)
from gradcost.engine.techniques.pipeline.job.step import StageStep
from gradcost.engine.techniques.pipeline.runtime.transport import is_nccl
from gradcost.engine.techniques.pipeline.weighting import Weighting
from gradcost.engine.training.loop import Progress, measure
from gradcost.engine.verify.compare import Difference
from gradcost.errors import SpecError
from gradcost.profile import Link

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_PROBE_BYTES = 4 * 2**20


def run_stage(asked: RankRequest, rank: Rank, progress: Progress) -> StageReport:
    spec = asked.request.spec
    import_libraries(spec)
    start_threads(spec.threads)
    if not spec.estimate:
        device = device_for(asked.devices[rank.stage])
        _join(asked, rank, device.torch)
        cap_memory(device.torch, process_limit(device.torch, asked.request))
        return _measured(asked, rank, device, _measured_link(rank, device.torch), progress)
    _join(asked, rank, HOST)
    widen_heap()
    with estimate_session(spec) as estimated_device:
        return _measured(asked, rank, estimated_device, None, progress)


def _measured(
    asked: RankRequest, rank: Rank, device: Device, link: Link | None, progress: Progress
) -> StageReport:
    spec = asked.request.spec
    differences: list[Difference] = []

    def build() -> StageStep:
        with rank.building:
            step = _own_step(asked, rank, device.torch)
            gc.collect()
        if rank.reference_file.exists():
            progress("checking against the unsplit model")
            differences.extend(step.differences())
        # Otherwise every stage would draw the same dropout masks.
        seed_everything(spec.seed + rank.stage + 1)
        return step

    save = partial(save_results, tensors_file(rank.folder, rank.stage))
    measured = measure(
        build, device, spec.steps, progress, save if asked.request.tensors_file else None
    )
    step = measured.step
    assert isinstance(step, StageStep)
    return StageReport(
        memory=measured.memory,
        calls=measured.calls,
        recorded_seconds=measured.time.recorded_seconds,
        notes=measured.notes,
        steps=step.steps[-len(measured.time.samples_seconds) :],
        sent_bytes=step.sent_bytes,
        differences=differences,
        link=link,
    )


def _join(asked: RankRequest, rank: Rank, device: torch.device) -> None:
    # All the stages are on this machine, so nothing listens beyond it.
    os.environ |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), _LOOPBACK)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # NCCL refuses two ranks on one GPU.
    has_own_gpu = device.type == "cuda" and len(set(asked.devices)) == rank.stages
    distributed.init_process_group(
        "nccl" if has_own_gpu else "gloo",
        init_method=f"file://{rank.folder / 'store'}",
        rank=rank.stage,
        world_size=rank.stages,
        device_id=device if has_own_gpu else None,
        # The job has a time limit of its own.
        timeout=timedelta(days=7),
    )
    distributed.barrier()


def _own_step(asked: RankRequest, rank: Rank, device: torch.device) -> StageStep:
    spec = asked.request.spec
    workload = built_on_host(asked.request)
    if fingerprint(workload) != asked.fingerprint:
        raise SpecError(
            "model.factory: gives another model or batch each time, and every stage calls it. "
            "Draw from torch's, NumPy's or Python's global generator, or seed your own."
        )
    programs = Programs(workload.model, unpacked(asked.variants))
    pieces = microbatches_of(workload, spec)
    with modes_of(spec).entered(device):
        programs.signatures([piece.inputs for piece in pieces], device)
    weighting = Weighting(programs, pieces[0].inputs)
    return StageStep(workload, Cutting(programs, asked.cuts), weighting, spec, device, rank)


def _measured_link(rank: Rank, device: torch.device) -> Link | None:
    """From round trips between the first two stages. Stages that share a GPU have no such link."""
    link = None
    if rank.stages > 1 and rank.stage < 2 and (device.type == "cpu" or is_nccl(device)):
        small, large = (_one_way_seconds(rank.stage, size, device) for size in (8, _PROBE_BYTES))
        link = Link(
            latency_seconds=small, bytes_per_second=_PROBE_BYTES / max(large - small, large / 2)
        )
    distributed.barrier()
    return link


def _one_way_seconds(stage: int, size: int, device: torch.device) -> float:
    tensor = torch.zeros(size, dtype=torch.uint8, device=device)
    calls = (distributed.send, distributed.recv)
    samples = []
    for _ in range(7):
        start = time.perf_counter()
        for call in calls[:: -1 if stage else 1]:
            call(tensor, 1 - stage)
        int(tensor[0])  # It waits for a GPU.
        samples.append((time.perf_counter() - start) / 2)
    return statistics.median(samples)
