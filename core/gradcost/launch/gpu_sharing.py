"""Notice other processes on a job's GPUs, whose work would be in its times.

`nvidia-smi` lists processes by the host's ids, or inside a container often not at all. So it is
asked before the engine starts, when all that it finds is someone else's, and then now and then.
"""

import shutil
import subprocess
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Self

import psutil

from gradcost.units import format_bytes

_PAUSE_SECONDS = 2.0
# An idle GPU shows a few MiB, or a few hundred with a display on it.
_IDLE_BYTES = 512 * 2**20


class GpuSharing:
    def __init__(self, may_use_gpu: bool) -> None:
        self._program = shutil.which("nvidia-smi") if may_use_gpu else None
        # By GPU: the most that others were seen to hold, which is 0 where it is not told.
        self._held_bytes: dict[str, int] = {}
        self._done = threading.Event()

    def __enter__(self) -> Self:
        for gpu, used in self._query("gpu=uuid,memory.used"):
            if _bytes(used) > _IDLE_BYTES:
                self._saw(gpu, _bytes(used))
        self.look(set())
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()

    def watch(self, engine_pid: Callable[[], int | None]) -> None:
        def keep_looking() -> None:
            while not self._done.wait(_PAUSE_SECONDS):
                with suppress(psutil.Error):
                    if (pid := engine_pid()) is not None:
                        self.look(_family(pid))

        if self._program:
            threading.Thread(target=keep_looking, name="gpu sharing", daemon=True).start()

    def look(self, own_pids: Collection[int]) -> None:
        listed: dict[str, dict[str, int]] = defaultdict(dict)
        for gpu, pid, used in self._query("compute-apps=gpu_uuid,pid,used_memory"):
            listed[gpu][pid] = _bytes(used)
        for gpu, held in listed.items():
            others = [count for pid, count in held.items() if pid not in map(str, own_pids)]
            if len(others) < len(held) or not own_pids:
                if others:
                    self._saw(gpu, sum(others))
            elif len(held) > len(own_pids):  # The ids are not ours, so only their number tells.
                self._saw(gpu, 0)

    def notes(self, gpus: Collection[str]) -> Iterator[str]:
        """`gpus` are the UUIDs of those that the job used."""
        for gpu in gpus:
            if (held := self._held_bytes.get(gpu.removeprefix("GPU-"))) is not None:
                holding = f", holding {format_bytes(held)}" * bool(held)
                yield (
                    f"Another process was using the GPU {gpu[:8]}{holding}. The memory figures "
                    "are this job's alone, but its times may be too long. Measure again on an "
                    "idle GPU if the times matter."
                )

    def _saw(self, gpu: str, held_bytes: int) -> None:
        key = gpu.removeprefix("GPU-")
        self._held_bytes[key] = max(held_bytes, self._held_bytes.get(key, 0))

    def _query(self, what: str) -> list[list[str]]:
        if self._program is None:
            return []
        command = [self._program, f"--query-{what}", "--format=csv,noheader,nounits"]
        try:
            run = subprocess.run(command, capture_output=True, text=True, timeout=5, check=True)
        except (OSError, subprocess.SubprocessError):
            return []
        rows = [[cell.strip() for cell in line.split(",")] for line in run.stdout.splitlines()]
        return [row for row in rows if len(row) == what.count(",") + 1]


def _family(pid: int) -> set[int]:
    return {pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))}


def _bytes(mebibytes: str) -> int:
    return int(mebibytes) * 2**20 if mebibytes.isdecimal() else 0
