"""After a run, make sure that nothing of the model came from anywhere but its commit."""

import filecmp
import os
import sys
from contextlib import suppress
from importlib.util import source_from_cache
from pathlib import Path
from typing import Any

from gradcost.engine.provenance.loaded import from_import_root, loaded_files
from gradcost.engine.provenance.places import counterpart, is_engine, within
from gradcost.errors import SourceError
from gradcost.schema.checkout import Checkout
from gradcost.system.printable import printable

# An audit hook cannot be removed, but an engine process runs one job.
_opened: set[str] = set()


def watch_files() -> None:
    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(arguments[0], int):
            _opened.add(os.path.abspath(os.fsdecode(arguments[0])))

    sys.addaudithook(note)


def proven(checkout: Checkout, files: dict[str, Path]) -> dict[str, str]:
    """The paths from the root of those `files` that are the checkout's.

    Raises `SourceError` if a module came from the other checkout or from an installed copy, or if
    a file was read from the other checkout that is not the same in this one.
    """
    loaded = loaded_files()
    for name, file in loaded.items():
        if not is_engine(name) and name.partition(".")[0] not in sys.stdlib_module_names:
            _check_module(checkout, name, file)
    for file in set(map(_source_of, list(_opened))) - {
        f for n, f in loaded.items() if is_engine(n)
    }:
        own = counterpart(checkout, file)
        # A large data file is only linked.
        is_twin = own is not None and own.is_file() and file.is_file() and not own.samefile(file)
        if own and is_twin and not filecmp.cmp(own, file, shallow=False):
            raise SourceError(
                f"The job read {file}, which is the working tree's and differs from this commit's. "
                "Name files by relative paths, or from `__file__`."
            )
    inner = {shown: within(checkout.root, file) for shown, file in files.items()}
    return {shown: printable(path.as_posix()) for shown, path in inner.items() if path}


def _check_module(checkout: Checkout, name: str, file: Path) -> None:
    if checkout.other and file.is_relative_to(checkout.other) and counterpart(checkout, file):
        raise SourceError(
            f"{name} was loaded from {file}, which is the working tree's and not this commit's. "
            "Name files by relative paths, and do not import it at start-up."
        )
    folder = checkout.import_root_of(from_import_root(name, file))
    if folder and not within(checkout.root, file):
        raise SourceError(
            f"{name} was loaded from {file}, and not from this commit. "
            f"Add {folder!r} to `roots` in the settings, or install it with -e."
        )


def _source_of(path: str) -> Path:
    with suppress(ValueError):
        return Path(source_from_cache(path) if path.endswith(".pyc") else path)
    return Path(path)
