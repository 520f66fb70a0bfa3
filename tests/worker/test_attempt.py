"""An attempt whose database goes away, on a clock that the test moves."""

import threading
from types import SimpleNamespace

import pytest

from gradcost.errors import StoreError
from gradcost.launch import Outcome
from gradcost.service.store import jobs, queue
from gradcost_worker import attempt
from tests.support.queueing import TRACE, claim, submit
from tests.support.servers import on_sqlite


@on_sqlite
@pytest.mark.parametrize(("away_seconds", "status"), [(50, "succeeded"), (70, "running")])
def test_an_absent_database_is_borne_for_as_long_as_the_lease_lasts(
    database, settings_, mlp_profile, monkeypatch, away_seconds, status
):
    job_id, now, renew = submit(database), SimpleNamespace(seconds=0), queue.Lease.renew

    def renew_once_it_is_back(*arguments):
        if now.seconds <= away_seconds:
            raise StoreError("It is away.")
        return renew(*arguments)

    def measure(_, launch):
        for now.seconds in range(0, 100, 10):
            launch.tick("measuring")
        return Outcome(mlp_profile, TRACE)

    monkeypatch.setattr(attempt, "time", SimpleNamespace(monotonic=lambda: now.seconds))
    monkeypatch.setattr(attempt, "measure_or_estimate", measure)
    monkeypatch.setattr(queue.Lease, "renew", renew_once_it_is_back)
    attempt.Attempt(claim(database, seconds=60), settings_, threading.Event()).run(None)
    assert jobs.get(database, job_id).status == status
