"""Engine processes: how they end, and that none outlives its run."""

import gzip
import json
import os
import signal

import psutil
import pytest

from gradcost import JobFailedError
from gradcost.launch import ForkServer, Launch, supervise
from gradcost.launch.clock import Clock
from gradcost.launch.engine import BoundedLog
from gradcost.launch.environment import scrubbed_environment
from gradcost.spec import parse_spec
from tests.support import factories
from tests.support.measuring import line_of
from tests.support.processes import eventually, is_gone, waiting_pids
from tests.support.specs import MLP, factory

GPT2 = {"kind": "zoo", "name": "gpt2", "args": {"layers": 2, "width": 32, "seq_len": 16}}


@pytest.fixture(scope="module")
def server():
    with ForkServer(scrubbed_environment("cpu"), preload=True) as started:
        yield started


def launch(server, model, log=None, limit=None, clock=None, **fields):
    spec = parse_spec({"model": model, "steps": 1, **fields})
    output = (log or BoundedLog()).add
    limits = {"memory_limit_bytes": limit, "clock": clock or Clock()}
    return supervise(server, Launch(spec=spec, tick=lambda _: None, output=output, **limits))


def failure(server, model, **options):
    with pytest.raises(JobFailedError) as caught:
        launch(server, model, **options)
    return caught.value


def bytes_only(profile):
    times = {"__all__": {"seconds", "self_seconds"}}
    return profile.model_dump(
        exclude={"time": True, "functions": times, "memory": {"timeline": times}}
    )


@pytest.mark.parametrize("model", [GPT2, factory("padded_gpt2")])
def test_bytes_are_identical_from_process_to_process_warm_or_cold(server, model):
    with ForkServer(scrubbed_environment("cpu"), preload=False) as cold:
        runs = [launch(s, model, optimizer="adamw", batch_size=2) for s in (server, server, cold)]
    first, second, third = (bytes_only(run.profile) for run in runs)
    assert first == second == third


def test_two_threads_work_after_a_fork(server):
    model = {"kind": "zoo", "name": "deep_mlp", "args": {"layers": 1}}
    assert launch(server, model, threads=2, batch_size=512).profile.environment.threads == 2


def test_threads_do_not_count_against_the_memory_limit(server):
    assert launch(server, MLP, threads=16, memory_limit="100M").profile.environment.threads == 16


def test_the_trace_nests_and_its_counter_reaches_the_peak(server):
    outcome = launch(server, GPT2, optimizer="sgd")
    events = json.loads(gzip.decompress(outcome.gzipped_trace))["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    assert len(slices) == sum(function.calls for function in outcome.profile.functions)
    ends = []
    for event in slices:
        start, end = round(event["ts"] * 1000), round((event["ts"] + event["dur"]) * 1000)
        while ends and ends[-1] <= start:
            ends.pop()
        assert 0 <= start <= end <= min(ends, default=end)
        ends.append(end)
    counts = [event["args"]["total"] for event in events if event["ph"] == "C"]
    assert max(counts) == outcome.profile.memory.peak_bytes


def test_the_models_error_comes_with_the_users_traceback(server):
    error = failure(server, factory("raises"))
    assert error.kind == "model_error"
    where = line_of(factories.raises, "raise ValueError")
    assert str(error) == f"ValueError: the user's own fault \ufffd\ufffd (at {where})"
    assert "self.act(self, hidden)" in error.traceback
    assert "recorder" not in error.traceback


@pytest.mark.parametrize(
    ("model", "options", "kind", "text"),
    [
        (factory("exits"), {}, "model_error", "SystemExit: 3"),
        (factory("returns", what="module"), {}, "invalid_spec", "Return a dict"),
        (factory("profiles_itself"), {}, "unmeasurable", "profiler"),
        (factory("allocates", gigabytes=2), {"memory_limit": "1 gb"}, "out_of_memory", "1.00 GB"),
        (factory("allocates", gigabytes=2), {"limit": 10**9}, "out_of_memory", "factories.py"),
        (factory("allocates", gigabytes=10**5), {}, "out_of_memory", "smaller batch"),
        (factory("fills_the_heap"), {"memory_limit": "200M"}, "out_of_memory", "factories.py"),
        (factory("fills_shared_memory"), {"limit": 10**8}, "out_of_memory", "host memory"),
        (MLP, {"batch_size": 2**61}, "out_of_memory", "does not fit"),
        (
            {"kind": "hf", "config": {"model_type": "llama"}},
            {"memory_limit": "800M"},
            "out_of_memory",
            "800.0 MB",
        ),
    ],
)
def test_a_failure_has_its_kind_and_the_next_job_runs(server, model, options, kind, text):
    error = failure(server, model, **options)
    assert (error.kind, text in str(error)) == (kind, True), str(error)
    assert "DefaultCPUAllocator" not in str(error)
    assert launch(server, MLP).profile.functions


def test_a_segfault_is_a_crash_and_the_log_has_its_line(server):
    log = BoundedLog()
    error = failure(server, factory("segfaults"), log=log)
    assert (error.kind, "SIGSEGV while warming up" in str(error)) == ("crash", True)
    assert "factories.py" in log.text()


def test_the_time_limit_kills_the_engine_and_its_children(server, tmp_path):
    (pids := tmp_path / "pids").touch()
    # An hour passes once the engine has started its child.
    clock = Clock(excuses_imports=False, now=lambda: 3600 * pids.read_text().count("\n"))
    model = factory("waits", folder=str(tmp_path))
    error = failure(server, model, clock=clock, time_limit_seconds=600)
    assert error.kind == "timeout"
    assert eventually(lambda: all(map(is_gone, waiting_pids(tmp_path))))


def test_children_of_an_engine_that_succeeds_are_killed_too(server, tmp_path):
    (tmp_path / "go").touch()
    launch(server, factory("waits", folder=str(tmp_path)))
    assert eventually(lambda: all(map(is_gone, waiting_pids(tmp_path))))


def test_a_fork_server_that_died_is_replaced(tmp_path):
    with ForkServer(scrubbed_environment("cpu"), preload=False) as own:
        servers = [
            c
            for c in psutil.Process().children()
            if "gradcost.engine.process.forkserver" in c.cmdline()
        ]
        newest = max(servers, key=psutil.Process.create_time)
        os.kill(newest.pid, signal.SIGKILL)
        eventually(lambda: is_gone(newest.pid))
        assert launch(own, MLP).profile.functions


def test_the_log_keeps_its_start_and_its_end(server):
    log = BoundedLog()
    launch(server, factory("prints", times=200_000), log=log)
    text = log.text()
    assert text.startswith("first words \ufffd")
    assert "last words" in text[-1000:]
    assert "bytes left out" in text
    assert len(text) < 300_000


def test_a_workers_engine_gets_no_secret_and_one_gpu(monkeypatch):
    secrets = ("GRADCOST_DATABASE_URL", "HF_TOKEN", "HF_HUB_TOKEN", "AWS_SECRET_ACCESS_KEY")
    for name in (*secrets, "OMP_NUM_THREADS"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    environment = scrubbed_environment("cuda:1")
    assert not environment.keys() & set(secrets)
    assert (environment["OMP_NUM_THREADS"], environment["CUDA_VISIBLE_DEVICES"]) == ("1", "6")
