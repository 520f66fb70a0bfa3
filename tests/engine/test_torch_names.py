"""A torch that lacks a private name gives one message, whichever way gradcost is entered."""

import ast
import json
import os
import pkgutil
import re
import runpy
import subprocess
import sys
import tomllib
from importlib import import_module
from pathlib import Path

import pytest
import torch
from torch import nn

import gradcost
from gradcost.engine.ops import torch_names
from gradcost.errors import UnsupportedTorchError
from tests.support import processes

ROOT = Path(__file__).parents[2]
ENGINE = ROOT / "core/gradcost/engine"
TREES = {file: ast.parse(file.read_text()) for file in sorted(ENGINE.rglob("*.py"))}
PRIVATE = [file for file in TREES if file.name == "private.py"]
# Python's and transformers'.
NOT_TORCHS = {
    *("_asdict", "_exit", "_fields", "_getframe", "_replace"),
    *("_attn_implementation", "_from_config", "_get_feat_extract_output_lengths"),
}
REMOVED = "torch._C._autograd._get_sequence_nr"
# As a sitecustomize, it takes the name from each process that imports torch.
REMOVAL = f"""
import sys
from importlib.machinery import PathFinder

class Finder:
    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        found = PathFinder.find_spec(name)
        load = found.loader.exec_module

        def load_and_remove(torch):
            load(torch)
            del {REMOVED}

        found.loader.exec_module = load_and_remove
        return found

sys.meta_path.insert(sys.meta_path.index(PathFinder), Finder())
"""


def message_for(name):
    return (
        f"The installed torch {torch.__version__} has no {name}, a private name that gradcost "
        f"needs. gradcost works with the official builds of torch {torch_names.RELEASES}. "
        f'To get one, run: pip install "{torch_names.REQUIREMENT}"'
    )


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def requirements(nodes):
    """The owner's source and each name, of the calls of `require` with literal names."""
    for node in nodes:
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "require":
            yield from ((node.args[0], name) for name in node.args[1].value.split())


def imports_in(nodes):
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def private_imports(nodes):
    paths = (path.split(".") for path in imports_in(nodes))
    return {".".join(path) for path in paths if path[0] == "torch" and any(map(is_private, path))}


def checked_blocks(nodes):
    blocks = (node for node in nodes if isinstance(node, ast.With))
    return [s for b in blocks if ast.unparse(b.items[0]) == "imports_checked()" for s in b.body]


def test_the_releases_are_those_of_the_package():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert torch_names.REQUIREMENT in project["dependencies"]
    assert torch_names.RELEASES in (ROOT / "README.md").read_text()


def test_private_imports_are_checked_and_stand_in_private_files():
    for file, tree in TREES.items():
        checked = private_imports(checked_blocks(ast.walk(tree))) if file in PRIVATE else set()
        assert private_imports(ast.walk(tree)) == checked, file


def test_each_private_attribute_is_required_and_stands_in_a_private_file():
    nodes = [node for tree in TREES.values() for node in ast.walk(tree)]
    required = {name for _, name in requirements(nodes)}
    required |= {
        part for owner, _ in requirements(nodes) for part in re.split(r"\W", ast.unparse(owner))
    }
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.attr for node in attributes if ast.unparse(node.value) == "self"}
    own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.target.id for node in nodes if isinstance(getattr(node, "target", 0), ast.Name)}
    unchecked = set()
    for file, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and is_private(node.attr):
                # An op may be named where it is used.
                is_op = ast.unparse(node.value).endswith("aten")
                if node.attr not in NOT_TORCHS | (required if file in PRIVATE or is_op else own):
                    unchecked.add(f"{file.relative_to(ENGINE)}: {ast.unparse(node)}")
    assert not unchecked, "Use these in a private.py, and name them in a call of `require` there."


def test_this_torch_has_the_names_that_are_looked_up_late():
    for file in PRIVATE:
        for owner, name in requirements(ast.walk(TREES[file])):
            if isinstance(owner, ast.Constant):
                torch_names.require(owner.value, name)


def hide(monkeypatch, owner, name):
    """Types that are written in C cannot lose a name, and ops come back when they are asked for."""
    if type(owner) is type(sys) and name in vars(owner):
        monkeypatch.delattr(owner, name)
    else:
        has = lambda o, n: hasattr(o, n) and not (o is owner and n == name)  # noqa: E731
        monkeypatch.setattr(torch_names, "hasattr", has, raising=False)


@pytest.mark.parametrize(
    "file",
    [file for file in PRIVATE if any(isinstance(s, ast.Expr) for s in TREES[file].body[1:])],
    ids=lambda file: file.parent.name,
)
def test_a_private_file_does_not_load_without_any_one_of_its_names(file):
    runpy.run_path(str(file))
    statements = TREES[file].body
    calls = [statement.value for statement in statements if isinstance(statement, ast.Expr)]
    paths = [f"{o.value}.{name}" for o, name in requirements(calls) if isinstance(o, ast.Constant)]
    imported = list(imports_in(checked_blocks(statements)))
    assert paths
    for path in paths + imported:
        owner, _, name = path.rpartition(".")
        with pytest.MonkeyPatch.context() as patch, pytest.raises(UnsupportedTorchError) as caught:
            hide(patch, pkgutil.resolve_name(owner), name)
            if path in sys.modules:
                patch.setitem(sys.modules, path, None)
            runpy.run_path(str(file))
        assert str(caught.value) == message_for(path)


def test_a_name_that_only_instances_have_is_looked_up_on_one(monkeypatch):
    start = nn.Module.__init__

    def start_without_table(module):
        start(module)
        del vars(module)["_forward_pre_hooks"]

    monkeypatch.setattr(nn.Module, "__init__", start_without_table)
    with pytest.raises(
        UnsupportedTorchError, match=r"has no torch\.nn\S+Module._forward_pre_hooks,"
    ):
        runpy.run_path(str(ENGINE / "measure/recorder/private.py"))


def test_another_package_that_is_missing_is_not_blamed_on_torch():
    with pytest.raises(ModuleNotFoundError, match="no_such_package"), torch_names.imports_checked():
        import_module("no_such_package")


def test_a_name_that_is_missed_inside_the_compiler_is_not_wrapped_in_its_error(monkeypatch):
    monkeypatch.setattr("gradcost.engine.compiling.private.has_cpp_compiler", lambda: True)
    model = gradcost.compile_model(nn.Sequential(nn.Linear(2, 2)))
    monkeypatch.delattr(import_module("torch._inductor.compile_fx"), "compile_fx")
    try:
        with pytest.raises(UnsupportedTorchError) as caught:
            model(torch.ones(1, 2))
    finally:
        torch.compiler.reset()
    assert str(caught.value) == message_for("torch._inductor.compile_fx.compile_fx")


@pytest.fixture
def lacking(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(REMOVAL)
    paths = [str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(paths)}


def test_python_raises_the_message(lacking):
    code = "import gradcost as g\ntry: g.record\nexcept g.UnsupportedTorchError as e: print(e)"
    said = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | lacking, text=True
    )
    assert said.strip() == message_for(REMOVED)


@pytest.mark.parametrize("is_script", [False, True], ids=["spec", "script"])
def test_the_command_prints_the_message_and_no_traceback(lacking, is_script):
    script = ["--", sys.executable, "-c", "import torch"]
    job = script if is_script else [ROOT / "examples/leaky.yaml"]
    done = processes.gradcost("run", "--json", *job, environment=lacking)
    where = f"The script runs in {sys.executable}. " if is_script else ""
    assert json.loads(done.stdout)["error"] == {
        "kind": "unsupported_torch",
        "message": where + message_for(REMOVED),
        "traceback": None,
    }
    assert done.returncode == 1
    assert done.stderr.count(message_for(REMOVED)) == 1
    assert "Traceback" not in done.stderr
