import json
import os
import pty
import subprocess

import pytest
from safetensors.torch import load_file

from tests.support.processes import GRADCOST, gradcost
from tests.support.specs import MLP, ROOT, factory


@pytest.fixture
def spec_file(tmp_path):
    def write(model, **fields):
        file = tmp_path / "spec.json"
        file.write_text(json.dumps({"model": model, "device": "cpu", "steps": 1, **fields}))
        return file

    return write


def test_json_is_all_of_stdout_and_the_gate_is_exact(spec_file, tmp_path):
    spec, tensors, trace = spec_file(factory("prints")), tmp_path / "g.st", tmp_path / "t.json"
    first = gradcost("run", spec, "--json", "--tensors", tensors, "--trace", trace)
    peak = json.loads(first.stdout)["memory"]["peak_bytes"]
    assert (first.returncode, "first words" in first.stderr) == (0, True)
    assert load_file(tensors)["grad/linear.bias"].tolist() == [4.0] * 8
    assert json.loads(trace.read_text())["traceEvents"]
    assert gradcost("run", spec, "--max-peak", peak).returncode == 0
    over = gradcost("run", spec, "--json", "--max-peak", peak - 1)
    assert (over.returncode, "1 B over" in over.stderr) == (1, True)
    assert json.loads(over.stdout)["memory"]["peak_bytes"] == peak


def test_a_failed_check_exits_with_one_and_still_prints_the_profile(spec_file):
    result = gradcost("run", spec_file(factory("notices_hooks"), strategy="checkpoint"), "--json")
    printed = json.loads(result.stdout)
    assert (result.returncode, "check_failed" in result.stderr) == (1, True)
    assert (printed["error"]["kind"], printed["check"]["passed"]) == ("check_failed", False)


def test_a_terminal_shows_progress_and_then_the_report():
    ours, theirs = pty.openpty()
    command = [*GRADCOST, "run", "examples/leaky.yaml"]
    with subprocess.Popen(command, cwd=ROOT, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        shown = b""
        with pytest.raises((OSError, EOFError)):
            while chunk := os.read(ours, 4096):
                shown += chunk
            raise EOFError
    os.close(ours)
    progress, _, report = shown.decode().rpartition("\r\x1b[K")
    assert (process.returncode, "starting the engine" in progress) == (0, True)
    for expected in ("Leak  4 B a step", "leaky.py:16", "Top modules", "Top functions"):
        assert expected in report


def test_a_factory_is_found_beside_its_spec_and_the_folder_shadows_nothing(tmp_path):
    (tmp_path / "specs").mkdir()
    (tmp_path / "specs" / "json.py").write_text((ROOT / "examples/leaky.py").read_text())
    model = "{kind: python, factory: 'json.py:build', args: {width: 4, batch_size: 2}}"
    (tmp_path / "specs" / "a.yaml").write_text(f"model: {model}")
    result = gradcost("run", "specs/a.yaml", cwd=tmp_path)
    assert (result.returncode, "json.py:16" in result.stdout) == (0, True), result.stderr


def test_a_failed_job_exits_with_1_and_shows_the_traceback(spec_file):
    result = gradcost("run", spec_file(factory("raises")), "--json")
    assert (result.returncode, json.loads(result.stdout)["error"]["kind"]) == (1, "model_error")
    assert result.stderr.count("Traceback") == 1


def test_layers_that_do_not_fit_are_bad_input(spec_file):
    result = gradcost("run", spec_file(MLP | {"input_shape": [21]}))
    assert (result.returncode, result.stdout) == (2, "")
    assert (
        "model.layers[0]: Linear needs an input of shape (8, 20), but gets (8, 21)" in result.stderr
    )


def test_a_config_that_the_hub_does_not_give_is_a_clear_failure(spec_file, tmp_path):
    environment = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    result = gradcost("run", spec_file({"kind": "hf", "id": "some/model"}), environment=environment)
    assert (result.returncode, "give the config inline" in result.stderr) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "environment", "message"),
    [
        (["run", "absent.yaml"], {}, "Cannot read the spec"),
        (["run", "examples/gpt.yaml", "--max-peak", "lots"], {}, "is not a size"),
        (["run", "examples/gpt.yaml", "--tensors", "absent/file"], {}, "cannot write"),
        (["run", "examples/gpt.yaml", "--trace", "examples"], {}, "cannot write"),
        (["run", "examples/gpt.yaml"], {"GRADCOST_MEMORY_LIMIT": "big"}, "GRADCOST_MEMORY_LIMIT"),
        (["submit", "examples/gpt.yaml", "--url", "localhost:1"], {}, "should be like"),
        (["api", "--host", "0.0.0.0"], {}, "--allow-anyone"),
        (["worker", "--device", "tpu"], {}, "Use cpu, cuda"),
        (["worker", "--device", "cuda:99"], {}, "torch finds"),
        (["worker", "--device", "cpu"], {"GRADCOST_BROKER_URL": "amqp://"}, "GRADCOST_BROKER_URL"),
        ([], {}, "COMMAND"),
    ],
)
def test_bad_usage_exits_with_2_and_no_traceback(arguments, environment, message, tmp_path):
    result = gradcost(
        *arguments, environment={"GRADCOST_DATA": str(tmp_path), **environment}, cwd=ROOT
    )
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr
