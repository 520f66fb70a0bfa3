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
from gradcost.engine.estimate.profile import estimating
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
from gradcost.engine.techniques.pipeline.job.check import Difference
from gradcost.engine.techniques.pipeline.job.messages import (
    Berth,
    Orders,
    StageReport,
    tensors_file,
    unpacked,
)
from gradcost.engine.techniques.pipeline.job.step import StageStep
from gradcost.engine.techniques.pipeline.runtime.transport import is_nccl
from gradcost.engine.techniques.pipeline.weighting import Weighting
from gradcost.engine.training.loop import Progress, measure
from gradcost.errors import SpecError
from gradcost.profile import Link

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_PROBE_BYTES = 4 * 2**20


def run_stage(orders: Orders, berth: Berth, progress: Progress) -> StageReport:
    spec = orders.request.spec
    import_libraries(spec)
    start_threads(spec.threads)
    if not spec.estimate:
        device = device_for(orders.devices[berth.stage])
        _join(orders, berth, device.torch)
        cap_memory(device.torch, process_limit(device.torch, orders.request))
        return _measured(orders, berth, device, _measured_link(berth, device.torch), progress)
    _join(orders, berth, HOST)
    widen_heap()
    with estimating(spec) as hollow_device:
        return _measured(orders, berth, hollow_device, None, progress)


def _measured(
    orders: Orders, berth: Berth, device: Device, link: Link | None, progress: Progress
) -> StageReport:
    spec = orders.request.spec
    differences: list[Difference] = []

    def build() -> StageStep:
        with berth.building:
            step = _own_step(orders, berth, device.torch)
            gc.collect()
        if berth.reference_file.exists():
            progress("checking against the unsplit model")
            differences.extend(step.differences())
        # Otherwise every stage would draw the same dropout masks.
        seed_everything(spec.seed + berth.stage + 1)
        return step

    save = partial(save_results, tensors_file(berth.folder, berth.stage))
    measured = measure(
        build, device, spec.steps, progress, save if orders.request.tensors_file else None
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


def _join(orders: Orders, berth: Berth, device: torch.device) -> None:
    # All the stages are on this machine, so nothing listens beyond it.
    os.environ |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), _LOOPBACK)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # NCCL refuses two ranks on one GPU.
    has_own_gpu = device.type == "cuda" and len(set(orders.devices)) == berth.stages
    distributed.init_process_group(
        "nccl" if has_own_gpu else "gloo",
        init_method=f"file://{berth.folder / 'store'}",
        rank=berth.stage,
        world_size=berth.stages,
        device_id=device if has_own_gpu else None,
        # The job has a time limit of its own.
        timeout=timedelta(days=7),
    )
    distributed.barrier()


def _own_step(orders: Orders, berth: Berth, device: torch.device) -> StageStep:
    spec = orders.request.spec
    workload = built_on_host(orders.request)
    if fingerprint(workload) != orders.fingerprint:
        raise SpecError(
            "model.factory: gives another model or batch each time, and every stage calls it. "
            "Draw from torch's, NumPy's or Python's global generator, or seed your own."
        )
    programs = Programs(workload.model, unpacked(orders.variants))
    pieces = microbatches_of(workload, spec)
    with modes_of(spec).entered(device):
        programs.signatures([piece.inputs for piece in pieces], device)
    weighting = Weighting(programs, pieces[0].inputs)
    return StageStep(workload, Cutting(programs, orders.cuts), weighting, spec, device, berth)


def _measured_link(berth: Berth, device: torch.device) -> Link | None:
    """From round trips between the first two stages. Stages that share a GPU have no such link."""
    link = None
    if berth.stages > 1 and berth.stage < 2 and (device.type == "cpu" or is_nccl(device)):
        small, large = (_one_way_seconds(berth.stage, size, device) for size in (8, _PROBE_BYTES))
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
