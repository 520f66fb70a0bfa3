"""Call the user's own function for a model."""

import functools
import importlib
import importlib.util
import inspect
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from gradcost.engine.import_roots import add_root
from gradcost.engine.models.seeding import seed_everything
from gradcost.engine.models.workload import Workload
from gradcost.errors import SpecError
from gradcost.spec import PythonModel
from gradcost.spec.names import advice
from gradcost.wire import Request


def build(section: PythonModel, request: Request) -> Workload:
    where, _, name = section.factory.rpartition(":")
    roots = request.roots or [Path.cwd()]
    for root in reversed(roots):
        add_root(root)
    # A factory may parse its arguments, and those of this process are none of its own.
    sys.argv = [where]
    module = _import_file(_find(where, roots)) if where.endswith(".py") else _import(where)
    function = _attribute(module, name, where)
    arguments = dict(section.args)
    if request.spec.batch_size is not None:
        arguments["batch_size"] = request.spec.batch_size
    _check_arguments(function, name, arguments)
    seed_everything(request.spec.seed)
    workload = Workload.from_factory(function(**arguments))
    _check_fields(workload, request)
    return workload


def _check_fields(workload: Workload, request: Request) -> None:
    spec = request.spec
    if workload.step is not None:
        for field in [*spec.step_fields, *["--tensors"] * bool(request.tensors_file)]:
            raise SpecError(
                f"{field}: has no effect, since the factory returns its own step. Remove it, or "
                "return model and inputs."
            )
    if workload.optimizer is None:
        return
    if spec.optimizer.kind != "none":
        raise SpecError(
            f"optimizer: is {spec.optimizer.kind}, but the factory returns its own optimizer. "
            "Remove the field, or have the factory return none."
        )
    for field in (name for name in ("lora", "quantize", "data_parallel") if getattr(spec, name)):
        raise SpecError(
            f"{field}: changes the parameters after the factory has made its optimizer. Name the "
            "optimizer in the spec, or apply this in the factory."
        )
    if spec.ranks or not spec.backward or getattr(spec.strategy, "newton", None):
        field = "strategy" if spec.backward else "backward"
        raise SpecError(
            f"{field}: cannot be combined with an optimizer that the factory returns. Remove "
            f"{field}, or have the factory return no optimizer."
        )


def _find(file: str, roots: list[Path]) -> Path:
    found = sorted({(root / file).resolve() for root in roots if (root / file).is_file()})
    if not found:
        raise SpecError(
            f"model.factory: there is no {file} in {' or '.join(map(str, roots))}. Correct the "
            "path, or give a full one."
        )
    if len(found) > 1:
        raise SpecError(f"model.factory: {file} can be {found[0]} or {found[1]}. Give a full path.")
    return found[0]


def _import_file(file: Path) -> ModuleType:
    """Import a file as part of its package, if it has one, so that relative imports work."""
    root = file.parent
    while (root / "__init__.py").exists() and root != root.parent:
        root = root.parent
    add_root(root)
    name = ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    if root != file.parent:
        module = importlib.import_module(name)
        if Path(module.__file__ or "").resolve() != file:
            raise SpecError(
                f"model.factory: {file} would be imported as {name}, but that name is already "
                f"taken by {module.__file__}. Rename the file or its package."
            )
        return module
    # A lone file may share its name with a module that is loaded, or have dots in it.
    name = name if name.isidentifier() and name not in sys.modules else "gradcost_factory"
    found = importlib.util.spec_from_file_location(name, file)
    assert found and found.loader
    # Put last, because of two files with one name the later is taken for the source.
    sys.modules.pop(name, None)
    module = sys.modules[name] = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return module


def _import(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise SpecError(
            f"model.factory: there is no module {error.name}. Install it where the job runs, "
            "or name its file, as in path/file.py:function."
        ) from None


def _attribute(module: ModuleType, name: str, where: str) -> Any:
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        functions = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        hint = advice(name, functions) if functions else ""
        raise SpecError(f"model.factory: {where} has no {name}. {hint}".strip()) from None


def _check_arguments(function: Any, name: str, arguments: dict[str, Any]) -> None:
    if not callable(function):
        raise SpecError(f"model.factory: {name} is a {type(function).__name__}, not a function.")
    signature = inspect.signature(function)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise SpecError(
            f"model.args: do not suit {name}{signature}: {error}. "
            "The factory gets model.args, and batch_size if the spec has one."
        ) from None
