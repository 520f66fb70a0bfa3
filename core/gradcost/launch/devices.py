"""Settle which devices a worker owns, and what it has to offer."""

import json
import logging
import platform
import re
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from typing import Any

import gradcost
from gradcost.errors import SettingError
from gradcost.launch import memory
from gradcost.launch.environment import harmless_variables
from gradcost.schema.job import Hardware
from gradcost.spec.needs import LIBRARIES
from gradcost.system.processor import cpu_name

logger = logging.getLogger(__name__)


def hardware_of(asked: Sequence[str], memory_limit_bytes: int | None) -> dict[str, Hardware]:
    """Names are `cpu`, `cuda:0`, or `cuda` for every GPU. By default the CPU and every GPU."""
    asked = [name.lower() for name in asked]
    for name in asked:
        if not re.fullmatch(r"cpu|cuda(:\d+)?", name):
            raise SettingError(f"--device is {name!r}. Use cpu, cuda, or one GPU such as cuda:0.")
    # Only torch can tell the GPUs, and it takes seconds to load.
    probed: Any = {"gpus": [], "fault": None} if set(asked) == {"cpu"} else _probe()
    found, fault = probed["gpus"], probed["fault"]
    gpus = {f"cuda:{index}": Hardware(**gpu) for index, gpu in enumerate(found)}
    cpu = Hardware(name=cpu_name(), memory_bytes=memory_limit_bytes or memory.total_bytes())
    devices: list[str] = []
    for name in asked:
        if name != "cpu" and not (gpus and name in ("cuda", *gpus)):
            seen = ", ".join(gpus) or "no GPU"
            why = fault or f"torch finds {seen} on this machine."
            raise SettingError(
                f"--device is {name}, but {why} Use --device cpu, or leave the flag out."
            )
        devices += gpus if name == "cuda" else [name]
    if fault:
        logger.warning("Jobs run on the CPU, because %s", fault)
    every = gpus | {"cpu": cpu}
    return {name: every[name] for name in devices or every}


def _probe() -> Any:
    probe = subprocess.run(
        [sys.executable, "-P", "-m", "gradcost.engine.process.probe"],
        env=harmless_variables(),
        capture_output=True,
        text=True,
        stdin=subprocess.DEVNULL,
    )
    if probe.returncode:
        raise SettingError(
            "torch cannot be imported in this environment. Repair or reinstall it. The import "
            f"ended with:\n{probe.stderr[-2000:]}"
        )
    return json.loads(probe.stdout.splitlines()[-1])


def library_versions() -> dict[str, str]:
    versions = {"gradcost": gradcost.__version__, "python": platform.python_version()}
    for library in [name for name in LIBRARIES if name not in versions]:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return versions
