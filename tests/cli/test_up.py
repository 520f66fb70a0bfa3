"""The whole service as a user starts it, on SQLite and on Postgres with Redis."""

import json
import signal
from pathlib import Path

import httpx
import pytest

from gradcost import Client, JobFailedError, ServiceError
from gradcost.errors import HubError
from gradcost.launch.hub import fetch_config
from tests.support.processes import Running, eventually, gradcost, is_gone, waiting_pids
from tests.support.specs import MLP, ROOT, factory


def up(environment, *flags):
    return Running("up", "--port", 0, "--device", "cpu", *flags, environment=environment)


def test_a_job_runs_and_is_still_there_after_a_restart(environment):
    # With so long a lease no sweep comes in time: only Celery's wake-up can start these jobs.
    environment |= {"GRADCOST_LEASE_SECONDS": "6000"}
    with up(environment) as service, Client(service.url) as client:
        service.expect("ready")
        job = client.submit(ROOT / "examples/lstm.json")
        profile = job.wait(timeout=90)
        assert any(f.name == "aten::lstm" and f.module == "1" for f in profile.functions)
        submitted = gradcost(
            "submit", ROOT / "examples/lstm.json", "--url", service.url, "--wait", "--json"
        )
        assert json.loads(submitted.stdout)["memory"]["peak_bytes"] == profile.memory.peak_bytes
        with pytest.raises(ServiceError, match="--allow-code") as refusal:
            client.submit({"model": factory("plain")})
        assert refusal.value.status == 403
        parts = service.descendants()
        assert service.stop() == 0
        assert all(map(is_gone, parts))
        assert "Traceback" not in service.output
        assert "WARNING" not in service.output
    # What a backup of the main file alone would lack, and a file that has to be disposable.
    data = Path(environment["GRADCOST_DATA"])
    data.mkdir(exist_ok=True)
    (data / "gradcost.db-wal").unlink(missing_ok=True)
    (data / "wakeups.db").write_text("damaged " * 100)
    with up(environment) as service, Client(service.url) as client:
        assert client.job(job.id).profile() == profile
        assert json.loads(client.job(job.id).trace())["traceEvents"]
        assert client.submit({"model": MLP}).wait(timeout=90).functions


def test_jobs_fail_and_are_cancelled_without_harm_to_the_next(environment, tmp_path):
    environment |= {"SOME_PASSWORD": "hunter2"}
    with up(environment, "--allow-code") as service, Client(service.url) as client:
        names = ("raises", "segfaults", "prints_environment")
        raising, crashing, telling = (client.submit({"model": factory(name)}) for name in names)
        waiting = client.submit({"model": factory("waits", folder=str(tmp_path))})
        last = client.submit({"model": MLP})
        command = ["python", str(ROOT / "examples/train.py"), "--batch-size", "2"]
        script = client.submit({"model": {"kind": "script", "command": command}, "steps": 4})
        pids = waiting_pids(tmp_path)
        eventually(lambda: "waiting for go" in waiting.log())
        assert (waiting.state().progress, last.state().status) == ("building the model", "queued")
        waiting.cancel()
        assert last.wait(timeout=90).functions
        assert script.wait(timeout=90).memory.leak_bytes_per_step == 4 * 2 * 100
        assert eventually(lambda: all(map(is_gone, pids)))
        for job, kind in ((raising, "model_error"), (crashing, "crash"), (waiting, "cancelled")):
            with pytest.raises(JobFailedError) as caught:
                job.wait()
            assert (caught.value.kind, job.state().attempt) == (kind, 1)
        assert "raise ValueError" in raising.state().error.traceback
        assert "PATH" in telling.log()
        assert "hunter2" not in telling.log()
        assert "GRADCOST" not in telling.log()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_job_that_is_running_when_the_service_stops_runs_after_a_restart(tmp_path, number):
    environment = {"GRADCOST_DATA": str(tmp_path)}
    with up(environment, "--allow-code") as service, Client(service.url) as client:
        job = client.submit({"model": factory("waits", folder=str(tmp_path))})
        processes = waiting_pids(tmp_path) + service.descendants()
        service.stop(number)
        assert eventually(lambda: all(map(is_gone, processes)))
    (tmp_path / "go").touch()
    with up(environment, "--allow-code") as service, Client(service.url) as client:
        assert client.job(job.id).wait(timeout=90).functions
        assert client.job(job.id).state().attempt == 2


def test_distilgpt2_posted_as_yaml_comes_back_with_its_lines(tmp_path):
    try:
        fetch_config("distilbert/distilgpt2")
    except HubError:
        pytest.skip("the Hugging Face Hub cannot be reached")
    example = (ROOT / "examples/distilgpt2.yaml").read_text()
    smaller = example.replace("seq_len: 128", "seq_len: 4").replace("adamw", "none")
    with up({}, "--data", tmp_path / "odd?a%20b") as service:
        http = httpx.Client(base_url=service.url, timeout=200, trust_env=False)
        posted = http.post(
            "/v1/jobs", content=smaller, headers={"Content-Type": "application/yaml"}
        )
        job = posted.headers["Location"]
        assert http.get(f"{job}?wait=180").json()["status"] == "succeeded"
        profile = http.get(f"{job}/profile").json()
        taken = gradcost("up", "--data", tmp_path, "--port", service.url.rpartition(":")[2])
    assert profile["memory"]["at_peak"]["parameters"] == 4 * 81_912_576
    assert (tmp_path / "odd?a%20b" / "gradcost.db").exists()
    assert profile["spec"]["model"]["id"] == "distilbert/distilgpt2"
    (node,) = [f for f in profile["functions"] if f["name"] == "MmBackward0"]
    assert node["module"] == "lm_head"
    assert node["source"].startswith("transformers/models/gpt2/modeling_gpt2.py:")
    assert (taken.returncode, "Try another --port" in taken.stderr) == (2, True)
