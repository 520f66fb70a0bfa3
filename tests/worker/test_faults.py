"""Real workers that are killed, frozen, drained and cut off from their broker."""

import signal
import socket
import sys

import pytest
import redis

from gradcost import Client, JobFailedError
from gradcost.service.store import jobs, queue, results, workers
from gradcost.spec import parse_spec
from tests.support import queueing
from tests.support.processes import Running, eventually, is_gone, waiting_pids
from tests.support.queueing import LONG_LEASE_SECONDS, end_leases, freeze
from tests.support.servers import REDIS_URL
from tests.support.specs import MLP, ROOT, factory

LEASE = {"GRADCOST_LEASE_SECONDS": str(LONG_LEASE_SECONDS)}


def worker(environment, *flags):
    return Running("worker", "--device", "cpu", *flags, environment=environment | LEASE)


def sweeping_worker(environment):
    command = [sys.executable, "-m", "tests.support.sweeping_worker"]
    return Running("--device", "cpu", environment=environment | LEASE, command=command, cwd=ROOT)


def submit(database, model):
    return queueing.submit(database, model=model, steps=1)


def ended(database, job_id):
    return eventually(lambda: (job := jobs.get(database, job_id)).finished and job)


def test_a_killed_workers_job_is_run_by_another(environment, database, tmp_path):
    job_id = submit(database, factory("waits", folder=str(tmp_path)))
    with worker(environment, "--allow-code") as first:
        processes = waiting_pids(tmp_path) + first.descendants()
        first.stop(signal.SIGKILL)
    assert eventually(lambda: all(map(is_gone, processes)))
    end_leases(database)
    (tmp_path / "go").touch()
    with worker(environment, "--allow-code"):
        job = ended(database, job_id)
    assert (job.status, job.attempt) == ("succeeded", 2)


def test_a_job_that_fails_its_check_keeps_its_profile(environment, database):
    spec = parse_spec({"model": factory("notices_hooks"), "strategy": "checkpoint", "steps": 1})
    job_id = queueing.submit(database, spec=spec)
    with worker(environment, "--allow-code"):
        job = ended(database, job_id)
    assert (job.status, job.error.kind) == ("failed", "check_failed")
    profile = results.profile(database, job_id)
    assert (profile["check"]["passed"], profile["memory"]["peak_bytes"]) == (False, job.peak_bytes)


def test_a_frozen_worker_loses_its_job_and_its_late_result_is_dropped(
    environment, database, tmp_path
):
    job_id = submit(database, factory("waits", folder=str(tmp_path)))
    with worker(environment, "--allow-code") as frozen:
        waiting_pids(tmp_path)
        # Once its log is saved, a heartbeat is one statement and leaves no row locked.
        eventually(lambda: "waiting for go" in results.log(database, job_id))
        freeze(frozen.process, database)
        # A heartbeat that was on its way may renew the lease once more.
        eventually(lambda: end_leases(database) or queue.reap(database))
        (tmp_path / "go").touch()
        with worker(environment, "--allow-code"):
            job, profile = ended(database, job_id), results.profile(database, job_id)
        following = submit(database, MLP)
        frozen.process.send_signal(signal.SIGCONT)
        frozen.expect("attempt=1 stopped")
        assert ended(database, following).status == "succeeded"
    assert (job.status, job.attempt) == ("succeeded", 2)
    assert (jobs.get(database, job_id), results.profile(database, job_id)) == (job, profile)


def test_sigterm_finishes_the_running_job_and_takes_no_other(environment, database, tmp_path):
    running = submit(database, factory("waits", folder=str(tmp_path)))
    following = submit(database, MLP)
    with worker(environment, "--allow-code") as draining:
        waiting_pids(tmp_path)
        draining.process.send_signal(signal.SIGTERM)
        eventually(lambda: [worker.draining for worker in workers.alive(database)] == [True])
        (tmp_path / "go").touch()
        assert draining.process.wait(60) == 0
    assert [jobs.get(database, job).status for job in (running, following)] == [
        "succeeded",
        "queued",
    ]
    if prefix := environment.get("GRADCOST_BROKER_PREFIX"):
        assert list(redis.Redis.from_url(REDIS_URL).scan_iter(f"{prefix}*")) == []


def test_a_worker_without_allow_code_passes_over_python_jobs_and_has_a_time_limit(tmp_path):
    # It has passed by the first look at the clock.
    environment = {"GRADCOST_DATA": str(tmp_path), "GRADCOST_TIME_LIMIT_SECONDS": "1e-9"}
    with (
        Running("api", "--port", 0, environment=environment) as api,
        worker(environment),
        Client(api.url) as client,
    ):
        code = client.submit({"model": factory("plain")})
        late = client.submit({"model": MLP})
        with pytest.raises(JobFailedError, match="GRADCOST_TIME_LIMIT_SECONDS") as caught:
            late.wait(timeout=90)
        assert (caught.value.kind, code.state().status) == ("timeout", "queued")


def test_jobs_are_accepted_and_run_while_the_broker_is_down(tmp_path):
    with socket.socket() as closed:
        # Bound but not listening, so that connections are refused.
        closed.bind(("127.0.0.1", 0))
        broker_url = f"redis://127.0.0.1:{closed.getsockname()[1]}/0"
        environment = {"GRADCOST_DATA": str(tmp_path), "GRADCOST_BROKER_URL": broker_url}
        with (
            Running("api", "--port", 0, environment=environment) as api,
            sweeping_worker(environment) as alone,
            Client(api.url) as client,
        ):
            alone.expect("ready")
            assert client.submit({"model": MLP}).wait(timeout=90).functions
            api.expect("The broker failed")
            assert alone.stop() == 0
