"""Ask ranks that hang where they are. They answer from a signal handler, which needs no lock."""

import faulthandler
import os
import re
import signal
import time
from pathlib import Path

from gradcost.engine.measure.recorder.private import RUN_BACKWARD
from gradcost.engine.measure.recorder.sources import is_users

_ANSWER_SECONDS = 1
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')


def tell_stack_when_asked(folder: Path, index: int) -> None:
    faulthandler.register(signal.SIGUSR1, _file(folder, index).open("w"), all_threads=False)


def stacks_of(pids: list[int], folder: Path) -> list[str]:
    """Empty for a rank that does not answer."""
    files = [_file(folder, index) for index in range(len(pids))]
    for pid, file in zip(pids, files, strict=True):
        if file.exists():
            os.kill(pid, signal.SIGUSR1)
    time.sleep(_ANSWER_SECONDS)
    return [file.read_text(errors="replace") if file.exists() else "" for file in files]


def place_in(stack: str) -> str:
    frames = _FRAME.findall(stack)
    if not frames:
        return "does not answer, as if it had been stopped"
    file, line, _ = next((frame for frame in frames if is_users(frame[0])), frames[0])
    innermost, _, function = frames[0]
    is_waiting = f"torch{os.sep}distributed" in innermost or function == RUN_BACKWARD
    if is_waiting and not is_users(file):
        return "waits for the others" if function != RUN_BACKWARD else "is in backward"
    return f"{'waits for the others' if is_waiting else 'is'} at {Path(file).name}:{line}"


def _file(folder: Path, index: int) -> Path:
    return folder / f"stack-{index}.txt"
