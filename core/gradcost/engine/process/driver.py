"""Decide whether a job sees GPUs, without starting CUDA in its process.

An engine process forks its ranks, and CUDA does not survive a fork. So torch is told to count
GPUs through NVML. But NVML also counts those whose driver is too old for torch's build, and then
anything that asks for the current stream fails, even an optimizer of CPU tensors.
"""

import os
import warnings

import torch

from gradcost import wire
from gradcost.errors import RecordingError
from gradcost.spec import Spec


def driver_fault() -> str | None:
    """Why CUDA cannot use the GPUs that are there. It starts CUDA in this process."""
    os.environ.pop(wire.NVML_CHECK, None)
    if not torch.cuda.device_count():
        return None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return None
    # torch's warning ends with the place in its C++ source.
    said = str(caught[0].message).partition(" (Triggered")[0] if caught else "CUDA does not start."
    return f"torch {torch.__version__} cannot use this machine's GPU. {said}"


def settle_gpus(spec: Spec) -> list[str]:
    """Hides the GPUs from a job that will not use them. Returns notes for its profile."""
    fault = _asked_in_a_child() if spec.device != "cpu" and torch.cuda.is_available() else None
    if spec.device == "cpu" or fault:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        os.environ.pop(wire.NVML_CHECK, None)
    if fault and spec.device == "cuda" and not spec.estimate:
        raise RecordingError(
            f"The device is cuda, but {fault} Update the driver, install a torch that suits it, "
            "or use the cpu device."
        )
    return (
        [f"These figures are for the CPU, because {fault}"]
        if fault and spec.device == "auto"
        else []
    )


def _asked_in_a_child() -> str | None:
    answer, theirs = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.write(theirs, (driver_fault() or "").encode())
        finally:
            os._exit(0)
    os.close(theirs)
    with open(answer, encoding="utf-8") as pipe:
        fault = pipe.read()
    os.waitpid(child, 0)
    return fault or None
