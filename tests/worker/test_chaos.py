"""Whole deployments under faults. `benchmarks/service/` runs the same at length."""

import resource
import signal

import psutil
import pytest

from benchmarks.service import chaos
from benchmarks.service.audit import start_audit, violations
from benchmarks.service.deployment import TINY, deployed
from benchmarks.service.servers import find_pg_ctl
from gradcost import Client, ServiceError
from gradcost.service.store import jobs, queue
from tests.support.processes import eventually
from tests.support.queueing import LONG_LEASE_SECONDS, claim, end_leases, freeze, saved, submit
from tests.support.servers import program
from tests.support.specs import ROOT, factory


class Saboteur(chaos.Saboteur):
    """The benchmark's faults. Where that one sleeps until leases lapse, this one ends them."""

    def __init__(self, deployment, workers, seed):
        super().__init__(deployment, 0, seed)
        self._database = deployment.database
        module = "tests.support.sweeping_worker"
        self._workers = [deployment.start("--device", "cpu", module=module) for _ in range(workers)]

    def killed_worker(self):
        worker, _ = self._busy()
        worker.kill()
        end_leases(self._database)
        worker.start()

    def frozen_worker(self):
        worker, _ = self._busy()
        freeze(worker.process, self._database)
        end_leases(self._database), queue.reap(self._database)
        worker.process.send_signal(signal.SIGCONT)

    def _outage(self, server):
        words = "cannot be used" if server is self._deployment.postgres else "The broker failed"
        server.stop()
        eventually(lambda: any(words in worker.log.read_text() for worker in self._workers))
        server.start()
        # A claim whose reply was lost has nobody to renew it.
        end_leases(self._database)


@pytest.mark.parametrize(("kind", "faults"), [("sqlite", 5), ("postgres", 7)])
def test_each_job_ends_exactly_once_under_every_kind_of_fault(kind, faults, monkeypatch):
    if kind == "postgres":
        program("pg_ctl", find_pg_ctl()), program("redis-server")
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(chaos, "Saboteur", Saboteur)
    monkeypatch.setattr(chaos, "LEASE_SECONDS", LONG_LEASE_SECONDS)
    report = chaos.chaos(kind, jobs=32, faults=faults, seed=0, workers=2)
    assert (report.violations, len(report.faults), report.endings.total()) == ([], faults, 32)


def test_the_audit_sees_a_job_that_is_lost_doubled_or_ended_twice(database, mlp_profile):
    start_audit(database)
    twice, twin = saved(database, mlp_profile), saved(database, mlp_profile)
    assert list(violations(database, [twice, twin])) == []
    with database.transaction() as connection:
        connection.exec_driver_sql(f"UPDATE jobs SET status = 'failed' WHERE id = '{twice}'")
    stuck = submit(database)
    claim(database)
    found = "\n".join(violations(database, [twice, stuck, "gone"]))
    for words in (
        "gone was lost",
        f"{twin} was stored",
        "ended 2 times",
        "ended 0 times",
        "not agree",
    ):
        assert words in found


def test_a_job_that_kills_its_worker_fails_at_the_cap_and_the_others_finish():
    with deployed("sqlite", LEASE_SECONDS=str(LONG_LEASE_SECONDS)) as deployment:
        database = deployment.database
        killer = submit(
            database, model=factory("kills_its_worker", file=str(deployment.folder / "pid"))
        )
        greedy = submit(database, model=factory("allocates", gigabytes=1), memory_limit="200M")
        other = submit(database, model=TINY)
        worker = deployment.start_worker("--allow-code")

        def is_over():
            if worker.process.poll() is not None:
                end_leases(database)
                worker.start()
            (deployment.folder / "pid").write_text(str(worker.process.pid))
            return all(jobs.get(database, each).finished for each in (killer, greedy, other))

        eventually(is_over, 200)
        ended = [jobs.get(database, each) for each in (killer, greedy, other)]
    assert [(job.error.kind if job.error else job.status, job.attempt) for job in ended] == [
        *(("worker_lost", 3), ("out_of_memory", 1), ("succeeded", 1))
    ]


def test_a_database_that_cannot_grow_gives_a_clear_error_and_loses_nothing(mlp_profile):
    with deployed("sqlite") as deployment:
        kept = saved(deployment.database, mlp_profile)
        api, client = psutil.Process(deployment.start_api().process.pid), Client(deployment.url)
        log = deployment.folder / "data" / "gradcost.db-wal"
        try:
            api.rlimit(resource.RLIMIT_FSIZE, (log.stat().st_size + 200_000, -1))
        except psutil.AccessDenied:
            pytest.skip("another process's limits cannot be set here")
        accepted = []
        with pytest.raises(ServiceError, match="disk or quota is full") as caught:
            for _ in range(100):
                accepted.append(client.submit({"model": TINY}).id)
        assert (caught.value.status, client.job(kept).profile()) == (507, mlp_profile)
        api.rlimit(resource.RLIMIT_FSIZE, (-1, -1))
        accepted.append(client.submit({"model": TINY}).id)
        assert [job.id for job in client.jobs()][::-1] == [kept, *accepted]
