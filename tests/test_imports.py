"""What each part loads, seen in a fresh process."""

import subprocess
import sys

import pytest

import gradcost


def loaded_by(code):
    program = f"import sys\n{code}\nprint(*sys.modules)"
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert output.returncode == 0, output.stderr
    return set(output.stdout.split())


@pytest.mark.parametrize(
    "code",
    [
        "import gradcost; gradcost.Client, gradcost.Profile, gradcost.read_spec",
        "import gradcost_api.__main__, gradcost_worker.__main__, gradcost.cli.run, gradcost.cli.up",
        "from gradcost.cli import main\ntry: main(['--help'])\nexcept SystemExit: pass",
    ],
)
def test_only_the_engine_loads_torch(code):
    assert not loaded_by(code) & {"torch", "transformers"}


def test_the_engine_runs_with_torch_and_pydantic_alone():
    absent = "alembic celery fastapi httpx numpy psutil safetensors sqlalchemy transformers yaml"
    code = f"""
sys.modules.update(dict.fromkeys({absent.split()}))
import gradcost.engine.process.main
from gradcost.engine.run import Request
from gradcost.engine.run import run
print(run(Request(spec={{"model": {{"kind": "zoo", "name": "chain"}}, "steps": 1}})).profile.format)
"""
    assert "1" in loaded_by(code)


def test_every_exported_name_resolves():
    assert [getattr(gradcost, name).__name__ for name in gradcost.__all__] == gradcost.__all__
    assert not hasattr(gradcost, "no_such_name")
