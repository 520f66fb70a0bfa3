"""All that differs between recording on a CPU and on a CUDA device."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch.autograd.profiler import profile

from gradcost.engine.measure.recorder import private
from gradcost.errors import RecordingError
from gradcost.system.processor import cpu_name

# torch's CUDA allocator rounds each block up to a multiple of this.
CUDA_BLOCK_BYTES = 512


def allocated_bytes(size: int, device: torch.device) -> int:
    return size + -size % CUDA_BLOCK_BYTES if device.type == "cuda" else size


@dataclass(frozen=True, kw_only=True)
class Counters:
    """What a caching allocator says of itself. Peaks count from the last `reset_peaks`."""

    allocated_bytes: int
    reserved_bytes: int
    allocated_peak_bytes: int
    requested_peak_bytes: int
    reserved_peak_bytes: int


class Cpu:
    torch = torch.device("cpu")
    warm_up_steps = 1
    # For an estimate: what a block is rounded up to, and what libraries keep for themselves.
    block_bytes, workspace_bytes = 1, 0

    def name(self) -> str:
        return cpu_name()

    def profiler(self) -> profile:
        return private.host_profiler()

    def synchronize(self) -> None:
        pass

    def reset_peaks(self) -> None:
        pass

    def counters(self) -> Counters | None:
        """None where there is no pool, and the high-water mark stands in for one."""
        return None

    def kernel_ns(self, profiler: profile) -> Counter[int] | None:
        """Kernel time by the launching op's correlation id. None where ops run in line."""
        return None


class Cuda:
    # cuBLAS and cuDNN take their workspaces in the first step, where they would pass for a leak.
    # The second lets the allocator's cache settle around the optimizer's new state.
    warm_up_steps = 2
    block_bytes, workspace_bytes = 1, 0

    def __init__(self, index: int) -> None:
        self.torch = torch.device("cuda", index)

    def name(self) -> str:
        return torch.cuda.get_device_name(self.torch)

    def profiler(self) -> profile:
        return private.quiet_profiler(use_device="cuda")

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.torch)

    def reset_peaks(self) -> None:
        torch.cuda.reset_peak_memory_stats(self.torch)

    def counters(self) -> Counters:
        stats = torch.cuda.memory_stats(self.torch)
        return Counters(
            allocated_bytes=stats["allocated_bytes.all.current"],
            reserved_bytes=stats["reserved_bytes.all.current"],
            allocated_peak_bytes=stats["allocated_bytes.all.peak"],
            requested_peak_bytes=stats["requested_bytes.all.peak"],
            reserved_peak_bytes=stats["reserved_bytes.all.peak"],
        )

    def kernel_ns(self, profiler: profile) -> Counter[int]:
        times: Counter[int] = Counter()
        for event in private.flat_events(profiler):
            # A span is mirrored onto the device's track, where it covers the kernels again.
            if (
                event.device_type().name == "CUDA"
                and event.device_index() == self.torch.index
                and not event.is_user_annotation()
                and not getattr(event, "is_hidden_event", bool)()
            ):
                times[event.linked_correlation_id()] += event.duration_ns()
        return times


Device = Cpu | Cuda


def device_for(given: torch.device | str) -> Device:
    device = torch.device(given)
    if device.type == "cpu":
        return Cpu()
    if device.type != "cuda":
        raise RecordingError(
            f"gradcost records on cpu and cuda, but the device is {device}. Move the model to one "
            "of those two."
        )
    if not torch.cuda.is_available():
        raise RecordingError(
            f"The device is {device}, but torch {torch.__version__} finds no GPU here. "
            "Use the cpu device, or a machine with a GPU and a CUDA build of torch."
        )
    torch.cuda.init()
    if torch.cuda.get_allocator_backend() != "native":
        raise RecordingError(
            "Only torch's native CUDA allocator reports its blocks. "
            "Remove `backend` from PYTORCH_ALLOC_CONF and PYTORCH_CUDA_ALLOC_CONF."
        )
    return Cuda(torch.cuda.current_device() if device.index is None else device.index)
