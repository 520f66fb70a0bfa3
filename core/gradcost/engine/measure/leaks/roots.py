"""The variables of the user's program, by name."""

import sys
from collections.abc import Iterable
from functools import cache
from inspect import CO_OPTIMIZED
from pathlib import Path
from types import FrameType, ModuleType

from gradcost.engine.measure.recorder.sources import is_users

Named = tuple[str, object]
# The frame's own, the name in `_locals_of`, and the argument of `getrefcount`.
_UNSHARED = 3


@cache
def is_projects(file: str) -> bool:
    return "-packages" not in file and is_users(file)


def frame_variables(outermost: FrameType | None) -> list[Named]:
    """Of the running frames up to `outermost`, or of all.

    The project's come before a library's, and outer frames before inner ones, whose names for the
    same object are more generic.
    """
    frames: list[FrameType] = []
    frame = sys._getframe().f_back
    while frame is not None:
        frames += [frame] * is_users(frame.f_code.co_filename)
        frame = None if frame is outermost else frame.f_back
    own = [frame for frame in frames[::-1] if is_projects(frame.f_code.co_filename)]
    others = [frame for frame in frames[::-1] if frame not in own]
    return named([*map(_locals_of, own), *(f.f_globals for f in own), *map(_locals_of, others)])


def module_variables(files: Iterable[Path]) -> list[Named]:
    """The globals of the program, and of the project's modules among these files."""
    wanted = {file for file in map(str, files) if is_projects(file)}
    tables = (vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType)
    return named(
        t for t in tables if t.get("__name__") == "__main__" or str(t.get("__file__")) in wanted
    )


def named(tables: Iterable[dict[str, object]]) -> list[Named]:
    items = (item for table in tables for item in list(table.items()) if isinstance(item[0], str))
    return [
        (type(value).__name__ if name == "self" else name, value)
        # A notebook keeps each cell's result under several names that begin so.
        for name, value in sorted(items, key=lambda item: item[0].startswith("_"))
        if not name.startswith("__")
    ]


def _locals_of(frame: FrameType) -> dict[str, object]:
    table = frame.f_locals
    found = dict(table)
    # Before Python 3.13 the frame keeps this snapshot, and so the tensors that it has now.
    is_snapshot = type(table) is dict and frame.f_code.co_flags & CO_OPTIMIZED
    if is_snapshot and sys.getrefcount(table) <= _UNSHARED:
        table.clear()
    return found
