"""Run a script's command until its steps are watched, and then stop all that it has started."""

import os
import shlex
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO

from gradcost import wire
from gradcost.engine import provenance
from gradcost.engine.script import exchange
from gradcost.engine.script.exchange import Inbox, Report
from gradcost.engine.script.overlay import remove_stubs
from gradcost.engine.script.result import Ending, write_result
from gradcost.errors import GradcostError, SpecError
from gradcost.schema.job import Failure
from gradcost.spec import ScriptModel
from gradcost.system.descendants import adopt_orphans, kill_descendants

_TICK_SECONDS = 0.05
# How long the first rank to finish waits for the others, beyond the time that it took itself.
_RANKS_SECONDS = 60
_TAIL_BYTES = 20_000
# torch says this when a tensor from a timed step is freed, which the ledger has allowed for.
_NOISE = b"Memory block of unknown size was allocated before the profiling started"
_HAS_TORCH = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('torch'))"
_FOR_AN_ESTIMATE = {
    "CUDA_VISIBLE_DEVICES": "",
    # The emulation follows Python, on one thread and one stream.
    "PYTORCH_JIT": "0",
    "HF_DEACTIVATE_ASYNC_LOAD": "1",
    "PYTORCH_DDP_USE_SIDE_STREAM": "0",
    "USE_HUB_KERNELS": "NO",
    # Placeholders do not belong in the user's experiments.
    "WANDB_MODE": "disabled",
}


def main(folder: Path, progress: Callable[[str], None]) -> None:
    request = wire.Request.model_validate_json((folder / wire.REQUEST_FILE).read_bytes())
    progress("starting the command")
    try:
        write_result(folder, request, _run(folder, request, progress))
    except GradcostError as error:
        (folder / wire.FAILURE_FILE).write_text(
            Failure.of(error).model_dump_json(), encoding="utf-8"
        )


def _run(folder: Path, request: wire.Request, progress: Callable[[str], None]) -> Ending:
    assert isinstance(request.spec.model, ScriptModel)
    if request.checkout is not None:
        provenance.enter_folder(request.checkout)
    command, notes = _resolved(request.spec.model.command)
    adopt_orphans()
    try:
        process = subprocess.Popen(
            command,
            env=os.environ | _variables(request) | exchange.variables(folder, request),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
    except OSError as error:
        raise SpecError(
            f"model.command: cannot run {shlex.quote(command[0])}: {error.strerror}. "
            "Name a program on the PATH, or put `python` before a script."
        ) from None
    tail, inbox = bytearray(), Inbox(folder)
    copying = threading.Thread(target=_pass_on, args=[process.stdout, tail], daemon=True)
    copying.start()
    try:
        status = _wait(process, inbox, request.spec.steps, progress)
    finally:
        kill_descendants()
        process.kill()
        remove_stubs(folder)
    copying.join(5)
    return Ending(status, inbox.reports(), tail.decode(errors="replace"), notes)


def _resolved(command: list[str]) -> tuple[list[str], list[str]]:
    """The shell's program, unless there is none, or it is a Python that could not train."""
    program, *arguments = command
    found = shutil.which(program)
    own = None if "/" in program else shutil.which(program, path=Path(sys.executable).parent)
    if found is None or own is None or found == own:
        return [program if found or not own else own, *arguments], []
    if program in ("python", "python3") and subprocess.run([found, "-c", _HAS_TORCH]).returncode:
        return [own, *arguments], [
            f"The `{program}` on the PATH has no torch, so the script ran in gradcost's own Python."
        ]
    return command, []


def _variables(request: wire.Request) -> dict[str, str]:
    spec = request.spec
    # Last, so that a shell script finds a `python` where the PATH has none.
    variables = {
        "PATH": f"{os.environ.get('PATH', os.defpath)}{os.pathsep}{Path(sys.executable).parent}"
    }
    variables |= {"CUDA_VISIBLE_DEVICES": ""} if spec.device == "cpu" else {}
    variables |= _FOR_AN_ESTIMATE if spec.estimate else {}
    return variables | ({"OMP_NUM_THREADS": str(spec.threads)} if spec.threads > 1 else {})


def _pass_on(output: IO[bytes], tail: bytearray) -> None:
    while chunk := os.read(output.fileno(), 65536):
        if _NOISE in chunk:
            chunk = b"".join(line for line in chunk.splitlines(True) if _NOISE not in line)
        sys.stderr.buffer.write(chunk)
        sys.stderr.buffer.flush()
        tail += chunk
        del tail[:-_TAIL_BYTES]


def _wait(
    process: "subprocess.Popen[bytes]", inbox: Inbox, steps: int, progress: Callable[[str], None]
) -> int | None:
    """Gives its exit status, or None if it is to be stopped."""
    started, deadline, said = time.monotonic(), None, ""
    while (status := process.poll()) is None:
        reports = inbox.reports()
        if held := [report for report in reports if report.is_held]:
            now = time.monotonic()
            deadline = deadline or now + (now - started) + _RANKS_SECONDS
            if _are_all(held, reports) or now > deadline:
                return None
        done = max((report.steps for report in reports), default=0)
        text = (
            f"watching step {min(done + 1, steps)} of {steps}"
            if done
            else "waiting for the first step"
        )
        if text != said:
            progress(said := text)
        time.sleep(_TICK_SECONDS)
    return status


def _are_all(held: list[Report], reports: list[Report]) -> bool:
    is_awaited = any(r.steps and not (r.is_held or r.profile or r.failure) for r in reports)
    has_ranks = len(held) >= max(report.local_ranks for report in held)
    return any(report.failure for report in held) or (has_ranks and not is_awaited)
