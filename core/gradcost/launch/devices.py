"""Settle which devices a worker owns."""

import re
import subprocess
import sys
from collections.abc import Sequence

from gradcost.errors import SettingError


def worker_devices(asked: Sequence[str]) -> list[str]:
    """Names such as `cpu` and `cuda:0`. By default the CPU and every GPU; `cuda` is every GPU."""
    asked = [name.lower() for name in asked]
    for name in asked:
        if not re.fullmatch(r"cpu|cuda(:\d+)?", name):
            raise SettingError(f"--device is {name!r}. Use cpu, cuda, or one GPU such as cuda:0.")
    gpus = [] if set(asked) == {"cpu"} else [f"cuda:{index}" for index in range(_gpu_count())]
    devices = []
    for name in asked:
        if name != "cpu" and not (gpus and name in ("cuda", *gpus)):
            found = ", ".join(gpus) or "no GPU"
            raise SettingError(f"--device is {name}, but torch finds {found} on this machine.")
        devices += gpus if name == "cuda" else [name]
    return list(dict.fromkeys(devices)) or [*gpus, "cpu"]


def _gpu_count() -> int:
    command = [sys.executable, "-P", "-m", "gradcost.engine.probe"]
    probe = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if probe.returncode:
        raise SettingError(f"torch does not load in this environment:\n{probe.stderr[-2000:]}")
    return int(probe.stdout.split()[-1])
