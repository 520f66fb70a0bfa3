"""Name the line of the user's code that is running."""

import os
import sys
import sysconfig
import warnings
from pathlib import Path
from types import FrameType

import torch

from gradcost.system.printable import printable

_GRADCOST = Path(__file__).parents[3]
_LIBRARY = (f"{Path(torch.__file__).parent}{os.sep}", f"{_GRADCOST}{os.sep}")
# The zoo is model code that happens to ship with gradcost.
_ZOO = f"{_GRADCOST / 'engine' / 'models' / 'zoo'}{os.sep}"
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_GENERATED = ("<frozen ", "<eval_with_key")


class Sources:
    """Finds the innermost frame outside torch, gradcost and the standard library.

    The search gives up at a frame of the file `boundary`: what called a job is not its source.
    """

    def __init__(self, boundary: str | None = None) -> None:
        # Stands in for the stack while an exported op runs.
        self.pinned: str | None = None
        self._boundary = boundary
        self._files: dict[str, str] = {}
        # By the name in a source. No module lists a notebook's cell, or a script that has ended.
        self.paths: dict[str, Path] = {}

    def of(self, frame: FrameType | None) -> str | None:
        if self.pinned is not None:
            return self.pinned
        files = self._files
        while frame is not None:
            file = frame.f_code.co_filename
            shown = files.get(file)
            if shown is None:
                if file == self._boundary:
                    return None
                shown = files[file] = _from_import_root(frame) if is_users(file) else ""
                self.paths[shown] = Path(file)
            if shown:
                return f"{shown}:{frame.f_lineno}"
            frame = frame.f_back
        return None

    def of_file(self, file: str, line: int) -> str:
        shown = self._files.get(file) or printable(Path(file).name)
        self.paths.setdefault(shown, Path(file))
        return f"{shown}:{line}"


def is_users(file: str) -> bool:
    if file.startswith(_LIBRARY):
        return file.startswith(_ZOO)
    if file.startswith(_STANDARD):
        return "-packages" in file
    return not file.startswith(_GENERATED)


def warn_at_users_line(message: str, category: type[Warning]) -> None:
    """For code that torch's hooks and modes call, at a depth that varies."""
    level, frame = 1, sys._getframe()
    while frame.f_back is not None and not is_users(frame.f_code.co_filename):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)


def _from_import_root(frame: FrameType) -> str:
    """`pkg/net.py` wherever `pkg` is checked out, so that two checkouts compare equal."""
    package = frame.f_globals.get("__package__") or ""
    folders = len(package.split(".")) if package else 0
    return printable("/".join(Path(frame.f_code.co_filename).parts[-1 - folders :]))
