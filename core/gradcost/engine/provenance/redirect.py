"""Take the model's code from one checkout.

An editable install points at the working tree whichever commit is measured. Unless its imports
are turned aside, the base runs the head's code, and every delta is zero.
"""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType

from gradcost.engine.import_roots import ZOO, add_root
from gradcost.engine.provenance.places import counterpart, is_engine, is_zoo
from gradcost.engine.provenance.proof import watch_files
from gradcost.schema.checkout import Checkout

_ZOO_FILE = f"{ZOO.replace('.', '/')}/__init__.py"


def enter(checkout: Checkout) -> None:
    enter_folder(checkout)
    redirect_imports(checkout)


def enter_folder(checkout: Checkout) -> None:
    os.chdir(checkout.working_folder)
    os.environ["PWD"] = str(checkout.working_folder)
    for name in os.environ.keys() & {"GITHUB_WORKSPACE", "CI_PROJECT_DIR"}:
        os.environ[name] = _here(checkout, os.environ[name])


def redirect_imports(checkout: Checkout) -> None:
    sys.dont_write_bytecode = True
    sys.path[:] = [_here(checkout, entry) for entry in sys.path]
    for folder in reversed(checkout.import_roots):
        add_root(checkout.root / folder)
    if checkout.import_root_of(_ZOO_FILE):
        for name in [name for name in sys.modules if is_zoo(name)]:
            del sys.modules[name]
    sys.meta_path.insert(0, _Redirect(checkout))
    if checkout.other is not None:
        watch_files()


def _here(checkout: Checkout, folder: str) -> str:
    own = counterpart(checkout, Path(folder))
    return str(own) if own and own.exists() else folder


class _Redirect:
    def __init__(self, checkout: Checkout) -> None:
        self._checkout = checkout

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        checkout = self._checkout
        if name == ZOO and (folder := checkout.import_root_of(_ZOO_FILE)):
            return spec_from_file_location(name, checkout.root / folder / _ZOO_FILE)
        if checkout.other is None or is_engine(name):
            return None
        finders = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        found = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        if not (found and found.has_location and found.origin):
            return found
        if (file := counterpart(checkout, Path(found.origin))) is None:
            return found
        if file.is_file():
            return spec_from_file_location(name, file)
        return self._elsewhere(name, file.parents[found.submodule_search_locations is not None])

    def _elsewhere(self, name: str, folder: Path) -> ModuleSpec:
        """Between the commits a module may have become a package, or its folder been renamed."""
        checkout, stem = self._checkout, name.replace(".", "/")
        if found := PathFinder.find_spec(name, [str(folder)]):
            return found
        for file in (f"{stem}/__init__.py", f"{stem}.py"):
            root = checkout.import_root_of(file)
            if root and (found := spec_from_file_location(name, checkout.root / root / file)):
                return found
        raise ModuleNotFoundError(f"No module named {name!r} at this commit", name=name)
