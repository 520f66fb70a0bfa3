"""Each job is claimed once, and ends once."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from gradcost.errors import ConflictError
from gradcost.schema.job import Failure, Worker
from gradcost.service.store import jobs, queue, results, workers
from tests.support.queueing import claim, submit
from tests.support.specs import factory

LAPSED = -1


def test_jobs_are_claimed_oldest_first_by_workers_that_can_run_them(database):
    gpu, code = submit(database, device="cuda"), submit(database, model=factory("plain"))
    plain = [submit(database, device="cpu"), submit(database)]
    assert [claim(database).job_id for _ in plain] == plain
    assert claim(database) is None
    assert claim(database, allow_code=True).job_id == code
    assert claim(database, devices=["cuda:0"]).job_id == gpu


def test_racing_workers_claim_each_job_once(database):
    submitted = [submit(database) for _ in range(60)]

    def drain(_):
        return [lease.job_id for lease in iter(lambda: claim(database), None)]

    with ThreadPoolExecutor(6) as pool:
        claimed = [job_id for share in pool.map(drain, range(6)) for job_id in share]
    assert sorted(claimed) == sorted(submitted)


def test_racing_submissions_with_one_key_make_one_job(database):
    with ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(lambda _: submit(database, "key"), range(12)))) == 1
    with pytest.raises(ConflictError, match="another spec"):
        submit(database, "key", seed=1)


def test_only_a_lapsed_lease_is_reaped(database):
    kept, lost = submit(database), submit(database)
    claim(database), claim(database, LAPSED)
    assert queue.reap(database) == 1
    assert [jobs.get(database, job).status for job in (kept, lost)] == ["running", "queued"]


@pytest.mark.parametrize("environment", ["postgres"], indirect=True)
def test_a_row_that_a_frozen_worker_has_locked_does_not_stop_the_reaper(database):
    locked, _ = submit(database), submit(database)
    claim(database, LAPSED), claim(database, LAPSED)
    with database.transaction() as frozen:
        frozen.exec_driver_sql(f"UPDATE jobs SET progress = '' WHERE id = '{locked}'")
        assert queue.reap(database) == 1
        assert frozen.exec_driver_sql("SHOW idle_in_transaction_session_timeout").scalar() == "20s"
    assert queue.reap(database) == 1


def test_a_worker_that_lost_its_lease_can_change_nothing(database, mlp_profile):
    job_id = submit(database)
    stale = claim(database, LAPSED)
    queue.reap(database)
    current = claim(database)
    assert not stale.renew("late", "stale")
    assert not stale.succeed(mlp_profile, b"", "stale")
    assert not stale.fail(Failure(kind="crash", message=""), "stale")
    assert not stale.hand_back()
    assert current.succeed(mlp_profile, b"", "current")
    assert not current.succeed(mlp_profile, b"", "twice")
    job = jobs.get(database, job_id)
    assert (job.status, job.attempt, results.log(database, job_id)) == ("succeeded", 2, "current")


def test_a_job_fails_at_its_third_lost_lease_and_handing_back_is_none(database):
    job_id, states = submit(database), []
    for _ in range(3):
        assert claim(database).hand_back()
        claim(database, LAPSED)
        queue.reap(database)
        states.append(jobs.get(database, job_id).status)
    assert states == ["queued", "queued", "failed"]
    assert jobs.get(database, job_id).error.kind == "worker_lost"


def test_a_cancel_ends_the_lease(database, mlp_profile):
    job_id = submit(database)
    lease = claim(database)
    jobs.cancel(database, job_id)
    assert not lease.renew("still going")
    assert not lease.succeed(mlp_profile, b"", "")
    assert jobs.get(database, job_id).status == "cancelled"


def test_a_result_that_cannot_be_saved_whole_is_not_saved_at_all(database, mlp_profile):
    job_id = submit(database)
    doubled = mlp_profile.model_copy(update={"functions": mlp_profile.functions * 2})
    with pytest.raises(Exception, match=r"(?i)unique"):
        claim(database).succeed(doubled, b"", "")
    job = jobs.get(database, job_id)
    assert (job.status, job.peak_bytes) == ("running", None)


def test_a_worker_is_alive_while_its_lease_lasts(database):
    steady, gone = (Worker(id=name, devices=["cpu"], allow_code=False) for name in "ab")
    for worker, seconds in ((steady, LAPSED), (steady, 60), (gone, LAPSED)):
        workers.announce(database, worker, seconds)
    assert workers.alive(database) == [steady]
    assert workers.forget_lapsed(database) == ["b"]
