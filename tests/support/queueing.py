"""Act on a database as the API and a worker do, with neither running."""

import gzip
import signal

import psutil
import sqlalchemy as sa

from gradcost.schema.job import Worker
from gradcost.service.store import lanes, queue, submitting
from gradcost.service.store.tables import jobs
from gradcost.spec import Spec, parse_spec
from gradcost_worker.scheduling import Turns
from tests.support.processes import eventually
from tests.support.specs import MLP

TRACE = gzip.compress(b'{"traceEvents": []}')
# Longer than `eventually` waits, so that no test passes by waiting a lease out.
LONG_LEASE_SECONDS = 120


def submit(database, key=None, owner=None, spec=None, **fields):
    spec = spec if isinstance(spec, Spec) else parse_spec({"model": MLP, **fields})
    return submitting.submit(database, spec, submitting.Sender(owner=owner, idempotency_key=key)).id


def claim(database, seconds=60, devices=("cpu",), allow_code=False):
    worker = Worker(id="worker", devices=list(devices), allow_code=allow_code, is_sole=True)
    while choice := Turns(worker).choose(lanes.heads(database), [], devices):
        if lease := queue.claim(database, choice.head.number, "worker", choice.devices, seconds):
            return lease
    return None


def end_leases(database):
    """Bring the end of every running job's lease forward, as if its time had passed."""
    running = jobs.alias("running")
    numbers = sa.select(running.c.number).where(running.c.status == "running")
    # A frozen worker may have locked its row.
    unlocked = jobs.c.number.in_(numbers.with_for_update(skip_locked=True))
    database.write(jobs.update().where(unlocked).values(lease_ends=database.now() - 1))


def freeze(process, database):
    """A process that is frozen while it holds SQLite's one write lock stops every other writer."""
    with database.transaction() as connection:
        if database.is_sqlite:
            connection.exec_driver_sql("UPDATE jobs SET name = name")
        process.send_signal(signal.SIGSTOP)
        eventually(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)


def changed(profile, peak_bytes=None, step_seconds=None, leak=None, environment=None, **fields):
    """The profile of another spec or machine, or with other totals."""
    memory = {"peak_bytes": peak_bytes, "leak_bytes_per_step": leak}

    def copy(value, changes):
        return value.model_copy(update={k: v for k, v in changes.items() if v is not None})

    return profile.model_copy(
        update={
            "spec": parse_spec(profile.spec.model_dump(mode="json") | fields),
            "memory": copy(profile.memory, memory),
            "time": copy(profile.time, {"step_seconds": step_seconds}),
            "environment": copy(profile.environment, environment or {}),
        }
    )


def saved(database, profile, owner=None, log="", **changes):
    """The id of a job that has succeeded. No other may be queued."""
    profile = changed(profile, **changes)
    job_id = submit(database, owner=owner, spec=profile.spec)
    assert claim(database, allow_code=True).succeed(profile, TRACE, log)
    return job_id
